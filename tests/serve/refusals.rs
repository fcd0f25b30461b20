//! Each fault gets its status, in its route's own shape, while other requests go on.

use serde_json::{Value, json};

use crate::cli::{LLAMA, Scratch, fixture, tensorweld};
use crate::support::{Answer, CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Server, body, eventually};

/// Asserts an error with this status, in the shape of the route's protocol, whose message has `cause`. Returns the
/// error object.
#[track_caller]
pub fn assert_refused(route: &str, answer: Answer, status: u16, cause: &str) -> Value {
    let got = answer.status;
    let mut json = answer.json();
    let error = json["error"].take();
    assert!(got == status && error["message"].as_str().unwrap().contains(cause), "{route}: {got} {error}");
    let is_anthropic = route.starts_with(MESSAGES);
    assert_eq!(
        (json["type"] == "error", error.get("param").is_none(), error["type"].is_string()),
        (is_anthropic, is_anthropic, true)
    );
    error
}

#[test]
fn bad_bodies_are_refused_while_a_reply_goes_on() {
    let server = Server::scripted("--max-body 6MiB");
    let mut running = server.open(CHAT, &body(CHAT, "L", json!({"draft": false})));
    let huge = json!({"enum": Vec::from_iter(0..100_000)});
    for route in ROUTES {
        let raw =
            |text: &str, status, cause| assert_refused(route, server.send("POST", route, &[], text), status, cause);
        raw("{\"a\": ", 400, "not valid JSON");
        raw("[]", 400, "must be a JSON object");
        raw(&"{\"a\":".repeat(100_000), 400, "127 levels");
        raw(&"[".repeat(5 << 20), 413, "objects and lists");
        assert_eq!(raw(&" ".repeat(20 << 20), 413, "larger than")["type"] == "request_too_large", route == MESSAGES);
        raw("{}", 400, "required");

        let with = |more, cause| assert_refused(route, server.post(route, &body(route, "H", more)), 400, cause);
        assert_eq!(
            with(json!({"temperature": -1}), "temperature")["param"].as_str(),
            (route != MESSAGES).then_some("temperature")
        );
        with(json!({"stream": "yes"}), "stream: expected true or false");
        with(json!({"logit_bias": {"99999": 1}}), "logit_bias");
        for (schema, cause) in [(&huge, "limit"), (&json!({"type": "tree"}), "tree")] {
            let format = json!({"type": "json_schema", "schema": schema});
            with(
                json!({"response_format": format, "text": {"format": format}, "output_config": {"format": format}}),
                cause,
            );
        }
        assert_refused(route, server.get(route), 405, "no route for GET");
        assert_refused(route, server.post(&format!("{route}/other"), &json!({})), 404, "no route");
    }
    assert_refused(CHAT, server.post(CHAT, &body(CHAT, "loop", json!({}))), 400, "step limit");
    assert_refused(MESSAGES, server.post(MESSAGES, &body(MESSAGES, "refuse", json!({}))), 400, "That is refused.");
    assert!(running.nth(100).unwrap()["choices"][0]["delta"]["content"].is_string());
    assert_eq!(server.engine("running"), 1);
}

#[test]
fn what_cannot_be_honoured_is_named() {
    let server = Server::scripted("");
    let [image, input_image, image_url] = ["image", "input_image", "image_url"].map(|kind| json!([{"type": kind}]));
    for (route, more, cause) in [
        (
            CHAT,
            json!({"messages": [{"role": "tool", "content": image_url}]}),
            "messages[0].content[0]: this model cannot see images",
        ),
        (
            MESSAGES,
            json!({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": image}]}]}),
            "cannot see images",
        ),
        (
            RESPONSES,
            json!({"input": [{"type": "function_call_output", "call_id": "1", "output": input_image}]}),
            "cannot see images",
        ),
        (CHAT, json!({"modalities": ["text", "audio"]}), "modalities[1]"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"n": 0}), "n: expected 1 to 128"),
        (CHAT, json!({"reasoning_effort": "huge"}), "reasoning_effort"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice"),
        (CHAT, json!({"tools": [{"function": {"name": "a b"}}]}), "tools[0].function"),
        (COMPLETIONS, json!({"prompt": [1, 99999]}), "99999"),
        (COMPLETIONS, json!({"prompt": ""}), "no tokens"),
        (COMPLETIONS, json!({"best_of": 3}), "best_of"),
        (RESPONSES, json!({"background": true}), "background"),
        (MESSAGES, json!({"max_tokens": null}), "max_tokens"),
    ] {
        assert_refused(route, server.post(route, &body(route, "H", more)), 400, cause);
    }
}

#[test]
fn a_prompt_past_the_context_gets_both_counts() {
    let server = Server::scripted("--context 100");
    assert_eq!(server.get("/v1/models?limit=1").json()["data"][0]["max_model_len"], 100);
    for route in ROUTES {
        let tokens = if route == COMPLETIONS { 200 } else { 220 };
        let cause = format!("prompt is too long: {tokens} tokens > 100 maximum");
        let error = assert_refused(route, server.post(route, &body(route, &"a".repeat(200), json!({}))), 400, &cause);
        assert_eq!(error["code"] == "context_length_exceeded", route != MESSAGES);
    }
    let enormous = body(MESSAGES, &"a".repeat(3_000_000), json!({}));
    assert_refused(MESSAGES, server.post(MESSAGES, &enormous), 400, "3000000 tokens > 100");
}

#[test]
fn a_full_queue_is_429_and_those_in_it_hear_keep_alives_of_their_protocol() {
    let server = Server::scripted("--parallel 1 --queue 4 --keep-alive 0.05");
    let running = server.open(CHAT, &body(CHAT, "L", json!({"draft": false})));
    let mut waiting = ROUTES.map(|route| server.open(route, &body(route, "R", json!({}))));
    for route in ROUTES {
        let answer = server.post(route, &body(route, "R", json!({"stream": true})));
        assert!(answer.headers.contains_key("retry-after"));
        assert_eq!(assert_refused(route, answer, 429, "queue is full")["type"], "rate_limit_error");
    }
    let [chat, completions, responses, messages] = waiting.each_mut().map(|stream| stream.nth(3).unwrap());
    assert_eq!(json!([chat["choices"][0]["delta"], completions["choices"][0]["text"]]), json!([{}, ""]));
    assert_eq!(json!([responses["type"], messages["type"]]), json!(["response.in_progress", "ping"]));
    assert_eq!(server.ask("/v1/messages/count_tokens", &body(MESSAGES, "R", json!({})))["input_tokens"], 21);

    assert_eq!(waiting[3].nth(4).unwrap()["delta"], json!({"type": "text_delta", "text": ""}));

    let [leaving, staying @ ..] = waiting;
    drop(leaving);
    eventually(|| server.engine("waiting") == 3);
    drop(running);
    assert!(staying.into_iter().all(|stream| Value::from_iter(stream).to_string().contains("sunny")));
}

#[test]
fn a_template_that_always_fails_leaves_plain_completions() {
    let scratch = Scratch::new();
    let template = scratch.file("template.jinja", "{{ raise_exception('Never.') }}");
    let server = Server::start(tensorweld("serve", fixture(LLAMA)).option("--chat-template", template));
    server.logged("Never.");
    assert_refused(CHAT, server.post(CHAT, &body(CHAT, "H", json!({}))), 400, "Never.");
    server.ask(COMPLETIONS, &json!({"prompt": "a"}));
}

#[test]
fn keys_hosts_and_origins_are_checked() {
    let server =
        Server::scripted("--api-key first --api-key second --allow-host proxy.test --allow-origin https://app.test");
    for route in ROUTES {
        for headers in [&[][..], &[("authorization", "Bearer firs")], &[("x-api-key", "")]] {
            let error = assert_refused(route, server.send("POST", route, headers, "{}"), 401, "API key");
            assert!(error["type"] == "authentication_error" || error["code"] == "invalid_api_key");
        }
    }
    let status = |method, path, headers: &[_]| server.send(method, path, headers, "").status;
    let key = ("x-api-key", "second");
    assert_eq!(
        ["/health", "/metrics", "/status", "/v1/models"].map(|path| status("GET", path, &[])),
        [200, 401, 401, 401]
    );
    assert_eq!(
        (status("HEAD", "/", &[]), status("GET", "/v1/metrics", &[("authorization", "bearer first")])),
        (200, 200)
    );
    let hosts = ["localhost:1", "[::1]:1", "PROXY.test", "other.test", "localhost.other.test"];
    assert_eq!(hosts.map(|host| status("GET", "/v1/models", &[key, ("host", host)])), [200, 200, 200, 403, 403]);
    let origins = ["http://localhost:3000", "https://app.test", "https://other.test", "null"];
    assert_eq!(origins.map(|origin| status("GET", "/v1/models", &[key, ("origin", origin)])), [200, 200, 403, 403]);
    // The chat page has the server's own origin, which a page on another port of its address has not.
    let from_page = |origin| status("GET", "/v1/models", &[key, ("host", "192.0.2.1:80"), ("origin", origin)]);
    assert_eq!(["http://192.0.2.1:80", "http://192.0.2.1:81"].map(from_page), [200, 403]);
    let preflight =
        server.send("OPTIONS", CHAT, &[("origin", origins[1]), ("access-control-request-headers", "x-api-key")], "");
    assert_eq!(
        (preflight.status, preflight.headers["access-control-allow-headers"].to_str().unwrap()),
        (204, "x-api-key")
    );
}
