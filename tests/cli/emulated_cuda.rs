//! An NVIDIA card's ways of failing, as a user meets them. The card comes from
//! `.ci/emulate-cuda cargo test --test cli emulated_cuda -- --ignored`.

use crate::support::*;

fn run(device: &str) -> Invocation {
    // With wgpu's adapters hidden, the only other device is the CPU.
    let run = tensorweld("run", fixture(LLAMA)).env("WGPU_BACKEND", "noop");
    run.flags("--raw -p Hello -n 30 --ignore-eos --seed 1 --batch 16").option("--device", device)
}

#[test]
#[ignore = "needs the emulator"]
fn auto_takes_the_card_and_says_why() {
    let said = run("auto").succeeds().stderr;
    assert!(said.starts_with("running on cuda:0 (CUDA emulator, ") && said.contains("the model needs"), "{said}");
}

#[test]
#[ignore = "needs the emulator"]
fn a_card_that_cannot_serve_is_an_error_if_named_and_is_explained_if_not() {
    for (variable, value, cause, remedy) in [
        ("EMULATED_CUDA_FREE_BYTES", "300000", "the GPU has 300 kB free", "--device cpu"),
        ("TENSORWELD_NVRTC", "/no/such/folder", "NVRTC", "pip install"),
    ] {
        assert_eq!(run("cuda").env(variable, value).fails(&["cuda:0", cause, remedy]).stdout, "");
        let said = run("auto").env(variable, value).succeeds().stderr;
        assert!(said.starts_with("running on cpu") && said.lines().next().unwrap().contains(cause), "{said}");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_card_that_is_lost_ends_the_reply_where_it_was() {
    let whole = run("cuda").succeeds().stdout;
    let cut = run("auto").env("EMULATED_CUDA_LAUNCHES", "300").fails(&["the GPU was lost", "start again"]).stdout;
    assert!(!cut.is_empty() && cut.len() < whole.len() && whole.starts_with(cut.trim_end()), "{cut:?} of {whole:?}");
}

#[test]
#[ignore = "needs the emulator"]
fn a_pipeline_that_fails_its_check_is_dropped_with_a_warning() {
    let scratch = Scratch::new();
    let reply = |flaw: &str| {
        let run = tensorweld("run", fixture(LLAMA)).flags("--raw -n 8 --temperature 0 --device cuda --batch 16 --json");
        let run = run.option("-p", "0123456789".repeat(8)).option("--spill-dir", scratch.path("spill"));
        let output = run.env("EMULATED_CUDA_FLAW", flaw).succeeds();
        (serde_json::from_str::<serde_json::Value>(&output.stdout).unwrap(), output.stderr)
    };
    let (sound, log) = reply("0");
    assert!(!log.contains("will be slower"), "{log}");
    let products = ["matmuls will be slower, as the kernels with wgmma fail", "other bits for a few rows"];
    let all = ["attention will be slower, as the kernels with mma.sync fail", "where the portable kernel gives"];
    for (flaw, warnings, causes) in [("1", 1, products), ("2", 4, all)] {
        // The second run finds the verdicts and the prefix that the first has left.
        for is_first in [true, false] {
            let (got, log) = reply(flaw);
            assert!(
                log.matches("will be slower").count() == warnings && causes.iter().all(|it| log.contains(it)),
                "{log}"
            );
            assert_eq!(got["tokens"], sound["tokens"], "with flaw {flaw}");
            assert_eq!(got["cached_tokens"] == 0, is_first, "{got}");
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn fp8_activations_are_refused_where_nothing_would_take_them() {
    run("cuda").flags("--activations fp8").fails(&["--activations fp8", "needs FP8 weights", "cuda:0"]);
    let older = run("cuda").flags("--activations fp8").env("EMULATED_CUDA_CAPABILITY", "86");
    older.fails(&["--activations fp8", "compute capability 8.9"]);
    run("cpu").flags("--activations fp8").fails(&["--activations fp8", "not cpu"]);
}

#[test]
#[ignore = "needs the emulator"]
fn ranks_exchange_rows_through_nccl_or_else_through_the_host() {
    let whole = run("cuda").succeeds().stdout;
    let split = || run("cuda,cuda").flags("--split-mode tensor");
    let direct = split().succeeds();
    assert!(direct.stdout == whole && direct.stderr.contains("NCCL, inside CUDA graphs"), "{}", direct.stderr);
    let relayed = split().env("TENSORWELD_NCCL", "/no/such.so").succeeds();
    assert!(relayed.stdout == whole && relayed.stderr.contains("sends through the host"), "{}", relayed.stderr);
    let cut = split().env("EMULATED_CUDA_LAUNCHES", "900").fails(&["rank ", "the GPU was lost"]).stdout;
    assert!(cut.len() < whole.len() && whole.starts_with(cut.trim_end()), "{cut:?} of {whole:?}");
}

#[test]
#[ignore = "needs the emulator"]
fn experts_are_cached_and_streamed_even_from_memory_that_cannot_be_pinned() {
    let bench = tensorweld("bench", fixture("glm-dsa.gguf")).env("EMULATED_CUDA_PINNED_BYTES", "1000");
    let bench = bench.flags("--device cuda --batch 24 --context 64 -p 24 -n 4 -r 1 --json");
    let output = bench.flags("--cpu-experts all --expert-cache 100kB --stream-experts always").succeeds();
    assert!(
        ["cannot be pinned", "expert cache of 100 kB"].iter().all(|part| output.stderr.contains(part)),
        "{}",
        output.stderr
    );
    let usage = &serde_json::from_str::<serde_json::Value>(&output.stdout).unwrap()["offloaded_experts"];
    assert!(["hits", "misses", "streamed_bytes"].iter().all(|field| usage[field].as_u64() > Some(0)), "{usage}");
}
