use serde_json::{Value, json};

use crate::support::{RESPONSES, Server, body, joined, tools};

fn with_tools(text: &str, mut more: Value) -> Value {
    let [weather, clock] =
        tools().map(|(name, schema)| json!({"type": "function", "name": name, "parameters": schema}));
    let files = json!({"type": "namespace", "name": "mcp__files__", "tools": [{"type": "function", "name": "list"}]});
    let patch =
        json!({"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: /.+/"}});
    more["tools"] = json!([weather, clock, files, patch, {"type": "web_search"}]);
    body(RESPONSES, text, more)
}

#[test]
fn items_stream_in_order_and_the_last_event_holds_them_all() {
    let events = Server::scripted("").stream(RESPONSES, &with_tools("C", json!({})));
    assert!(events.iter().enumerate().all(|(at, event)| event["sequence_number"] == at));
    let mut order =
        Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap().strip_prefix("response.").unwrap()));
    order.dedup();
    let item = |inner: &str| format!("output_item.added {inner} output_item.done");
    let call = item("function_call_arguments.delta function_call_arguments.done");
    let message = item("content_part.added output_text.delta output_text.done content_part.done");
    let reasoning = item("reasoning_text.delta reasoning_text.done");
    assert_eq!(order.join(" "), format!("created in_progress {reasoning} {message} {call} {call} completed"));

    let output = &events.last().unwrap()["response"]["output"];
    let done =
        events.iter().filter(|event| event["type"] == "response.output_item.done").map(|event| event["item"].clone());
    assert_eq!(*output, Value::from_iter(done));
    assert!(
        events.iter().all(|it| it["item_id"].is_null()
            || it["item_id"] == output[it["output_index"].as_u64().unwrap() as usize]["id"])
    );
    let texts = json!([
        output[0]["content"][0]["text"],
        output[1]["content"][0]["text"],
        output[2]["arguments"],
        output[3]["arguments"]
    ]);
    assert_eq!(texts, json!(["Look it up.", "On it.", r#"{"days":3,"city":"Oslo"}"#, "{}"]));
    assert_eq!(joined(&events, "/delta"), joined(texts.as_array().unwrap(), ""));
    assert_ne!(output[2]["id"], output[2]["call_id"]);
}

#[test]
fn namespaces_and_custom_tools_come_back_as_they_were_declared() {
    let server = Server::scripted("");
    let [listing, patch] = ["N", "P"].map(|cue| server.ask(RESPONSES, &with_tools(cue, json!({})))["output"][0].take());
    assert_eq!(
        json!([listing["type"], listing["namespace"], listing["name"]]),
        json!(["function_call", "mcp__files__", "list"])
    );
    assert_eq!(
        json!([patch["type"], patch["name"], patch["input"]]),
        json!(["custom_tool_call", "apply_patch", "*** a\n\"b\""])
    );

    let input = json!([
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"role": "user", "content": "Go."},
        listing,
        patch,
        {"type": "web_search_call"},
        {"type": "function_call_output", "call_id": listing["call_id"], "output": "a"},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": [{"type": "input_text", "text": "R"}]},
    ]);
    let reply = server.ask(RESPONSES, &with_tools("", json!({"instructions": "Help.", "input": input})));
    assert_eq!(reply["output"][0]["content"][0]["text"], "It is sunny.");
}

#[test]
fn a_previous_response_stands_for_its_history_and_an_unknown_one_is_an_error() {
    let server = Server::scripted("");
    let first = server.ask(RESPONSES, &with_tools("C", json!({})));
    let result = json!({"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": "R"});
    let history = [
        &[json!({"role": "user", "content": "C"})],
        &first["output"].as_array().unwrap()[..],
        std::slice::from_ref(&result),
    ]
    .concat();
    let resent = server.ask(RESPONSES, &with_tools("", json!({"input": history, "store": false})));
    let usage = server.ask(RESPONSES, &with_tools("", json!({"input": [result], "previous_response_id": first["id"]})))
        ["usage"]
        .take();
    assert_eq!(usage["input_tokens"], resent["usage"]["input_tokens"]);
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"].as_u64().unwrap() - 1);

    let refusal = server.post(RESPONSES, &body(RESPONSES, "R", json!({"previous_response_id": resent["id"]})));
    assert_eq!((refusal.status, refusal.json()["error"]["param"].take()), (400, json!("previous_response_id")));
}

#[test]
fn a_reply_that_is_cut_is_incomplete_and_a_streamed_overflow_is_an_event() {
    let server = Server::scripted("--context 64");
    let last = |text: &str, more| server.stream(RESPONSES, &body(RESPONSES, text, more)).pop().unwrap();
    // The second limit is beyond the context, and is clamped.
    for (limit, total) in [(3, 24), (1000, 64)] {
        let cut = last("L", json!({"max_output_tokens": limit}));
        let ending = json!([
            cut["type"],
            cut["response"]["incomplete_details"]["reason"],
            cut["response"]["usage"]["total_tokens"]
        ]);
        assert_eq!(ending, json!(["response.incomplete", "max_output_tokens", total]));
    }
    let failed = last(&"a".repeat(64), json!({}));
    assert_eq!(
        json!([failed["type"], failed["response"]["error"]["code"]]),
        json!(["response.failed", "context_length_exceeded"])
    );
}
