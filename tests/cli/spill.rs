//! Prefixes that outlast the process.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

const RECURRENT: &str = "bonsai2-tied.gguf";

fn run(model: &Path, scratch: &Scratch) -> Invocation {
    let run = tensorweld("run", model).flags("-n 5 --seed 1 --ignore-eos --json").option("-p", "0123456789".repeat(15));
    run.option("--spill-dir", scratch.path("spill"))
}

/// The reply's tokens, how much of its prompt was not cached, and the log.
fn outcome(run: Invocation) -> (Value, u64, String) {
    let output = run.succeeds();
    let reply: Value = serde_json::from_str(&output.stdout).unwrap();
    let [prompt, cached] = ["prompt_tokens", "cached_tokens"].map(|field| reply[field].as_u64().unwrap());
    (reply["tokens"].clone(), prompt - cached, output.stderr)
}

fn files(scratch: &Scratch) -> Vec<PathBuf> {
    fs::read_dir(scratch.path("spill/prefixes")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_restart_reuses_only_what_the_same_weights_and_numerics_left() {
    let scratch = Scratch::new();
    let model = fixture(RECURRENT);
    let (tokens, whole, _) = outcome(run(&model, &scratch));
    let (again, unread, _) = outcome(run(&model, &scratch).flags("--threads 1 --batch 7"));
    assert!(whole > 150 && unread < 16 && again == tokens, "{unread} of {whole} were read again");

    let mut tuned = fs::read(&model).unwrap();
    *tuned.last_mut().unwrap() ^= 1;
    let others = [run(&scratch.file("tuned.gguf", tuned), &scratch), run(&model, &scratch).flags("--activations f32")];
    for (_, unread, log) in others.map(outcome) {
        assert!(unread == whole && log.contains("other weights or settings"), "{log}");
    }
}

#[test]
fn a_corrupt_file_costs_a_miss_and_a_line() {
    let scratch = Scratch::new();
    let model = fixture(RECURRENT);
    let (tokens, whole, _) = outcome(run(&model, &scratch));
    for path in files(&scratch) {
        let mut bytes = fs::read(&path).unwrap();
        bytes[1000] ^= 1;
        fs::write(path, bytes).unwrap();
    }
    let mine = scratch.file("spill/prefixes/notes.txt", "not ours");
    let (again, unread, log) = outcome(run(&model, &scratch));
    assert!(again == tokens && unread == whole && log.contains("checksum is wrong") && mine.exists(), "{log}");
}

#[test]
fn a_folder_that_cannot_be_made_is_refused() {
    let scratch = Scratch::new();
    scratch.file("spill", "a file");
    run(&fixture(LLAMA), &scratch).fails(&["cannot keep prefixes in", "spill"]);
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use super::*;

    /// A limit on the size of files makes a write fail, as a full disk does, or else kills the process in mid-write.
    fn with_small_files(run: Invocation, is_fatal: bool) -> Invocation {
        let mut limited = command("");
        let trap = if is_fatal { "" } else { "trap '' XFSZ;" };
        limited.command = Command::new("sh");
        limited.command.arg("-c").arg(format!("{trap} ulimit -c 0; ulimit -f 8; exec \"$0\" \"$@\" --device cpu"));
        limited.command.arg(run.command.get_program()).args(run.command.get_args());
        limited
    }

    #[test]
    fn a_failed_or_killed_write_costs_a_miss_and_a_line() {
        let scratch = Scratch::new();
        let model = fixture(RECURRENT);
        let (tokens, whole, log) = outcome(with_small_files(run(&model, &scratch), false));
        assert!(log.contains("was not saved") && files(&scratch).is_empty(), "{log}");

        assert_eq!(Output::of(with_small_files(run(&model, &scratch), true).spawn()).status, None);
        let (again, unread, log) = outcome(run(&model, &scratch));
        assert!(again == tokens && unread == whole && log.contains("half written"), "{log}");
    }

    /// macOS refuses a program whose bytes no longer match their signature.
    #[cfg(target_os = "linux")]
    #[test]
    fn another_build_reuses_nothing() {
        let scratch = Scratch::new();
        let model = fixture(LLAMA);
        let (tokens, whole, _) = outcome(run(&model, &scratch));
        let with_suffix = |suffix: &str| {
            let original = run(&model, &scratch);
            let mut copied = command("");
            copied.command = Command::new("sh");
            let script =
                format!(r#"cp "$0" "$COPY" && printf '{suffix}' >> "$COPY" && exec "$COPY" "$@" --device cpu"#);
            copied.command.arg("-c").arg(script).arg(original.command.get_program()).args(original.command.get_args());
            outcome(copied.env("COPY", scratch.path("program")))
        };
        assert_eq!(with_suffix("").1, 1);
        let (again, unread, log) = with_suffix("x");
        assert!(again == tokens && unread == whole && log.contains("another build"), "{log}");
    }

    #[test]
    fn only_the_user_can_read_what_is_spilled() {
        let scratch = Scratch::new();
        outcome(run(&fixture(LLAMA), &scratch));
        for path in files(&scratch).into_iter().chain([scratch.path("spill/prefixes")]) {
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }
    }
}
