//! Starts servers, and talks to them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request};

use crate::cli::{Invocation, Scratch, tensorweld};
use crate::script;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const ROUTES: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];
/// Only a test that is about to fail waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The smallest request that a route takes, with the members of `more` over it.
pub fn body(route: &str, text: &str, more: Value) -> Value {
    let mut body = match route {
        COMPLETIONS => json!({"prompt": text, "max_tokens": 1_000_000}),
        RESPONSES => json!({"input": text}),
        _ => json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1_000_000}),
    };
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The names and schemas of the tools that the script calls.
pub fn tools() -> [(&'static str, Value); 2] {
    let properties = json!({"city": {"type": "string", "maxLength": 9}, "days": {"type": "integer"}});
    let weather = json!({"type": "object", "properties": properties, "required": ["city"]});
    [("weather", weather), ("clock", json!({"type": "object", "properties": {}}))]
}

/// The strings at a JSON pointer in each event that has one.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// Waits until the condition holds, and panics after [`TIMEOUT`].
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A running `tensorweld serve`, which is killed when this is dropped.
pub struct Server {
    pub child: Child,
    pub url: String,
    log: Mutex<mpsc::Receiver<String>>,
    _scratch: Option<Scratch>,
}

/// An HTTP response whose body has not been read yet.
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    body: BufReader<ureq::BodyReader<'static>>,
}

impl Server {
    /// Starts a server with the scripted model and these flags.
    pub fn scripted(flags: &str) -> Self {
        let scratch = Scratch::new();
        let mut server =
            Self::start(tensorweld("serve", scratch.file("script.gguf", script::model().to_bytes())).flags(flags));
        server._scratch = Some(scratch);
        server
    }

    /// Starts a server, and waits until it is ready.
    pub fn start(invocation: Invocation) -> Self {
        let server = Self::listening(invocation);
        eventually(|| server.get("/health").status == 200);
        server
    }

    /// Starts a server, and waits only until it listens. It may still be loading its model.
    pub fn listening(mut invocation: Invocation) -> Self {
        if invocation.command.get_envs().all(|(name, _)| name != "TENSORWELD_API_KEY") {
            invocation.command.env_remove("TENSORWELD_API_KEY");
        }
        let mut child = invocation.flags("--port 0 --threads 1").spawn();
        let (sender, log) = mpsc::channel();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        std::thread::spawn(move || stderr.lines().try_for_each(|line| sender.send(line.unwrap())));
        let mut server = Self { child, url: String::new(), log: log.into(), _scratch: None };
        server.url = server.logged("listening on ").rsplit(' ').next().unwrap().replace("0.0.0.0", "127.0.0.1");
        server
    }

    /// Wraps a server that is running already, and whose log the caller reads.
    pub fn at(child: Child, url: &str) -> Self {
        Self { child, url: url.to_owned(), log: mpsc::channel().1.into(), _scratch: None }
    }

    /// The log up to the next line that has `text`.
    pub fn logged(&self, text: &str) -> String {
        let mut lines = String::new();
        while !lines.contains(text) {
            lines += &format!(
                "\n{}",
                self.log.lock().unwrap().recv_timeout(TIMEOUT).unwrap_or_else(|_| panic!("no {text:?} in {lines}"))
            );
        }
        lines
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(TIMEOUT));
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let agent = ureq::Agent::from(config.build());
        let response = if method == "POST" {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (head, body) = response.unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, body: BufReader::new(body.into_reader()) }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], &body.to_string())
    }

    /// Posts a request and reads nothing. The client leaves when the connection is dropped.
    pub fn post_without_waiting(&self, path: &str, body: &Value) -> TcpStream {
        let mut socket = TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        let body = body.to_string();
        write!(socket, "POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        socket
    }

    /// Posts a request that must succeed, and returns its reply.
    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        let answer = self.post(path, body);
        let status = answer.status;
        let json = answer.json();
        assert_eq!(status, 200, "{json}");
        json
    }

    /// Posts a request as a stream, and returns before any event is read.
    pub fn open(&self, path: &str, body: &Value) -> Answer {
        let mut body = body.clone();
        body["stream"] = true.into();
        let answer = self.post(path, &body);
        assert_eq!((answer.status, answer.headers["content-type"].to_str().unwrap()), (200, "text/event-stream"));
        answer
    }

    /// Posts a request as a stream, and returns all its events.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        self.open(path, body).collect()
    }

    /// Sends SIGTERM.
    #[cfg(unix)]
    pub fn terminate(&self) {
        assert!(std::process::Command::new("kill").arg(self.child.id().to_string()).status().unwrap().success());
    }

    /// Reads one number of the model's status from `/status`.
    pub fn engine(&self, key: &str) -> u64 {
        self.get("/status").json()["engine"][key].as_u64().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Answer {
    pub fn text(mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }
}

/// The data of each event; `[DONE]` is a string. One that has a `type` must be named for it.
impl Iterator for Answer {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let lines: Vec<String> =
            (&mut self.body).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let data = lines.last()?.strip_prefix("data: ").unwrap();
        let event = if data == "[DONE]" { data.into() } else { serde_json::from_str::<Value>(data).unwrap() };
        assert_eq!(lines[0].strip_prefix("event: "), event["type"].as_str());
        Some(event)
    }
}
