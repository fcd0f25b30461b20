//! Requests with the fields of vLLM and llama.cpp are honoured or refused.

use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Server, body};

/// The answer to the cue `text`.
fn answer(server: &Server, route: &str, text: &str, more: Value) -> String {
    let pointer = match route {
        CHAT => "/choices/0/message/content",
        COMPLETIONS => "/choices/0/text",
        RESPONSES => "/output/0/content/0/text",
        _ => "/content/0/text",
    };
    server.ask(route, &body(route, text, more)).pointer(pointer).unwrap().as_str().unwrap().to_owned()
}

#[test]
fn every_spelling_of_a_format_holds_the_answer() {
    let server = Server::scripted("");
    let schema = json!({"const": 7});
    let formats = [
        json!({"json_schema": schema}),
        json!({"guided_json": schema}),
        json!({"guided_json": schema.to_string(), "json_schema": schema, "grammar": ""}),
        json!({"guided_regex": "[7]"}),
        json!({"guided_choice": ["7"]}),
        json!({"guided_grammar": "start: \"7\""}),
        json!({"grammar": "root ::= \"7\""}),
        json!({"structured_outputs": {"json": schema}}),
        json!({"structured_outputs": {"regex": "[7]"}}),
        json!({"structured_outputs": {"choice": ["7"]}}),
        json!({"structured_outputs": {"grammar": "root ::= \"7\""}}),
    ];
    for mut format in formats {
        // The script has no 7, so this is what the model takes once its own reply is refused.
        format["logit_bias"] = json!([[b'7', 10]]);
        format["temperature"] = 0.into();
        for route in ROUTES {
            assert_eq!(answer(&server, route, "R", format.clone()).trim(), "7", "{route} {format}");
        }
    }
    assert_eq!(answer(&server, CHAT, "J", json!({"structured_outputs": {"json_object": true}})), r#"{"sum": 4}"#);
}

#[test]
fn stop_tokens_and_limits_end_a_reply() {
    let server = Server::scripted("-n 40");
    for route in ROUTES {
        // The third token of the reply is the first byte of a character.
        assert_eq!(answer(&server, route, "H", json!({"stop_token_ids": [0xe7]})), "Hello, ");
        assert_eq!(answer(&server, route, "R", json!({"stop_token_ids": [257], "ignore_eos": true})), "It is sunny.");
        assert_eq!(answer(&server, route, "H", json!({"n_predict": 1})), "Hel");
        assert_eq!(answer(&server, route, "H", json!({"stop": "lo"})), "Hel");
    }
    for route in [CHAT, COMPLETIONS] {
        assert_eq!(answer(&server, route, "L", json!({"max_tokens": -1})), "la L".repeat(20));
    }
    let stopped = server.ask(MESSAGES, &body(MESSAGES, "L", json!({"stop_token_ids": [b'L']})));
    assert_eq!(json!([stopped["stop_reason"], stopped["usage"]["output_tokens"]]), json!(["end_turn", 2]));
}

#[test]
fn an_option_that_this_server_lacks_is_refused_unless_it_is_off() {
    let server = Server::scripted("");
    let off = json!({"typical_p": 1.0, "mirostat": 0, "min_tokens": 0, "bad_words": [], "skip_special_tokens": true});
    for route in ROUTES {
        assert_eq!(answer(&server, route, "R", off.clone()), "It is sunny.");
        for (more, cause) in [
            (json!({"typical_p": 0.9}), "typical_p: "),
            (json!({"mirostat": 2}), "mirostat: "),
            (json!({"min_tokens": 5}), "min_tokens: "),
            (json!({"bad_words": ["a"]}), "bad_words: "),
            (json!({"skip_special_tokens": false}), "skip_special_tokens: "),
            (json!({"stop_token_ids": [99_999]}), "stop_token_ids[0]: "),
            (json!({"structured_outputs": {"whitespace_pattern": " "}}), "structured_outputs.whitespace_pattern: "),
            (json!({"guided_regex": "a", "json_schema": {}}), "guided_regex: an answer has one format"),
            (json!({"guided_regex": "("}), "guided_regex: "),
        ] {
            let refusal = server.post(route, &body(route, "R", more));
            assert_eq!(refusal.status, 400, "{cause}");
            assert!(refusal.json()["error"]["message"].as_str().unwrap().starts_with(cause), "{cause}");
        }
    }
}
