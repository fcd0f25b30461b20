//! `run` on a pipe: as one message, or with `--lines` as a conversation.

use serde_json::{Value, json};

use crate::support::*;

fn piped(text: &str) -> Invocation {
    tensorweld("run", fixture(LLAMA)).flags("-n 6 --seed 1 --ignore-eos").stdin(text)
}

fn chat(lines: &str) -> Invocation {
    piped(lines).flags("--lines")
}

fn replies(chat: Invocation) -> Vec<Value> {
    chat.flags("--json").succeeds().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_turn_resumes_from_the_last_and_gives_what_a_fresh_start_would() {
    let [first, second] = &replies(chat("One\r\n\nTwo\n"))[..] else { panic!("expected two replies") };
    assert!(second["cached_tokens"].as_u64() >= first["prompt_tokens"].as_u64());

    let turns = [("user", "One"), ("assistant", first["answer"].as_str().unwrap()), ("user", "Two")];
    let prompt = turns.map(|(role, text)| format!("<|im_start|>{role}\n{text}<|im_end|>\n")).concat();
    let scratch = Scratch::new();
    let fresh =
        piped("").flags("--raw").option("-f", scratch.file("prompt", prompt + "<|im_start|>assistant\n")).json();
    assert_eq!((&second["prompt_tokens"], &second["tokens"]), (&fresh["prompt_tokens"], &fresh["tokens"]));
}

#[test]
fn clear_starts_over_and_exit_leaves() {
    let [first, second] = &replies(chat("One\n/clear\nOne\n/exit\nTwo\n").flags("--system S"))[..] else {
        panic!("expected two replies")
    };
    assert_eq!((&second["prompt_tokens"], &second["tokens"]), (&first["prompt_tokens"], &first["tokens"]));
}

#[test]
fn reasoning_is_marked_and_goes_back_to_the_template_apart_from_the_answer() {
    let scratch = Scratch::new();
    let template =
        "{% if messages[1] %}{{ raise_exception(messages[1]|tojson(ensure_ascii=true)) }}{% endif %}<think>\n";
    let template = scratch.file("t.jinja", template);
    let output = chat("One\nTwo\n").option("--chat-template", template).fails(&["reasoning_content"]);

    let history = &output.stderr[output.stderr.find('{').unwrap()..=output.stderr.rfind('}').unwrap()];
    let history: Value = serde_json::from_str(history).unwrap();
    assert_eq!(output.stdout, format!("<think>\n{}\n", history["reasoning_content"].as_str().unwrap()));
    assert_eq!(history["content"], "");
}

#[test]
fn a_piped_conversation_that_outgrows_the_context_fails() {
    chat(&format!("One\n{}\n", "7".repeat(80))).flags("--context 64").fails(&["64"]);
}

#[test]
fn a_pipe_is_one_message_and_comes_in_front_of_the_prompt() {
    let scratch = Scratch::new();
    let template = scratch
        .file("t.jinja", "{% if messages[0].content != 'Hello' %}{{ raise_exception(messages|tojson) }}{% endif %}x");
    let sends = |run: Invocation, text: &str| {
        run.option("--chat-template", &template).fails(&[&format!(r#"[{{"role": "user", "content": "{text}"}}]"#)]);
    };
    sends(piped("One\r\n/exit\n\nTwo\n"), r"One\n/exit\n\nTwo");
    sends(piped("Notes\n").flags("-p Why?"), r"Notes\n\nWhy?");
    sends(piped("Notes").option("-f", scratch.file("question", "Why?\n")), r"Notes\n\nWhy?");
    sends(piped("").flags("-p Why?"), "Why?");
    piped("\n").fails(&["stdin is empty"]);

    let raw = |run: Invocation| run.flags("--raw").json()["tokens"].take();
    assert_eq!(raw(piped("One\n").flags("-p Two")), raw(piped("One\nTwo")));
}

#[test]
fn commands_change_the_conversation_and_never_reach_the_model() {
    let scratch = Scratch::new();
    let saved = scratch.path("chat.json");
    let lines =
        format!("/hlep\n\"\"\"One\n/clear\"\"\"\n/retry\n/system Be brief.\n/retry\n/save {}\n", saved.display());
    let [first, retried, instructed] = &replies(chat(&lines))[..] else { panic!("expected three replies") };
    assert_eq!((&retried["prompt_tokens"], &retried["seed"]), (&first["prompt_tokens"], &json!(2)));
    assert_ne!(retried["tokens"], first["tokens"]);

    let fresh = tensorweld("run", fixture(LLAMA)).flags("-n 6 --seed 3 --ignore-eos").option("--system", "Be brief.");
    assert_eq!(fresh.option("-p", "One\n/clear").json()["tokens"], instructed["tokens"]);
    let turns =
        [("system", json!("Be brief.")), ("user", json!("One\n/clear")), ("assistant", instructed["answer"].clone())];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    assert_eq!(serde_json::from_slice::<Value>(&std::fs::read(saved).unwrap()).unwrap(), json!({"messages": messages}));

    let output = chat("/hlep\n/help\n").succeeds();
    assert!(output.stdout.is_empty() && output.stderr.contains("no command /hlep") && output.stderr.contains("/retry"));
    chat("/retry\n").fails(&["no reply to retry"]);
}
