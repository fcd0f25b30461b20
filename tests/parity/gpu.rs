//! The cases on each GPU.
//!
//! A real GPU runs them all. A software adapter is slow to compile kernels, so it runs in float mode one model of every
//! family in `models/`, two of their MTP heads, and a few other fixtures. It runs three models with default options.
//! `--ignored` runs the rest.

use std::collections::HashSet;

use libtest_mimic::Trial;
use tensorweld::Device;
use tensorweld_driver::{AdapterKind, Api, testing};
use tensorweld_formats::Checkpoint;
use tensorweld_models::Families;

use crate::fixture::{Fixture, assert_window_has_room_for_a_long_batch, case, default_mode, float_mode, with_batch};

/// What a software adapter runs with default options: a rotated recurrent model, a sparse mixture of experts and a
/// dense one.
const ALWAYS_CHECKED: [&str; 3] = ["models/bonsai2-tied.gguf", "models/glm-dsa.gguf", "models/llama-f16.gguf"];
/// What a software adapter runs beside one model of each family in `models/`: Gemma's tower and shared KV caches, experts
/// with biases, and a packing.
const ALSO_IN_FLOAT_MODE: [&str; 3] = ["multimodal/gemma4-e2b.gguf", "published/gpt_oss", "packings/gptq"];
/// The MTP heads that a software adapter runs: one after recurrent layers, and one with sparse attention and experts.
const MTP_HEADS: [&str; 2] = ["models/qwen35-fused.gguf+mtp", "models/glm-dsa.gguf+mtp"];
/// The fixture with images that a software adapter runs.
const ALWAYS_WITH_IMAGES: &str = "models/bonsai2-tied.gguf+images";

/// A GPU to test on.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub device: Device,
    pub is_software: bool,
}

impl Gpu {
    /// Those of this machine. If there is none, a line on stderr says that their cases are skipped.
    pub fn all() -> Vec<Self> {
        let gpu = |adapter: tensorweld_driver::Adapter| Self {
            device: if adapter.api == Api::Cuda { Device::Cuda(adapter.index) } else { Device::Wgpu(adapter.index) },
            is_software: adapter.kind == AdapterKind::Software,
        };
        testing::adapters().into_iter().map(gpu).collect()
    }
}

pub fn cases(fixtures: &[Fixture], gpus: &[Gpu]) -> Vec<Trial> {
    if gpus.is_empty() {
        let skipped = Trial::test("gpu::all_cases", || Err("there is no GPU".into()));
        return vec![skipped.with_ignored_flag(true)];
    }
    let representatives = one_of_each_family(fixtures);
    let mut cases = Vec::new();
    for &Gpu { device, is_software } in gpus {
        for fixture in fixtures {
            let mut add = |kind: &str, is_quick: bool, test: fn(&Fixture, Device)| {
                let fixture = fixture.clone();
                let name = format!("gpu::{device}::{kind}::{}", fixture.name);
                cases.push(case(name, move || test(&fixture, device)).with_ignored_flag(is_software && !is_quick));
            };
            let name = fixture.name.as_str();
            if fixture.is_mtp {
                add("float", MTP_HEADS.contains(&name), mtp_head_matches);
                continue;
            }
            if name == ALWAYS_WITH_IMAGES {
                add("float_with_either_tower", true, images_match_with_the_tower_on_either_device);
            }
            add("float", representatives.contains(name) || ALSO_IN_FLOAT_MODE.contains(&name), |fixture, device| {
                fixture.assert_matches(&float_mode(device))
            });
            if !fixture.is_partial {
                add("default", ALWAYS_CHECKED.contains(&name), default_mode_is_close_and_exact);
            }
        }
        let name = format!("gpu::{device}::window_in_a_long_batch");
        cases.push(case(name, move || assert_window_has_room_for_a_long_batch(device)));
    }
    cases
}

/// The name of one fixture of each architecture in `models/`: one of [`ALWAYS_CHECKED`], or else the first.
fn one_of_each_family(fixtures: &[Fixture]) -> HashSet<&str> {
    let is_plain =
        |fixture: &&Fixture| fixture.name.starts_with("models/") && !fixture.is_mtp && fixture.projector.is_none();
    let mut candidates = Vec::from_iter(fixtures.iter().filter(is_plain));
    candidates.sort_by_key(|fixture| !ALWAYS_CHECKED.contains(&fixture.name.as_str()));
    assert!(candidates.iter().map(|fixture| &fixture.name).take(ALWAYS_CHECKED.len()).eq(ALWAYS_CHECKED));
    let built_in = Families::new(tensorweld_families::BUILT_IN);
    let family = |fixture: &Fixture| built_in.build(&Checkpoint::open(&fixture.model).unwrap()).unwrap().family;
    let mut families = HashSet::new();
    candidates
        .into_iter()
        .filter(|fixture| families.insert(family(fixture)))
        .map(|fixture| fixture.name.as_str())
        .collect()
}

fn mtp_head_matches(fixture: &Fixture, device: Device) {
    fixture.assert_matches(&with_batch(&float_mode(device), 1));
}

fn images_match_with_the_tower_on_either_device(fixture: &Fixture, device: Device) {
    for projector_on_cpu in [false, true] {
        let mut options = with_batch(&float_mode(device), 7);
        options.projector_on_cpu = projector_on_cpu;
        fixture.assert_matches(&options);
    }
}

fn default_mode_is_close_and_exact(fixture: &Fixture, device: Device) {
    let options = default_mode(device);
    fixture.assert_close_and_exact(&options, [1, 7, 33].map(|batch| with_batch(&options, batch)));
}
