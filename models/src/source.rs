//! One view of a model's settings and tensors, whether they come from a GGUF file or from a safetensors folder.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use tensorweld_formats::{Adapter, Checkpoint, Container, FromValue, Metadata};
use tensorweld_graph::{Error, Shape, Transform, Weight, Weights, ensure};

use crate::names::{Names, has_prefix};
use crate::{Pooler, Result};

/// The maximum size or count that a setting may give.
const MAX_SIZE: usize = 1 << 20;
/// The maximum number of layers in a model.
pub(crate) const MAX_LAYERS: usize = 1024;
/// The maximum context length. Positions reach RoPE as floats, which count exactly up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// The fields of `config.json` that count at its top level even if it has a `text_config`.
const OUTER_FIELDS: [&str; 2] = ["tie_word_embeddings", "backbone_hidden_size"];

/// The key under which [`with_defaults`] puts transformers' defaults.
const DEFAULTS: &str = "default";

/// The names of a setting: its GGUF key without the architecture's prefix, and its fields in `config.json`.
///
/// The first of the fields that is present is used. A setting that only GGUF has lists no field, and one that only
/// `config.json` has gives `""` as its key. A field inside an object is written with dots.
pub type Key<'k> = (&'k str, &'k [&'k str]);

/// The optional parts of a model's graph.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extras<'a> {
    /// Whether to build the file's own MTP head, if it has one.
    pub mtp_head: bool,
    /// The file of a [`Drafter`](crate::Drafter), to build in place of the MTP head.
    pub drafter: Option<&'a Checkpoint>,
    /// The number of values that a vision tower gives for each token of an image, if the model is to accept those.
    pub image_width: Option<usize>,
    /// The type of that tower, as GGUF's `clip.projector_type` names it.
    pub projector_type: Option<&'a str>,
    /// The most tokens that a sequence will have, if the user has limited that.
    pub context: Option<usize>,
    /// The LoRA adapters that act on every sequence.
    pub lora: &'a [Adapter],
    /// The LoRA adapters of which a sequence may [choose](tensorweld_graph::Segment::adapter) one.
    pub adapters: &'a [Adapter],
}

/// A model's file, as a family reads it: its settings by [`Key`], and its tensors by their GGUF names.
pub struct Source<'a> {
    pub(crate) checkpoint: &'a Checkpoint,
    /// The file's settings, together with any defaults.
    metadata: &'a Metadata,
    /// The name of the family, tower or drafter that the file holds, for errors.
    pub(crate) kind: &'static str,
    pub(crate) names: Names,
    pub(crate) transforms: Vec<(&'static str, Transform)>,
    pub(crate) extras: Extras<'a>,
    /// The prefixes of tensors that may go unused.
    pub(crate) ignored_prefixes: RefCell<Vec<String>>,
    /// The GGUF keys that have been asked for.
    pub(crate) keys_read: RefCell<HashSet<String>>,
    /// See [`Model::has_long_rope`](crate::Model::has_long_rope).
    pub(crate) has_long_rope: Cell<bool>,
    /// Present if the model gives embeddings or relevance scores, and no logits.
    pub(crate) pooler: Option<Pooler>,
    /// The most tokens that the family allows, whatever the file says.
    max_context: Cell<usize>,
    /// The object of `config.json` whose fields come before those at its top level.
    pub(crate) inner_config: &'static str,
    /// Whether only the fields in `text_config` count.
    is_nested: bool,
    /// The number of decoder layers, once it has been set.
    layers: Option<usize>,
}

/// A folder's settings, together with `defaults`: a JSON object of the values that transformers gives to absent fields.
pub(crate) fn with_defaults(metadata: &Metadata, defaults: &str) -> Result<Metadata> {
    let defaults =
        serde_json::from_str(defaults).map_err(|cause| Error(format!("the config defaults are not JSON: {cause}")))?;
    Ok(metadata.clone().with(DEFAULTS, &defaults)?)
}

/// Setting up.
impl<'a> Source<'a> {
    pub(crate) fn new(checkpoint: &'a Checkpoint, kind: &'static str, names: Names, extras: Extras<'a>) -> Self {
        Self {
            checkpoint,
            metadata: checkpoint.metadata(),
            kind,
            names,
            transforms: Vec::new(),
            extras,
            ignored_prefixes: RefCell::default(),
            keys_read: RefCell::default(),
            has_long_rope: Cell::new(false),
            pooler: None,
            max_context: Cell::new(MAX_CONTEXT),
            inner_config: "text_config",
            is_nested: false,
            layers: None,
        }
    }

    /// Reads settings from `metadata`, which comes from [`with_defaults`].
    pub(crate) fn use_config(&mut self, metadata: &'a Metadata) {
        self.metadata = metadata;
    }

    /// Like [`use_config`](Self::use_config), and then reads only `text_config` if there is one.
    pub(crate) fn use_decoder_config(&mut self, metadata: &'a Metadata) {
        self.use_config(metadata);
        self.is_nested = metadata.keys().any(|key| key.starts_with("text_config."));
    }

    /// Fixes the number of decoder layers, which is also the layer number of the MTP head.
    pub(crate) fn set_layers(&mut self, layers: usize) -> Result<()> {
        ensure!((1..=MAX_LAYERS).contains(&layers), "the model has {layers} layers; expected 1 to {MAX_LAYERS}");
        self.layers = Some(layers);
        self.names.locate_mtp_head(self.checkpoint, layers);
        Ok(())
    }
}

/// What is being built.
impl Source<'_> {
    /// Whether the file is GGUF. Its tensors have then been through llama.cpp's converter, which permutes and rescales
    /// some of them.
    pub fn is_gguf(&self) -> bool {
        self.checkpoint.container() == Container::Gguf
    }

    /// Whether the model is built to accept images. RoPE's coordinates then need not count up from token to token.
    pub fn sees_images(&self) -> bool {
        self.extras.image_width.is_some()
    }

    /// The type of the vision tower whose images the model is built to accept, as GGUF's `clip.projector_type` names it.
    pub fn projector_type(&self) -> Option<&str> {
        self.extras.projector_type
    }

    /// Whether the file has a multi-token prediction (MTP) head and the model is built to use it.
    pub fn uses_mtp_head(&self) -> Result<bool> {
        let mtp_layer = self.layers()?;
        let has_mtp_head = if self.is_gguf() {
            let is_declared = self.get(("nextn_predict_layers", &[]))?.is_some_and(|count: usize| count > 0);
            is_declared && self.gguf_layer_has(mtp_layer, "nextn.")
        } else {
            self.layer_has(mtp_layer, "nextn.enorm.weight")
        };
        Ok(self.extras.mtp_head && has_mtp_head && self.pooler.is_none())
    }

    /// The number of decoder layers. It leaves out the MTP layers that GGUF's `block_count` includes.
    pub fn layers(&self) -> Result<usize> {
        if let Some(layers) = self.layers {
            return Ok(layers);
        }
        let blocks = self.size_up_to(("block_count", &["num_hidden_layers"]), MAX_LAYERS)?;
        let mtp_layers = self.get(("nextn_predict_layers", &[]))?.unwrap_or(0);
        ensure!(mtp_layers < blocks, "nextn_predict_layers is {mtp_layers}, which leaves none of the {blocks} blocks");
        // Some files keep the key although their MTP head was dropped, and count only the decoder's layers.
        let layers = blocks - mtp_layers;
        let was_dropped = mtp_layers > 0 && self.gguf_layer_has(layers, "") && !self.gguf_layer_has(layers, "nextn.");
        Ok(if was_dropped { blocks } else { layers })
    }

    /// The maximum number of tokens in a sequence: the file's own limit, but at most 2²⁴.
    pub fn context_length(&self) -> Result<usize> {
        Ok(self.max_position_embeddings()?.min(self.max_context.get()))
    }

    /// Lowers the [`context_length`](Self::context_length), as a model must that has no embeddings for later positions.
    pub fn limit_context(&self, tokens: usize) {
        self.max_context.set(self.max_context.get().min(tokens));
    }

    /// Whether a sequence may grow beyond this many tokens, given the context that the model is loaded with.
    pub(crate) fn may_outgrow(&self, tokens: usize) -> Result<bool> {
        Ok(self.context_length()?.min(self.extras.context.unwrap_or(usize::MAX)) > tokens)
    }

    /// The context length that the file states.
    pub(crate) fn max_position_embeddings(&self) -> Result<usize> {
        self.size_up_to(("context_length", &["max_position_embeddings"]), u32::MAX as usize)
    }
}

/// Reading settings.
impl<'a> Source<'a> {
    /// The name under which this file holds a setting or, if it is absent, would hold it. Errors should use this name.
    pub fn spelling(&self, (gguf_key, fields): Key<'_>) -> String {
        if self.is_gguf() {
            self.keys_read.borrow_mut().insert(gguf_key.to_owned());
            return format!("{}.{gguf_key}", self.checkpoint.architecture());
        }
        let stated = fields.iter().flat_map(|field| self.keys_for(field));
        let defaults =
            fields.iter().filter(|field| self.takes_default(field)).map(|field| format!("{DEFAULTS}.{field}"));
        let present = stated.chain(defaults).find(|key| self.metadata.contains(key));
        present.or_else(|| self.keys_for(fields.first()?).last()).unwrap_or_default()
    }

    /// The flattened keys that may hold a field of `config.json`, in order of precedence.
    fn keys_for(&self, field: &str) -> impl Iterator<Item = String> + use<> {
        let counts_at_top_level = !self.is_nested || OUTER_FIELDS.contains(&field);
        [format!("{}.{field}", self.inner_config)].into_iter().chain(counts_at_top_level.then(|| field.to_owned()))
    }

    /// Whether transformers would give an absent field its default. It does not if the field is `null`, or if it is
    /// left out of a RoPE object that the file has.
    fn takes_default(&self, field: &str) -> bool {
        let object = field.rsplit_once('.').map(|(object, _)| object);
        let is_in_rope_object = object.is_some_and(|object| object.starts_with("rope_") && self.has_object(object));
        !self.is_null(field) && !is_in_rope_object
    }

    /// Whether `config.json` has a field as `null`. Every other method takes such a field to be absent.
    pub fn is_null(&self, field: &str) -> bool {
        self.keys_for(field).any(|key| self.metadata.is_null(&key))
    }

    /// Whether `config.json` has a field as an object that is not empty.
    pub fn has_object(&self, field: &str) -> bool {
        let mut prefixes = self.keys_for(field).map(|key| key + ".");
        !self.is_gguf() && prefixes.any(|prefix| self.metadata.keys().any(|key| key.starts_with(&prefix)))
    }

    /// A setting, if it is present. `T` is a number, `bool`, `&str` or a `Vec` of those, and a value of another type is
    /// an error.
    pub fn get<T: FromValue<'a>>(&self, key: Key<'_>) -> Result<Option<T>> {
        Ok(self.metadata.get(&self.spelling(key))?)
    }

    /// A setting that must be present.
    pub fn require<T: FromValue<'a>>(&self, key: Key<'_>) -> Result<T> {
        Ok(self.metadata.require(&self.spelling(key))?)
    }

    /// A setting with a value for each layer, and one for the MTP head if that is used, if it is present. The file may
    /// give a list, or one value for all layers.
    pub fn per_layer<T>(&self, key: Key<'_>) -> Result<Option<Vec<T>>>
    where
        T: FromValue<'a> + Clone,
        Vec<T>: FromValue<'a>,
    {
        let needed = self.layers()? + usize::from(self.uses_mtp_head()?);
        let values = match self.get::<T>(key) {
            Ok(value) => value.map(|value| vec![value; needed]),
            Err(_) => self.get::<Vec<T>>(key)?,
        };
        let count = values.as_ref().map_or(needed, Vec::len);
        ensure!(count >= needed, "{} covers {count} of the {needed} blocks", self.spelling(key));
        Ok(values)
    }

    /// A size or count [for each layer](Self::per_layer), from 0 to 2²⁰, which must be present.
    pub fn sizes_per_layer(&self, key: Key<'_>) -> Result<Vec<usize>> {
        let sizes: Vec<usize> = self.per_layer(key)?.map_or_else(|| self.require(key), Ok)?;
        ensure!(sizes.iter().all(|&size| size <= MAX_SIZE), "{} holds a number above {MAX_SIZE}", self.spelling(key));
        Ok(sizes)
    }

    /// A size or count, from 1 to 2²⁰, which must be present.
    pub fn size(&self, key: Key<'_>) -> Result<usize> {
        self.size_up_to(key, MAX_SIZE)
    }

    /// A [size](Self::size), if it is present.
    pub fn size_if_present(&self, key: Key<'_>) -> Result<Option<usize>> {
        self.get::<usize>(key)?.map(|_| self.size(key)).transpose()
    }

    /// A [size](Self::size), or `default` if it is absent. A default of zero makes the setting required.
    pub fn size_or(&self, key: Key<'_>, default: usize) -> Result<usize> {
        if default == 0 { self.size(key) } else { Ok(self.size_if_present(key)?.unwrap_or(default)) }
    }

    pub(crate) fn size_up_to(&self, key: Key<'_>, max: usize) -> Result<usize> {
        let size: usize = self.require(key)?;
        ensure!((1..=max).contains(&size), "{} is {size}; expected 1 to {max}", self.spelling(key));
        Ok(size)
    }

    /// A finite number above zero, which must be present unless there is a default.
    pub fn positive(&self, key: Key<'_>, default: Option<f32>) -> Result<f32> {
        let number: f32 = self.get(key)?.or(default).map_or_else(|| self.require(key), Ok)?;
        ensure!(number > 0.0 && number.is_finite(), "{} is {number}; expected a positive number", self.spelling(key));
        Ok(number)
    }

    /// Refuses a file in which a setting has another value than `supported`, the only one that the family implements.
    pub fn require_if_present<T>(&self, key: Key<'_>, supported: T) -> Result<()>
    where
        T: FromValue<'a> + PartialEq + std::fmt::Debug,
    {
        if let Some(found) = self.get::<T>(key)? {
            ensure!(found == supported, "{} is {found:?}; only {supported:?} is supported", self.spelling(key));
        }
        Ok(())
    }

    /// Refuses a `config.json` whose `field` names another activation than SiLU, which transformers also calls `swish`.
    pub fn require_silu(&self, field: &str) -> Result<()> {
        let key: Key<'_> = ("", &[field]);
        if self.get(key)? == Some("swish") { Ok(()) } else { self.require_if_present(key, "silu") }
    }

    /// Refuses a file in which a count is above zero, saying that "models with `variant`" are not supported.
    pub fn refuse_variant(&self, key: Key<'_>, variant: &str) -> Result<()> {
        let found: usize = self.get(key)?.unwrap_or(0);
        ensure!(found == 0, "{} is {found}; models with {variant} are not supported", self.spelling(key));
        Ok(())
    }
}

/// Inspecting tensors, for what the settings do not say. `name` is a GGUF name within a layer, such as `attn_q.weight`.
impl Source<'_> {
    /// Whether a layer has the tensor `name`.
    pub fn layer_has(&self, layer: usize, name: &str) -> bool {
        self.layer_weight(layer, name).is_ok()
    }

    /// The number of layers that have the tensor `name` before the first that does not.
    pub fn leading_layers_with(&self, name: &str) -> Result<usize> {
        Ok((0..self.layers()?).take_while(|&layer| self.layer_has(layer, name)).count())
    }

    /// The shape in which a layer's tensor is stored.
    pub fn tensor_shape(&self, layer: usize, name: &str) -> Result<Shape> {
        Ok(self.layer_weight(layer, name)?.shape)
    }

    /// The values of a layer's tensor, decoded to floats. This reads the tensor, so it should be a small one.
    pub fn tensor_values(&self, layer: usize, name: &str) -> Result<Vec<f32>> {
        let weight = self.layer_weight(layer, name)?;
        let mut values = vec![0.0; weight.shape.width()];
        weight.format.decode(&weight.bytes(self.checkpoint)?, &mut values);
        Ok(values)
    }

    /// The values of a layer's small tensor of 64-bit integers, in a safetensors folder.
    pub fn tensor_integers(&self, layer: usize, name: &str) -> Result<Vec<i64>> {
        // The checkpoint files such tensors among its settings.
        let candidates = self.names.candidates(&format!("blk.{layer}.{name}"));
        Ok(self.checkpoint.metadata().require(candidates.first().map_or("", String::as_str))?)
    }

    /// Allows the file to have tensors whose GGUF names begin with `prefix`, although the model does not use them.
    pub fn ignore(&self, prefix: &str) {
        self.ignored_prefixes.borrow_mut().extend(self.names.candidates(prefix).into_iter().chain([prefix.to_owned()]));
    }

    fn layer_weight(&self, layer: usize, name: &str) -> Result<Weight> {
        Ok(self.find(&format!("blk.{layer}.{name}"))?)
    }

    /// Whether a layer of a GGUF file has any tensor whose name begins with `prefix`.
    pub(crate) fn gguf_layer_has(&self, layer: usize, prefix: &str) -> bool {
        has_prefix(self.checkpoint, &format!("blk.{layer}.{prefix}"))
    }
}

impl Weights for Source<'_> {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        let candidates = match name {
            _ if !self.is_gguf() => self.names.candidates(name),
            // GGUF's `NAME.scale` is a quantiser's scale for a matmul's result. Beside Gemma's router it is a norm's gain.
            _ if name.ends_with("ffn_gate_inp.multiplier") => Vec::new(),
            _ => Vec::from_iter(name.strip_suffix(".multiplier").map(|layer| format!("{layer}.scale"))),
        };
        let present = candidates.iter().find(|name| self.checkpoint.tensor(name).is_some());
        let name = present.or(candidates.first()).map_or(name, String::as_str);
        let tensor = self.checkpoint.tensor(name).ok_or_else(|| Error(format!("tensor {name} is missing")))?;
        let axes = match &tensor.shape[..] {
            [] => vec![1],
            [1, rest @ ..] if rest.len() == Shape::MAX_RANK => rest.to_vec(),
            // A convolution whose stride equals its kernel, such as a patch embedding, is a matmul.
            [outputs, kernel @ ..] if kernel.len() >= Shape::MAX_RANK => vec![*outputs, kernel.iter().product()],
            axes => axes.to_vec(),
        };
        Ok(Weight {
            first_row: 0,
            shape: Shape::new(&axes).map_err(|cause| Error(format!("tensor {name}: {cause}")))?,
            format: tensor.format,
            rotation: self.checkpoint.hadamard().and_then(|hadamard| hadamard.rotation(name)),
            tensor: name.to_owned(),
            shard: None,
        })
    }

    fn transform(&self, name: &str) -> Option<Transform> {
        let in_layer = name.strip_prefix(self.names.gguf_layer_prefix).and_then(|rest| rest.split_once('.'));
        let name = in_layer.map_or(name, |(_, relative_name)| relative_name);
        let name = name.strip_suffix(".weight").unwrap_or(name);
        self.transforms.iter().find(|(declared, _)| *declared == name).map(|&(_, transform)| transform)
    }
}
