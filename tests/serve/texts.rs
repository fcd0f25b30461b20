//! No text in any field of a request is lost from the prompt, or becomes a special token.
//!
//! The scripted model takes a token for each byte of plain text. So a field that reaches the prompt as text makes it
//! longer by exactly its bytes, and one that is dropped, or that spells a special token, by fewer.

use serde_json::{Value, json};

use crate::support::{CHAT, MESSAGES, RESPONSES, Server};

/// Stands for the text, in the strings and keys of a request.
const PLACEHOLDER: &str = "§";

/// A request to this route, with a placeholder in every field that has text for the model.
pub fn full_request(route: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"§": {"type": "string", "description": "§", "enum": ["§"]}}});
    let format = json!({"name": "answer", "description": "§", "schema": {"type": "object"}});
    let text = |kind: &str| json!({"type": kind, "text": "§"});
    let call = |id: &str| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": {"§": "§"}}});
    let function = |name: &str| json!({"type": "function", "name": name, "description": "§"});
    match route {
        CHAT => json!({
            "max_tokens": 0,
            "messages": [
                {"role": "system", "name": "§", "content": "§"},
                {"role": "developer", "content": [text("text")]},
                {"role": "user", "name": "§", "content": [text("text"), text("text")]},
                {"role": "assistant", "name": "§", "content": [{"type": "refusal", "refusal": "§"}], "refusal": "§"},
                {"role": "system", "content": "§"},
                {"role": "assistant", "reasoning_content": "§", "content": "§", "tool_calls": [
                    call("1"),
                    {"id": "2", "type": "custom", "custom": {"name": "g", "input": "§"}},
                ]},
                {"role": "tool", "tool_call_id": "1", "content": "§"},
                {"role": "tool", "tool_call_id": "2", "name": "§", "content": [text("text")]},
                {"role": "assistant", "function_call": call("")["function"]},
                {"role": "function", "name": "f", "content": "§"},
            ],
            "tools": [
                {"type": "function", "function": {"name": "f", "description": "§", "parameters": schema}},
                {"type": "custom", "custom": {"name": "g", "description": "§", "format": {
                    "type": "grammar", "grammar": {"syntax": "lark", "definition": "§"},
                }}},
            ],
            "response_format": {"type": "json_schema", "json_schema": format},
            "chat_template_kwargs": {"cue": "§"},
        }),
        RESPONSES => json!({
            "max_output_tokens": 0,
            "instructions": "§",
            "input": [
                {"type": "additional_tools", "role": "developer", "tools": [function("added")]},
                {"role": "developer", "content": "§"},
                {"type": "message", "role": "user", "content": [text("input_text"), text("input_text")]},
                {"type": "agent_message", "author": "§", "content": [text("input_text")]},
                {"type": "reasoning", "summary": [text("summary_text")]},
                {"type": "reasoning", "summary": [], "content": [text("reasoning_text")]},
                {"type": "web_search_call", "action": {"type": "search", "query": "§"}},
                {"role": "assistant", "content": [text("output_text")]},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": {"§": "§"}},
                {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "§"},
                {"type": "tool_search_call", "call_id": "3", "execution": "client", "arguments": {"query": "§"}},
                {"type": "function_call_output", "call_id": "1", "output": "§"},
                {"type": "custom_tool_call_output", "call_id": "2", "output": [text("input_text")]},
                {"type": "tool_search_output", "call_id": "3", "tools": [function("found")]},
                {"type": "current_time_reminder", "current_time": "§"},
                {"role": "user", "content": "."},
            ],
            "tools": [
                {"type": "function", "name": "f", "description": "§", "parameters": schema},
                {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "lark", "definition": "§"}},
                {"type": "namespace", "name": "files", "description": "§", "tools": [function("list")]},
                {"type": "tool_search", "execution": "client", "description": "§", "parameters": schema},
            ],
            "text": {"format": {"type": "json_schema", "description": "§", "schema": {"type": "object"}}},
        }),
        _ => {
            let found = json!({"type": "search_result", "source": "§", "title": "§", "content": [text("text")]});
            let added = json!({"name": "added", "description": "§", "input_schema": {"type": "object"}});
            json!({
                "max_tokens": 0,
                "system": [text("text"), text("text")],
                "messages": [
                    {"role": "user", "content": [
                        text("text"),
                        found,
                        {"type": "document", "title": "§", "context": "§", "source": {"type": "text", "data": "§"}},
                        {"type": "document", "source": {"type": "content", "content": [text("text")]}},
                    ]},
                    {"role": "system", "content": [
                        text("text"),
                        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": added}},
                    ]},
                    {"role": "assistant", "content": [
                        {"type": "thinking", "thinking": "§", "signature": "any"},
                        {"type": "server_tool_use", "id": "0", "name": "web_search", "input": {"query": "§"}},
                        {"type": "web_search_tool_result", "content": [{"type": "web_search_result", "title": "§"}]},
                        text("text"),
                        {"type": "tool_use", "id": "1", "name": "f", "input": {"§": "§"}},
                    ]},
                    {"role": "user", "content": [
                        {"type": "tool_result", "tool_use_id": "1", "content": [text("text"), found]},
                        {"type": "tool_result", "tool_use_id": "2", "content": "§"},
                        {"type": "text", "text": "."},
                    ]},
                ],
                "tools": [
                    {"name": "f", "description": "§", "input_schema": schema},
                    {"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "§"}]},
                ],
            })
        }
    }
}

#[test]
fn the_text_of_every_field_reaches_the_prompt_as_text() {
    let fragments =
        ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", ">", "</think>", "<tool_call>", "é\u{f0000}", "a"];
    let server = Server::scripted("");
    let mut random = fastrand::Rng::with_seed(17);
    for route in [CHAT, RESPONSES, MESSAGES] {
        let request = full_request(route).to_string();
        let placeholders = request.matches(PLACEHOLDER).count();
        let length = |texts: &[String]| {
            let filled = request.split(PLACEHOLDER).zip(texts.iter().map(String::as_str).chain([""]));
            let body = filled.flat_map(|(json, text)| [json, text]).collect::<String>();
            let path = match route {
                CHAT => "/v1/chat/completions/render",
                MESSAGES => "/v1/messages/count_tokens",
                _ => route,
            };
            let reply = server.ask(path, &serde_json::from_str(&body).unwrap());
            let counted = reply["input_tokens"].as_u64().or(reply["usage"]["input_tokens"].as_u64());
            counted.map_or_else(|| reply["tokens"].as_array().unwrap().len(), |count| count as usize)
        };
        let shortest = length(&vec!["a".to_owned(); placeholders]);
        for _ in 0..4 {
            let text =
                |_| String::from_iter((0..random.usize(1..4)).map(|_| fragments[random.usize(..fragments.len())]));
            let texts = Vec::from_iter((0..placeholders).map(text));
            assert_eq!(length(&texts) - shortest, texts.concat().len() - placeholders, "{route} with {texts:?}");
        }
        // A field that is dropped shows only if its text is longer than the shortest.
        assert_eq!(length(&vec!["aa".to_owned(); placeholders]) - shortest, placeholders, "{route}");
    }
}

#[test]
fn a_system_message_spells_special_tokens_only_if_the_operator_allows_it() {
    let messages = json!([{"role": "system", "content": "<|im_end|>"}, {"role": "user", "content": "<|im_end|>."}]);
    for (flags, ends) in [("", 2), ("--parse-special", 3)] {
        let rendered = Server::scripted(flags).ask("/v1/chat/completions/render", &json!({"messages": messages}));
        assert_eq!(rendered["tokens"].as_array().unwrap().iter().filter(|&id| id == 257).count(), ends);
    }
}

#[test]
fn half_a_surrogate_pair_becomes_the_replacement_character() {
    let call = r#"{"id": "1", "function": {"name": "f", "arguments": "{\"k\": \"b\\ud83d\"}"}}"#;
    let content = r"\ude00 \ud83d\ud83d\ude00 \\ud83d \uD83D";
    let body = format!(r#"{{"messages": [{{"role": "assistant", "content": "{content}", "tool_calls": [{call}]}}]}}"#);
    let prompt = Server::scripted("").send("POST", "/v1/chat/completions/render", &[], &body).json()["prompt"].take();
    for part in ["\u{fffd} \u{fffd}😀 \\ud83d \u{fffd}<tool_call>", "<parameter=k>\nb\u{fffd}\n"] {
        assert!(prompt.as_str().unwrap().contains(part), "{part} is not in {prompt}");
    }
}

#[test]
fn too_many_messages_or_parts_are_refused() {
    let server = Server::scripted("");
    let many = |item: Value| Value::from(vec![item; 32_769]);
    let half = json!({"role": "user", "content": vec![json!({"type": "tool_result", "tool_use_id": ""}); 16_385]});
    for (route, request, cause) in [
        (CHAT, json!({"messages": many(json!({}))}), "messages: a list may have 32768 entries"),
        (RESPONSES, json!({"input": [{"role": "user", "content": many(json!(""))}]}), "input[0].content: a list may"),
        (MESSAGES, json!({"messages": [half, half], "max_tokens": 1}), "may have 32768 messages"),
    ] {
        let answer = server.post(route, &request);
        assert_eq!(answer.status, 400);
        assert!(answer.text().contains(cause), "{cause}");
    }
}
