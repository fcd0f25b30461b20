//! No request, and no client, stops the others. `benches/overload.py` times the same at full size.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::cli::{Scratch, fixture, tensorweld};
use crate::refusals::assert_refused;
use crate::support::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, body, eventually};

/// Announces a body of `length` bytes, and sends those that are given.
fn begin_upload(server: &Server, route: &str, length: usize, sent: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    write!(socket, "POST {route} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{sent}").unwrap();
    socket
}

fn status_line(socket: &TcpStream) -> String {
    BufReader::new(socket).lines().next().unwrap().unwrap()
}

fn request_bytes(server: &Server) -> u64 {
    server.get("/status").json()["request_bytes"].as_u64().unwrap()
}

#[track_caller]
fn assert_serves(server: &Server) {
    assert_eq!(server.ask(COMPLETIONS, &body(COMPLETIONS, "R", json!({})))["choices"][0]["text"], "It is sunny.");
}

#[test]
fn large_bodies_fill_only_their_part_of_the_memory() {
    let server = Server::scripted("--request-memory 24MiB");
    let padded = |megabytes: usize| body(CHAT, "R", json!({"padding": "a,[".repeat((megabytes << 20) / 3)}));
    assert_refused(CHAT, server.post(CHAT, &padded(10)), 413, "--request-memory");
    eventually(|| request_bytes(&server) == 0);

    let stalled = begin_upload(&server, CHAT, 9 << 20, &" ".repeat(8 << 20));
    eventually(|| request_bytes(&server) >= 16 << 20);
    let refused = server.post(MESSAGES, &padded(5));
    assert!(refused.headers.contains_key("retry-after"));
    assert_refused(MESSAGES, refused, 429, "no memory for its body");
    server.ask(CHAT, &padded(1));
    assert_serves(&server);

    drop(stalled);
    eventually(|| request_bytes(&server) == 0);
    server.ask(CHAT, &padded(5));
}

#[test]
fn a_body_that_is_announced_as_too_large_is_refused_before_it_is_sent() {
    let server = Server::scripted("");
    assert!(status_line(&begin_upload(&server, CHAT, 65 << 20, "")).contains("413"));
}

#[test]
fn what_would_multiply_in_memory_is_refused() {
    let server = Server::scripted("");
    let raw = |item: &str, count| format!(r#"{{"messages": [{}0]}}"#, item.repeat(count));
    assert_refused(CHAT, server.send("POST", CHAT, &[], &raw("{},", 1 << 19)), 413, "objects and lists");
    assert_refused(CHAT, server.send("POST", CHAT, &[], &raw("0,", 1 << 21)), 413, "values");

    let long = "a".repeat(600_000);
    for (more, cause) in [
        (json!({"prompt": vec!["a"; 1000], "n": 128}), "1000 replies"),
        (json!({"prompt": long, "echo": true, "n": 128}), "echo: its copies"),
        (json!({"prompt": vec!["a"; 128], "suffix": long}), "suffix: its copies"),
        (json!({"n": 128, "max_tokens": 2000, "logprobs": 20}), "5376000 log-probabilities"),
    ] {
        assert_refused(COMPLETIONS, server.post(COMPLETIONS, &body(COMPLETIONS, "R", more)), 400, cause);
    }
    let copies = json!({"prompt": "a".repeat(900_000), "n": 128});
    assert_refused(COMPLETIONS, server.post(COMPLETIONS, &copies), 413, "the prompts of its replies");
}

#[test]
fn an_endless_reply_ends_when_its_scores_or_its_unread_events_fill_the_memory() {
    let server = Server::scripted("--request-memory 2MiB");
    let scored = body(CHAT, "L", json!({"logprobs": true, "top_logprobs": 20, "max_tokens": null}));
    assert_refused(CHAT, server.post(CHAT, &scored), 413, "its log-probabilities");

    // Each event repeats the model's name, so this one soon fills the sockets' buffers too.
    let server = Server::scripted(&format!("--request-memory 2MiB --name {}", "m".repeat(20_000)));
    let unread = server.open(CHAT, &body(CHAT, "L", json!({})));
    eventually(|| server.get("/status").json()["active"][0]["state"] == "failed");
    assert!(unread.text().contains("the events that its client has not read"));
    eventually(|| request_bytes(&server) == 0);
    assert_serves(&server);
}

#[test]
fn stored_history_counts_towards_a_short_requests_memory() {
    let server = Server::scripted("--request-memory 4MiB");
    let item = json!({"id": "long", "role": "user", "content": "R", "padding": "a".repeat(1 << 20)});
    server.ask(RESPONSES, &json!({"input": [item]}));
    let references = |count| json!({"input": vec![json!({"id": "long"}); count]});
    eventually(|| request_bytes(&server) == 0);
    server.ask(RESPONSES, &references(1));
    assert_refused(RESPONSES, server.post(RESPONSES, &references(2)), 413, "its stored history");
}

#[test]
fn the_choices_of_one_request_leave_room_in_the_batch_for_the_next() {
    let server = Server::scripted("--parallel 2");
    let _endless = server.open(CHAT, &body(CHAT, "L", json!({"n": 8, "draft": false})));
    eventually(|| server.engine("running") == 2);
    assert_serves(&server);
}

#[test]
fn images_are_limited_by_their_pixels_together_before_any_is_decoded() {
    let model = fixture("bonsai2-tied.gguf");
    let server =
        Server::start(tensorweld("serve", model).option("--mmproj", fixture("../images/bonsai2-tied.mmproj.gguf")));
    // A lossless WebP file of 10,000 × 10,000 pixels that ends after its header.
    let sides = (9_999u32 | 9_999 << 14).to_le_bytes();
    let file = [&b"RIFF\x12\0\0\0WEBPVP8L\x05\0\0\0\x2f"[..], &sides, &[0]].concat();
    let parts = vec![crate::images::image(CHAT, &file); 21];
    let request = json!({"messages": [{"role": "user", "content": parts}]});
    assert_refused(CHAT, server.post(CHAT, &request), 400, "2100000000 pixels together");
}

#[cfg(unix)]
#[test]
fn stalled_connections_make_way_when_the_descriptors_run_out() {
    let serve = tensorweld("serve", fixture(crate::cli::LLAMA));
    let mut limited = crate::cli::command("");
    limited.command = std::process::Command::new("sh");
    limited.command.arg("-c").arg(r#"ulimit -n 40; exec "$0" "$@" --device cpu"#);
    limited.command.arg(serve.command.get_program()).args(serve.command.get_args());
    let server = Server::start(limited);

    let request = json!({"prompt": "a", "max_tokens": 200, "ignore_eos": true});
    let running = server.open(COMPLETIONS, &request);
    let stalled = Vec::from_iter((0..60).map(|_| begin_upload(&server, CHAT, 100, "{")));
    server.ask(COMPLETIONS, &request);
    assert!(!matches!((&stalled[0]).read(&mut [0]), Ok(1)));
    assert_eq!(running.last().unwrap(), "[DONE]");
}

#[cfg(unix)]
#[test]
fn sigterm_does_not_wait_for_an_upload() {
    let mut server = Server::scripted("--drain 1000");
    let stalled = begin_upload(&server, CHAT, 100, "{");
    eventually(|| request_bytes(&server) > 0);
    server.terminate();
    assert!(status_line(&stalled).contains("503"));
    drop(stalled);
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_stderr_that_nobody_reads_holds_up_no_request() {
    let scratch = Scratch::new();
    let mut serve = tensorweld("serve", scratch.file("m.gguf", crate::script::model().to_bytes()));
    serve.command.env_remove("TENSORWELD_API_KEY");
    // The line that says what is served holds the name, and so is longer than a pipe.
    let name = "m".repeat(if cfg!(windows) { 20_000 } else { 100_000 });
    let mut child = serve.flags("--port 0 --threads 1").option("--name", name).spawn();
    let mut stderr = BufReader::with_capacity(1, child.stderr.take().unwrap());
    let listening = (&mut stderr).lines().next().unwrap().unwrap();
    let server = Server::at(child, listening.rsplit(' ').next().unwrap());
    eventually(|| server.get("/health").status == 200);
    assert_serves(&server);
    assert!(stderr.lines().any(|line| line.unwrap().contains("POST /v1/completions 200")));
}
