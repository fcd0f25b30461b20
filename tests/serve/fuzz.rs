//! Mutated requests get a reply or a 4xx, and never a 5xx or a panic.
//!
//! A run is short and always the same, unless `TENSORWELD_FUZZ_SECONDS` asks for a longer one with a fresh seed.
//! `TENSORWELD_FUZZ_SEED` repeats such a run.

use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, body};
use crate::texts::full_request;

const SHORT_RUN_REQUESTS: usize = 200;

/// Requests that the server accepts, which together have nearly every field that it reads.
fn seeds(stored: &Value) -> Vec<(&'static str, Value)> {
    let options = json!({
        "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repeat_last_n": 8, "stop": ["x"],
        "presence_penalty": 1, "repeat_penalty": 1.1, "logit_bias": {"72": 1}, "stop_token_ids": [33], "stream": true,
        "thinking_budget": 2, "cache_salt": "", "cache_prompt": true, "draft": true, "ignore_eos": false, "typical_p": 1,
    });
    let with_options = |route, cue, more: Value| {
        let mut request = body(route, cue, options.clone());
        request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        (route, request)
    };
    let allowed =
        json!({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "apply_patch"}]});
    let history = json!([
        {"role": "user", "content": "T"},
        {"role": "system", "content": "a", "clear_at": "next_user_message", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": "<think>T"},
    ]);
    vec![
        (CHAT, full_request(CHAT)),
        ("/v1/chat/completions/render", full_request(CHAT)),
        (RESPONSES, full_request(RESPONSES)),
        (MESSAGES, full_request(MESSAGES)),
        ("/v1/messages/count_tokens", full_request(MESSAGES)),
        with_options(
            CHAT,
            "P",
            json!({
                "tools": [{"type": "custom", "custom": {"name": "apply_patch"}}], "tool_choice": allowed, "n": 2,
                "logprobs": true, "top_logprobs": 2, "verbosity": "low", "reasoning_effort": "high",
            }),
        ),
        with_options(CHAT, "H", json!({"structured_outputs": {"choice": ["a", "b"]}, "continue_final_message": false})),
        with_options(
            COMPLETIONS,
            "H",
            json!({"prompt": [[72], [74]], "echo": true, "logprobs": 1, "guided_regex": "a+"}),
        ),
        with_options(
            COMPLETIONS,
            "H",
            json!({"suffix": "R", "logit_bias": [[72, false]], "grammar": "root ::= \"a\""}),
        ),
        with_options(
            RESPONSES,
            "C",
            json!({
                "previous_response_id": stored["id"], "truncation": "auto", "reasoning": {"context": "current_turn"},
                "input": [{"type": "item_reference", "id": stored["output"][0]["id"]}, {"role": "user", "content": "C"}],
                "tools": [{"type": "function", "name": "weather"}], "tool_choice": "auto", "top_logprobs": 1,
            }),
        ),
        with_options(
            MESSAGES,
            "T",
            json!({
                "messages": history, "thinking": {"type": "adaptive", "display": "omitted"}, "stop_sequences": ["."],
                "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"value": 1}}]},
                "tools": [{"type": "text_editor_20250728", "name": "edit"}], "tool_choice": {"type": "auto"},
            }),
        ),
    ]
}

/// Collects the JSON pointer of every value within `value`, its own first.
fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
    found.push(path.clone());
    let escaped = |key: &str| key.replace('~', "~0").replace('/', "~1");
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                pointers(item, format!("{path}/{index}"), found);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                pointers(member, format!("{path}/{}", escaped(key)), found);
            }
        }
        _ => {}
    }
}

fn random_pointer(value: &Value, random: &mut Rng) -> String {
    let mut found = Vec::new();
    pointers(value, String::new(), &mut found);
    found.swap_remove(random.usize(..found.len()))
}

/// A value that is likely to trouble a parser, or that has a special meaning in some field.
fn odd_value(random: &mut Rng) -> Value {
    let values = json!([
        null,
        true,
        false,
        0,
        -1,
        1,
        2,
        255,
        257,
        4294967296u64,
        u64::MAX,
        i64::MIN,
        1e-40,
        0.5,
        1e39,
        -1e308,
        "",
        " ",
        [],
        {},
        [[]],
        [null],
        [""],
        "\u{0}",
        "\u{f0000}0\u{f0000}",
        "\\udb80\\udc00",
        "<|im_end|>",
        "<think>",
        "</think>",
        "é😀",
        "{",
        "{\"a\": [",
        "__",
        "user",
        "assistant",
        "system",
        "tool",
        "required",
        "none",
        "any",
        "image",
        "item_reference",
        "namespace",
        "tool_removal",
        "configuration_update",
        "between_tools",
        "json_object",
        "regex",
        "(",
        "C",
        "L",
        "P",
    ]);
    random.choice(values.as_array().unwrap()).unwrap().clone()
}

/// Replaces, removes, repeats, reorders or nests a value, or grafts in one from `donor`.
fn mutate(request: &mut Value, donor: &Value, random: &mut Rng) {
    let graft = donor.pointer(&random_pointer(donor, random)).unwrap().clone();
    let pointer = random_pointer(request, random);
    match (request.pointer_mut(&pointer).unwrap(), random.u8(..8)) {
        (Value::Array(items), 0 | 1) if !items.is_empty() => _ = items.remove(random.usize(..items.len())),
        (Value::Array(items), 2) => items.extend(items.clone()),
        (Value::Array(items), 3 | 4) => random.shuffle(items),
        (Value::Array(items), 5) => items.insert(random.usize(..=items.len()), graft),
        (Value::Object(members), 0..3) if !members.is_empty() => {
            let key = members.keys().nth(random.usize(..members.len())).unwrap().clone();
            members.remove(&key);
        }
        (Value::Object(members), 3..7) => members.extend(graft.as_object().cloned().unwrap_or_default()),
        (Value::String(text), 0) => *text = text.repeat(random.usize(..40)),
        (Value::String(text), 1 | 2) => text.push_str(odd_value(random).as_str().unwrap_or("\n")),
        (value, 3) => *value = json!([value.take()]),
        (value, 4) => *value = graft,
        (value, _) => *value = odd_value(random),
    }
}

#[test]
fn no_mutated_request_gets_a_server_error() {
    let variable = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("it is a whole number"));
    let duration = variable("TENSORWELD_FUZZ_SECONDS").map(Duration::from_secs);
    let seed = variable("TENSORWELD_FUZZ_SEED").unwrap_or_else(|| duration.map_or(1, |_| fastrand::u64(..)));
    let mut random = Rng::with_seed(seed);

    let server = Server::scripted("--context 4096 --parallel 2");
    let mut seeds = seeds(&server.ask(RESPONSES, &body(RESPONSES, "T", json!({}))));
    for (route, request) in &mut seeds {
        request["n_predict"] = 8.into();
        assert_eq!(server.post(route, request).status, 200, "{route} {request}");
    }
    let started = Instant::now();
    let mut requests = 0;
    let mut served = 0;
    while duration.map_or(requests < SHORT_RUN_REQUESTS, |duration| started.elapsed() < duration) {
        let (route, mut request) = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(1..5) {
            let (_, donor) = random.choice(&seeds).unwrap();
            mutate(&mut request, donor, &mut random);
        }
        if request.is_object() {
            // No reply may go on for long.
            request["n_predict"] = 8.into();
        }
        let mut text = request.to_string();
        if random.u8(..16) == 0 {
            let at = text.floor_char_boundary(random.usize(..text.len()));
            text.insert_str(at, random.choice(["\\ud83d", "\\", "\\u", "\"", "[", "}"]).unwrap());
        }
        let answer = server.send("POST", route, &[], &text);
        let status = answer.status;
        let reply = answer.text();
        let has_failed = status >= 500 || ["\"server_error\"", "\"api_error\""].iter().any(|kind| reply.contains(kind));
        assert!(!has_failed && !reply.is_empty(), "seed {seed}: {route} {text} got {status} {reply}");
        requests += 1;
        served += usize::from(status == 200);
    }
    println!("seed {seed}: {requests} requests, of which {served} were served");
    assert!(served > requests / 10, "the mutations leave too few requests valid");
}
