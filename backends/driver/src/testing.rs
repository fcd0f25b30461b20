//! Chooses the adapters that tests run on.

use std::env;

use crate::{Adapter, Api, MatrixUnit};

/// Every usable adapter, or only those of the API that `TENSORWELD_TEST_DEVICE` names: `cuda` or `wgpu`.
///
/// With `TENSORWELD_TEST_SIMDGROUP` set, each claims Apple's matrix hardware, which the CUDA emulator can then imitate.
///
/// # Panics
///
/// If there is none and `TENSORWELD_REQUIRE_GPU` is set, so that a test cannot pass by doing nothing.
pub fn adapters() -> Vec<Adapter> {
    let apis: &[Api] = match env::var("TENSORWELD_TEST_DEVICE").unwrap_or_default().as_str() {
        "" => &[Api::Cuda, Api::Wgpu],
        "cuda" => &[Api::Cuda],
        "wgpu" => &[Api::Wgpu],
        other => panic!("TENSORWELD_TEST_DEVICE must be cuda or wgpu, not {other}"),
    };
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for &api in apis {
        match crate::adapters(api) {
            Ok(found) => {
                reasons.extend(found.iter().filter_map(|adapter| adapter.unusable.clone()));
                usable.extend(found.into_iter().filter(|adapter| adapter.unusable.is_none()));
            }
            Err(error) => reasons.push(error.to_string()),
        }
    }
    if usable.is_empty() {
        let reasons = reasons.join("\n");
        assert!(env::var_os("TENSORWELD_REQUIRE_GPU").is_none(), "TENSORWELD_REQUIRE_GPU is set, but:\n{reasons}");
        eprintln!("skipped for want of a GPU:\n{reasons}");
    }
    if env::var_os("TENSORWELD_TEST_SIMDGROUP").is_some() {
        usable.iter_mut().for_each(|adapter| adapter.target.matrix = Some(MatrixUnit::Simdgroup));
    }
    usable
}
