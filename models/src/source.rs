//! One view of a model's settings and tensors, whether they come from GGUF or from a safetensors folder.

use std::cell::RefCell;
use std::collections::HashSet;

use tensorweld_formats::{Checkpoint, Container, FromValue, Metadata};
use tensorweld_graph::{Error, Shape, Weight, Weights, ensure};

use crate::folders::Folder;
use crate::names::{Names, Tables, has_prefix};
use crate::{Extras, Result};

/// The largest width or count that a setting may give.
const MAX_SIZE: usize = 1 << 20;
/// The most layers in a model.
pub(crate) const MAX_LAYERS: usize = 1024;
/// Positions reach RoPE as floats, which count exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// What a folder's derived settings lie under.
const DERIVED: &str = "derived";
/// And what transformers' defaults for its fields lie under.
const DEFAULTS: &str = "default";

/// A setting's GGUF key, after the architecture's name, and its spellings in `config.json`.
pub type Key<'k> = (&'k str, &'k [&'k str]);

/// A file, as a family reads it.
pub struct Source<'a> {
    pub(crate) checkpoint: &'a Checkpoint,
    metadata: &'a Metadata,
    /// More spellings of settings.
    keys: Tables,
    /// What the file holds, for errors.
    pub(crate) kind: &'static str,
    pub(crate) names: Names,
    pub(crate) extras: Extras<'a>,
    /// How the names begin of tensors that are rightly unused.
    pub(crate) ignored: RefCell<Vec<String>>,
    /// The GGUF keys that have been asked for.
    pub(crate) asked: RefCell<HashSet<String>>,
    /// Whether the settings are those in `text_config` alone.
    is_nested: bool,
}

/// A folder's settings, with an object of the values that transformers gives to absent fields.
pub(crate) fn with_defaults(metadata: &Metadata, defaults: &str) -> Result<Metadata> {
    Ok(metadata.clone().with(DEFAULTS, &serde_json::from_str(defaults).expect("the defaults are JSON"))?)
}

impl<'a> Source<'a> {
    pub(crate) fn new(checkpoint: &'a Checkpoint, kind: &'static str, names: Names, extras: Extras<'a>) -> Self {
        Self {
            checkpoint,
            metadata: checkpoint.metadata(),
            keys: &[],
            kind,
            names,
            extras,
            ignored: RefCell::default(),
            asked: RefCell::default(),
            is_nested: false,
        }
    }

    /// Reading a folder of a built-in family, whose `metadata` has been through [`with_defaults`].
    pub(crate) fn in_folder(self, folder: &Folder, metadata: &'a Metadata) -> Self {
        let is_nested = metadata.keys().any(|key| key.starts_with("text_config."));
        Self { keys: folder.keys, metadata, is_nested, ..self }
    }

    /// With other settings than the file's own.
    pub(crate) fn with_settings(self, metadata: &'a Metadata) -> Self {
        Self { metadata, ..self }
    }

    /// With the final settings, which also say where the trunk ends.
    pub(crate) fn with_metadata(self, metadata: &'a Metadata) -> Result<Self> {
        let source = self.with_settings(metadata);
        let layers = source.layers()?;
        Ok(Self { names: source.names.with_trunk_of(layers, source.checkpoint), ..source })
    }

    /// The file's settings, and the GGUF ones that follow from them.
    pub(crate) fn derive(&self, folder: &Folder) -> Result<Metadata> {
        Ok(self.metadata.clone().with(DERIVED, &(folder.derive)(self)?)?)
    }

    /// Whether to build the block that follows the trunk.
    pub(crate) fn uses_draft_block(&self) -> Result<bool> {
        if !self.is_gguf() {
            let first_norm = format!("blk.{}.nextn.enorm.weight", self.layers()?);
            return Ok(self.extras.draft_block && self.find(&first_norm).is_ok());
        }
        let is_declared = self.get(("nextn_predict_layers", &[]))?.is_some_and(|blocks: usize| blocks > 0);
        Ok(self.extras.draft_block && is_declared && self.has_tensor(self.layers()?, "nextn."))
    }

    /// Refuses a file that holds a draft block and no trunk.
    pub(crate) fn check_has_trunk(&self) -> Result<()> {
        let is_draft = !self.has_tensor(0, "") && self.checkpoint.tensors().any(|it| it.name.contains(".nextn."));
        ensure!(!is_draft, "this file holds only a draft block, which is read only from its model's own file");
        Ok(())
    }

    /// Whether a block has a tensor whose GGUF name begins so.
    pub(crate) fn has_tensor(&self, block: usize, prefix: &str) -> bool {
        has_prefix(self.checkpoint, &format!("blk.{block}.{prefix}"))
    }

    /// The name in this file of the tensor `name` of a layer, whether or not it is there.
    pub(crate) fn own_name(&self, layer: usize, name: &str) -> String {
        self.names.spellings(&format!("blk.{layer}.{name}")).into_iter().next().unwrap_or_default()
    }

    /// Lets the file have tensors whose names begin so, although the model does not use them.
    pub fn ignore(&self, prefix: &str) {
        self.ignored.borrow_mut().extend(self.names.spellings(prefix).into_iter().chain([prefix.to_owned()]));
    }

    /// Whether the tensors have been through GGUF's converter, which reorders and rescales some of them.
    pub fn is_gguf(&self) -> bool {
        self.checkpoint.container() == Container::Gguf
    }

    /// The key under which this file holds a setting or, failing that, would hold it.
    pub fn spelling(&self, (gguf, json): Key<'_>) -> String {
        if self.is_gguf() {
            self.asked.borrow_mut().insert(gguf.to_owned());
            return format!("{}.{gguf}", self.checkpoint.architecture());
        }
        let more = self.keys.iter().copied().flatten().filter(|(key, _)| *key == gguf).map(|(_, own)| own);
        let own = Vec::from_iter(json.iter().chain(more).copied());
        let stated = own.iter().flat_map(|field| self.places(field));
        // A field that is `null` has no default, and nor has one that an object of RoPE's settings leaves out.
        let is_open = |field: &str| {
            !self.is_null(field)
                && !field
                    .rsplit_once('.')
                    .is_some_and(|(object, _)| object.starts_with("rope_") && self.has_object(object))
        };
        let defaults = own.iter().filter(|field| is_open(field)).map(|field| format!("{DEFAULTS}.{field}"));
        let mut keys = [format!("{DERIVED}.{gguf}")].into_iter().chain(stated).chain(defaults);
        keys.find(|key| self.metadata.contains(key))
            .unwrap_or_else(|| own.first().and_then(|field| self.places(field).last()).unwrap_or_default())
    }

    /// The keys that may hold a field of `config.json`.
    fn places(&self, field: &str) -> impl Iterator<Item = String> + use<> {
        let is_outside = !self.is_nested || field == "tie_word_embeddings";
        [format!("text_config.{field}")].into_iter().chain(is_outside.then(|| field.to_owned()))
    }

    /// Whether `config.json` has a field as `null`.
    pub(crate) fn is_null(&self, field: &str) -> bool {
        self.places(field).any(|key| self.metadata.is_null(&key))
    }

    /// Whether `config.json` has a field as an object that is not empty.
    pub(crate) fn has_object(&self, field: &str) -> bool {
        let mut starts = self.places(field).map(|key| key + ".");
        !self.is_gguf() && starts.any(|start| self.metadata.keys().any(|key| key.starts_with(&start)))
    }

    /// A setting, if present.
    pub fn get<T: FromValue<'a>>(&self, key: Key<'_>) -> Result<Option<T>> {
        Ok(self.metadata.get(&self.spelling(key))?)
    }

    /// A GGUF setting for each block, the draft's too, if present. A file may give one value for all.
    pub(crate) fn per_block<T>(&self, key: &str) -> Result<Option<Vec<T>>>
    where
        T: FromValue<'a> + Clone,
        Vec<T>: FromValue<'a>,
    {
        let (key, blocks) = ((key, &[][..]), self.layers()? + usize::from(self.uses_draft_block()?));
        let values = self.get::<T>(key).map(|one| one.map(|one| vec![one; blocks])).or_else(|_| self.get(key))?;
        let count = values.as_ref().map_or(blocks, Vec::len);
        ensure!(count >= blocks, "{} covers {count} of the {blocks} blocks", self.spelling(key));
        Ok(values)
    }

    /// A width or count for each block, from 0 to 2²⁰.
    pub(crate) fn sizes(&self, key: &str) -> Result<Vec<usize>> {
        let name = self.spelling((key, &[]));
        let sizes: Vec<usize> = self.per_block(key)?.map_or_else(|| self.require(key), Ok)?;
        ensure!(sizes.iter().all(|&size| size <= MAX_SIZE), "{name} holds a number above {MAX_SIZE}");
        Ok(sizes)
    }

    /// A GGUF setting that must be there.
    pub(crate) fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        Ok(self.metadata.require(&self.spelling((key, &[])))?)
    }

    /// Refuses a file whose GGUF setting is above zero, which selects `variant`.
    pub(crate) fn refuse_variant(&self, key: &str, variant: &str) -> Result<()> {
        let (found, key) = (self.get((key, &[]))?.unwrap_or(0usize), self.spelling((key, &[])));
        ensure!(found == 0, "{key} is {found}; models with {variant} are not supported");
        Ok(())
    }

    /// A width or count, from 1 to 2²⁰.
    pub fn size(&self, key: Key<'_>) -> Result<usize> {
        self.size_up_to(key, MAX_SIZE)
    }

    /// A width or count that may be absent.
    pub fn size_or(&self, key: Key<'_>, default: usize) -> Result<usize> {
        if self.get::<usize>(key)?.is_some() || default == 0 { self.size(key) } else { Ok(default) }
    }

    pub(crate) fn size_up_to(&self, key: Key<'_>, most: usize) -> Result<usize> {
        let key = self.spelling(key);
        let size: usize = self.metadata.require(&key)?;
        ensure!((1..=most).contains(&size), "{key} is {size}; expected 1 to {most}");
        Ok(size)
    }

    /// A finite number above zero, which is required unless there is a default.
    pub fn positive(&self, key: Key<'_>, default: Option<f32>) -> Result<f32> {
        let (name, metadata) = (self.spelling(key), self.metadata);
        let number: f32 = self.get(key)?.or(default).map_or_else(|| metadata.require(&name), Ok)?;
        ensure!(number > 0.0 && number.is_finite(), "{name} is {number}; expected a positive number");
        Ok(number)
    }

    /// Refuses a setting that selects a variant which the family does not implement.
    pub fn require_if_present<T>(&self, key: Key<'_>, supported: T) -> Result<()>
    where
        T: FromValue<'a> + PartialEq + std::fmt::Debug,
    {
        if let Some(found) = self.get::<T>(key)? {
            ensure!(found == supported, "{} is {found:?}; only {supported:?} is supported", self.spelling(key));
        }
        Ok(())
    }

    /// The number of layers in the trunk. GGUF counts trailing draft blocks too.
    pub fn layers(&self) -> Result<usize> {
        let blocks = self.size_up_to(("block_count", &["num_hidden_layers"]), MAX_LAYERS)?;
        let drafts = self.get(("nextn_predict_layers", &[]))?.unwrap_or(0);
        ensure!(drafts < blocks, "nextn_predict_layers is {drafts}, which leaves none of the {blocks} blocks");
        // Some files keep the key although their draft block was dropped, and count only the trunk.
        let ends_with_trunk =
            drafts > 0 && self.has_tensor(blocks - drafts, "") && !self.has_tensor(blocks - drafts, "nextn.");
        Ok(if ends_with_trunk { blocks } else { blocks - drafts })
    }

    /// The longest sequence that the file allows.
    pub(crate) fn stated_context(&self) -> Result<usize> {
        self.size_up_to(("context_length", &["max_position_embeddings"]), u32::MAX as usize)
    }

    pub(crate) fn context_length(&self) -> Result<usize> {
        Ok(self.stated_context()?.min(MAX_CONTEXT))
    }
}

impl Weights for Source<'_> {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        let spellings = match name {
            _ if !self.is_gguf() => self.names.spellings(name),
            // A quantiser's scale for the whole head.
            "output.multiplier" => vec!["output.scale".to_owned()],
            _ => Vec::new(),
        };
        let held = spellings.iter().find(|name| self.checkpoint.tensor(name).is_some());
        let name = held.or(spellings.first()).map_or(name, String::as_str);
        let tensor = self.checkpoint.tensor(name).ok_or_else(|| Error(format!("tensor {name} is missing")))?;
        let axes = match &tensor.shape[..] {
            [1, rest @ ..] if rest.len() == Shape::MAX_RANK => rest.to_vec(),
            // A convolution that takes each window once is a matrix.
            [outputs, window @ ..] if window.len() >= Shape::MAX_RANK => vec![*outputs, window.iter().product()],
            axes => axes.to_vec(),
        };
        Ok(Weight {
            first_row: 0,
            shape: Shape::new(&axes).map_err(|cause| Error(format!("tensor {name}: {cause}")))?,
            format: tensor.format,
            rotation: self.checkpoint.hadamard().and_then(|hadamard| hadamard.rotation(name)),
            tensor: name.to_owned(),
        })
    }
}
