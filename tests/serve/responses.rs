//! OpenAI's `/v1/responses`.
use serde_json::{Value, json};

use crate::support::{RESPONSES, Server, body, joined, tools};

/// A request for the reply to this cue, which offers the script's tools, a namespace, a custom tool and a hosted one.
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
    let reasoning = item("content_part.added reasoning_text.delta reasoning_text.done content_part.done");
    assert_eq!(order.join(" "), format!("created in_progress {reasoning} {message} {call} {call} completed"));

    let output = &events.last().unwrap()["response"]["output"];
    let done =
        events.iter().filter(|event| event["type"] == "response.output_item.done").map(|event| event["item"].clone());
    assert_eq!(*output, Value::from_iter(done));
    for event in events.iter().filter(|event| !event["item_id"].is_null()) {
        let index = event["output_index"].as_u64().unwrap() as usize;
        assert_eq!(event["item_id"], output[index]["id"]);
    }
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
    let continued = with_tools("", json!({"input": [result], "previous_response_id": first["id"]}));
    let usage = server.ask(RESPONSES, &continued)["usage"].take();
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

#[test]
fn a_stored_response_and_its_items_belong_to_their_key_and_salt() {
    let server = Server::scripted("--api-key own --api-key other");
    let send = |key, method, path: &str, body: Value| {
        let answer = server.send(method, path, &[("x-api-key", key)], &body.to_string());
        (answer.status, answer.json())
    };
    let (_, first) = send("own", "POST", RESPONSES, body(RESPONSES, "T", json!({})));
    let path = format!("{RESPONSES}/{}", first["id"].as_str().unwrap());
    let after = |[reasoning, message]: [Value; 2]| json!({"input": [{"role": "user", "content": "T"}, reasoning, message, {"role": "user", "content": "R"}]});
    let output = &first["output"];
    let referring = after([json!({"type": "item_reference", "id": output[0]["id"]}), json!({"id": output[1]["id"]})]);
    let continuing = json!({"input": "R", "previous_response_id": first["id"]});

    for request in [&referring, &continuing] {
        assert_eq!(send("other", "POST", RESPONSES, request.clone()).0, 400);
        let mut salted = request.clone();
        salted["cache_salt"] = "salt".into();
        assert_eq!(send("own", "POST", RESPONSES, salted).0, 400);
    }
    assert_eq!(["GET", "DELETE"].map(|method| send("other", method, &path, Value::Null).0), [404, 404]);

    let lengths = [referring, continuing.clone(), after([output[0].clone(), output[1].clone()])]
        .map(|request| send("own", "POST", RESPONSES, request).1["usage"]["input_tokens"].as_u64().unwrap());
    assert_eq!(lengths, [lengths[2]; 3]);
    assert_eq!(send("own", "GET", &path, Value::Null), (200, first.clone()));
    assert_eq!(send("own", "DELETE", &path, Value::Null).1["deleted"], true);
    assert_eq!((send("own", "GET", &path, Value::Null).0, send("own", "POST", RESPONSES, continuing).0), (404, 400));
}

#[test]
fn references_cannot_stand_for_more_than_the_store_holds() {
    let server = Server::scripted("");
    let padded = json!({"id": "large", "role": "user", "content": "R", "padding": "a".repeat(1 << 20)});
    server.ask(RESPONSES, &json!({"input": [padded]}));
    let refusal = server.post(RESPONSES, &json!({"input": vec![json!({"id": "large"}); 1000]})).json();
    assert_eq!(refusal["error"]["message"], "input[63]: the stored items of a conversation may take 64 MiB");
}

#[test]
fn tools_that_items_bring_can_be_called_and_so_can_a_clients_search_for_them() {
    let server = Server::scripted("");
    let files = json!({"type": "namespace", "name": "mcp__files__", "tools": [{"type": "function", "name": "list"}]});
    let asking = json!({"role": "user", "content": "N"});
    for kind in ["additional_tools", "tool_search_output"] {
        let reply = server.ask(RESPONSES, &json!({"input": [{"type": kind, "tools": [files]}, asking]}));
        assert_eq!(
            json!([reply["output"][0]["namespace"], reply["output"][0]["name"]]),
            json!(["mcp__files__", "list"])
        );
    }
    let parameters = json!({"type": "object", "properties": {"query": {"const": "files"}}, "required": ["query"], "additionalProperties": false});
    let search = json!({"type": "tool_search", "execution": "client", "parameters": parameters});
    let forced =
        json!({"tools": [search], "tool_choice": "required", "parallel_tool_calls": false, "thinking_budget": 0});
    let call = server.ask(RESPONSES, &body(RESPONSES, "H", forced))["output"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(
        json!([call["type"], call["execution"], call["arguments"]]),
        json!(["tool_search_call", "client", {"query": "files"}])
    );
}

#[test]
fn truncation_drops_the_oldest_messages_only_when_they_do_not_fit() {
    let server = Server::scripted("--context 200");
    let input = Value::from_iter((0..8).map(|_| json!({"role": "user", "content": "0123456789aR"})));
    let request = |input: &Value, truncation| json!({"instructions": "Hi", "input": input, "truncation": truncation});
    let length = |request| server.ask(RESPONSES, &request)["usage"]["input_tokens"].take();
    // The instructions take 12 tokens, each message 20, and the reply's header 12.
    assert_eq!(length(request(&input, "auto")), 12 + 8 * 20 + 12);
    let longer = Value::from([input.as_array().unwrap().clone(), vec![input[0].clone()]].concat());
    assert_eq!(length(request(&longer, "auto")), 12 + 6 * 20 + 12);
    assert_eq!(
        server.post(RESPONSES, &request(&longer, "disabled")).json()["error"]["code"],
        "context_length_exceeded"
    );
}
