//! `/tokenize`, `/detokenize`, `/infill`, and the paths without `/v1`.

use serde_json::{Value, json};

use crate::cli::{LLAMA, PROMPT, Scratch, fixture, fixture_tokens, tensorweld};
use crate::script;
use crate::support::*;

#[track_caller]
fn refused_field(server: &Server, path: &str, body: Value) -> Value {
    let answer = server.post(path, &body);
    assert_eq!(answer.status, 400);
    answer.json()["error"]["param"].take()
}

#[test]
fn a_text_has_the_tokens_of_transformers_and_comes_back_from_them() {
    let server = Server::start(tensorweld("serve", fixture(LLAMA)));
    let reply = server.ask("/tokenize", &json!({"content": PROMPT}));
    let tokens = &fixture_tokens(LLAMA)[..reply["count"].as_u64().unwrap() as usize];
    assert_eq!(reply["tokens"], json!(tokens));
    assert_eq!(server.ask("/detokenize", &json!({"tokens": tokens})), json!({"content": PROMPT, "prompt": PROMPT}));

    assert_eq!(refused_field(&server, "/tokenize", json!({})), "content");
    assert_eq!(refused_field(&server, "/tokenize", json!({"content": "a", "parse_special": false})), "parse_special");
    for tokens in [json!([1 << 30]), json!([-1]), json!("a")] {
        assert_eq!(refused_field(&server, "/detokenize", json!({"tokens": tokens})), "tokens");
    }
    assert_eq!(refused_field(&server, "/infill", json!({"input_prefix": "a", "input_suffix": "b"})), "input_suffix");
}

#[test]
fn bos_and_the_spelling_of_tokens_follow_the_server_that_a_request_was_written_for() {
    let scratch = Scratch::new();
    let model = script::model()
        .set("tokenizer.ggml.bos_token_id", 256u32)
        .set("tokenizer.ggml.add_bos_token", true)
        .set("tokenizer.ggml.add_space_prefix", true);
    let server = Server::start(tensorweld("serve", scratch.file("m.gguf", model.to_bytes())).flags("--context 512"));
    let tokens = |body: Value| server.ask("/tokenize", &body)["tokens"].take();
    // The space follows the special tokens.
    assert_eq!(tokens(json!({"content": "a"})), json!([261, 97]));
    assert_eq!(tokens(json!({"content": "a", "add_special": true})), json!([256, 261, 97]));
    assert_eq!(tokens(json!({"prompt": "a", "add_special_tokens": false})), json!([261, 97]));
    assert_eq!(
        server.ask("/tokenize", &json!({"prompt": "a", "return_token_strs": true})),
        json!({"tokens": [256, 261, 97], "count": 3, "max_model_len": 512, "token_strs": ["<|im_start|>", " ", "a"]})
    );
    assert_eq!(
        tokens(json!({"content": "é", "with_pieces": true})),
        json!([{"id": 261, "piece": " "}, {"id": 0xc3, "piece": [0xc3]}, {"id": 0xa9, "piece": [0xa9]}])
    );
    assert_eq!(server.ask("/detokenize", &json!({"tokens": [261, 97, 261]}))["content"], "a ");

    let chat = body(CHAT, "R", json!({}));
    assert_eq!(server.ask("/tokenize", &chat)["count"], server.ask(CHAT, &chat)["usage"]["prompt_tokens"]);
    assert_eq!(server.get("/tokenizer_info").json(), json!({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}));
}

#[test]
fn a_text_is_not_tokenised_past_the_memory_of_requests() {
    let server = Server::scripted("--request-memory 1MiB");
    assert_eq!(server.post("/tokenize", &json!({"content": "a".repeat(10_000)})).status, 413);
}

#[test]
fn infill_fills_the_gap_as_a_completion_with_a_suffix_does() {
    let scratch = Scratch::new();
    let server = Server::start(tensorweld("serve", scratch.file("m.gguf", script::saying("x + y").to_bytes())));
    let request = json!({"input_prefix": "ab", "prompt": "c", "input_suffix": "d", "input_extra": [{"text": "e"}]});
    let reply = server.ask("/infill", &request);
    let summary = |reply: &Value| json!([reply["stop"], reply["stop_type"], reply["tokens_evaluated"]]);
    assert_eq!((&reply["content"], summary(&reply)), (&json!("x + y"), json!([true, "eos", 10])));
    assert_eq!(reply["timings"]["predicted_n"], 2);

    let events = server.stream("/infill", &request);
    assert_eq!((joined(&events, "/content"), summary(events.last().unwrap())), ("x + y".into(), summary(&reply)));
    let ending = |more: Value| {
        let mut request = request.clone();
        request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let reply = server.ask("/infill", &request);
        json!([reply["content"], reply["stop_type"], reply["stopping_word"]])
    };
    assert_eq!(ending(json!({"stop": ["+"]})), json!(["x ", "word", "+"]));
    assert_eq!(ending(json!({"n_predict": 1})), json!(["x + y", "limit", ""]));
    assert_eq!(refused_field(&server, "/infill", json!({"input_suffix": ""})), "input_prefix");
}

#[test]
fn infill_names_other_files_to_a_model_that_knows_repositories() {
    let scratch = Scratch::new();
    let model = scratch.file("m.gguf", script::with_special("<|file_sep|>").to_bytes());
    let server = Server::start(tensorweld("serve", model).flags("-n 1"));
    let text = "a".repeat(600);
    let request =
        json!({"input_prefix": "b", "input_suffix": "c", "input_extra": [{"filename": "f.rs", "text": text}]});
    let prompt = format!("<|file_sep|>f.rs\n{text}<|file_sep|>\n<|fim_prefix|>b<|fim_suffix|>c<|fim_middle|>");
    let count = server.ask(COMPLETIONS, &json!({"prompt": prompt}))["usage"]["prompt_tokens"].take();
    let reply = server.ask("/infill", &request);
    assert_eq!(reply["tokens_evaluated"], count);
    assert!(reply["tokens_cached"].as_u64() >= Some(512), "{reply}");
}

#[test]
fn paths_work_without_v1_and_the_log_names_an_unknown_one() {
    let server = Server::scripted("");
    for route in ROUTES {
        assert!(server.ask(&route[3..], &body(route, "R", json!({}))).to_string().contains("It is sunny."));
    }
    let id = server.ask("/responses", &json!({"input": "R"}))["id"].take();
    assert_eq!(server.get(&format!("/responses/{}", id.as_str().unwrap())).json()["id"], id);
    assert_eq!(server.get("/models").json()["data"][0]["id"], "script");
    assert_eq!(server.post("/messages", &json!({})).json()["type"], "error");

    assert_eq!(server.post("/api/chat?key=secret", &json!({})).status, 404);
    assert!(!server.logged("POST /api/chat 404").contains("secret"));
    assert_eq!(server.get(&format!("/{}", "a".repeat(500))).status, 404);
    server.logged(&format!("GET /{} 404", "a".repeat(99)));
    assert!(!server.get("/metrics").text().contains("/api/chat"));
}
