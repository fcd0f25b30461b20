//! DFlash and DFlash2 against their authors' implementation.

use super::*;

#[test]
fn block_drafters_give_their_authors_logits_and_drafts() {
    for (name, file) in [("bonsai2-tied", "bonsai2-tied.gguf"), ("llama-q4_0", "llama-q4_0")] {
        let (stem, target) =
            (folder("drafters").join(name), Fixture::new(folder(&format!("models/{name}.gguf")), false));
        let lines = Vec::from_iter(fs::read_to_string(stem.with_extension("drafts")).unwrap().lines().map(read_ids));
        let tokens = &target.tokens[..=lines[lines.len() - 1][0] as usize];
        for devices in devices().into_iter().map(|device| vec![device]).chain([vec![Device::Cpu; 2]]) {
            let mut options = LoadOptions::default();
            (options.devices, options.activations, options.kv_dtype) = (devices, Activations::F32, KvDtype::F32);
            (options.drafter, options.batch) = (Some(folder("drafters").join(file)), Some(16));
            let model = ModelFile::open(&target.model).unwrap().load(&options).unwrap();
            let (mut rows, mut logits, mut drafts) = (model.draft_logits(tokens).unwrap(), Vec::new(), Vec::new());
            for anchor in 1..tokens.len() as u32 {
                let block = rows.next_batch().unwrap().unwrap();
                if lines.iter().any(|line| line[0] == anchor) {
                    logits.extend(block);
                    drafts.push([vec![anchor], rows.greedy_draft().unwrap()].concat());
                }
            }
            let errors = row_errors(&logits, &read_floats(stem.with_extension("logits.npy")), model.vocabulary());
            assert!(errors.iter().all(|&error| error <= 1e-4), "{name} on {}: {errors:?}", model.device());
            assert_eq!(drafts, lines, "{name} on {}", model.device());
        }
    }
}
