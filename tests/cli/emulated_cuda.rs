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
