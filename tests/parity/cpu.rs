//! The cases on the reference backend, and on every instruction set of the CPU.

use libtest_mimic::Trial;
use tensorweld::{Activations, Device, DumpFormat, DumpOptions, InstructionSet, KvDtype, LoadOptions, ModelFile};

use crate::fixture::{
    FLOAT_TOLERANCE, Fixture, assert_window_has_room_for_a_long_batch, case, default_mode, float_mode, same_bits,
    with_batch,
};

pub fn cases(fixtures: &[Fixture]) -> Vec<Trial> {
    let mut cases = Vec::new();
    for fixture in fixtures {
        let mut add = |kind: &str, test: fn(&Fixture)| {
            let fixture = fixture.clone();
            cases.push(case(format!("{kind}::{}", fixture.name), move || test(&fixture)));
        };
        add("reference::float", reference_matches);
        add("cpu::float", float_mode_matches);
        if !fixture.is_mtp && fixture.projector.is_none() {
            add("cpu::kernels", no_step_runs_on_the_reference);
        }
        if !fixture.is_mtp && !fixture.is_partial {
            add("cpu::default", default_mode_is_close_and_exact);
            add("cpu::quantised_kv_cache", quantised_kv_caches_cost_what_their_bits_allow);
        }
    }
    cases.push(case("cpu::window_in_a_long_batch".to_owned(), || assert_window_has_room_for_a_long_batch(Device::Cpu)));
    cases
}

/// The options once for each instruction set that this machine has, which is each that is chosen when it is the cap.
fn on_each_instruction_set(fixture: &Fixture, options: &LoadOptions) -> Vec<LoadOptions> {
    use InstructionSet::{Avx2, Avx512, Avx512Vnni, AvxVnni, Neon, Portable};

    let file = ModelFile::open(&fixture.model).unwrap();
    let capped = |set: InstructionSet| {
        let mut options = options.clone();
        options.instruction_set = Some(set);
        file.info(&options).unwrap().device.contains(&format!("({set},")).then_some(options)
    };
    let all = Vec::from_iter([Portable, Neon, Avx2, AvxVnni, Avx512, Avx512Vnni].into_iter().filter_map(capped));
    assert_eq!(all[0].instruction_set, Some(Portable));
    all
}

fn reference_matches(fixture: &Fixture) {
    fixture.assert_matches(&with_batch(&float_mode(Device::Reference), 40));
}

fn no_step_runs_on_the_reference(fixture: &Fixture) {
    let file = ModelFile::open(&fixture.model).unwrap();
    let plan = file.dump(&default_mode(Device::Cpu), &DumpOptions::default()).unwrap().render(DumpFormat::Text);
    let kernels = Vec::from_iter(plan.lines().filter(|line| line.starts_with("  kernel ")));
    assert!(!kernels.is_empty(), "{plan}");
    assert_eq!(kernels.iter().find(|kernel| kernel.contains("reference")), None);
}

fn float_mode_matches(fixture: &Fixture) {
    for options in on_each_instruction_set(fixture, &float_mode(Device::Cpu)) {
        fixture.assert_matches(&options);
    }
}

fn default_mode_is_close_and_exact(fixture: &Fixture) {
    for options in on_each_instruction_set(fixture, &default_mode(Device::Cpu)) {
        let schedule = |(batch, threads)| {
            let mut other = with_batch(&options, batch);
            other.threads = Some(threads);
            other
        };
        fixture.assert_close_and_exact(&options, [(1, 2), (7, 1), (33, 3)].map(schedule));
    }
}

fn quantised_kv_caches_cost_what_their_bits_allow(fixture: &Fixture) {
    for (kv_dtype, limit) in [(KvDtype::Int8, 0.02), (KvDtype::Int4, 0.45)] {
        let mut options = default_mode(Device::Cpu);
        options.activations = Activations::F32;
        options.kv_dtype = kv_dtype;
        let logits = fixture.logits(&options);
        let median = fixture.errors(&logits).median;
        assert!(FLOAT_TOLERANCE < median && median <= limit, "the median error is {median} with {kv_dtype}");
        assert!(same_bits(&fixture.logits(&with_batch(&options, 7)), &logits), "bits differ with {kv_dtype}");
    }
}
