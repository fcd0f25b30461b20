//! No command replaces one of its inputs, or leaves half a file.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

/// Each command that writes a file, with the flag that names it.
const WRITERS: [(&str, &str); 6] = [
    ("dump", "--out"),
    ("logits", "--out"),
    ("perplexity", "--out"),
    ("profile", "--out"),
    ("profile", "--trace"),
    ("profile", "--roofline"),
];

fn writer(command: &str, model: &Path) -> Invocation {
    let invocation = tensorweld(command, model);
    let takes_tokens = matches!(command, "logits" | "perplexity");
    if takes_tokens { invocation.option("--tokens", fixture("llama-f16.tokens")) } else { invocation }
}

fn contents(scratch: &Scratch) -> Vec<(PathBuf, Vec<u8>)> {
    let mut paths = Vec::from_iter(fs::read_dir(scratch.path("")).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn an_output_that_is_the_model_is_refused_under_any_name() {
    let scratch = Scratch::new();
    let model = scratch.llama(|file| file);
    fs::hard_link(&model, scratch.path("hard")).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(&model, scratch.path("soft")).unwrap();
    let before = contents(&scratch);
    for (command, flag) in WRITERS {
        for (path, _) in &before {
            writer(command, &model).option(flag, path).fails(&["it is the input", "model.gguf"]);
        }
    }
    assert_eq!(contents(&scratch), before);
}

#[test]
fn every_other_input_is_spared_too() {
    let scratch = Scratch::new();
    for entry in fs::read_dir(fixture("qwen35moe-mlx")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), scratch.path(&entry.file_name().to_string_lossy())).unwrap();
    }
    for (path, _) in contents(&scratch).iter().filter(|(path, _)| path.extension().unwrap() != "npy") {
        tensorweld("dump", scratch.path("")).option("--out", path).fails(&["input"]);
    }
    // Its own earlier output is no part of the model.
    let dump = scratch.path("plan.json");
    for _ in 0..2 {
        tensorweld("dump", scratch.path("")).flags("--json").option("--out", &dump).succeeds();
    }

    let part = scratch.file("m-00002-of-00002.gguf", "GGUF and more");
    let text = scratch.file("logits.npy", "1 2 3 4");
    let before = contents(&scratch);
    let llama = |command| tensorweld(command, fixture(LLAMA));
    llama("dump").option("--out", part).fails(&["a model's weights"]);
    tensorweld("dump", &dump).option("--out", &dump).fails(&["it is the input"]);
    for refused in [
        llama("logits").option("--tokens", &text).option("--out", &text),
        llama("perplexity").option("-f", &text).option("--out", &text),
        llama("dump").option("--chat-template", &text).option("--out", &text),
        llama("capture").flags("--value logits").option("--tokens", &text).option("--out", scratch.path("")),
    ] {
        refused.fails(&["it is the input", "logits.npy"]);
    }
    let twice = scratch.path("twice");
    llama("profile").option("--out", &twice).option("--trace", &twice).fails(&["two outputs"]);
    assert_eq!(contents(&scratch), before);
}

#[test]
fn a_command_that_fails_leaves_the_old_file() {
    let scratch = Scratch::new();
    let old = scratch.file("old.npy", "good");
    let tokens = scratch.file("tokens", "1 2 3 4 5 6 7 99999");
    let before = contents(&scratch);
    for command in ["logits", "perplexity --window 4"] {
        let (command, flags) = command.split_once(' ').unwrap_or((command, ""));
        tensorweld(command, fixture(LLAMA))
            .flags(flags)
            .option("--tokens", &tokens)
            .option("--out", &old)
            .fails(&["99999"]);
    }
    assert_eq!(contents(&scratch), before);
}

#[cfg(unix)]
#[test]
fn links_permissions_and_pipes_stay_what_they_are() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let scratch = Scratch::new();
    let dump = |path: &Path| tensorweld("dump", fixture(LLAMA)).option("--out", path).succeeds().stdout;
    let file = scratch.file("file", "old");
    let link = scratch.path("link");
    fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    symlink("file", &link).unwrap();
    dump(&link);
    assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == 0o640);
    assert_eq!(fs::read_to_string(file).unwrap(), dump("/dev/stdout".as_ref()));
}
