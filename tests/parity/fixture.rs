//! The fixture models, their expected logits, and the bounds that every backend is held to.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use libtest_mimic::Trial;
use tensorweld::{Activations, Device, Image, KvDtype, LoadOptions, ModelFile};

/// The largest relative L2 error of a position when nothing is rounded.
pub const FLOAT_TOLERANCE: f32 = 1e-4;
/// The bound on the median error of a position with default options, which round activations.
const DEFAULT_MEDIAN_TOLERANCE: f32 = 0.035;
/// The bound on the error of any position with default options.
const DEFAULT_MAX_TOLERANCE: f32 = 0.12;
/// The fixtures outside `models` hold the logits of only this many last tokens.
const FOLDER_ROWS: usize = 8;
/// The most tokens of an image in Gemma 4's fixtures. Their GGUF files have no key for it.
const GEMMA4_IMAGE_TOKENS: usize = 70;

/// A tiny model, some tokens, and the logits that an independent implementation gave for them.
#[derive(Clone)]
pub struct Fixture {
    /// Such as `models/glm-dsa.gguf`, with `+mtp` or `+images` after it for those variants.
    pub name: String,
    pub model: PathBuf,
    pub tokens: Vec<u32>,
    /// The expected logits, as `[rows, vocabulary]`.
    pub expected: Vec<f32>,
    /// Whether the logits are the MTP head's, which has no row for the first token.
    pub is_mtp: bool,
    /// The vision tower, if the tokens have places for images.
    pub projector: Option<PathBuf>,
    /// Whether it has only the last rows, and so serves only for comparing in float mode.
    pub is_partial: bool,
}

/// The relative L2 errors of a fixture's positions.
pub struct Errors {
    pub median: f32,
    pub max: f32,
}

/// A test case that passes unless `test` panics.
pub fn case(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

/// The path of something in `tests/fixtures`.
pub fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The names of the entries of a folder of fixtures, in alphabetical order.
pub fn names_in(name: &str) -> Vec<String> {
    let mut names = Vec::from_iter(
        fs::read_dir(folder(name)).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()),
    );
    names.sort();
    names
}

pub fn read_ids(text: &str) -> Vec<u32> {
    text.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

pub fn read_floats(path: PathBuf) -> Vec<f32> {
    npyz::NpyFile::new(BufReader::new(File::open(path).unwrap())).unwrap().into_vec().unwrap()
}

/// The relative L2 error of each row, from the least to the largest.
pub fn row_errors(got: &[f32], want: &[f32], width: usize) -> Vec<f32> {
    assert_eq!(got.len(), want.len());
    let error = |(got, want): (&[f32], &[f32])| {
        let distance: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
        (distance / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
    };
    let mut errors: Vec<f32> = got.chunks(width).zip(want.chunks(width)).map(error).collect();
    errors.sort_by(f32::total_cmp);
    errors
}

pub fn same_bits(a: &[f32], b: &[f32]) -> bool {
    a.iter().map(|x| x.to_bits()).eq(b.iter().map(|x| x.to_bits()))
}

/// Default options on one device.
pub fn default_mode(device: Device) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.devices = vec![device];
    options
}

/// Options that round neither activations nor the KV cache.
pub fn float_mode(device: Device) -> LoadOptions {
    let mut options = default_mode(device);
    options.activations = Activations::F32;
    options.kv_dtype = KvDtype::F32;
    options
}

/// The same options with another batch size.
pub fn with_batch(options: &LoadOptions, batch: usize) -> LoadOptions {
    let mut options = options.clone();
    options.batch = Some(batch);
    options
}

impl Fixture {
    /// Every model, then again with its MTP head and with images, if it has logits for those.
    pub fn all() -> Vec<Self> {
        let mut fixtures = Vec::new();
        for parent in ["models", "folders", "published", "packings"] {
            for file in names_in(parent) {
                let name = format!("{parent}/{file}");
                if file.ends_with(".gguf") || folder(&name).is_dir() {
                    fixtures.push(Self::new(&name));
                    fixtures.extend(Self::with_mtp(&name));
                    fixtures.extend(Self::with_images(&name));
                }
            }
        }
        for file in names_in("multimodal") {
            fixtures.extend(Self::multimodal(&format!("multimodal/{file}")));
        }
        let count = |is_counted: fn(&Self) -> bool| fixtures.iter().filter(|fixture| is_counted(fixture)).count();
        assert!(count(|fixture| fixture.is_plain()) >= 30, "models are missing");
        assert!(count(|fixture| fixture.is_partial) >= 70, "folders are missing");
        assert!(count(|fixture| fixture.projector.is_some()) >= 15, "vision towers are missing");
        fixtures
    }

    /// The model of this name in `tests/fixtures`, with its own logits.
    pub fn new(name: &str) -> Self {
        let model = folder(name);
        Self {
            name: name.to_owned(),
            tokens: read_ids(&fs::read_to_string(model.with_extension("tokens")).unwrap()),
            expected: read_floats(model.with_extension("logits.npy")),
            is_mtp: false,
            projector: None,
            is_partial: ["folders/", "published/", "packings/"].iter().any(|parent| name.starts_with(parent)),
            model,
        }
    }

    fn with_mtp(name: &str) -> Option<Self> {
        let logits = Some(folder(name).with_extension("mtp.npy")).filter(|path| path.exists())?;
        Some(Self { name: format!("{name}+mtp"), expected: read_floats(logits), is_mtp: true, ..Self::new(name) })
    }

    fn with_images(name: &str) -> Option<Self> {
        let stem = format!("images/{}", name.strip_prefix("models/")?);
        let candidates = ["mmproj", "mmproj.gguf"].map(|extension| folder(&stem).with_extension(extension));
        let projector = candidates.into_iter().find(|path| path.exists())?;
        Some(Self {
            name: format!("{name}+images"),
            model: folder(name),
            projector: Some(projector),
            ..Self::new(&stem)
        })
    }

    /// A folder with its own tower, or a GGUF file with the projector beside it. Any other name gives `None`.
    pub fn multimodal(name: &str) -> Option<Self> {
        let projector = match name.strip_suffix(".gguf") {
            Some(stem) => Some(folder(&format!("{stem}.mmproj.gguf"))).filter(|path| path.exists())?,
            None => Some(folder(name)).filter(|path| path.is_dir())?,
        };
        Some(Self { projector: Some(projector), is_partial: true, ..Self::new(name) })
    }

    /// Whether it has all the logits of a model alone, with no MTP head and no images.
    pub fn is_plain(&self) -> bool {
        !self.is_mtp && !self.is_partial && self.projector.is_none()
    }

    /// The logits that the engine gives for all of the fixture's tokens.
    pub fn logits(&self, options: &LoadOptions) -> Vec<f32> {
        let mut options = options.clone();
        options.no_drafts = !self.is_mtp;
        options.projector.clone_from(&self.projector);
        options.image_tokens = self.name.starts_with("multimodal/gemma4").then_some(GEMMA4_IMAGE_TOKENS);
        let model = ModelFile::open(&self.model).unwrap().load(&options).unwrap();
        let image_names = self.projector.iter().flat_map(|_| ["images/wide.png", "images/tall.png"]);
        let images = Vec::from_iter(image_names.map(|name| Image::open(folder(name)).unwrap()));
        let rows = if self.is_mtp {
            model.draft_logits(&self.tokens)
        } else {
            model.logits_with_images(&self.tokens, &images)
        };
        let mut rows = rows.unwrap();
        let mut logits = Vec::new();
        while let Some(batch) = rows.next_batch().unwrap() {
            logits.extend(batch);
        }
        logits
    }

    /// Compares logits with the expected ones.
    pub fn errors(&self, logits: &[f32]) -> Errors {
        let all_rows = self.tokens.len() - usize::from(self.is_mtp);
        let vocabulary = logits.len() / all_rows;
        let rows = if self.is_partial { FOLDER_ROWS } else { all_rows };
        let errors = row_errors(&logits[(all_rows - rows) * vocabulary..], &self.expected, vocabulary);
        assert!(errors.iter().all(|error| error.is_finite()), "the logits hold NaN");
        Errors { median: errors[rows / 2], max: errors[rows - 1] }
    }

    /// Requires the expected logits, from options that round nothing.
    #[track_caller]
    pub fn assert_matches(&self, options: &LoadOptions) {
        let Errors { max, .. } = self.errors(&self.logits(options));
        assert!(max <= FLOAT_TOLERANCE, "the error is {max} with {:?}", options.instruction_set);
    }

    /// Requires logits that are as close as rounded activations allow, and the same bits with each of `others`.
    #[track_caller]
    pub fn assert_close_and_exact(&self, options: &LoadOptions, others: impl IntoIterator<Item = LoadOptions>) {
        let logits = self.logits(options);
        let Errors { median, max } = self.errors(&logits);
        let set = options.instruction_set;
        assert!(
            median <= DEFAULT_MEDIAN_TOLERANCE && max <= DEFAULT_MAX_TOLERANCE,
            "the errors are {median} and {max} with {set:?}"
        );
        for other in others {
            let LoadOptions { batch, threads, .. } = other;
            assert!(
                same_bits(&self.logits(&other), &logits),
                "bits differ with {set:?}, batch {batch:?} and threads {threads:?}"
            );
        }
    }
}

/// Requires a sliding window's ring buffer to give the same bits in a batch that is longer than the default as in a
/// short one.
pub fn assert_window_has_room_for_a_long_batch(device: Device) {
    let mut fixture = Fixture::new("models/gemma4.gguf");
    fixture.tokens = fixture.tokens.iter().copied().cycle().take(700).collect();
    let logits = |batch| fixture.logits(&with_batch(&default_mode(device), batch));
    assert!(same_bits(&logits(640), &logits(16)));
}
