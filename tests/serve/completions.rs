//! `/v1/completions`.
use serde_json::{Value, json};

use crate::cli::{LLAMA, fixture, fixture_logits, fixture_tokens, tensorweld};
use crate::support::{COMPLETIONS, Server, joined};

#[test]
fn prompts_may_be_text_or_ids_and_nothing_in_the_reply_is_parsed() {
    let server = Server::scripted("");
    let texts = |body: Value| {
        Value::from_iter(
            server.ask(COMPLETIONS, &body)["choices"].as_array().unwrap().iter().map(|choice| choice["text"].clone()),
        )
    };
    let thought = "<think>\nLet me see now.\n</think>\n\nFour!.";
    assert_eq!(texts(json!({"prompt": ["T", "R"], "n": 2})), json!([thought, thought, "It is sunny.", "It is sunny."]));
    assert_eq!(texts(json!({"prompt": [[97, 82], [74]], "echo": true})), json!(["aRIt is sunny.", "J{\"sum\": 4}"]));
    assert_eq!(texts(json!({"prompt": [76]})), json!(["la L".repeat(8)]));
    assert_eq!(texts(json!({"prompt": "R", "logit_bias": {"120": 100}, "max_tokens": 2})), json!(["xx"]));
    let usage = |body: Value| server.ask(COMPLETIONS, &body)["usage"].take();
    assert_eq!(usage(json!({"prompt": "R", "ignore_eos": true, "max_tokens": 9}))["completion_tokens"], 9);
    assert_eq!(usage(json!({"prompt": "ab", "suffix": "c"}))["prompt_tokens"], 6);

    let events = server.stream(
        COMPLETIONS,
        &json!({"prompt": "H", "echo": true, "stop": "OP", "stream_options": {"include_usage": true}}),
    );
    let [.., last, counted, done] = &events[..] else { panic!() };
    assert_eq!(joined(&events, "/choices/0/text"), "HHello, 盆! ST");
    let ending = json!([last["object"], last["choices"][0]["finish_reason"], counted["usage"]["total_tokens"], done]);
    assert_eq!(ending, json!(["text_completion", "stop", 8, "[DONE]"]));
}

#[test]
fn log_probabilities_over_the_prompt_are_those_of_transformers() {
    let server =
        Server::start(tensorweld("serve", fixture(LLAMA)).flags("--activations f32 --kv-dtype f32 --batch 16"));
    let tokens = fixture_tokens(LLAMA);
    let rows = fixture_logits(LLAMA);
    // The second time, the prompt is in the cache.
    for max_tokens in [0, 1] {
        let reply =
            server.ask(COMPLETIONS, &json!({"prompt": tokens, "echo": true, "logprobs": 1, "max_tokens": max_tokens}));
        let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
        assert!(scores[0].is_null() && scores.len() == tokens.len() + max_tokens);
        for ((row, &token), got) in rows.iter().zip(&tokens[1..]).zip(&scores[1..]) {
            let want =
                f64::from(row[token as usize]) - row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            assert!((got.as_f64().unwrap() - want).abs() < 1e-3, "{got} is not {want}");
        }
    }
    let refusal = server.post(COMPLETIONS, &json!({"prompt": "a", "suffix": "b"})).json();
    assert_eq!(refusal["error"]["param"], "suffix");
}
