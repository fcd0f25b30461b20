//! Several processes that hold one model, over MPI. These tests need MPICH's `mpiexec` on `PATH`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::cli::{Invocation, LLAMA, Output, Scratch, fixture, tensorweld};
use crate::support::*;

/// A dense model, a rotated recurrent one and a sparse mixture of experts.
const MODELS: [&str; 3] = ["llama-q8_0.gguf", "bonsai2-pq2_0.gguf", "glm-dsa.gguf"];
const MODES: [&str; 2] = ["layer", "tensor"];

/// The command as `ranks` processes. Each first runs `script` in a shell, which may change its arguments.
fn launched(ranks: usize, script: &str, mut invocation: Invocation) -> Invocation {
    let alone = &invocation.command;
    let mut launcher = Command::new("mpiexec");
    launcher.args(["-n", &ranks.to_string(), "sh", "-c", &format!("{script}\nexec \"$0\" \"$@\"")]);
    launcher.arg(alone.get_program()).args(alone.get_args());
    for (name, value) in alone.get_envs() {
        match value {
            Some(value) => launcher.env(name, value),
            None => launcher.env_remove(name),
        };
    }
    invocation.command = launcher;
    invocation
}

#[test]
#[ignore = "needs MPI"]
fn logits_have_the_bits_of_one_process() {
    let scratch = Scratch::new();
    let out = scratch.path("logits.npy");
    for (index, name) in MODELS.into_iter().enumerate() {
        let logits = |wrap: &dyn Fn(Invocation) -> Invocation| {
            let invocation = tensorweld("logits", fixture(name)).flags("--batch 33").option("--out", &out);
            let log = wrap(invocation.option("--tokens", fixture(name).with_extension("tokens"))).succeeds().stderr;
            let bytes = fs::read(&out).unwrap();
            fs::remove_file(&out).unwrap();
            (bytes, log)
        };
        let (expected, _) = logits(&|alone| alone);
        // The dense model has two layers and a head.
        for (mode, ranks) in [("tensor", 2), ("tensor", 3), ("tensor", 4), ("layer", 2 + index)] {
            let (got, log) = logits(&|alone| launched(ranks, "", alone.option("--split-mode", mode)));
            assert!(log.contains(&format!("rank {}, on cpu", ranks - 1)), "{log}");
            assert!(got == expected, "{name} differs on {ranks} ranks, by {mode}");
        }
    }
}

#[test]
#[ignore = "needs MPI"]
fn the_server_drafts_caches_and_shuts_down() {
    let prompt = "It's 42 trees, isn't it? ".repeat(8);
    let request = json!({"prompt": prompt, "max_tokens": 40, "ignore_eos": true, "temperature": 0, "logprobs": 1});
    for (mode, name) in MODES.into_iter().zip(["bonsai2-tied.gguf", "glm-dsa.gguf"]) {
        let serve = || tensorweld("serve", fixture(name)).option("--split-mode", mode);
        let expected = Server::start(serve().flags("--no-drafts")).ask(COMPLETIONS, &request);
        let scratch = Scratch::new();
        let mut server = Server::start(launched(2, &note_process_ids(&scratch), serve()));
        let [first, second]: [Value; 2] = std::array::from_fn(|_| server.ask(COMPLETIONS, &request));
        assert_eq!([&first["choices"], &second["choices"]], [&expected["choices"]; 2], "by {mode}");
        assert!(server.engine("drafted_tokens") > 0 && server.engine("cached_tokens") > 0, "by {mode}");
        for rank in [1, 0] {
            signal(&scratch, rank, "-TERM");
        }
        assert_eq!(server.child.wait().unwrap().code(), Some(0), "by {mode}");
    }
}

#[test]
#[ignore = "needs MPI"]
fn a_second_model_is_refused() {
    let serve = tensorweld("serve", fixture(LLAMA)).option("--also", fixture(MODELS[0])).flags("--port 0");
    let output = launched(2, "", serve).spawn().wait_with_output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("error: --also cannot be used in a cluster"));
}

/// A script by which each rank leaves its process id in a file that is named by its rank.
fn note_process_ids(scratch: &Scratch) -> String {
    format!("echo $$ > '{}'$PMI_RANK", scratch.path("").display())
}

fn signal(scratch: &Scratch, rank: usize, name: &str) {
    let id = fs::read_to_string(scratch.path(&rank.to_string())).unwrap();
    assert!(Command::new("kill").args([name, id.trim()]).status().unwrap().success());
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_falls_silent_is_named_to_clients_and_ends_the_job() {
    let scratch = Scratch::new();
    let serve = tensorweld("serve", fixture(LLAMA)).flags("--split-mode tensor");
    let mut server = Server::start(launched(3, &note_process_ids(&scratch), serve));
    signal(&scratch, 2, "-STOP");
    let answer = server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 8}));
    assert_eq!(answer.status, 503);
    assert!(answer.text().contains("rank 2 has been silent"));
    server.logged("error: rank 2 has been silent");
    assert!(!server.child.wait().unwrap().success());
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_is_killed_is_named_and_ends_the_job() {
    let scratch = Scratch::new();
    let mut server = Server::start(launched(3, &note_process_ids(&scratch), tensorweld("serve", fixture(LLAMA))));
    signal(&scratch, 1, "-KILL");
    server.logged("rank 1 has ended");
    assert!(!server.child.wait().unwrap().success());
}

#[test]
#[ignore = "needs MPI"]
fn a_rank_that_cannot_do_its_part_is_named() {
    let run = |script: &str| {
        let invocation = tensorweld("run", fixture(LLAMA)).flags("--raw -p a --split-mode tensor");
        let output = Output::of(launched(3, &format!("[ $PMI_RANK != 2 ] || {script}"), invocation).spawn());
        assert_ne!(output.status, Some(0));
        output.stderr
    };
    let other = fixture("llama-q8_0.gguf");
    for (script, cause) in [
        (format!("set -- run '{}'", other.display()), "error: rank 2 has another model than rank 0"),
        ("set -- run /no/such.gguf".to_owned(), "error: rank 2: "),
        ("set -- \"$@\" --instruction-set portable".to_owned(), "and rank 2 has a CPU with portable"),
        ("set -- \"$@\" --memory-limit 1kB".to_owned(), "allows 1.00 kB"),
    ] {
        let log = run(&script);
        assert!(log.contains(cause), "{log}");
    }
}

#[test]
fn a_rank_without_the_library_says_what_to_install() {
    let run = tensorweld("run", fixture(LLAMA)).flags("--raw -p a").env("PMI_SIZE", "2");
    run.env("TENSORWELD_MPI", "/no/such.so").fails(&["/no/such.so cannot be loaded", "MPICH"]);
}
