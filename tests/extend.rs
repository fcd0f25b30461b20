//! Ops and families from another crate, written with the public crate alone. Those in `examples/` are tested here.

#![allow(dead_code, reason = "each example has its own main")]

#[path = "../examples/anchor_kernels.rs"]
mod anchor_kernels;
#[path = "../examples/anchor_op.rs"]
mod anchor_op;
#[path = "cli/support.rs"]
mod cli;
#[path = "../examples/family.rs"]
mod family;
#[path = "../examples/fused_op.rs"]
mod fused_op;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};

use anchor_op::{MovingAverage, moving_average};
use cli::{fixture, fixture_logits, fixture_tokens, read_rows};
use tensorweld::extend::{
    Anchor, BuildResult, Call, CpuKernel, Decoder, Family, GraphResult, Layers, Scope, Source, Threads, Type, Value,
    select_rows,
};
use tensorweld::testing::OpTest;
use tensorweld::{
    Activations, CheckOptions, Device, Dump, DumpFormat, DumpOptions, Error, GenerateOptions, KvDtype, LoadOptions,
    LoadProgress, Model, ModelFile, ProfileOptions, Registry, Stage,
};
use tensorweld_driver::{Api, testing};

const MIXTRAL: &str = "../mixtral";

/// The CPU, and then each GPU.
fn devices() -> Vec<Device> {
    let gpus = testing::adapters().into_iter().map(|adapter| {
        if adapter.api == Api::Cuda { Device::Cuda(adapter.index) } else { Device::Wgpu(adapter.index) }
    });
    [Device::Cpu].into_iter().chain(gpus).collect()
}

fn options(family: Family, device: Device) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.devices = vec![device];
    options.kv_dtype = KvDtype::F32;
    options.batch = Some(16);
    options.registry = Registry::default().with_family(family).with_op::<MovingAverage>("moving_average");
    options
}

fn load(name: &str, family: Family, device: Device) -> tensorweld::Result<Model> {
    ModelFile::open(fixture(name))?.load(&options(family, device))
}

/// A model with the Llama fixture's embedding and LM head, and `between` as the sublayer of each layer.
fn around<'g>(
    s: Scope<'g>,
    source: &Source<'_>,
    between: impl Fn(Scope<'g>, Value<'g>) -> Value<'g>,
) -> BuildResult<Value<'g>> {
    source.ignore("blk.");
    let decoder = Decoder::read(source)?;
    let x = decoder.blocks(s).fold(decoder.embedding(s), |x, s| x + between(s, x));
    Ok(decoder.head(s, select_rows(x)))
}

#[test]
fn the_example_ops_pass_on_every_backend() {
    let test = |width| OpTest::new(&[&[width]]).with_devices(&devices());
    let fused = test(200).run(|_, x| fused_op::gelu(x[0])).unwrap();
    let reference_only = test(48).run(|s, x| moving_average(s, x[0].exp(), 0.9) * x[0]).unwrap();
    let with_kernels = test(300).run(|s, x| s.anchor(anchor_kernels::CumulativeSum, x)).unwrap();
    let beside_cpu = |outcomes: &[tensorweld::testing::Outcome]| {
        outcomes.iter().filter(|outcome| outcome.backend.contains(" + cpu")).count()
    };
    assert!(fused.len() >= devices().len() && with_kernels.iter().all(|outcome| outcome.error > 0.0));
    assert_eq!(
        [beside_cpu(&fused), beside_cpu(&reference_only), beside_cpu(&with_kernels)],
        [0, devices().len() - 1, 0]
    );
}

#[test]
fn the_example_family_matches_transformers_on_every_backend() {
    let refusal = ModelFile::open(fixture(MIXTRAL)).unwrap().info(&LoadOptions::default()).unwrap_err();
    assert!(refusal.to_string().contains("unknown architecture"), "{refusal}");

    let tokens = fixture_tokens(MIXTRAL);
    let expected_logits = fixture_logits(MIXTRAL).concat();
    let expected_layer_output = read_rows(&fixture(MIXTRAL).with_extension("layer0.npy")).concat();
    let agree = |got: &[f32], expected: &[f32]| {
        got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-4)
    };
    for device in devices() {
        let mut float_mode = options(family::MIXTRAL, device);
        float_mode.activations = Activations::F32;
        let model = ModelFile::open(fixture(MIXTRAL)).unwrap().load(&float_mode).unwrap();
        assert!(agree(&all_logits(&model, &tokens), &expected_logits), "{device}");
        let captured = model.capture(&tokens, &["blk.0.out"]).unwrap();
        assert!(agree(&captured[0].values, &expected_layer_output), "{device}");
    }
}

fn all_logits(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let mut logits = Vec::new();
    let mut rows = model.logits(tokens).unwrap();
    while let Some(batch) = rows.next_batch().unwrap() {
        logits.extend_from_slice(batch);
    }
    logits
}

#[test]
fn a_model_with_an_op_from_outside_generates_dumps_and_profiles_on_every_backend() {
    let family = Family::new("llama", |s, source| around(s, source, |s, x| fused_op::gelu(moving_average(s, x, 0.5))));
    for device in devices() {
        let model = load(cli::LLAMA, family, device).unwrap();
        let mut generation = GenerateOptions::default();
        generation.seed = Some(1);
        generation.max_tokens = Some(30);
        generation.ignore_eos = true;
        let drafted = model.generate("1212121", &generation).unwrap().wait().unwrap();
        generation.no_drafts = true;
        assert_eq!(model.generate("1212121", &generation).unwrap().wait().unwrap().tokens, drafted.tokens);
        assert!(model.check(&CheckOptions::default()).unwrap().ok);

        let mut once = ProfileOptions::default();
        once.repeats = Some(1);
        let profile = model.profile(&once).unwrap();
        let own = profile.kinds.iter().find(|kind| kind.op == "moving_average").unwrap();
        assert!(own.seconds > 0.0 && profile.ceilings[own.device].device.starts_with("cpu"), "{profile}");
    }

    let file = ModelFile::open(fixture(cli::LLAMA)).unwrap();
    let options = options(family, Device::Cpu);
    let mut stage = DumpOptions::default();
    assert!(file.dump(&options, &stage).unwrap().render(DumpFormat::Text).contains("reference (slow"));
    stage.stage = Stage::Graph;
    let json = file.dump(&options, &stage).unwrap().render(DumpFormat::Json);
    assert_eq!(Dump::from_json(&json, &options.registry).unwrap().render(DumpFormat::Json), json);
    assert!(
        Dump::from_json(&json, &Registry::default())
            .unwrap_err()
            .to_string()
            .contains("moving_average is not registered")
    );

    // Values inside a fused step, against the formula.
    let names = ["blk.0.moving_average", "blk.0.mul_6"];
    let [x, y] =
        load(cli::LLAMA, family, Device::Cpu).unwrap().capture(&[5, 6, 7], &names).unwrap().try_into().unwrap();
    let gelu = |x: f32| 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x.powi(3))).tanh());
    assert!(x.shape[0] == 3 && x.values.iter().zip(&y.values).all(|(&x, y)| (gelu(x) - y).abs() < 1e-5 && x != 0.0));
}

/// Doubles its input. Its CPU kernel also adds an error, which is a function of the number of rows in the call.
#[derive(Debug)]
struct Faulty(fn(usize) -> f32);

impl Anchor for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn infer(&self, inputs: &[Type]) -> GraphResult<Type> {
        Ok(inputs[0])
    }

    fn reference(&self, call: Call<'_, '_>) {
        let x = call.floats(0);
        for (y, x) in call.output.iter_mut().zip(x) {
            *y = 2.0 * x;
        }
    }

    fn cpu_kernel(&self) -> Option<&dyn CpuKernel> {
        Some(self)
    }
}

impl CpuKernel for Faulty {
    fn run(&self, call: Call<'_, '_>, _: &mut dyn Threads) {
        let x = call.floats(0);
        let fault = self.0(call.output.len() / call.types[0].width());
        for (y, x) in call.output.iter_mut().zip(x) {
            *y = 2.0 * x + fault;
        }
    }
}

#[test]
fn the_harness_finds_a_wrong_kernel_and_one_that_depends_on_its_batch() {
    let run = |fault| OpTest::new(&[&[8]]).with_devices(&[Device::Cpu]).run(|s, x| s.anchor(Faulty(fault), x));
    assert!(run(|_| 0.0).is_ok());
    assert!(run(|_| 0.01).unwrap_err().to_string().contains("element 0 is"));
    assert!(run(|rows| 1e-7 * rows as f32).unwrap_err().to_string().contains("bits differ"));
}

#[test]
fn a_check_names_the_step_that_departs_and_none_of_those_that_follow() {
    let family = Family::new("llama", |s, source| {
        let layer = AtomicUsize::new(0);
        // Only the second layer's kernel is wrong, and only when it decodes.
        let faults: [fn(usize) -> f32; 2] = [|_| 0.0, |rows| f32::from(rows == 1)];
        around(s, source, |s, x| s.anchor(Faulty(faults[layer.fetch_add(1, Ordering::Relaxed) % 2]), &[x]))
    });
    let report = load(cli::LLAMA, family, Device::Cpu).unwrap().check(&CheckOptions::default()).unwrap();
    assert_eq!((report.ok, report.departure.unwrap().name.as_str()), (false, "blk.1.faulty"));
    assert!(report.steps.iter().all(|step| step.op == "faulty" || step.error < 1e-5));
}

#[test]
fn a_wrong_shape_is_an_error_with_the_layer_the_op_and_both_shapes() {
    let refusal = |family| load(cli::LLAMA, family, Device::Cpu).err().unwrap().to_string();
    let sum = refusal(Family::new("llama", |s, source| around(s, source, |s, x| x.within(s).slice(0..5))));
    assert_eq!(
        sum,
        "blk.0.add = add(token_embd.embed: f32[tokens, 96], blk.0.slice: f32[tokens, 5]): \
         shapes [96] and [5] do not broadcast"
    );
    let matmul = refusal(Family::new("llama", |s, source| around(s, source, |s, x| s.linear("ffn_up", x, 7))));
    assert!(["blk.0.ffn_up", "160", "7"].iter().all(|part| matmul.contains(part)), "{matmul}");
}

#[test]
fn a_load_can_be_cancelled_on_every_backend() {
    for device in devices() {
        let stop = |progress| {
            if matches!(progress, LoadProgress::Weights { .. }) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let loaded =
            ModelFile::open(fixture(MIXTRAL)).unwrap().load_with_progress(&options(family::MIXTRAL, device), stop);
        assert!(matches!(loaded, Err(Error::Cancelled)), "{device}");
    }
}
