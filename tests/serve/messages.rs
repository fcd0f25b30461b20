//! Anthropic's `/v1/messages`.
use serde_json::{Value, json};

use crate::cli::{Scratch, tensorweld};
use crate::script;
use crate::support::{MESSAGES, Server, body, joined, tools};

const COUNT: &str = "/v1/messages/count_tokens";

/// A request for the reply to this cue, which offers the script's tools and one hosted tool.
fn with_tools(text: &str, mut more: Value) -> Value {
    let [weather, clock] =
        tools().map(|(name, schema)| json!({"name": name, "input_schema": schema, "defer_loading": true}));
    more["tools"] = json!([weather, clock, {"type": "web_search_20250305", "name": "web_search"}]);
    body(MESSAGES, text, more)
}

#[test]
fn blocks_stream_in_order_and_join_to_the_whole_message() {
    let server = Server::scripted("");
    let request = with_tools("C", json!({"thinking": {"type": "adaptive"}}));
    let whole = server.ask("/v1/messages?beta=true", &request);
    let events = server.stream(MESSAGES, &request);
    let blocks = &whole["content"];
    assert_eq!(
        json!([blocks[0]["thinking"], blocks[1]["text"], whole["stop_reason"]]),
        json!(["Look it up.", "On it.", "tool_use"])
    );
    assert_eq!(
        json!([blocks[2]["name"], blocks[2]["input"], blocks[3]["input"]]),
        json!(["weather", {"days": 3, "city": "Oslo"}, {}])
    );

    let kind = |event: &Value| {
        [&event["delta"], &event["content_block"], event]
            .iter()
            .find_map(|object| object["type"].as_str().map(String::from))
    };
    let mut order = Vec::from_iter(events.iter().map(|event| {
        format!("{}{}", kind(event).unwrap(), event.get("index").map_or(String::new(), Value::to_string))
    }));
    order.dedup();
    assert_eq!(
        order.join(" "),
        "message_start thinking0 thinking_delta0 signature_delta0 content_block_stop0 text1 text_delta1 content_block_stop1 \
         tool_use2 input_json_delta2 content_block_stop2 tool_use3 input_json_delta3 content_block_stop3 message_delta message_stop"
    );
    let deltas = ["thinking", "text", "partial_json"].map(|key| joined(&events, &format!("/delta/{key}")));
    assert_eq!(deltas, ["Look it up.", "On it.", r#"{"days":3,"city":"Oslo"}{}"#]);

    let usage = &events[events.len() - 2]["usage"];
    let count = server.ask(COUNT, &request)["input_tokens"].as_u64().unwrap();
    assert_eq!(
        json!([usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]]),
        json!([1, count - 1, 7])
    );
    assert_eq!(events[0]["message"]["usage"]["input_tokens"], count);
}

#[test]
fn a_changing_billing_header_and_later_system_messages_keep_the_prefix() {
    let server = Server::scripted("");
    let turn = |stamp: &str, messages: &[Value]| {
        let header = json!({"type": "text", "text": format!("x-anthropic-billing-header: cch={stamp};")});
        let system = json!([header, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]);
        server.ask(MESSAGES, &with_tools("", json!({"system": system, "messages": messages})))
    };
    let mut messages =
        vec![json!({"role": "user", "content": "Weather?"}), json!({"role": "system", "content": "Note C"})];
    let first = turn("a", &messages);
    let results = [2, 3].map(|at| json!({"type": "tool_result", "tool_use_id": first["content"][at]["id"], "content": [{"type": "text", "text": "ok"}]}));
    messages.push(json!({"role": "assistant", "content": first["content"]}));
    messages.push(json!({"role": "user", "content": [results[0], results[1], {"type": "text", "text": "R"}]}));
    let second = turn("b", &messages);
    assert_eq!(json!([second["content"][0]["text"], second["stop_reason"]]), json!(["It is sunny.", "end_turn"]));
    assert_eq!(second["usage"]["cache_read_input_tokens"], first["usage"]["input_tokens"].as_u64().unwrap() - 1);
}

#[test]
fn stop_reasons_prefixes_choices_and_formats_are_honoured() {
    let server = Server::scripted("");
    let ending = |request: Value| {
        let reply = server.ask(MESSAGES, &request);
        let last = reply["content"].as_array().unwrap().last().unwrap();
        json!([last.get("text").unwrap_or(&last["name"]), reply["stop_reason"], reply["stop_sequence"]])
    };
    assert_eq!(
        ending(body(MESSAGES, "H", json!({"stop_sequences": ["x", ", 盆"]}))),
        json!(["Hello", "stop_sequence", ", 盆"])
    );
    assert_eq!(ending(with_tools("C", json!({"max_tokens": 4}))), json!(["weather", "max_tokens", null]));
    let messages = json!([{"role": "user", "content": "H"}, {"role": "assistant", "content": "So: R"}]);
    assert_eq!(ending(body(MESSAGES, "", json!({"messages": messages})))[0], "It is sunny.");
    assert_eq!(
        ending(with_tools("H", json!({"tool_choice": {"type": "tool", "name": "clock"}, "thinking_budget": 0}))),
        json!(["clock", "tool_use", null])
    );
    assert_eq!(
        ending(with_tools("C", json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}})))[0],
        "weather"
    );
    let format = json!({"format": {"type": "json_schema", "schema": {"const": 7}}});
    assert_eq!(
        ending(body(MESSAGES, "J", json!({"output_config": format, "thinking_budget": 0})))[0].as_str().unwrap().trim(),
        "7"
    );
    let budgeted =
        server.ask(MESSAGES, &body(MESSAGES, "T", json!({"thinking": {"type": "enabled", "budget_tokens": 2}})));
    assert_eq!(budgeted["content"][0]["thinking"], "Let me");
}

#[test]
fn only_thinking_turns_reasoning_on_and_an_effort_says_how_much() {
    let scratch = Scratch::new();
    let source =
        "{{ 'T' if enable_thinking else 'no' }}{{ reasoning_effort }}{{ messages|map(attribute='content')|join }}";
    let model = scratch.file("script.gguf", script::model().set("tokenizer.chat_template", source).to_bytes());
    let server = Server::start(tensorweld("serve", model));
    let calling = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]});
    let result = json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]});
    let setting = json!({"role": "system", "output_config": {"effort": "medium"}});
    let low = json!({"effort": "low"});
    let length = |more: Value| server.ask(COUNT, &body(MESSAGES, "", more))["input_tokens"].as_u64().unwrap() as usize;
    for (more, prompt) in [
        (json!({"output_config": low}), "no"),
        (json!({"output_config": low, "thinking": {"type": "adaptive"}}), "Tlow"),
        (json!({"output_config": low, "thinking": {"type": "between_tools"}}), "no"),
        (json!({"thinking": {"type": "adaptive"}}), "T"),
        (json!({"thinking": {"type": "adaptive"}, "messages": [{"role": "user", "content": ""}, setting]}), "Tmedium"),
    ] {
        assert_eq!(length(more.clone()), prompt.len(), "{more}");
    }
    let after_result = |kind| length(json!({"messages": [calling, result], "thinking": {"type": kind}}));
    assert_eq!(after_result("between_tools"), after_result("adaptive"));
    assert_ne!(after_result("between_tools"), after_result("disabled"));
}

#[test]
fn omitted_thinking_is_not_shown_but_comes_back_in_its_signature() {
    let server = Server::scripted("");
    let request = |display| body(MESSAGES, "T", json!({"thinking": {"type": "adaptive", "display": display}}));
    let [shown, omitted] =
        ["summarized", "omitted"].map(|display| server.ask(MESSAGES, &request(display))["content"].take());
    assert_eq!(json!([shown[0]["thinking"], omitted[0]["thinking"]]), json!(["Let me see now.", ""]));
    let events = server.stream(MESSAGES, &request("omitted"));
    assert_eq!(joined(&events, "/delta/thinking") + &joined(&events, "/delta/signature"), omitted[0]["signature"]);

    let length = |content: &Value, keep: Value| {
        let turn = [json!({"role": "assistant", "content": content}), json!({"role": "user", "content": "R"})];
        let management = json!({"edits": [{"type": "clear_thinking_20251015", "keep": keep}]});
        let request =
            json!({"messages": [turn[1], turn[0], turn[1], turn[0], turn[1]], "context_management": management});
        server.ask(COUNT, &request)["input_tokens"].as_u64().unwrap() as usize
    };
    assert_eq!(length(&omitted, json!("all")), length(&shown, json!("all")));
    let cleared = length(&shown, json!("all")) - length(&shown, json!({"type": "thinking_turns", "value": 1}));
    assert_eq!(cleared, "<think>Let me see now.</think>".len());
}

#[test]
fn no_tokens_fill_the_cache_and_a_full_context_has_its_own_stop_reason() {
    let server = Server::scripted("--context 64");
    let warming = server.ask(MESSAGES, &body(MESSAGES, "L", json!({"max_tokens": 0})));
    assert_eq!(json!([warming["content"], warming["stop_reason"]]), json!([[], "max_tokens"]));
    let full = server.ask(MESSAGES, &body(MESSAGES, "L", json!({})));
    assert_eq!(
        json!([full["stop_reason"], full["usage"]["input_tokens"]]),
        json!(["model_context_window_exceeded", 1])
    );
}

#[test]
fn a_tool_that_anthropic_defines_is_called_as_any_other_until_it_is_removed() {
    let server = Server::scripted("");
    let forced = json!({"type": "tool", "name": "bash"});
    let mut request = json!({"tools": [{"type": "bash_20250124", "name": "bash"}], "tool_choice": forced, "thinking_budget": 0, "temperature": 0});
    let reply = server.ask(MESSAGES, &body(MESSAGES, "H", request.clone()));
    assert_eq!(
        json!([reply["content"].as_array().unwrap().last().unwrap()["name"], reply["stop_reason"]]),
        json!(["bash", "tool_use"])
    );
    let removal = json!({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "bash"}});
    request["messages"] = json!([{"role": "user", "content": "H"}, {"role": "system", "content": [removal]}]);
    assert!(server.post(MESSAGES, &body(MESSAGES, "", request)).text().contains("is named bash"));
}

#[test]
fn a_thread_and_a_forced_server_tool_are_refused() {
    let server = Server::scripted("");
    for (more, cause) in [
        (json!({"thread": {"type": "create"}}), "capability_rejected: beta_header:message-threads-2026-08-12"),
        (json!({"tool_choice": {"type": "tool", "name": "web_search"}}), "tool_choice: no tool that this server can"),
    ] {
        let answer = server.post(MESSAGES, &with_tools("R", more));
        assert_eq!(answer.status, 400);
        assert!(answer.text().contains(cause), "{cause}");
    }
}
