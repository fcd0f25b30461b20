//! `run` with one prompt.

use std::io::Read;

use serde_json::json;

use crate::support::*;

fn run(model: &str) -> Invocation {
    tensorweld("run", fixture(model))
}

#[test]
fn greedy_decoding_takes_the_token_that_transformers_ranks_first() {
    for model in [LLAMA, "bonsai2-pq2_0.gguf", "qwen3-sharded"] {
        let greedy = run(model).flags("--raw -n 1 --temperature 0 --activations f32 --kv-dtype f32 --batch 16");
        let reply = greedy.option("-p", PROMPT).json();
        let row = &fixture_logits(model)[reply["prompt_tokens"].as_u64().unwrap() as usize - 1];
        let best = (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        assert_eq!(reply["tokens"], json!([best]), "{model}");
    }
}

#[test]
fn a_seed_gives_the_same_reply_on_any_schedule() {
    let sample = |flags: &str| run(LLAMA).flags("-p Hello -n 24 --temperature 1.5 --ignore-eos").flags(flags).json();
    let first = sample("");
    let again = sample(&format!("--seed {} --batch 3 --threads 3 --no-drafts", first["seed"]));
    assert_eq!((&again["tokens"], &again["text"]), (&first["tokens"], &first["text"]));
    assert_eq!(first["tokens"].as_array().unwrap().len(), 24);
    assert_eq!((&first["finish"], &first["drafted"], &first["accepted"]), (&json!("length"), &json!(0), &json!(0)));
    assert_ne!(sample("--seed 1")["tokens"], sample("--seed 2")["tokens"]);
}

#[test]
fn the_stream_is_the_reply_and_the_speed_goes_to_stderr() {
    let command = || run(LLAMA).flags("--raw -p Hello -n 24 --seed 1 --ignore-eos");
    let streamed = command().succeeds();
    assert_eq!(streamed.stdout.trim_end(), command().json()["text"].as_str().unwrap().trim_end());
    assert!(streamed.stderr.contains("reply 24 tokens at") && streamed.stderr.ends_with("tok/s, seed 1\n"));
}

#[test]
fn the_template_wraps_the_prompt() {
    let scratch = Scratch::new();
    let tokens = |command: Invocation| command.flags("-n 8 --seed 1 --ignore-eos").json()["tokens"].take();
    let raw = |text: &str| tokens(run(LLAMA).flags("--raw").option("-f", scratch.file("prompt", text)));
    let chatml = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(tokens(run(LLAMA).flags("--system S -p U")), raw(chatml));

    let template =
        scratch.file("t.jinja", "\u{feff}{{ messages[0].content }} {{ enable_thinking }} {{ n + 1 }} {{ word }}\r\n");
    let replaced = run(LLAMA).flags("-p U --no-think --template-var n=2 --template-var word=low");
    assert_eq!(tokens(replaced.option("--chat-template", template)), raw("U False 3 low"));
}

#[test]
fn a_message_from_a_file_loses_its_editors_line_ends() {
    let scratch = Scratch::new();
    let command = || run(LLAMA).flags("-n 8 --seed 1 --ignore-eos");
    let from_file = command().option("-f", scratch.file("message", "\u{feff}One\r\nTwo\r\n")).json();
    assert_eq!(from_file["tokens"], command().option("-p", "One\nTwo").json()["tokens"]);
    command().option("-f", scratch.file("blank", "")).fails(&["blank is empty"]);
    command().flags("-p Hi").option("--chat-template", scratch.path("blank")).fails(&["renders nothing"]);
}

#[test]
fn the_file_sets_the_sampling_and_flags_override_it() {
    let scratch = Scratch::new();
    let tokens = |command: Invocation| command.flags("-p Hi -n 16 --seed 1 --ignore-eos").json()["tokens"].take();
    let hot = tokens(run(LLAMA).flags("--temperature 4 --top-k 9 --top-p 1 --min-p 0"));
    let model = scratch.llama(|file| {
        let keys = [("temp", 4.0), ("top_p", 1.0), ("min_p", 0.0)];
        keys.iter()
            .fold(file, |file, (key, value)| file.set(&format!("general.sampling.{key}"), *value))
            .set("general.sampling.top_k", 9)
    });
    assert_eq!(tokens(tensorweld("run", &model)), hot);
    let greedy = tokens(run(LLAMA).flags("--temperature 0"));
    assert_eq!(tokens(tensorweld("run", &model).flags("--top-k 1")), greedy);
    assert_ne!(hot, greedy);
}

#[test]
fn an_end_token_stops_the_reply_unless_it_is_ignored() {
    let scratch = Scratch::new();
    let flags = "--raw -p Hello -n 6 --temperature 0";
    let all = run(LLAMA).flags(flags).flags("--ignore-eos").json()["tokens"].take();
    let model = scratch.llama(|file| file.set("tokenizer.ggml.eos_token_id", all[0].as_u64().unwrap()));
    let stopped = tensorweld("run", &model).flags(flags).json();
    assert_eq!(
        (&stopped["tokens"], &stopped["text"], &stopped["finish"]),
        (&json!([all[0]]), &json!(""), &json!("stop"))
    );
    assert_eq!(tensorweld("run", &model).flags(flags).flags("--ignore-eos").json()["tokens"], all);
}

#[test]
fn a_reply_that_fills_the_context_stops_and_says_so() {
    let output = run(LLAMA).flags("--raw -p 12345 --context 20 --ignore-eos --json").succeeds();
    let reply: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((reply["tokens"].as_array().unwrap().len(), &reply["finish"]), (15, &json!("context")));
    assert!(output.stderr.contains("the context of 20 tokens is full"));
}

#[test]
fn a_reader_that_leaves_ends_the_run_quietly() {
    let mut child = run(LLAMA).flags("--raw -p Hello --ignore-eos --seed 1").spawn();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = Output::of(child);
    assert_eq!((output.status, output.stderr.as_str()), (Some(0), ""));
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_reply() {
    let mut child = run(LLAMA).flags("--raw -p Hello --ignore-eos --seed 1").spawn();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130));
    assert!(output.stderr.starts_with(b"stopped; prompt"));
}
