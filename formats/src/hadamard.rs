//! The `prism.hadamard.*` keys, which say that weights are stored in a rotated basis.
//!
//! A rotated model that is run without its transform, or with the wrong one, gives garbage and no error. So every
//! key is checked here, and anything that is not understood is refused.

use std::collections::HashMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Metadata, Result, TensorInfo};

const PREFIX: &str = "prism.hadamard.";
const VERSION: &str = "prism.hadamard.version";
const TIED_OUTPUT: &str = "prism.hadamard.tied_output";
const BLOCK_SIZE: &str = "prism.hadamard.block_size";
const TRANSFORM: &str = "prism.hadamard.transform";
const AXIS: &str = "prism.hadamard.axis";
const SIGN_MODE: &str = "prism.hadamard.sign_mode";
const SIGN_WIDTHS: &str = "prism.hadamard.sign_widths";
const SIGN_VALUES: &str = "prism.hadamard.sign_values";
const WEIGHT_NAMES: &str = "prism.hadamard.weight_names";
const INVERSE_NAMES: &str = "prism.hadamard.inverse_weight_names";
const V_GROUPED: &str = "prism.hadamard.gdn_v_grouped";
#[rustfmt::skip]
const KEYS: [&str; 11] = [
    VERSION, TIED_OUTPUT, BLOCK_SIZE, TRANSFORM, AXIS, SIGN_MODE, SIGN_WIDTHS, SIGN_VALUES,
    WEIGHT_NAMES, INVERSE_NAMES, V_GROUPED,
];

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
/// The `model_type` of a rotated model that has been converted for MLX.
const MLX_MODEL_TYPE: &str = "prism_hadamard_qwen35";
/// The file in such a folder that has the keys.
const MLX_FILE: &str = "hadamard.json";
/// The architectures for which the transform is defined.
const ARCHITECTURES: [&str; 6] = ["llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"];
/// The `KIND`s for which `blk.N.KIND.weight` may be rotated.
#[rustfmt::skip]
const KINDS: [&str; 17] = [
    "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out",
    "ffn_gate", "ffn_up", "ffn_down",
    "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_gate_up_exps",
    "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp",
];

/// How one stored matrix `W` is rotated.
///
/// A matmul is `W · H(s ⊙ P(x))`, and an embedding is `s ⊙ H(row)`. `H` is the normalised Walsh-Hadamard transform
/// of each run of `block` values, `s` is [`Hadamard::signs`] of the input width, and `P` is `regroup`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rotation {
    /// The size of `H`: a power of two that divides the input width.
    pub block: usize,
    /// Whether there is a sign vector. Without one, `s` is all ones.
    pub signed: bool,
    /// The reordering of the input's heads, if any.
    pub regroup: Option<Regroup>,
}

/// Reorders whole value heads ahead of a delta net's output projection, whose rotated columns could not be reordered.
///
/// With `r = value_heads / key_heads`, head `k + key_heads·i` moves to place `r·k + i`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Regroup {
    /// The number of key heads, which divides `value_heads`.
    pub key_heads: usize,
    /// The number of value heads, which divides the input width.
    pub value_heads: usize,
}

/// A file's transform, checked in full against its tensors.
#[derive(Debug)]
pub struct Hadamard {
    version: u32,
    block: usize,
    /// The sign vector for each input width, or `None` in identity mode.
    signs: Option<HashMap<usize, Vec<f32>>>,
    rotations: HashMap<String, Rotation>,
}

impl Hadamard {
    /// The version of the keys: 1, or 2 when the rotated embedding is also the LM head.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The number of values that one Hadamard transform mixes.
    pub fn block(&self) -> usize {
        self.block
    }

    /// How a tensor is rotated, if it is. The embedding's rotation serves both the lookup and a tied head.
    pub fn rotation(&self, tensor: &str) -> Option<Rotation> {
        self.rotations.get(tensor).copied()
    }

    /// The ±1 vector that all inputs of this width share. It exists for every [`Rotation`] that is `signed`.
    pub fn signs(&self, width: usize) -> Option<&[f32]> {
        self.signs.as_ref()?.get(&width).map(Vec::as_slice)
    }

    /// How many tensors are rotated, the embedding included.
    pub fn rotated_tensors(&self) -> usize {
        self.rotations.len()
    }

    /// Reads the transform of a folder, if its `model_type` has one, and returns it with the tensors that remain. Each
    /// rotated layer repeats its signs in a tensor, which is dropped.
    pub(crate) fn read_folder(folder: &Path, config: &Metadata, tensors: Tensors) -> Result<(Option<Self>, Tensors)> {
        if config.get("model_type")? != Some(MLX_MODEL_TYPE) {
            return Ok((None, tensors));
        }
        // The folder keeps value heads in the order in which they were rotated, so nothing is regrouped.
        if config.contains("gdn_activation_layout") {
            require_one_of(config, "gdn_activation_layout", &["grouped"])?;
        }
        let metadata = Metadata::open(&folder.join(MLX_FILE))?;
        let version = read_version(&metadata)?.map_or_else(|| metadata.require(VERSION), Ok)?;
        let mut hadamard = Self::without_tensors(version, &metadata)?;
        for key in [WEIGHT_NAMES, INVERSE_NAMES] {
            for name in metadata.get::<Vec<&str>>(key)?.unwrap_or_default() {
                if name.ends_with("embed_tokens.weight") != (key == INVERSE_NAMES) {
                    invalid!(
                        metadata.path(),
                        "{key} lists {}; the embedding alone belongs in {INVERSE_NAMES}",
                        quoted(name)
                    );
                }
                hadamard.add(&metadata, &tensors, key, name, |_| Ok(None))?;
            }
        }
        let mut remaining = Tensors::default();
        for tensor in tensors.iter() {
            match tensor.name.strip_suffix(".signs") {
                Some(layer) if hadamard.rotation(&format!("{layer}.weight")).is_some() => {}
                Some(_) => invalid!(folder, "{MLX_FILE} does not list the layer of {}", quoted(&tensor.name)),
                None => remaining.push(folder, tensor.clone())?,
            }
        }
        Ok((Some(hadamard), remaining))
    }

    /// Reads the transform of a GGUF file, or gives `None` if the file has none of its keys.
    pub(crate) fn read(architecture: &str, metadata: &Metadata, tensors: &Tensors) -> Result<Option<Self>> {
        let Some(version) = read_version(metadata)? else { return Ok(None) };
        if !ARCHITECTURES.contains(&architecture) {
            let found = quoted(architecture);
            let known = ARCHITECTURES.join(", ");
            unsupported!(metadata.path(), "{PREFIX}* is not defined for the architecture {found}, only for {known}");
        }
        let mut hadamard = Self::without_tensors(version, metadata)?;
        let v_grouped = metadata.get(V_GROUPED)?.unwrap_or(false);
        for (key, name) in listed_names(metadata)? {
            let is_regrouped = v_grouped && layer_kind(name) == Some("ssm_out");
            let regroup = |tensor: &_| is_regrouped.then(|| read_regroup(architecture, metadata, tensor)).transpose();
            hadamard.add(metadata, tensors, key, name, regroup)?;
        }
        hadamard.check_head(metadata, tensors)?;
        Ok(Some(hadamard))
    }

    /// Reads the keys that describe the transform itself.
    fn without_tensors(version: u32, metadata: &Metadata) -> Result<Self> {
        require_one_of(metadata, TRANSFORM, &["normalized-sylvester-walsh-hadamard"])?;
        require_one_of(metadata, AXIS, &["input-last-dimension"])?;
        let block = metadata.require::<u32>(BLOCK_SIZE)? as usize;
        if !block.is_power_of_two() {
            return Err(metadata.bad_value(BLOCK_SIZE, "a power of two", block));
        }
        let explicit = require_one_of(metadata, SIGN_MODE, &["explicit", "identity"])? == "explicit";
        let signs = explicit.then(|| read_signs(metadata, block)).transpose()?;
        Ok(Self { version, block, signs, rotations: HashMap::new() })
    }

    /// Adds the tensor `name`, which the list `key` has.
    fn add(
        &mut self,
        metadata: &Metadata,
        tensors: &Tensors,
        key: &str,
        name: &str,
        regroup: impl FnOnce(&TensorInfo) -> Result<Option<Regroup>>,
    ) -> Result<()> {
        let Some(tensor) = tensors.get(name) else {
            invalid!(metadata.path(), "{key} lists {}, but the file has no such tensor", quoted(name));
        };
        self.check_width(metadata, tensor)?;
        let rotation = Rotation { block: self.block, signed: self.signs.is_some(), regroup: regroup(tensor)? };
        if self.rotations.insert(name.to_owned(), rotation).is_some() {
            invalid!(metadata.path(), "{key} lists {} twice", quoted(name));
        }
        Ok(())
    }

    fn check_width(&self, metadata: &Metadata, tensor: &TensorInfo) -> Result<()> {
        let path = metadata.path();
        let name = quoted(&tensor.name);
        let width = tensor.inputs();
        if !width.is_multiple_of(self.block) {
            invalid!(
                path,
                "the rotated tensor {name} has {width} inputs, not a multiple of {BLOCK_SIZE} ({})",
                self.block
            );
        }
        if self.signs.is_some() && self.signs(width).is_none() {
            invalid!(path, "the rotated tensor {name} has {width} inputs, but {SIGN_WIDTHS} has no such width");
        }
        Ok(())
    }

    /// Version 2 exists for one case, a rotated embedding that is also the head, and only version 2 may be that case.
    fn check_head(&self, metadata: &Metadata, tensors: &Tensors) -> Result<()> {
        let tied = metadata.get(TIED_OUTPUT)?.unwrap_or(false);
        if tied != (self.version == 2) {
            return Err(metadata.bad_value(TIED_OUTPUT, format!("{} in version {}", !tied, self.version), tied));
        }
        let path = metadata.path();
        let has_head = tensors.get(HEAD).is_some();
        let rotated = self.rotation(EMBEDDING).is_some();
        if tied && has_head {
            invalid!(path, "{TIED_OUTPUT} is set, but the file has its own `{HEAD}`");
        }
        if tied && !rotated {
            invalid!(path, "{TIED_OUTPUT} is set, but {INVERSE_NAMES} does not list `{EMBEDDING}`");
        }
        if rotated && !has_head && !tied {
            invalid!(path, "`{EMBEDDING}` is rotated and `{HEAD}` is missing, which needs version 2 and {TIED_OUTPUT}");
        }
        Ok(())
    }
}

/// The version, having checked that the file has no key that this version would leave unread.
fn read_version(metadata: &Metadata) -> Result<Option<u32>> {
    let mut keys = metadata.keys().filter(|key| key.starts_with(PREFIX));
    let Some(version) = metadata.get(VERSION)? else {
        let Some(key) = keys.next() else { return Ok(None) };
        invalid!(metadata.path(), "the key {} is present, but `{VERSION}` is missing", quoted(key));
    };
    if !(1..=2).contains(&version) {
        return Err(metadata.bad_value(VERSION, "1 or 2", version));
    }
    if let Some(key) = keys.find(|key| !KEYS.contains(key)) {
        unsupported!(metadata.path(), "the key {} is unknown, and may change the weights' transform", quoted(key));
    }
    Ok(Some(version))
}

fn require_one_of<'a>(metadata: &'a Metadata, key: &str, allowed: &[&str]) -> Result<&'a str> {
    let found = metadata.require(key)?;
    if !allowed.contains(&found) {
        return Err(metadata.bad_value(key, format!("`{}`", allowed.join("` or `")), quoted(found)));
    }
    Ok(found)
}

fn read_signs(metadata: &Metadata, block: usize) -> Result<HashMap<usize, Vec<f32>>> {
    let widths: Vec<u32> = metadata.require(SIGN_WIDTHS)?;
    if widths.is_empty() {
        return Err(metadata.bad_value(SIGN_WIDTHS, "one or more widths in explicit mode", "empty"));
    }
    if let Some(width) = widths.iter().find(|&&width| width == 0 || !(width as usize).is_multiple_of(block)) {
        let expected = format!("positive multiples of the block size {block}");
        return Err(metadata.bad_value(SIGN_WIDTHS, expected, format!("a list with {width}")));
    }
    let values: Vec<f32> = metadata.require(SIGN_VALUES)?;
    let total: u64 = widths.iter().copied().map(u64::from).sum();
    if values.len() as u64 != total {
        let expected = format!("as long as the sum of the widths, {total}");
        return Err(metadata.bad_value(SIGN_VALUES, expected, format!("of length {}", values.len())));
    }
    if let Some(value) = values.iter().find(|value| value.abs() != 1.0) {
        return Err(metadata.bad_value(SIGN_VALUES, "only 1 and -1", format!("a list with {value}")));
    }

    let mut values = values.into_iter();
    let mut signs = HashMap::new();
    for width in widths.into_iter().map(|width| width as usize) {
        if signs.insert(width, values.by_ref().take(width).collect()).is_some() {
            return Err(metadata.bad_value(SIGN_WIDTHS, "distinct widths", format!("a list with {width} twice")));
        }
    }
    Ok(signs)
}

/// The names of the rotated tensors, each with the key that lists it.
fn listed_names(metadata: &Metadata) -> Result<Vec<(&'static str, &str)>> {
    let forward: Vec<&str> = metadata.require(WEIGHT_NAMES)?;
    if forward.is_empty() {
        return Err(metadata.bad_value(WEIGHT_NAMES, "one or more tensor names", "empty"));
    }
    let can_rotate = |name: &str| name == HEAD || layer_kind(name).is_some_and(|kind| KINDS.contains(&kind));
    match forward.iter().find(|name| !can_rotate(name)) {
        Some(&EMBEDDING) => {
            invalid!(metadata.path(), "{WEIGHT_NAMES} lists `{EMBEDDING}`, which belongs in {INVERSE_NAMES}")
        }
        Some(name) => {
            invalid!(metadata.path(), "{WEIGHT_NAMES} lists {}, a kind of tensor that cannot be rotated", quoted(name))
        }
        None => {}
    }
    let inverse: Vec<&str> = metadata.get(INVERSE_NAMES)?.unwrap_or_default();
    if let Some(name) = inverse.iter().find(|&&name| name != EMBEDDING) {
        invalid!(metadata.path(), "{INVERSE_NAMES} lists {}, but may list only `{EMBEDDING}`", quoted(name));
    }
    let forward = forward.into_iter().map(|name| (WEIGHT_NAMES, name));
    Ok(forward.chain(inverse.into_iter().map(|name| (INVERSE_NAMES, name))).collect())
}

/// The `KIND` of `blk.N.KIND.weight`.
fn layer_kind(name: &str) -> Option<&str> {
    let (layer, kind) = name.strip_prefix("blk.")?.strip_suffix(".weight")?.split_once('.')?;
    (!layer.is_empty() && layer.bytes().all(|byte| byte.is_ascii_digit())).then_some(kind)
}

fn read_regroup(architecture: &str, metadata: &Metadata, ssm_out: &TensorInfo) -> Result<Regroup> {
    let key_heads: usize = metadata.require(&format!("{architecture}.ssm.group_count"))?;
    let value_heads: usize = metadata.require(&format!("{architecture}.ssm.time_step_rank"))?;
    let path = metadata.path();
    let name = quoted(&ssm_out.name);
    let width = ssm_out.inputs();
    if value_heads == 0 || !value_heads.is_multiple_of(key_heads) {
        invalid!(
            path,
            "{V_GROUPED} needs key heads to divide value heads, but there are {key_heads} and {value_heads}"
        );
    }
    if !width.is_multiple_of(value_heads) {
        invalid!(path, "{V_GROUPED} needs the {value_heads} value heads to divide the {width} inputs of {name}");
    }
    Ok(Regroup { key_heads, value_heads })
}
