//! Every fixture model against transformers' logits, on every instruction set and GPU that this machine has.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tensorweld::{Activations, Device, InstructionSet, KvDtype, LoadOptions, ModelFile};
use tensorweld_devices::{Adapter, Api, Kind, testing};

/// What a software adapter, which is slow to compile kernels, runs by default.
const FEW: [&str; 3] = ["bonsai2-tied.gguf", "glm-dsa.gguf", "llama-f16.gguf"];

struct Fixture {
    model: PathBuf,
    tokens: Vec<u32>,
    /// `[tokens, vocabulary]`
    expected: Vec<f32>,
    /// Whether those are its draft block's, which has no row for the first token.
    is_mtp: bool,
}

fn fixtures() -> Vec<Fixture> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let models = paths.filter(|path| path.extension().is_none_or(|extension| extension == "gguf"));
    let fixtures: Vec<Fixture> = models.map(|model| Fixture::new(model, false)).collect();
    assert!(fixtures.len() >= 28, "fixtures are missing");
    fixtures
}

impl Fixture {
    fn new(model: PathBuf, is_mtp: bool) -> Self {
        let tokens = fs::read_to_string(model.with_extension("tokens")).unwrap();
        let expected = File::open(model.with_extension(if is_mtp { "mtp.npy" } else { "logits.npy" })).unwrap();
        let tokens = tokens.split_whitespace().map(|id| id.parse().unwrap()).collect();
        Self { model, tokens, expected: npyz::NpyFile::new(expected).unwrap().into_vec().unwrap(), is_mtp }
    }

    fn logits(&self, configure: impl FnOnce(&mut LoadOptions)) -> Vec<f32> {
        let mut options = LoadOptions::default();
        options.devices = vec![Device::Cpu];
        options.no_drafts = !self.is_mtp;
        configure(&mut options);
        let model = ModelFile::open(&self.model).unwrap().load(&options).unwrap();
        let (mut rows, mut logits) = (
            if self.is_mtp { model.draft_logits(&self.tokens) } else { model.logits(&self.tokens) }.unwrap(),
            Vec::new(),
        );
        while let Some(batch) = rows.next_batch().unwrap() {
            logits.extend(batch);
        }
        logits
    }

    /// The median and the largest relative L2 error of a position.
    fn errors(&self, logits: &[f32]) -> (f32, f32) {
        assert_eq!(logits.len(), self.expected.len());
        let error = |(got, want): (&[f32], &[f32])| {
            let distance: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
            (distance / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
        };
        let vocabulary = logits.len() / (self.tokens.len() - usize::from(self.is_mtp));
        let mut errors: Vec<f32> = logits.chunks(vocabulary).zip(self.expected.chunks(vocabulary)).map(error).collect();
        assert!(errors.iter().all(|error| error.is_finite()), "{:?} gives NaN", self.model);
        errors.sort_by(f32::total_cmp);
        (errors[errors.len() / 2], errors[errors.len() - 1])
    }

    fn is_one_of_few(&self) -> bool {
        FEW.iter().any(|name| self.model.ends_with(name))
    }

    /// Holds a GPU to the CPU's bounds, and to the same bits at every batch size.
    fn check_on(&self, adapter: &Adapter) {
        let device = device_of(adapter);
        let precise =
            self.logits(|o| (o.devices, o.activations, o.kv_dtype) = (vec![device], Activations::F32, KvDtype::F32));
        let (_, largest) = self.errors(&precise);
        assert!(largest <= 1e-4, "{:?} on {device}: {largest}", self.model);

        let logits = self.logits(|o| o.devices = vec![device]);
        let (median, largest) = self.errors(&logits);
        assert!(median <= 0.035 && largest <= 0.12, "{:?} on {device}: {median}, {largest}", self.model);
        for batch in [1, 7, 33] {
            let other = self.logits(|o| (o.devices, o.batch) = (vec![device], Some(batch)));
            assert!(same_bits(&other, &logits), "{:?} on {device} differs with batch {batch}", self.model);
        }
    }

    /// The sets that are chosen when they are the cap, which are those that this machine has.
    fn instruction_sets(&self) -> Vec<InstructionSet> {
        use InstructionSet::{Avx2, Avx512, Avx512Vnni, AvxVnni, Neon, Portable};
        let chosen = |set: &InstructionSet| {
            let mut options = LoadOptions::default();
            (options.devices, options.instruction_set) = (vec![Device::Cpu], Some(*set));
            ModelFile::open(&self.model).unwrap().info(&options).unwrap().device.contains(&format!("({set},"))
        };
        let sets: Vec<_> = [Portable, Neon, Avx2, AvxVnni, Avx512, Avx512Vnni].into_iter().filter(chosen).collect();
        assert!(sets.contains(&Portable));
        sets
    }
}

fn device_of(adapter: &Adapter) -> Device {
    if adapter.api == Api::Cuda { Device::Cuda(adapter.index) } else { Device::Wgpu(adapter.index) }
}

fn same_bits(a: &[f32], b: &[f32]) -> bool {
    a.iter().map(|x| x.to_bits()).eq(b.iter().map(|x| x.to_bits()))
}

#[test]
fn the_reference_device_matches_transformers() {
    for fixture in fixtures() {
        let logits =
            fixture.logits(|o| (o.devices, o.kv_dtype, o.batch) = (vec![Device::Reference], KvDtype::F32, Some(40)));
        let (_, largest) = fixture.errors(&logits);
        assert!(largest <= 1e-4, "{:?}: {largest}", fixture.model);
    }
}

#[test]
fn float_activations_match_transformers() {
    for fixture in fixtures() {
        for set in fixture.instruction_sets() {
            let logits = fixture.logits(|o| {
                (o.instruction_set, o.activations, o.kv_dtype) = (Some(set), Activations::F32, KvDtype::F32)
            });
            let (_, largest) = fixture.errors(&logits);
            assert!(largest <= 1e-4, "{:?} on {set}: {largest}", fixture.model);
        }
    }
}

#[test]
fn the_fast_path_is_close_and_has_the_same_bits_at_every_batch_size_and_thread_count() {
    for fixture in fixtures() {
        for set in fixture.instruction_sets() {
            let logits = fixture.logits(|o| o.instruction_set = Some(set));
            let (median, largest) = fixture.errors(&logits);
            assert!(median <= 0.035 && largest <= 0.12, "{:?} on {set}: {median}, {largest}", fixture.model);

            for (batch, threads) in [(1, 2), (7, 1), (33, 3)] {
                let other = fixture
                    .logits(|o| (o.instruction_set, o.batch, o.threads) = (Some(set), Some(batch), Some(threads)));
                let same = same_bits(&other, &logits);
                assert!(same, "{:?} on {set} differs with batch {batch} and {threads} threads", fixture.model);
            }
        }
    }
}

#[test]
fn draft_blocks_match_transformers() {
    let devices: Vec<_> =
        [Device::Reference, Device::Cpu].into_iter().chain(testing::adapters().iter().map(device_of)).collect();
    for model in fixtures().into_iter().map(|it| it.model).filter(|model| model.with_extension("mtp.npy").exists()) {
        let fixture = Fixture::new(model, true);
        for &device in &devices {
            let logits = fixture.logits(|o| {
                (o.devices, o.activations, o.kv_dtype, o.batch) =
                    (vec![device], Activations::F32, KvDtype::F32, Some(1))
            });
            let (_, largest) = fixture.errors(&logits);
            assert!(largest <= 1e-4, "{:?} on {device}: {largest}", fixture.model);
        }
    }
}

#[test]
fn coded_caches_cost_what_their_bits_allow_and_stay_exact() {
    for fixture in fixtures() {
        for (kv_dtype, limit) in [(KvDtype::Int8, 0.02), (KvDtype::Int4, 0.45)] {
            let logits =
                |batch| fixture.logits(|o| (o.activations, o.kv_dtype, o.batch) = (Activations::F32, kv_dtype, batch));
            let (median, _) = fixture.errors(&logits(None));
            assert!(1e-4 < median && median <= limit, "{:?} with {kv_dtype}: {median}", fixture.model);
            assert!(same_bits(&logits(Some(7)), &logits(None)), "{:?} with {kv_dtype}", fixture.model);
        }
    }
}

#[test]
fn gpus_match_transformers_and_have_the_same_bits_at_every_batch_size() {
    let (few, rest): (Vec<_>, Vec<_>) = fixtures().into_iter().partition(Fixture::is_one_of_few);
    assert_eq!(few.len(), FEW.len());
    for adapter in testing::adapters() {
        let rest = if adapter.kind == Kind::Software { &[] } else { &rest[..] };
        few.iter().chain(rest).for_each(|fixture| fixture.check_on(&adapter));
    }
}

#[test]
#[ignore = "it takes many minutes"]
fn software_adapters_pass_on_the_other_fixtures_too() {
    for adapter in testing::adapters().iter().filter(|adapter| adapter.kind == Kind::Software) {
        fixtures().iter().filter(|fixture| !fixture.is_one_of_few()).for_each(|fixture| fixture.check_on(adapter));
    }
}
