use serde_json::{Value, json};

use crate::support::{MESSAGES, Server, body, joined, tools};

const COUNT: &str = "/v1/messages/count_tokens";

fn with_tools(text: &str, mut more: Value) -> Value {
    let [weather, clock] =
        tools().map(|(name, schema)| json!({"name": name, "input_schema": schema, "defer_loading": true}));
    more["tools"] = json!([weather, clock, {"type": "web_search_20250305", "name": "web_search"}]);
    body(MESSAGES, text, more)
}

#[test]
fn blocks_stream_in_order_and_join_to_the_whole_message() {
    let (server, request) = (Server::scripted(""), with_tools("C", json!({"thinking": {"type": "adaptive"}})));
    let (whole, events) = (server.ask("/v1/messages?beta=true", &request), server.stream(MESSAGES, &request));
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
        [&event["delta"], &event["content_block"], event].iter().find_map(|it| it["type"].as_str().map(String::from))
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

    let (usage, count) =
        (&events[events.len() - 2]["usage"], server.ask(COUNT, &request)["input_tokens"].as_u64().unwrap());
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
    assert_eq!(ending(with_tools("R", json!({"tool_choice": {"type": "tool", "name": "web_search"}})))[1], "end_turn");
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
