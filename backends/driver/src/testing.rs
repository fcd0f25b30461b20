//! Chooses the adapters that tests run on, and reports each test that is skipped for want of one.

use std::io::{self, Write};
use std::{env, thread};

use crate::{Adapter, Api, MatrixUnit};

/// Every usable adapter, or only those of the API that `TENSORWELD_TEST_DEVICE` names: `cuda` or `wgpu`. If there is
/// none, the calling test is reported as skipped.
///
/// With `TENSORWELD_TEST_SIMDGROUP` set, each adapter claims Apple's matrix hardware, which the CUDA emulator can then
/// imitate.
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
    let mut usable = Vec::new();
    let mut reasons = Vec::new();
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
        let reasons = reasons.join("; ");
        assert!(env::var_os("TENSORWELD_REQUIRE_GPU").is_none(), "TENSORWELD_REQUIRE_GPU is set, but: {reasons}");
        report_skip(&format!("there is no usable GPU: {reasons}"));
    }
    if env::var_os("TENSORWELD_TEST_SIMDGROUP").is_some() {
        for adapter in &mut usable {
            adapter.target.matrix = Some(MatrixUnit::Simdgroup);
        }
    }
    usable
}

/// The [`adapters`] for which `has_feature` holds. If there is none, the calling test is reported as skipped for want
/// of `feature`, such as `"tensor cores"`.
pub fn adapters_with(feature: &str, has_feature: impl Fn(&Adapter) -> bool) -> Vec<Adapter> {
    let (suitable, others): (Vec<_>, Vec<_>) = adapters().into_iter().partition(has_feature);
    if suitable.is_empty() && !others.is_empty() {
        report_skip(&format!("no GPU here has {feature}"));
    }
    suitable
}

/// Says that the current test is skipped. libtest names each test's thread after the test.
fn report_skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    // libtest hides what a passing test prints with `eprintln!`, but not what it writes to the stream itself.
    _ = io::stderr().write_all(line.as_bytes());
}
