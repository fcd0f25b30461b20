//! Tensor parallelism, whose logits must have the bits of one device for any number of ranks.

use libtest_mimic::Trial;
use tensorweld::{Device, DumpFormat, DumpOptions, KvDtype, LoadOptions, ModelFile, SplitMode, Stage};

use crate::fixture::{Fixture, case, default_mode, float_mode, folder, same_bits, with_batch};
use crate::gpu::Gpu;

/// A dense model, a rotated recurrent one and a sparse mixture of experts.
const MAIN_MODELS: [&str; 3] = ["models/llama-q8_0.gguf", "models/bonsai2-pq2_0.gguf", "models/glm-dsa.gguf"];

pub fn cases(fixtures: &[Fixture], gpus: &[Gpu]) -> Vec<Trial> {
    let mut cases = Vec::new();
    for (index, fixture) in fixtures.iter().enumerate() {
        let is_main = MAIN_MODELS.contains(&fixture.name.as_str());
        let mut add = |name: String, options: LoadOptions, ranks: usize, is_quick: bool| {
            let fixture = fixture.clone();
            let name = format!("ranks::{name}::{ranks}::{}", fixture.name);
            cases.push(case(name, move || has_the_same_bits(&fixture, &options, ranks)).with_ignored_flag(!is_quick));
        };
        for ranks in 2..=4 {
            add("cpu".to_owned(), default_mode(Device::Cpu), ranks, is_main || ranks == 2 + index % 3);
            for &Gpu { device, is_software } in gpus {
                let is_quick = if is_software { ranks == 2 && fixture.name == MAIN_MODELS[0] } else { is_main };
                add(format!("gpu::{device}"), default_mode(device), ranks, is_quick);
            }
        }
        if is_main {
            let mut quantised = default_mode(Device::Cpu);
            quantised.kv_dtype = KvDtype::Int4;
            add("cpu::int4".to_owned(), quantised, 2, true);
            add("cpu::float".to_owned(), float_mode(Device::Cpu), 3, true);
        }
    }
    for &Gpu { device, is_software } in gpus {
        let mut options = default_mode(device);
        options.cpu_experts = usize::MAX;
        options.expert_cache = Some(100_000);
        let test = move || has_the_same_bits(&Fixture::new(MAIN_MODELS[2]), &options, 2);
        cases.push(case(format!("ranks::gpu::{device}::2::offloaded_experts"), test).with_ignored_flag(is_software));
    }
    cases.push(case("ranks::shares".to_owned(), each_rank_has_its_share_of_the_work));
    cases
}

fn over_ranks(options: &LoadOptions, ranks: usize) -> LoadOptions {
    let mut options = options.clone();
    options.devices = options.devices.repeat(ranks);
    options.split_mode = SplitMode::Tensor;
    options
}

fn has_the_same_bits(fixture: &Fixture, options: &LoadOptions, ranks: usize) {
    // The last batch of most fixtures is then short, and takes other kernels.
    let options = with_batch(options, 33);
    assert!(same_bits(&fixture.logits(&over_ranks(&options, ranks)), &fixture.logits(&options)));
}

fn each_rank_has_its_share_of_the_work() {
    for name in MAIN_MODELS {
        let file = ModelFile::open(folder(name)).unwrap();
        let mut options = over_ranks(&default_mode(Device::Cpu), 2);
        options.split = vec![3.0, 1.0];
        let fixture = Fixture::new(name);
        assert!(same_bits(&fixture.logits(&options), &fixture.logits(&default_mode(Device::Cpu))), "{name}");

        let mut dump = DumpOptions::default();
        dump.stage = Stage::Fused;
        let steps = file.dump(&options, &dump).unwrap().render(DumpFormat::Text);
        let gathers = steps.lines().filter(|line| line.starts_with("step ") && line.contains(": send_to_ranks blk."));
        // The matrices of the mixture of experts are so small that their padding hides their size.
        if name.contains("glm") {
            assert!(gathers.into_iter().any(|line| line.contains("ffn_up_exps")), "{steps}");
            continue;
        }
        // Every layer gathers before and after the last matmul of its attention or its scan, and of its MLP.
        assert_eq!(gathers.count(), 4 * file.info(&options).unwrap().layers, "{steps}");
        let weights = |options: &LoadOptions| {
            Vec::from_iter(file.info(options).unwrap().placement.iter().map(|share| share.weight_bytes as f64))
        };
        let whole = weights(&default_mode(Device::Cpu))[0];
        let [larger, smaller] = weights(&options)[..] else { panic!("{name} is not on two ranks") };
        assert!(smaller < 0.6 * whole && smaller < larger && larger < whole, "{name}: {smaller}, {larger} of {whole}");
    }
}
