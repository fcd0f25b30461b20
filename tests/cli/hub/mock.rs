//! A stand-in for the hub on loopback, which serves one repository.

use std::collections::VecDeque;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tiny_http::{Header, Request, Response, ResponseBox, Server};

use crate::support::*;

pub const REPO: &str = "acme/tiny";
pub const TOKEN: &str = "open-sesame";
/// Few, so that most listings have several pages.
const FILES_PER_PAGE: usize = 3;

pub type Files = Vec<(String, Vec<u8>)>;

/// The server, and a cache folder to go with it.
pub struct Hub {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
    pub home: Scratch,
}

/// What goes wrong with one download of weights.
#[derive(Clone, Copy)]
pub enum Fault {
    /// It ends after this many bytes.
    Break(usize),
    /// It falls silent after this many.
    Stall(usize),
    /// It gets this status, with this `Retry-After`.
    Status(u16, &'static str),
    /// Its last byte is wrong.
    Damage,
}

#[derive(Default)]
pub struct State {
    /// The files of each commit. The last is the main branch, and the first has the tag `v1`.
    pub commits: Vec<Files>,
    /// A commit that lands as soon as a listing has been asked for.
    pub next_commit: Option<Files>,
    pub private: bool,
    /// For the next downloads of weights.
    pub faults: VecDeque<Option<Fault>>,
    pub ignores_ranges: bool,
    /// A size that the listing gives for weights, in place of their own.
    pub claimed_size: Option<u64>,
    pub bytes_sent: usize,
    pub requests: usize,
    /// Each file once.
    pub downloads: Vec<String>,
    /// The length of the longest range that was asked for.
    pub longest_range: usize,
    stalled: Vec<Box<dyn Write + Send>>,
}

impl Hub {
    pub fn serving(files: Files) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let state = Arc::new(Mutex::new(State { commits: vec![files], ..State::default() }));
        let hub = Self { server: server.clone(), state: state.clone(), home: Scratch::new() };
        thread::spawn(move || server.incoming_requests().for_each(|request| state.lock().unwrap().serve(request)));
        hub
    }

    /// The same model under each name.
    pub fn with_ggufs(names: &[&str]) -> Self {
        Self::serving(names.iter().map(|name| (name.to_string(), fs::read(fixture(LLAMA)).unwrap())).collect())
    }

    /// A safetensors model in three shards with unusual names, among files that nobody needs.
    pub fn with_safetensors() -> Self {
        let rename = |text: &str| text.replace("model-0000", "part #").replace("-of-00003", "");
        let file = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().unwrap();
            let bytes = fs::read(entry.path()).unwrap();
            let is_index = name.ends_with("index.json");
            (rename(&name), if is_index { rename(str::from_utf8(&bytes).unwrap()).into() } else { bytes })
        };
        let files = fs::read_dir(fixture("qwen3-sharded")).unwrap().map(Result::unwrap).map(file);
        let others = ["README.md", "onnx/model.onnx", "model-fp32.safetensors"].map(|name| (name.into(), vec![0]));
        Self::serving(files.chain(others).collect())
    }

    pub fn command(&self, name: &str) -> Invocation {
        let mut invocation = command(name);
        for (name, _) in std::env::vars_os() {
            if ["HF_", "HUGGING"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
                invocation.command.env_remove(name);
            }
        }
        invocation.command.env_remove("HF_HUB_OFFLINE").current_dir(self.home.path(""));
        let invocation = invocation.env("HF_HOME", self.home.path("hf")).env("NO_PROXY", "127.0.0.1");
        invocation.env("HF_ENDPOINT", format!("http://{}", self.server.server_addr()))
    }

    pub fn tensorweld(&self, command: &str, model: &str) -> Invocation {
        self.command(command).flags(model)
    }

    /// The path that `pull` prints.
    pub fn pull(&self, id: &str) -> PathBuf {
        self.tensorweld("pull", id).succeeds().stdout.trim_end().into()
    }

    /// A path in the repository's part of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path("hf/hub/models--acme--tiny").join(path)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// The hash of a commit, from its index.
pub fn commit(index: usize) -> String {
    format!("{index:040}")
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn header(name: &str, value: &str) -> Header {
    Header::from_bytes(name, value).unwrap()
}

impl State {
    fn serve(&mut self, request: Request) {
        self.requests += 1;
        let is_weights = request.url().ends_with(".gguf") || request.url().ends_with(".safetensors");
        let fault = if is_weights { self.faults.pop_front().flatten() } else { None };
        let response = self.answer(&request, fault).unwrap_or_else(|| Response::empty(404).boxed());
        let response = response.with_chunked_threshold(usize::MAX);
        let Some(Fault::Stall(length)) = fault else { return drop(request.respond(response)) };
        let mut bytes = Vec::new();
        let unsent = response.data_length().unwrap() - length;
        response.raw_print(&mut bytes, (1, 1).into(), &[], false, None).unwrap();
        let mut writer = request.into_writer();
        writer.write_all(&bytes[..bytes.len() - unsent]).and_then(|()| writer.flush()).unwrap();
        self.bytes_sent -= unsent;
        self.stalled.push(writer);
    }

    fn answer(&mut self, request: &Request, fault: Option<Fault>) -> Option<ResponseBox> {
        if self.private && !request.headers().iter().any(|header| header.value == format!("Bearer {TOKEN}").as_str()) {
            return Some(Response::empty(401).boxed());
        }
        if let Some(Fault::Status(status, wait)) = fault {
            return Some(Response::empty(status).with_header(header("retry-after", wait)).boxed());
        }
        if let Some(revision) = request.url().strip_prefix(&format!("/api/models/{REPO}/revision/")) {
            return Some(match self.find(revision) {
                Some(index) => Response::from_string(json!({"sha": commit(index)}).to_string()).boxed(),
                None => Response::empty(404).with_header(header("x-error-code", "RevisionNotFound")).boxed(),
            });
        }
        if let Some(rest) = request.url().strip_prefix(&format!("/api/models/{REPO}/tree/")) {
            return self.list(rest);
        }
        let (revision, name) = request.url().strip_prefix(&format!("/{REPO}/resolve/"))?.split_once('/')?;
        let name = name.replace("%20", " ").replace("%23", "#");
        let (_, whole) = self.commits[self.find(revision)?].iter().find(|(own, _)| *own == name)?;
        let range = request.headers().iter().find(|header| header.field.equiv("range") && !self.ignores_ranges);
        let range = range.and_then(|range| range.value.as_str()["bytes=".len()..].split_once('-'));
        let (first, last) = range.map_or((0, whole.len() - 1), |(a, b)| (a.parse().unwrap(), b.parse().unwrap()));
        self.longest_range = self.longest_range.max(last + 1 - first);

        let mut bytes = whole.get(first..=last)?.to_vec();
        match fault {
            Some(Fault::Break(length)) => bytes.truncate(length),
            Some(Fault::Damage) => *bytes.last_mut()? ^= 1,
            _ => {}
        }
        self.bytes_sent += bytes.len();
        let response = Response::from_data(bytes).with_status_code(if range.is_some() { 206 } else { 200 });
        let sent = header("content-range", &format!("bytes {first}-{last}/{}", whole.len()));
        if !self.downloads.contains(&name) {
            self.downloads.push(name);
        }
        Some(if range.is_some() { response.with_header(sent) } else { response }.boxed())
    }

    fn list(&mut self, route: &str) -> Option<ResponseBox> {
        let (revision, query) = route.split_once('?')?;
        let start = query.strip_prefix("recursive=true&cursor=").map_or(0, |cursor| cursor.parse().unwrap());
        let files = &self.commits[self.find(revision)?];
        let entry = |(path, bytes): &(String, Vec<u8>)| {
            let lfs = (!path.ends_with(".json")).then(|| json!({"oid": sha256(bytes)}));
            let size = self.claimed_size.filter(|_| lfs.is_some()).unwrap_or(bytes.len() as u64);
            json!({"type": "file", "oid": sha256(bytes)[..40], "path": path, "size": size, "lfs": lfs})
        };
        let page: Value = files.iter().skip(start).take(FILES_PER_PAGE).map(entry).collect();
        let mut response = Response::from_string(page.to_string());
        if start + FILES_PER_PAGE < files.len() {
            let next = format!("</elsewhere?recursive=true&cursor={}>; rel=\"next\"", start + FILES_PER_PAGE);
            response.add_header(header("link", &next));
        }
        self.commits.extend(self.next_commit.take());
        Some(response.boxed())
    }

    fn find(&self, revision: &str) -> Option<usize> {
        match revision {
            "main" => Some(self.commits.len() - 1),
            "v1" | "refs%2Fpr%2F1" => Some(0),
            _ => (0..self.commits.len()).find(|&index| commit(index) == revision),
        }
    }
}
