//! The frontier families from safetensors, and their draft blocks.

use std::fs;

use tensorweld::{Activations, Device, KvDtype};

use crate::{Fixture, devices, folder, row_errors};

/// The fixtures hold the logits of their last eight tokens.
fn check(device: Device) {
    let paths = fs::read_dir(folder("folders")).unwrap().map(|entry| entry.unwrap().path());
    let models = Vec::from_iter(paths.filter(|path| path.is_dir()));
    let drafting = models.iter().filter(|model| model.with_extension("mtp.npy").exists());
    let parts = models.iter().map(|model| (model, false)).chain(drafting.map(|model| (model, true)));
    let fixtures = Vec::from_iter(parts.map(|(model, is_mtp)| Fixture::new(model.clone(), is_mtp)));
    assert_eq!(fixtures.len(), 7 + 6);
    for it in fixtures {
        let logits =
            it.logits(|o| (o.devices, o.activations, o.kv_dtype) = (vec![device], Activations::F32, KvDtype::F32));
        let errors = row_errors(&logits[logits.len() - it.expected.len()..], &it.expected, it.expected.len() / 8);
        assert!(errors[7] <= 1e-4, "{:?} (draft block: {}) on {device}: {errors:?}", it.model, it.is_mtp);
    }
}

#[test]
fn they_match_transformers() {
    [Device::Reference, Device::Cpu].into_iter().for_each(check);
}

#[test]
#[ignore = "minutes on a software adapter"]
fn they_match_transformers_on_every_gpu() {
    devices().into_iter().skip(2).for_each(check);
}
