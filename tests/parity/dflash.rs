//! DFlash and DFlash2 against their authors' implementation.

use std::fs;

use libtest_mimic::Trial;
use tensorweld::{Device, ModelFile};

use crate::fixture::{
    FLOAT_TOLERANCE, Fixture, case, float_mode, folder, read_floats, read_ids, row_errors, with_batch,
};
use crate::gpu::Gpu;

/// The drafters in `tests/fixtures/drafters`. Each has the name of its model.
const DRAFTERS: [&str; 2] = ["bonsai2-tied.gguf", "llama-q4_0"];

pub fn cases(gpus: &[Gpu]) -> Vec<Trial> {
    let mut placements = vec![
        ("reference".to_owned(), vec![Device::Reference]),
        ("cpu".to_owned(), vec![Device::Cpu]),
        ("cpu::split".to_owned(), vec![Device::Cpu; 2]),
    ];
    placements.extend(gpus.iter().map(|gpu| (format!("gpu::{}", gpu.device), vec![gpu.device])));
    let mut cases = Vec::new();
    for drafter in DRAFTERS {
        for (label, devices) in placements.clone() {
            cases.push(case(format!("{label}::dflash::drafters/{drafter}"), move || {
                logits_and_drafts_match(drafter, devices)
            }));
        }
    }
    cases
}

fn logits_and_drafts_match(file: &str, devices: Vec<Device>) {
    let drafter = folder("drafters").join(file);
    let target = Fixture::new(&format!("models/{}.gguf", file.trim_end_matches(".gguf")));
    // Each line has the position of a block's first token, and then the greedy draft.
    let expected = Vec::from_iter(fs::read_to_string(drafter.with_extension("drafts")).unwrap().lines().map(read_ids));
    let tokens = &target.tokens[..=expected[expected.len() - 1][0] as usize];

    let mut options = with_batch(&float_mode(devices[0]), 16);
    options.devices = devices;
    options.drafter = Some(drafter.clone());
    let model = ModelFile::open(&target.model).unwrap().load(&options).unwrap();
    let mut rows = model.draft_logits(tokens).unwrap();
    let mut logits = Vec::new();
    let mut drafts = Vec::new();
    for position in 1..tokens.len() as u32 {
        let block = rows.next_batch().unwrap().unwrap();
        if expected.iter().any(|line| line[0] == position) {
            logits.extend(block);
            drafts.push([vec![position], rows.greedy_draft().unwrap()].concat());
        }
    }
    let errors = row_errors(&logits, &read_floats(drafter.with_extension("logits.npy")), model.vocabulary());
    assert!(errors.iter().all(|&error| error <= FLOAT_TOLERANCE), "{errors:?}");
    assert_eq!(drafts, expected);
}
