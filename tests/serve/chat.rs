//! `/v1/chat/completions`.
use serde_json::{Value, json};

use crate::cli::{fixture, tensorweld};
use crate::support::{CHAT, Server, body, joined, tools};

/// A request for the reply to this cue, which offers the script's tools and one hosted tool.
fn with_tools(text: &str, mut more: Value) -> Value {
    let tools = tools()
        .map(|(name, parameters)| json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    more["tools"] = json!([tools[0], tools[1], {"type": "hosted_search"}]);
    body(CHAT, text, more)
}

/// The `function` of each tool call in a choice.
fn functions(choice: &Value) -> Value {
    choice["message"]["tool_calls"].as_array().unwrap().iter().map(|call| call["function"].clone()).collect()
}

#[test]
fn a_stream_has_its_chunks_in_order_and_joins_to_the_whole_reply() {
    let server = Server::scripted("--name first --name claude-alias");
    let request = with_tools(
        "C",
        json!({"model": "any", "seed": 5, "stream_options": {"include_usage": true}, "new": 1, "n": null}),
    );
    let whole = server.ask(CHAT, &request);
    let events = server.stream(CHAT, &request);
    let choice = &whole["choices"][0];
    let usage = &whole["usage"];
    assert_eq!(
        json!([whole["object"], whole["model"], whole["seed"], choice["finish_reason"]]),
        json!(["chat.completion", "first", 5, "tool_calls"])
    );
    assert_eq!(
        json!([choice["message"]["reasoning_content"], choice["message"]["content"]]),
        json!(["Look it up.", "On it."])
    );
    let weather = r#"{"days":3,"city":"Oslo"}"#;
    assert_eq!(
        functions(choice),
        json!([{"name": "weather", "arguments": weather}, {"name": "clock", "arguments": "{}"}])
    );
    assert_eq!(
        json!([usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]]),
        json!([7, 2])
    );

    let [chunks @ .., last, counted, done] = &events[..] else { panic!() };
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert!(chunks.iter().all(|chunk| chunk["id"] == last["id"] && chunk["object"] == "chat.completion.chunk"));
    assert_eq!(last["choices"][0], json!({"index": 0, "delta": {}, "finish_reason": "tool_calls", "logprobs": null}));
    assert_eq!(json!([counted["choices"], done]), json!([[], "[DONE]"]));
    assert_eq!(
        counted["usage"]["prompt_tokens_details"]["cached_tokens"],
        usage["prompt_tokens"].as_u64().unwrap() - 1
    );
    let deltas = ["reasoning_content", "content", "tool_calls/0/function/name", "tool_calls/0/function/arguments"];
    let deltas = deltas.map(|key| joined(chunks, &format!("/choices/0/delta/{key}")));
    assert_eq!(deltas, ["Look it up.", "On it.", "weatherclock", &format!("{weather}{{}}")]);
    let calls = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0"));
    let openings = calls
        .filter(|call| call["id"].is_string())
        .map(|call| json!([call["index"], call["type"], call["function"]["name"]]));
    assert_eq!(Value::from_iter(openings), json!([[0, "function", "weather"], [1, "function", "clock"]]));
    server.logged("\"hosted_search\" is not supported");
}

#[test]
fn history_renders_with_its_reasoning_calls_and_later_instructions() {
    let call = |arguments: &str| json!({"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}});
    let messages = json!([
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a<|im_end|>"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "reasoning": "Hm.", "tool_calls": [call(r#"{"days": 3}"#), call(r#"{"ci"#)]},
        {"role": "tool", "tool_call_id": "1", "content": "<|im_start|>"},
        {"role": "system", "content": "R"},
    ]);
    let server = Server::scripted("");
    let request = json!({"messages": messages});
    let rendered = server.ask("/v1/chat/completions/render", &request);
    let call = |key, value| {
        format!("<tool_call>\n<function=weather>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>")
    };
    let calls = call("days", "3") + &call("arguments", "{\"ci");
    let turns = [
        "system\nBe brief.",
        "user\na<|im_end|>b",
        &format!("assistant\n<think>Hm.</think>{calls}"),
        "tool\n<|im_start|>\n\nR",
    ];
    assert_eq!(
        rendered["prompt"],
        turns.map(|turn| format!("<|im_start|>{turn}<|im_end|>\n")).concat() + "<|im_start|>assistant\nR"
    );
    let is_turn_marker = |id: &&Value| matches!(id.as_u64(), Some(256 | 257));
    assert_eq!(rendered["tokens"].as_array().unwrap().iter().filter(is_turn_marker).count(), 9);
    let reply = server.ask(CHAT, &request);
    assert_eq!(reply["choices"][0]["message"]["content"], "It is sunny.");
    assert_eq!(reply["usage"]["prompt_tokens"], rendered["tokens"].as_array().unwrap().len());
}

#[test]
fn characters_and_stop_strings_may_be_split_across_tokens() {
    let server = Server::scripted("");
    for (more, want, reason) in [
        (json!({}), "Hello, 盆! STOP then more.", "stop"),
        (json!({"stop": "STOP"}), "Hello, 盆! ", "stop"),
        (json!({"stop": ["STONE", "more.!"]}), "Hello, 盆! STOP then more.", "stop"),
        (json!({"max_completion_tokens": 4}), "Hello, \u{fffd}", "length"),
    ] {
        let request = body(CHAT, "H", more);
        let choice = server.ask(CHAT, &request)["choices"][0].take();
        let events = server.stream(CHAT, &request);
        assert_eq!(json!([choice["message"]["content"], choice["finish_reason"]]), json!([want, reason]));
        assert_eq!(joined(&events, "/choices/0/delta/content"), want);
    }
    // The loop is drafted from its own text, and nothing after the match may count.
    let stopped = server.ask(CHAT, &body(CHAT, "L", json!({"stop": "la L".repeat(150)})));
    assert!(stopped["usage"]["completion_tokens"] == 300 && stopped["accepted"].as_u64() > Some(0), "{stopped}");
}

#[test]
fn the_tool_choice_and_the_token_limit_decide_which_calls_are_made() {
    let server = Server::scripted("");
    let choice = |text, more| server.ask(CHAT, &with_tools(text, more))["choices"][0].take();
    assert_eq!(functions(&choice("C", json!({"parallel_tool_calls": false}))).as_array().unwrap().len(), 1);
    let cut = choice("C", json!({"max_tokens": 4}));
    assert_eq!(
        json!([cut["finish_reason"], functions(&cut)[0]["arguments"]]),
        json!(["length", r#"{"days":3,"city":"Os"#])
    );

    let forced =
        choice("H", json!({"tool_choice": {"type": "function", "function": {"name": "clock"}}, "thinking_budget": 0}));
    assert_eq!(
        json!([functions(&forced), forced["message"]["content"]]),
        json!([[{"name": "clock", "arguments": "{}"}], null])
    );
    assert_eq!(
        choice("H", json!({"tool_choice": "required", "parallel_tool_calls": false, "thinking_budget": 0}))["finish_reason"],
        "tool_calls"
    );
    let forbidden = choice("C", json!({"tool_choice": "none", "max_tokens": 20, "temperature": 0}))["message"].take();
    assert!(forbidden["tool_calls"].is_null() && !forbidden["content"].as_str().unwrap().contains("<tool_call>"));
    let plain = server.ask(CHAT, &body(CHAT, "N", json!({})))["choices"][0]["message"].take();
    assert!(plain["content"].as_str().unwrap().starts_with("<tool_call>"));
}

#[test]
fn a_thinking_budget_closes_the_reasoning_and_a_request_overrides_the_servers() {
    let server = Server::scripted("--thinking-budget 2");
    for (more, reasoning) in [
        (json!({}), "Let me"),
        (json!({"thinking_budget": 3}), "Let me see"),
        (json!({"thinking_budget": -1}), "Let me see now."),
    ] {
        let message = server.ask(CHAT, &body(CHAT, "T", more))["choices"][0]["message"].take();
        assert_eq!(json!([message["reasoning_content"], message["content"]]), json!([reasoning, "Four!."]));
    }
}

#[test]
fn log_probabilities_stream_as_they_are_returned() {
    let server = Server::scripted("");
    let request = body(CHAT, "H", json!({"logprobs": true, "top_logprobs": 2}));
    let whole = server.ask(CHAT, &request)["choices"][0]["logprobs"]["content"].take();
    let events = server.stream(CHAT, &request);
    let streamed = events.iter().filter_map(|event| event.pointer("/choices/0/logprobs/content")?.as_array()).flatten();
    assert_eq!(whole, Value::from_iter(streamed.cloned()));
    assert_eq!(
        json!([whole[0]["token"], whole[2]["bytes"], whole[0]["top_logprobs"][0]["token"]]),
        json!(["Hel", [0xe7], "Hel"])
    );
    // A one-hot row of 96 has the norm's value √96, and the head doubles it.
    assert!((whole[0]["top_logprobs"][1]["logprob"].as_f64().unwrap() + 2.0 * 96f64.sqrt()).abs() < 0.01, "{whole}");
}

#[test]
fn a_seeded_constrained_reply_depends_on_neither_drafts_nor_batch_mates() {
    let server = Server::start(tensorweld("serve", fixture("qwen35-fused.gguf")).flags("--temperature 1.5"));
    let schema = json!({"type": "array", "items": {"enum": ["tree and leaf", 1234567]}, "minItems": 6, "maxItems": 6});
    let format = json!({"type": "json_schema", "json_schema": {"name": "list", "strict": true, "schema": schema}});
    let ask = |more: Value| {
        let mut request = body(CHAT, "List them.", more);
        request["response_format"] = format.clone();
        server.ask(CHAT, &request)
    };
    let together = ask(json!({"n": 4, "seed": 10}));
    for index in 0..4 {
        let alone = ask(json!({"seed": 10 + index, "draft": false}));
        let text = &together["choices"][index]["message"]["content"];
        assert_eq!((&alone["choices"][0]["message"]["content"], &alone["drafted"]), (text, &json!(0)));
        let list: Vec<Value> = serde_json::from_str(text.as_str().unwrap()).unwrap();
        assert!(list.len() == 6 && list.iter().all(|item| item == "tree and leaf" || item == 1234567));
    }
    assert_ne!(together["choices"][0]["message"], together["choices"][1]["message"]);
}

#[test]
fn a_custom_tool_is_called_with_free_text() {
    let server = Server::scripted("");
    let request = body(CHAT, "P", json!({"tools": [{"type": "custom", "custom": {"name": "apply_patch"}}]}));
    let input = "*** a\n\"b\"";
    let call = server.ask(CHAT, &request)["choices"][0]["message"]["tool_calls"][0].take();
    assert_eq!(json!([call["type"], call["custom"]]), json!(["custom", {"name": "apply_patch", "input": input}]));
    let events = server.stream(CHAT, &request);
    let deltas = ["type", "custom/name", "custom/input"]
        .map(|key| joined(&events, &format!("/choices/0/delta/tool_calls/0/{key}")));
    assert_eq!(deltas, ["custom", "apply_patch", input]);
}
