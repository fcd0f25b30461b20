//! Every fixture model against transformers' logits, on every instruction set and GPU that this machine has.
//!
//! The fixtures are found in `tests/fixtures`, and each has test cases of its own, named like
//! `cpu::float::models/gemma4.gguf`. So `cargo test --test parity gemma4` runs all that concerns that family.

mod adapters;
mod cpu;
mod drafters;
mod fixture;
mod folders;
mod gpu;
mod images;
mod ranks;
mod retrieval;
mod settings;
mod variants;

use libtest_mimic::Arguments;

use crate::fixture::Fixture;

fn main() -> std::process::ExitCode {
    let fixtures = Fixture::all();
    let gpus = gpu::Gpu::all();
    let mut cases = cpu::cases(&fixtures);
    cases.extend(gpu::cases(&fixtures, &gpus));
    cases.extend(drafters::cases(&gpus));
    cases.extend(images::cases(&fixtures));
    cases.extend(ranks::cases(&fixtures, &gpus));
    cases.extend(retrieval::cases(&gpus));
    cases.extend(adapters::cases(&gpus));
    cases.extend(folders::cases());
    cases.extend(settings::cases());
    cases.extend(variants::cases());
    libtest_mimic::run(&Arguments::from_args(), cases).exit_code()
}
