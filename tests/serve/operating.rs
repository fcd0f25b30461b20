//! Logs, metrics, keys, clients that leave, and stopping.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::cli::{LLAMA, Scratch, command, fixture, tensorweld};
use crate::support::{CHAT, COMPLETIONS, MESSAGES, ROUTES, Server, body, eventually, joined};

#[test]
fn a_request_is_logged_and_counted_without_its_text_or_its_key() {
    let scratch = Scratch::new();
    let model = scratch.file("m.gguf", crate::script::model().to_bytes());
    let server =
        Server::start(tensorweld("serve", model).env("TENSORWELD_API_KEY", "hunter2").env("TENSORWELD_LOG", "trace"));
    let key = [("x-api-key", "hunter2")];
    let post = |path: &str| server.send("POST", path, &key, &body(CHAT, "secret R", json!({})).to_string()).text();
    assert!(
        post(CHAT).contains("sunny")
            && post(CHAT).contains("sunny")
            && post("/unknown?key=hunter2").contains("no route")
    );
    let log = server.logged("POST /unknown 404");
    assert!(
        log.contains("POST /v1/chat/completions 200 id=2 end=stop prompt=28 cached=27 generated=3 drafts="),
        "{log}"
    );
    assert!(!["secret", "sunny", "hunter2"].iter().any(|text| log.contains(text)), "{log}");

    let metrics = server.send("GET", "/metrics", &key, "").text();
    for line in [
        r#"requests_total{route="/v1/chat/completions",status="200"} 2"#,
        "prompt_tokens_total 56",
        "cached_tokens_total 27",
        "generated_tokens_total 6",
        "time_to_first_token_seconds_count 2",
        "time_between_tokens_seconds_count 4",
        "requests_waiting 0",
        "cache_used_tokens 64",
    ] {
        assert!(metrics.contains(&format!("\ntensorweld_{line}")), "{line} is not in {metrics}");
    }

    let settings = |agent| command("settings").flags(agent).option("--url", format!("{}/v1/", server.url));
    settings("codex").fails(&["API key"]);
    let printed = settings("").env("TENSORWELD_API_KEY", "hunter2").succeeds().stdout;
    let context = &server.send("GET", "/v1/models/m", &key, "").json()["context_length"];
    for line in [
        format!("CLAUDE_CODE_MAX_CONTEXT_TOKENS={context}\n"),
        format!("model_context_window = {context}\n"),
        "model = \"m\"".into(),
    ] {
        assert!(printed.contains(&line) && !printed.contains("hunter2"), "{line} is not in {printed}");
    }
}

#[test]
fn work_stops_when_its_client_leaves_and_a_retry_resumes_the_prefill() {
    let server = Server::scripted("--batch 16");
    let send = |request: String| {
        let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        write!(socket, "POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{request}", request.len()).unwrap();
        socket
    };
    for stream in [false, true] {
        let socket = send(body(COMPLETIONS, "L", json!({"stream": stream, "draft": false})).to_string());
        eventually(|| server.engine("running") == 1);
        drop(socket);
        server.logged("499");
        eventually(|| server.engine("running") == 0);
    }
    let socket = send(body(COMPLETIONS, &"a".repeat(200_000), json!({})).to_string());
    eventually(|| server.get("/status").json()["active"][0]["read_tokens"].as_u64() > Some(1000));
    drop(socket);
    eventually(|| server.engine("running") == 0);
    let retry = server.ask(COMPLETIONS, &body(COMPLETIONS, &"a".repeat(1000), json!({})));
    assert_eq!(retry["usage"]["prompt_tokens_details"]["cached_tokens"], 999);
}

#[cfg(unix)]
#[test]
fn sigterm_lets_replies_end_refuses_new_ones_and_saves_the_cache() {
    let scratch = Scratch::new();
    let model = scratch.file("m.gguf", crate::script::model().to_bytes());
    let start = || {
        Server::start(
            tensorweld("serve", &model).flags("--parallel 1 --drain 1000").option("--spill-dir", scratch.path("spill")),
        )
    };
    let mut server = start();
    let request = body(CHAT, &"R".repeat(300), json!({}));
    let blocker = server.open(CHAT, &body(CHAT, "L", json!({"draft": false})));
    let waiting = server.open(CHAT, &request);
    server.terminate();
    eventually(|| server.get("/health").status == 503);
    let refused = server.post(MESSAGES, &body(MESSAGES, "R", json!({})));
    assert!(refused.headers.contains_key("retry-after") && refused.json()["error"]["type"] == "overloaded_error");
    drop(blocker);
    assert_eq!(joined(&Vec::from_iter(waiting), "/choices/0/delta/content"), "It is sunny.");
    assert!(server.child.wait().unwrap().success());

    // A second signal breaks replies off, each with an error in its own protocol.
    let mut server = start();
    assert!(server.ask(CHAT, &request)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(250));
    let streams = ROUTES.map(|route| server.open(route, &body(route, "L", json!({"draft": false}))));
    server.terminate();
    server.logged("stopping");
    server.terminate();
    let errors = streams.map(|stream| {
        let events = Vec::from_iter(stream);
        joined(&events, "/error/type") + &joined(&events, "/response/error/code")
    });
    assert_eq!(errors, ["server_error", "server_error", "server_error", "overloaded_error"]);
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_server_that_cannot_be_safe_or_cannot_load_does_not_start() {
    let serve = |flags| tensorweld("serve", fixture(LLAMA)).flags(flags);
    let scratch = Scratch::new();
    serve("--host 0.0.0.0 --port 0").fails(&["needs a key", "--allow-no-key"]);
    for names in ["llm.example.com", "localhost,*", "192.0.2.1"] {
        serve("--port 0").option("--allow-host", names).fails(&["needs a key", "--allow-no-key"]);
    }
    Server::start(serve("--allow-host llm.example.com --allow-no-key"));
    serve("--port 0").env("TENSORWELD_API_KEY", " ").fails(&["API key"]);
    serve("--port 0 --parallel 0").fails(&["parallel"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    serve("--port").flags(&taken.local_addr().unwrap().port().to_string()).fails(&["cannot listen"]);

    let file = scratch.file("keys", "\u{feff}# ours\r\n first \r\n\r\nsecond");
    #[cfg(unix)]
    for mode in [0o640, 0o600] {
        std::fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
        if mode != 0o600 {
            serve("--port 0").option("--api-key-file", &file).fails(&["chmod 600"]);
        }
    }
    let server = Server::start(serve("").option("--api-key-file", &file));
    let statuses =
        ["first", "second", "ours"].map(|key| server.send("GET", "/v1/models", &[("x-api-key", key)], "").status);
    assert_eq!(statuses, [200, 200, 401]);
}

#[test]
fn a_lowered_parallel_is_said_at_start() {
    let serve =
        |flags| Server::start(tensorweld("serve", fixture("bonsai2-tied.gguf")).flags("--parallel 64").flags(flags));
    for (flags, cause) in [("--memory-limit 8MB", "memory budget"), ("--batch 16", "--batch")] {
        let server = serve(flags);
        let parallel = server.engine("parallel");
        let log = server.logged("serving");
        assert!(log.contains(&format!("--parallel is lowered from 64 to {parallel}")) && log.contains(cause), "{log}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_lost_device_ends_the_process_with_an_error() {
    let invocation =
        tensorweld("serve", fixture(LLAMA)).flags("--device cuda --batch 16").env("EMULATED_CUDA_LAUNCHES", "600");
    let mut server = Server::start(invocation);
    let answer = server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 200, "ignore_eos": true}));
    assert_eq!((answer.status, server.child.wait().unwrap().code()), (503, Some(1)));
    server.logged("error: the GPU was lost");
}
