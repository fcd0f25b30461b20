//! Joins the codes and the scales of each quantised layer `P` into one tensor, `P.weight`.
//!
//! Formats mix within a file, so each layer's is decided from its tensors. NVFP4's scale for a whole layer fits in no
//! block, and becomes the tensor `P.multiplier` or `P.divisor`.

mod exl3;
mod integer;
mod settings;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use ::safetensors::Dtype;

use self::settings::{CONFIGS, Settings};
use super::stacks::SHARD;
use super::stored::Stored;
use crate::blocks::{BlockScaleGrid, Scales, SeparateScales, Storage};
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::Tensors;
use crate::{Affine, Blocks, Format, Metadata, Result, TensorInfo};

const METHODS: [&str; 7] = ["fp8", "compressed-tensors", "modelopt", "exl3", "awq", "gptq", "mxfp4"];
const SUPPORTED: &str = "safetensors may hold floats, MLX's formats, FP8 (E4M3), NVFP4, MXFP4, EXL3, AWQ, GPTQ or compressed-tensors' integers";
/// The endings of tensors that say how the publisher quantises activations and the KV cache. They leave the weights as
/// they are, and are ignored.
const ACTIVATION_SCALES: [&str; 6] =
    [".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale"];

/// The names that the scales of an FP8 layer may have.
const FP8_SCALES: [&str; 3] = ["weight_scale_inv", "weight_scale", "scale"];

/// How the names of gpt-oss's MXFP4 codes end.
const BLOCKS_SUFFIX: &str = "_blocks";

/// Refuses a method that is not known, since its tensors may look like those of one that is.
pub(super) fn check_method(config: &Metadata) -> Result<()> {
    let has = |object: &str| config.keys().any(|key| key.strip_prefix(object).is_some_and(|key| key.starts_with('.')));
    if config.keys().any(|key| key.contains("hybrid_tr3_tail")) {
        unsupported!(
            config.path(),
            "hybrid_tr3_tail marks TR3 weights that are cut for ranks, which are not supported"
        );
    }
    for object in CONFIGS.into_iter().filter(|object| has(object)) {
        // MLX repeats its settings here with no method, and ModelOpt may name only its algorithm.
        let is_implied = has("quantization") || config.contains(&format!("{object}.quant_algo"));
        match config.get(&format!("{object}.quant_method"))? {
            Some(method) if METHODS.contains(&method) => {}
            None if is_implied => {}
            method => {
                let method = quoted(method.unwrap_or("unnamed"));
                unsupported!(config.path(), "{object} asks for the method {method}; {SUPPORTED}");
            }
        }
        if has(&format!("{object}.transform_config")) {
            unsupported!(config.path(), "{object} has a transform_config; rotated safetensors are not supported");
        }
    }
    Ok(())
}

/// Joins each quantised layer's tensors, and returns the tensors that a model sees.
pub(super) fn join(folder: &Path, config: &Metadata, stored: &[Stored]) -> Result<Tensors> {
    let mut by_name = HashMap::new();
    if let Some(twice) = stored.iter().find(|&tensor| by_name.insert(tensor.name.as_str(), tensor).is_some()) {
        invalid!(folder, "the tensor {} appears twice", quoted(&twice.name));
    }
    let mut tensors = Tensors::default();
    let mut taken = HashSet::new();
    let is_block_size = |key: &&str| key.ends_with(".weight_block_size") || key.ends_with(".weights.block_structure");
    let block_size_key = config.keys().find(is_block_size);
    let integers = &Settings::read(config)?;
    for codes in stored.iter().filter(|tensor| tensor.floats().is_none()) {
        let name = match codes.name.rsplit_once('.') {
            Some((name, "weight" | "weight_packed" | "qweight" | "trellis")) => Some(name),
            _ => codes.name.strip_suffix(BLOCKS_SUFFIX),
        };
        if let Some(name) = name {
            let by_name = &by_name;
            let mut layer =
                QuantisedLayer { folder, config, block_size_key, integers, by_name, taken: &mut taken, name, codes };
            for tensor in layer.tensors()? {
                tensors.push(folder, tensor)?;
            }
        }
    }
    let is_weight = |name: &str| !taken.contains(name) && !ACTIVATION_SCALES.iter().any(|end| name.ends_with(end));
    for tensor @ Stored { name, shape, bytes, .. } in stored.iter().filter(|tensor| is_weight(&tensor.name)) {
        match (tensor.floats(), tensor.dtype) {
            (Some(format), _) => {
                tensors.push(folder, TensorInfo::new(name.clone(), shape.clone(), format, bytes.clone()))?;
            }
            // Position ids, masks and counters, which training code saves and inference never reads.
            (_, Dtype::BOOL | Dtype::U8 | Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64)
                if !name.ends_with("weight") => {}
            _ => return refuse_type(folder, tensor),
        }
    }
    Ok(tensors)
}

fn refuse_type<T>(folder: &Path, tensor: &Stored) -> Result<T> {
    unsupported!(folder, "the tensor {} has the type {:?}; {SUPPORTED}", quoted(&tensor.name), tensor.dtype)
}

/// A layer whose weights are not floats.
struct QuantisedLayer<'a, 'l> {
    folder: &'a Path,
    config: &'a Metadata,
    /// The setting that gives the size of FP8's blocks.
    block_size_key: Option<&'a str>,
    integers: &'l Settings,
    by_name: &'l HashMap<&'a str, &'a Stored>,
    /// The names of the tensors that are part of another.
    taken: &'l mut HashSet<&'a str>,
    name: &'a str,
    codes: &'a Stored,
}

impl<'a> QuantisedLayer<'a, '_> {
    fn tensors(&mut self) -> Result<Vec<TensorInfo>> {
        self.taken.insert(&self.codes.name);
        match self.codes.dtype {
            _ if self.codes.shape.len() < 2 => refuse_type(self.folder, self.codes),
            _ if self.codes.name.ends_with(".trellis") => self.exl3(),
            Dtype::U8 if self.codes.name.ends_with(BLOCKS_SUFFIX) => Ok(vec![self.mxfp4_blocks()?]),
            Dtype::I32 if !self.codes.name.ends_with(".weight") => self.integers(),
            Dtype::U32 => Ok(vec![self.mlx()?]),
            Dtype::F8_E4M3 => Ok(vec![self.fp8()?]),
            Dtype::U8 => self.nvfp4(),
            Dtype::I8 if self.by_name.contains_key(format!("{}.scale", self.name).as_str()) => Ok(vec![self.mxfp4()?]),
            Dtype::I8 if self.by_name.contains_key(format!("{}.weight_scale", self.name).as_str()) => self.integers(),
            _ => refuse_type(self.folder, self.codes),
        }
    }

    fn mlx(&mut self) -> Result<TensorInfo> {
        let layer_key = format!("quantization.{}", self.name);
        let has_layer_settings =
            ["bits", "group_size", "mode"].iter().any(|key| self.config.contains(&format!("{layer_key}.{key}")));
        let key = |key: &str| format!("{}.{key}", if has_layer_settings { &layer_key } else { "quantization" });
        let mode = self.config.get(&key("mode"))?.unwrap_or("affine");
        let (bits, group) = match mode {
            "affine" => (4, 64),
            "mxfp4" => (4, 32),
            "mxfp8" => (8, 32),
            "nvfp4" => (4, 16),
            _ => unsupported!(self.config.path(), "MLX's quantization mode {} is not supported", quoted(mode)),
        };
        let bits = self.config.get(&key("bits"))?.unwrap_or(bits);
        let group = self.config.get(&key("group_size"))?.unwrap_or(group);
        let scales = self.part(&["scales"])?;
        let format = match (mode, bits, group, scales.dtype) {
            ("affine", ..) => scales.floats().and_then(|floats| Affine::new(bits, group, floats)).map(Format::Affine),
            ("mxfp4", 4, 32, Dtype::U8) => Some(Format::MXFP4),
            ("mxfp8", 8, 32, Dtype::U8) => Some(Format::MXFP8),
            ("nvfp4", 4, 16, Dtype::U8) => Some(Format::NVFP4),
            _ => None,
        };
        let Some(format) = format else {
            let layer = quoted(self.name);
            let found = format!("{bits} bits in groups of {group}");
            unsupported!(self.folder, "{layer} has MLX's {mode} with {found} and {:?} scales", scales.dtype);
        };
        let biases = (mode == "affine").then(|| self.part(&["biases"])).transpose()?;
        if let Some(biases) = biases.filter(|biases| biases.dtype != scales.dtype) {
            invalid!(self.folder, "the tensor {} differs in type from its scales", quoted(&biases.name));
        }
        self.grouped(format, bits, group, [scales].into_iter().chain(biases))
    }

    fn nvfp4(&mut self) -> Result<Vec<TensorInfo>> {
        let scales = self.part(&["weight_scale"])?;
        if scales.dtype != Dtype::F8_E4M3 {
            return refuse_type(self.folder, scales);
        }
        let global = self.part(&["weight_scale_2", "weight_global_scale"])?;
        let Some(floats) = global.floats() else { return refuse_type(self.folder, global) };
        if global.bytes.len() != floats.block_bytes() {
            invalid!(self.folder, "the tensor {} is {:?}; expected one number", quoted(&global.name), global.shape);
        }
        let role = if global.name.ends_with("_2") { "multiplier" } else { "divisor" };
        let global = TensorInfo::new(format!("{}.{role}", self.name), vec![1], floats, global.bytes.clone());
        Ok(vec![self.grouped(Format::NVFP4, 4, 16, [scales])?, global])
    }

    /// Joins an MXFP4 layer, in the form in which DeepSeek packs its experts.
    fn mxfp4(&mut self) -> Result<TensorInfo> {
        match self.part(&["scale"])? {
            scales @ Stored { dtype: Dtype::F8_E8M0 | Dtype::U8, .. } => self.grouped(Format::MXFP4, 4, 32, [scales]),
            scales => refuse_type(self.folder, scales),
        }
    }

    /// Joins an MXFP4 layer in gpt-oss's form: `P_blocks` has a last axis for the 16 bytes of a block, and `P_scales` does
    /// not.
    fn mxfp4_blocks(&mut self) -> Result<TensorInfo> {
        let name = format!("{}_scales", self.name);
        let scales = self.by_name.get(name.as_str()).filter(|scales| scales.dtype == Dtype::U8);
        let Some(&scales) = scales.filter(|scales| self.codes.shape == [&scales.shape[..], &[16]].concat()) else {
            invalid!(
                self.folder,
                "{} needs {}, with a byte for each 16 of its own",
                quoted(&self.codes.name),
                quoted(&name)
            );
        };
        self.taken.insert(&scales.name);
        let mut weight = self.weight(Format::MXFP4, 32, Scales::PerBlock(vec![scales.bytes.clone()]))?;
        weight.shape.pop();
        *weight.shape.last_mut().expect("codes have two axes or more") *= 32;
        Ok(weight)
    }

    fn fp8(&mut self) -> Result<TensorInfo> {
        let scales = self.scale_of_all_shards().map_or_else(|| self.part(&FP8_SCALES), Ok)?;
        if scales.floats().is_none() && !matches!(scales.dtype, Dtype::F8_E8M0 | Dtype::U8) {
            return refuse_type(self.folder, scales);
        }
        let [rows, inputs] = self.codes.shape[..] else {
            unsupported!(self.folder, "the tensor {} is a stack of FP8 matrices", quoted(&self.codes.name));
        };
        let block = self.block_size()?;
        let found = &scales.shape[..];
        let [height, width] = match found {
            [] | [1] => [rows, inputs],
            _ if found == [rows, 1] || found == [rows] => [1, inputs],
            _ => block.unwrap_or([rows, inputs]),
        };
        let grid = [rows.div_ceil(height), inputs.div_ceil(width)];
        if found != grid && (grid[1] > 1 || found.iter().product::<usize>() != grid[0]) {
            invalid!(self.folder, "the tensor {} is {found:?}; expected {grid:?}", quoted(&scales.name));
        }
        let format = if inputs.is_multiple_of(128) && width.is_multiple_of(128) { Format::FP8 } else { Format::FP8_32 };
        self.check_width(format, width)?;
        let grid = BlockScaleGrid {
            bytes: scales.bytes.clone(),
            floats: scales.floats(),
            rows_per_scale: height,
            blocks_per_scale: width / format.block_weights(),
            blocks_per_row: inputs / format.block_weights(),
        };
        self.weight(format, inputs, Scales::Grid(grid))
    }

    /// Takes the one scale of a table whose rows are in shards, if this layer is one of those shards.
    fn scale_of_all_shards(&mut self) -> Option<&'a Stored> {
        let (table, _) = self.name.rsplit_once(SHARD)?;
        let scale = *self.by_name.get(format!("{table}.weight_scale").as_str())?;
        self.taken.insert(&scale.name);
        Some(scale)
    }

    /// The rows and the inputs that share an FP8 scale, if the settings say.
    fn block_size(&self) -> Result<Option<[usize; 2]>> {
        let Some(key) = self.block_size_key else { return Ok(None) };
        match self.config.require::<Vec<usize>>(key)?[..] {
            [height, width] if height > 0 && width > 0 => Ok(Some([height, width])),
            ref found => Err(self.config.bad_value(key, "two sizes", format!("{found:?}"))),
        }
    }

    /// Takes the first of these tensors that the layer has.
    fn part(&mut self, names: &[&str]) -> Result<&'a Stored> {
        let Some(part) = names.iter().find_map(|part| self.optional_part(part)) else {
            let missing =
                Vec::from_iter(names.iter().map(|part| quoted(&format!("{}.{part}", self.name)))).join(" or ");
            invalid!(self.folder, "the tensor {} is quantised, but {missing} is missing", quoted(&self.codes.name));
        };
        Ok(part)
    }

    /// Takes this tensor, if the layer has it.
    fn optional_part(&mut self, name: &str) -> Option<&'a Stored> {
        let part = *self.by_name.get(format!("{}.{name}", self.name).as_str())?;
        self.taken.insert(&part.name);
        Some(part)
    }

    /// Joins codes of `bits` bits with `parts`, each of which has one number for every `group` codes.
    fn grouped(
        &self,
        format: Format,
        bits: usize,
        group: usize,
        parts: impl IntoIterator<Item = &'a Stored>,
    ) -> Result<TensorInfo> {
        let row_bits = self.codes.shape[self.codes.shape.len() - 1] * self.codes.dtype.bitsize();
        let inputs = row_bits / bits;
        let mut scales = Vec::new();
        for Stored { name, shape, bytes, .. } in parts {
            if !row_bits.is_multiple_of(bits * group) || *shape != self.shape(inputs / group) {
                let name = quoted(name);
                let codes = &self.codes.shape;
                invalid!(
                    self.folder,
                    "{name} is {shape:?}, which does not fit {codes:?} with {bits} bits in groups of {group}"
                );
            }
            scales.push(bytes.clone());
        }
        self.weight(format, inputs, Scales::PerBlock(scales))
    }

    fn weight(&self, format: Format, inputs: usize, scales: Scales) -> Result<TensorInfo> {
        self.check_width(format, inputs)?;
        let blocks = Blocks::new(Storage::Separate(SeparateScales { format, codes: self.codes.bytes.clone(), scales }));
        Ok(TensorInfo { name: format!("{}.weight", self.name), shape: self.shape(inputs), format, blocks })
    }

    fn check_width(&self, format: Format, width: usize) -> Result<()> {
        let layer = quoted(self.name);
        let block = format.block_weights();
        if !width.is_multiple_of(block) {
            unsupported!(self.folder, "{layer} has runs of {width} weights; {format} needs a multiple of {block}");
        }
        Ok(())
    }

    /// The shape of the codes, with another last axis.
    fn shape(&self, last: usize) -> Vec<usize> {
        [&self.codes.shape[..self.codes.shape.len() - 1], &[last]].concat()
    }
}
