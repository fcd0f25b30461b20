//! The command line as people type it: prompts as arguments, llama.cpp's flags, schemas and stop strings.

use serde_json::{Value, json};

use crate::support::*;

fn run() -> Invocation {
    tensorweld("run", fixture(LLAMA)).flags("--seed 1")
}

#[test]
fn a_prompt_may_be_arguments_and_the_model_a_flag() {
    let tokens = |run: Invocation| run.flags("-n 6").json()["tokens"].take();
    let expected = tokens(run().option("-p", "Why so?"));
    assert_eq!(tokens(run().flags("Why so?")), expected);
    let flagged = command("run").option("Why", "so?").option("-m", fixture(LLAMA));
    assert_eq!(tokens(flagged.flags("--seed 1 -c 0 -t -1")), expected);
    run().flags("Why -p How").fails(&["cannot be used with"]);
}

#[test]
fn the_common_flags_of_llama_cpp_work_and_others_point_to_ours() {
    let reply = run().flags("-p Hi -c 64 -t 1 -n -1 --ignore-eos").json();
    let length = reply["prompt_tokens"].as_u64().unwrap() + reply["tokens"].as_array().unwrap().len() as u64;
    assert_eq!((&reply["finish"], length), (&json!("context"), 64));

    for (flags, ours) in [("-ngl 99", "--device"), ("-fa", "always on"), ("--cache-type-k=q8_0", "--kv-dtype")] {
        run().flags(flags).fails(&["llama.cpp", ours]);
    }
    // As the value of another flag, it is only text.
    run().flags("-n 1 -p -ngl --system -m").succeeds();
}

#[test]
fn a_reply_keeps_to_a_schema_and_ends_at_a_stop_string() {
    let schema = json!({"type": "object", "properties": {"size": {"enum": ["big"]}}, "required": ["size"], "additionalProperties": false});
    let scratch = Scratch::new();
    let file = scratch.file("schema.json", schema.to_string());
    let constrained = |schema: &str| run().flags("Hi -n 200").option("--json-schema", schema);
    let answer = |run: Invocation| run.json()["answer"].as_str().unwrap().to_owned();

    let whole = answer(constrained(&schema.to_string()));
    assert_eq!(serde_json::from_str::<Value>(&whole).unwrap(), json!({"size": "big"}));
    let stopped = answer(constrained(file.to_str().unwrap()).flags("--stop never --stop big"));
    assert_eq!(stopped, whole[..whole.find("big").unwrap()]);
    constrained("{\"type\":").fails(&["--json-schema"]);
}
