//! Hub ids, against a stand-in for the hub on loopback.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tensorweld_formats::testing::Gguf;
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
    /// Makes the next download of weights end after this many bytes.
    breaks_after: Option<usize>,
    ignores_ranges: bool,
    bytes_sent: usize,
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

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl State {
    fn answer(&mut self, request: &Request) -> ResponseBox {
        self.requests += 1;
        if self.private && !request.headers().iter().any(|header| header.value == format!("Bearer {TOKEN}").as_str()) {
            return Response::empty(401).boxed();
        }
        if request.url().starts_with(&format!("/api/models/{REPO}/tree/main")) {
            let entry = |(path, bytes): &(String, Vec<u8>)| {
                let lfs = (!path.ends_with(".json")).then(|| json!({"oid": sha256(bytes), "size": bytes.len()}));
                json!({"type": "file", "oid": sha256(bytes)[..40], "path": path, "size": bytes.len(), "lfs": lfs})
            };
            let listing: Value = self.files.iter().map(entry).collect();
            return Response::from_string(listing.to_string()).boxed();
        }
        let wanted = request.url().strip_prefix(&format!("/{REPO}/resolve/main/"));
        let Some(index) = self.files.iter().position(|(name, _)| Some(name.as_str()) == wanted) else {
            return Response::empty(404).boxed();
        };
        let (name, mut bytes) = self.files[index].clone();
        let header = |name: &str, value: String| Header::from_bytes(name, value).unwrap();
        let etag = header("etag", format!("\"{}\"", sha256(&bytes)));
        if *request.method() == Method::Get {
            if self.failing == Some(&name) {
                return Response::from_string("Forbidden").with_status_code(403).boxed();
            }
            let range = request.headers().iter().find(|header| header.field.equiv("range") && !self.ignores_ranges);
            if let Some((first, last)) = range.and_then(|range| range.value.as_str()["bytes=".len()..].split_once('-'))
            {
                bytes = bytes[first.parse().unwrap()..=last.parse().unwrap()].to_vec();
            }
            bytes.truncate(self.breaks_after.take().unwrap_or(usize::MAX));
            self.bytes_sent += bytes.len();
            self.downloads.push(name);
        }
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
    assert_eq!(hub.state().downloads, ["m-mmproj-PQ2_0.gguf", "m-PQ2_0.gguf"]);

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

    let listed = command("models").env("HF_HUB_CACHE", &cache).json();
    let [model] = &listed["models"].as_array().unwrap()[..] else { panic!("{listed}") };
    let again = hub.tensorweld("pull", model["id"].as_str().unwrap()).env("HF_HUB_CACHE", &cache).succeeds().stdout;
    assert_eq!(model["path"], again.trim_end());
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
    hub.tensorweld("pull", REPO).fails(&["refused access"]);
    hub.state().failing = None;
    let tokens = ids(&hub.tensorweld("tokenize", REPO).stdin(PROMPT).succeeds().stdout);
    assert_eq!(tokens[..30], fixture_tokens("qwen3-sharded")[..30]);

    let downloads = &hub.state().downloads;
    assert_eq!(downloads.len(), fs::read_dir(fixture("qwen3-sharded")).unwrap().count(), "{downloads:?}");
}

#[test]
fn a_broken_download_goes_on_where_it_ended_and_a_damaged_one_starts_again() {
    let model = fs::read(fixture(LLAMA)).unwrap();
    for (ignores_ranges, damage, more) in [(false, false, 0), (true, false, 1000), (false, true, model.len())] {
        let hub = Hub::with_ggufs(&["m.gguf"]);
        hub.state().ignores_ranges = ignores_ranges;
        hub.state().breaks_after = Some(1000);
        hub.tensorweld("pull", REPO).fails(&["m.gguf broke off at byte 1000", "try again"]);
        let blobs =
            || fs::read_dir(hub.home.path("hf/hub/models--acme--tiny/blobs")).unwrap().map(|blob| blob.unwrap().path());
        if damage {
            fs::write(blobs().next().unwrap(), [0; 1000]).unwrap();
        }
        let path = hub.tensorweld("pull", REPO).succeeds().stdout;
        assert!(fs::read(path.trim_end()).unwrap() == model);
        assert_eq!((hub.state().bytes_sent, blobs().count()), (model.len() + more, 1));
    }
}

#[test]
fn a_split_model_is_described_from_its_headers_and_pulled_whole() {
    let model = Gguf::load(fixture(LLAMA)).zeros("ballast", &[1 << 20], tensorweld_formats::Format::F32);
    let sizes = [0, 3, model.tensors.len() - 3];
    let parts = model.split(&sizes).into_iter().enumerate();
    let hub = Hub::serving(
        parts.map(|(at, part)| (format!("UD-IQ2/m-UD-IQ2-0000{}-of-00003.gguf", at + 1), part.to_bytes())).collect(),
    );
    let describe = || hub.tensorweld("info", "acme/tiny:UD-IQ2").flags("--context 64").json();
    let remote = describe();
    assert!(hub.state().bytes_sent < 300_000 && !hub.home.path("hf/hub/models--acme--tiny").exists());

    let run = |model: &str| hub.tensorweld("run", model).flags("-p Hi -n 4 --seed 1").succeeds().stdout;
    assert_eq!(run("acme/tiny:UD-IQ2"), run(fixture(LLAMA).to_str().unwrap()));
    for field in ["architecture", "parameters", "weight_bytes"] {
        assert!(!remote[field].is_null() && remote[field] == describe()[field], "{field}");
    }
}

#[test]
fn a_safetensors_model_is_described_from_its_headers() {
    let hub = Hub::with_safetensors();
    let [remote, local] =
        [REPO, fixture("qwen3-sharded").to_str().unwrap()].map(|model| hub.tensorweld("info", model).json());
    assert_eq!(remote["weight_bytes"].as_u64().unwrap(), local["weight_bytes"]);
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
