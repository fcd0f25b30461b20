//! Hub ids, against a stand-in for the hub on loopback.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tiny_http::{Header, Method, Request, Response, ResponseBox, Server};

use crate::support::*;

const REPO: &str = "acme/tiny";
const TOKEN: &str = "open-sesame";

/// Serves one repository, and has a cache folder to go with it.
struct Hub {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
    home: Scratch,
}

#[derive(Default)]
struct State {
    files: Vec<(String, Vec<u8>)>,
    commit: usize,
    private: bool,
    /// A file whose download is answered with an error page.
    failing: Option<&'static str>,
    requests: usize,
    downloads: Vec<String>,
}

impl Hub {
    fn serving(files: Vec<(String, Vec<u8>)>) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { server: server.clone(), state: state.clone(), home: Scratch::new() };
        thread::spawn(move || {
            for request in server.incoming_requests() {
                let response = state.lock().unwrap().answer(&request);
                let _ = request.respond(response.with_chunked_threshold(usize::MAX));
            }
        });
        hub
    }

    /// The same model under each name.
    fn with_ggufs(names: &[&str]) -> Self {
        Self::serving(names.iter().map(|name| (name.to_string(), fs::read(fixture(LLAMA)).unwrap())).collect())
    }

    /// A safetensors model in three shards, among files that nobody needs.
    fn with_safetensors() -> Self {
        let files = fs::read_dir(fixture("qwen3-sharded")).unwrap().map(Result::unwrap);
        let files = files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()));
        Self::serving(files.chain(["README.md", "onnx/model.onnx"].map(|name| (name.into(), vec![0]))).collect())
    }

    fn tensorweld(&self, command: &str, model: &str) -> Invocation {
        let mut invocation =
            tensorweld(command, model).env("HF_HOME", self.home.path("hf")).env("NO_PROXY", "127.0.0.1");
        for name in ["HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"] {
            invocation.command.env_remove(name);
        }
        invocation.command.current_dir(self.home.path(""));
        invocation.env("HF_ENDPOINT", format!("http://{}", self.server.server_addr()))
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

impl State {
    fn answer(&mut self, request: &Request) -> ResponseBox {
        self.requests += 1;
        if self.private && !request.headers().iter().any(|header| header.value == format!("Bearer {TOKEN}").as_str()) {
            return Response::empty(401).boxed();
        }
        if request.url().starts_with(&format!("/api/models/{REPO}/tree/main")) {
            let entry = |path, size| json!({"type": "file", "oid": "0", "path": path, "size": size});
            let listing: Value = self.files.iter().map(|(path, bytes)| entry(path, bytes.len())).collect();
            return Response::from_string(listing.to_string()).boxed();
        }
        let wanted = request.url().strip_prefix(&format!("/{REPO}/resolve/main/"));
        let Some(index) = self.files.iter().position(|(name, _)| Some(name.as_str()) == wanted) else {
            return Response::empty(404).boxed();
        };
        let (name, bytes) = self.files[index].clone();
        if *request.method() == Method::Get {
            if self.failing == Some(&name) {
                return Response::from_string("Forbidden").with_status_code(403).boxed();
            }
            self.downloads.push(name);
        }
        let header = |name: &str, value: String| Header::from_bytes(name, value).unwrap();
        let etag = header("etag", format!("\"{index}-{}\"", bytes.len()));
        Response::from_data(bytes)
            .with_header(etag)
            .with_header(header("x-repo-commit", format!("{:040}", self.commit)))
            .boxed()
    }
}

#[test]
fn an_id_downloads_one_quantisation_says_which_and_then_needs_no_network() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-PQ2_0.gguf", "m-mmproj-PQ2_0.gguf"]);
    let first = hub.tensorweld("run", REPO).flags("-p Hi -n 4 --seed 1").succeeds();
    assert!(first.stderr.contains("using m-PQ2_0.gguf") && first.stderr.contains("downloading m-PQ2_0.gguf"));
    assert_eq!(hub.state().downloads, ["m-PQ2_0.gguf"]);

    hub.state().requests = 0;
    assert_eq!(hub.tensorweld("run", REPO).flags("-p Hi -n 4 --seed 1").succeeds().stdout, first.stdout);
    hub.tensorweld("info", "acme/tiny:pq2_0").succeeds();
    hub.tensorweld("pull", REPO).env("HF_HUB_OFFLINE", "1").succeeds();
    hub.tensorweld("info", "acme/tiny:F16").env("HF_HUB_OFFLINE", "1").fails(&["HF_HUB_OFFLINE"]);
    assert_eq!(hub.state().requests, 0);
}

#[test]
fn pull_prints_a_path_in_the_cache_and_fetches_nothing_twice() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "small/m-Q8_0.gguf"]);
    let cache = hub.home.path("elsewhere");
    for _ in 0..2 {
        let path = hub.tensorweld("pull", "acme/tiny:Q8_0").env("HF_HUB_CACHE", &cache).succeeds().stdout;
        assert!(Path::new(path.trim_end()).starts_with(&cache), "{path}");
        assert_eq!(fs::read(path.trim_end()).unwrap(), fs::read(fixture(LLAMA)).unwrap());
    }
    assert_eq!(hub.state().downloads, ["small/m-Q8_0.gguf"]);
}

#[test]
fn a_quantisation_stays_cached_when_the_repository_moves_on() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-Q8_0.gguf"]);
    hub.tensorweld("pull", "acme/tiny:F16").succeeds();
    hub.state().commit += 1;
    hub.tensorweld("pull", "acme/tiny:Q8_0").succeeds();
    hub.tensorweld("info", "acme/tiny:F16").env("HF_HUB_OFFLINE", "1").succeeds();
}

#[test]
fn a_safetensors_download_takes_only_what_it_needs_and_goes_on_after_a_failure() {
    let hub = Hub::with_safetensors();
    hub.state().failing = Some("model-00002-of-00003.safetensors");
    hub.tensorweld("info", REPO).fails(&["model-00002-of-00003.safetensors", "try again"]);
    hub.state().failing = None;
    let tokens = ids(&hub.tensorweld("tokenize", REPO).stdin(PROMPT).succeeds().stdout);
    assert_eq!(tokens[..30], fixture_tokens("qwen3-sharded")[..30]);

    let downloads = &hub.state().downloads;
    assert_eq!(downloads.len(), fs::read_dir(fixture("qwen3-sharded")).unwrap().count(), "{downloads:?}");
}

#[test]
fn a_private_repository_needs_the_token() {
    let hub = Hub::with_ggufs(&["m.gguf"]);
    hub.state().private = true;
    hub.tensorweld("pull", REPO).fails(&["HF_TOKEN"]);
    hub.tensorweld("pull", REPO).env("HF_TOKEN", TOKEN).succeeds();
}

#[test]
fn what_the_hub_lacks_is_named() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "../m-Q4_0.gguf"]);
    hub.tensorweld("info", "acme/absent").fails(&["acme/absent is not a local file", "no such model"]);
    hub.tensorweld("pull", "acme/tiny:Q4_0").fails(&["no Q4_0 file; it has m-F16.gguf"]);
    hub.tensorweld("pull", "tiny").fails(&["owner/repo"]);
}

#[test]
fn a_mistyped_path_is_not_taken_to_the_hub() {
    let hub = Hub::with_ggufs(&[]);
    fs::create_dir(hub.home.path("models")).unwrap();
    for path in ["absent.gguf", "downloads/absent.gguf", "./absent", "a/b/c"] {
        hub.tensorweld("info", path).fails(&["cannot read", path]);
    }
    hub.tensorweld("info", "models/absent").fails(&["models/absent: no such file or folder"]);
    assert_eq!(hub.state().requests, 0);
}
