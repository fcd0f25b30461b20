//! Bad files and bad arguments get one message that names the cause.

use tensorweld_formats::testing::Gguf;

use crate::support::*;

#[test]
fn broken_models_are_refused_by_every_command() {
    let scratch = Scratch::new();
    let llama = || Gguf::load(fixture(LLAMA));
    let whole = llama().to_bytes();
    for (bytes, cause) in [
        (llama().set("llama.attention.head_count", 0).to_bytes(), "head_count"),
        (llama().remove_tensor("blk.1.ffn_down.weight").to_bytes(), "blk.1.ffn_down.weight"),
        (llama().set("general.architecture", "abacus").to_bytes(), "abacus"),
        (llama().retype("output_norm.weight", 999).to_bytes(), "999"),
        (whole[..whole.len() / 2].to_vec(), "cut off"),
        (Vec::new(), "empty"),
        (b"<!DOCTYPE html><html>".to_vec(), "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "LFS"),
    ] {
        let model = scratch.file("model.gguf", bytes);
        for (command, flags) in [("run", "-p Hi -n 1"), ("bench", "-p 1 -n 1"), ("info", ""), ("dump", "")] {
            assert_eq!(tensorweld(command, &model).flags(flags).fails(&[cause]).stdout, "");
        }
    }
}

#[test]
fn a_prompt_that_does_not_fit_is_refused_with_both_counts() {
    let run =
        |digits: usize| tensorweld("run", fixture(LLAMA)).flags("--raw --context 32 -p").flags(&"7".repeat(digits));
    assert_eq!(run(57).fails(&["57", "32"]).stdout, "");
    run(32).fails(&["33", "32"]);
    assert_eq!(run(31).json()["tokens"].as_array().unwrap().len(), 1);
}

#[test]
fn bad_options_are_refused() {
    for (command, flags, cause) in [
        ("run", "-p Hi --temperature -1", "temperature must be 0 or more"),
        ("run", "-p Hi --temperature nan", "temperature"),
        ("run", "-p Hi --top-p 95", "top-p must be from 0 to 1, not 95"),
        ("run", "-p Hi --repeat-penalty 0", "repeat penalty"),
        ("run", "-p Hi --template-var low", "NAME=VALUE"),
        ("run", "-p Hi --device abacus", "abacus"),
        ("run", "-p Hi --threads 0", "thread"),
        ("run", "-p Hi --batch 0", "batch"),
        ("run", "-p Hi --chat-template absent.jinja", "absent.jinja"),
        ("run", "--raw --prompt=", "no tokens"),
        ("bench", "-r 0", "repeat"),
        ("bench", "--parallel 0", "parallel"),
        ("bench", "-p 30 -n 1 --depth 30 --context 50", "60"),
    ] {
        tensorweld(command, fixture(LLAMA)).flags(flags).fails(&[cause]);
    }
    tensorweld("info", fixture(LLAMA)).env("TENSORWELD_INSTRUCTION_SET", "mmx").fails(&["mmx"]);
}

#[test]
fn a_model_without_a_template_points_to_raw() {
    let scratch = Scratch::new();
    let model = scratch.llama(|file| file.remove("tokenizer.chat_template"));
    tensorweld("run", &model).flags("-p Hi").fails(&["no chat template", "--raw"]);
    tensorweld("run", &model).flags("-p Hi -n 1 --raw").succeeds();
}

#[test]
fn a_template_cannot_write_escape_sequences_through_its_error() {
    let scratch = Scratch::new();
    let model = scratch.llama(|file| file.set("tokenizer.chat_template", "{{ raise_exception('\u{1b}[2J') }}"));
    tensorweld("run", model).flags("-p Hi").fails(&["\\u001b[2J"]);
}

#[test]
fn weights_that_give_no_numbers_stop_the_reply() {
    let scratch = Scratch::new();
    let model = scratch.llama(|file| file.edit_tensor("output_norm.weight", |tensor| tensor.data.fill(0xff)));
    tensorweld("run", model).flags("-p Hi -n 1").fails(&["NaN"]);
}

#[test]
fn bad_token_files_leave_the_output_alone() {
    let scratch = Scratch::new();
    let out = scratch.file("out.npy", "earlier");
    for (tokens, cause) in [
        (&b"1 2\n3, 4"[..], "line 2: expected token ids separated by white space, but found `3,`"),
        (b"-1", "`-1`"),
        (b" \n", "no token ids"),
        (b"1 \xff", "not UTF-8"),
        (b"1 2 3 77777", "77777"),
        (b"1 2 3 4 5 6 7 8 9", "9 tokens"),
    ] {
        let command = tensorweld("logits", fixture(LLAMA)).flags("--context 8 --batch 2").option("--out", &out);
        command.option("--tokens", scratch.file("ids", tokens)).fails(&[cause]);
    }
    assert_eq!(std::fs::read(out).unwrap(), b"earlier");
}

#[test]
fn tokenize_refuses_other_encodings() {
    tensorweld("tokenize", fixture(LLAMA)).stdin(b"caf\xe9").fails(&["UTF-8"]);
}
