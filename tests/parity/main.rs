//! Every fixture model against transformers' logits, on every instruction set and GPU that this machine has.

mod drafters;
mod folders;
mod settings;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tensorweld::{Activations, Device, Image, InstructionSet, KvDtype, LoadOptions, ModelFile};
use tensorweld_driver::{Adapter, Api, Kind, testing};

/// What a software adapter, which is slow to compile kernels, runs by default.
const FEW: [&str; 3] = ["bonsai2-tied.gguf", "glm-dsa.gguf", "llama-f16.gguf"];

struct Fixture {
    model: PathBuf,
    tokens: Vec<u32>,
    /// `[tokens, vocabulary]`
    expected: Vec<f32>,
    /// Whether those are its draft block's, which has no row for the first token.
    is_mtp: bool,
    /// If its tokens have the places of images.
    projector: Option<PathBuf>,
}

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn read_ids(text: &str) -> Vec<u32> {
    text.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

fn read_floats(path: PathBuf) -> Vec<f32> {
    npyz::NpyFile::new(File::open(path).unwrap()).unwrap().into_vec().unwrap()
}

/// The relative L2 error of each row, from the least to the largest.
fn row_errors(got: &[f32], want: &[f32], width: usize) -> Vec<f32> {
    assert_eq!(got.len(), want.len());
    let error = |(got, want): (&[f32], &[f32])| {
        let distance: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
        (distance / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
    };
    let mut errors: Vec<f32> = got.chunks(width).zip(want.chunks(width)).map(error).collect();
    errors.sort_by(f32::total_cmp);
    errors
}

fn devices() -> Vec<Device> {
    [Device::Reference, Device::Cpu].into_iter().chain(testing::adapters().iter().map(device_of)).collect()
}

fn fixtures() -> Vec<Fixture> {
    let paths = fs::read_dir(folder("models")).unwrap().map(|entry| entry.unwrap().path());
    let models = Vec::from_iter(paths.filter(|path| path.extension().is_none_or(|extension| extension == "gguf")));
    let with_images = Vec::from_iter(models.iter().filter_map(|model| Fixture::with_images(model)));
    assert!(models.len() >= 29 && with_images.len() >= 4, "fixtures are missing");
    models.into_iter().map(|model| Fixture::new(model, false)).chain(with_images).collect()
}

impl Fixture {
    fn new(model: PathBuf, is_mtp: bool) -> Self {
        let tokens = read_ids(&fs::read_to_string(model.with_extension("tokens")).unwrap());
        let expected = read_floats(model.with_extension(if is_mtp { "mtp.npy" } else { "logits.npy" }));
        Self { model, tokens, expected, is_mtp, projector: None }
    }

    fn with_images(model: &Path) -> Option<Self> {
        let stem = folder("images").join(model.file_name()?);
        let projector =
            ["mmproj", "mmproj.gguf"].map(|end| stem.with_extension(end)).into_iter().find(|it| it.exists());
        projector.is_some().then(|| Self { model: model.to_owned(), projector, ..Self::new(stem, false) })
    }

    fn logits(&self, configure: impl FnOnce(&mut LoadOptions)) -> Vec<f32> {
        let mut options = LoadOptions::default();
        options.devices = vec![Device::Cpu];
        options.no_drafts = !self.is_mtp;
        options.projector = self.projector.clone();
        configure(&mut options);
        let (model, mut logits) = (ModelFile::open(&self.model).unwrap().load(&options).unwrap(), Vec::new());
        let images = self.projector.iter().flat_map(|_| ["images/wide.png", "images/tall.png"]);
        let images = Vec::from_iter(images.map(|name| Image::open(folder(name)).unwrap()));
        let rows = if self.is_mtp {
            model.draft_logits(&self.tokens)
        } else {
            model.logits_with_images(&self.tokens, &images)
        };
        let mut rows = rows.unwrap();
        while let Some(batch) = rows.next_batch().unwrap() {
            logits.extend(batch);
        }
        logits
    }

    /// The median and the largest relative L2 error of a position.
    fn errors(&self, logits: &[f32]) -> (f32, f32) {
        let errors = row_errors(logits, &self.expected, logits.len() / (self.tokens.len() - usize::from(self.is_mtp)));
        assert!(errors.iter().all(|error| error.is_finite()), "{:?} gives NaN", self.model);
        (errors[errors.len() / 2], errors[errors.len() - 1])
    }

    fn is_one_of_few(&self) -> bool {
        self.projector.is_none() && FEW.iter().any(|name| self.model.ends_with(name))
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
    let (devices, models) = (devices(), fixtures().into_iter().filter(|it| it.projector.is_none()).map(|it| it.model));
    for model in models.filter(|model| model.with_extension("mtp.npy").exists()) {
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
fn images_match_transformers_with_the_tower_on_either_device() {
    let fixture = Fixture::with_images(&folder("models/bonsai2-tied.gguf")).unwrap();
    for (adapter, on_cpu) in testing::adapters().iter().flat_map(|adapter| [(adapter, false), (adapter, true)]) {
        let logits = fixture.logits(|o| {
            (o.devices, o.activations, o.kv_dtype) = (vec![device_of(adapter)], Activations::F32, KvDtype::F32);
            (o.projector_on_cpu, o.batch) = (on_cpu, Some(7));
        });
        let (_, largest) = fixture.errors(&logits);
        assert!(largest <= 1e-4, "on {}: {largest}", adapter.name);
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
fn the_ring_of_a_window_has_room_for_a_long_step() {
    let mut fixture = Fixture::new(folder("models/gemma4.gguf"), false);
    fixture.tokens = fixture.tokens.iter().copied().cycle().take(700).collect();
    for device in devices().into_iter().filter(|&device| device != Device::Reference) {
        let [long, short] =
            [640, 16].map(|batch| fixture.logits(|o| (o.devices, o.batch) = (vec![device], Some(batch))));
        assert!(same_bits(&long, &short), "{device}");
    }
}

#[test]
#[ignore = "it takes many minutes"]
fn software_adapters_pass_on_the_other_fixtures_too() {
    for adapter in testing::adapters().iter().filter(|adapter| adapter.kind == Kind::Software) {
        fixtures().iter().filter(|fixture| !fixture.is_one_of_few()).for_each(|fixture| fixture.check_on(adapter));
    }
}
