//! An MTP head that is published in a file of its own. It is joined with its model's tensors and settings, as if the
//! model's file had it.

use std::path::Path;

use crate::error::{invalid, quoted};
use crate::locate::lone_shard;
use crate::tensor::Tensors;
use crate::value::Items;
use crate::{Checkpoint, Container, Metadata, Result, TensorInfo};

/// How the names of a head's tensors begin in safetensors.
const FOLDER_PREFIX: &str = "mtp.";
/// How they begin in DeepSeek's folders, and in the GGUF files that are made for ds4.
const DEEPSEEK_PREFIX: &str = "mtp.0.";
/// What ds4's files add to their model's architecture.
const DS4_SUFFIX: &str = "_mtp_support";
/// What mlx-vlm's folders add to their model's type.
const MLX_SUFFIX: &str = "_mtp";

/// How ds4's files begin the names of the tensors outside the head's layer, and how llama.cpp's do.
const DS4_NAMES: [(&str, &str); 6] = [
    ("enorm.", "nextn.enorm."),
    ("hnorm.", "nextn.hnorm."),
    ("e_proj.", "nextn.e_proj."),
    ("h_proj.", "nextn.h_proj."),
    ("norm.", "nextn.shared_head_norm."),
    ("hc_head_", "nextn.output_hc_"),
];

impl Checkpoint {
    /// Like [`open`](Self::open), except that a safetensors shard which holds only an MTP head is opened on its own.
    pub fn open_drafter(path: &Path) -> Result<Self> {
        let head = lone_shard(path).and_then(|shard| Self::open_at(shard).ok()).filter(Self::is_mtp_head);
        head.map_or_else(|| Self::open(path), Ok)
    }

    /// Whether it holds an MTP head and no decoder layers.
    pub fn is_mtp_head(&self) -> bool {
        let has = |wanted: fn(&str) -> bool| self.tensors().any(|tensor| wanted(&tensor.name));
        match self.container() {
            Container::Gguf => {
                has(|name| name.contains(".nextn.") || name.starts_with(DEEPSEEK_PREFIX))
                    && !has(|name| name.starts_with("blk.0."))
            }
            Container::Safetensors => {
                let has_layers = has(|name| name.contains("layers.0.") && !name.starts_with(FOLDER_PREFIX));
                self.architecture().ends_with(MLX_SUFFIX) || has(|name| name.starts_with(FOLDER_PREFIX)) && !has_layers
            }
        }
    }

    /// Returns this model as if its own file had the [MTP head](Self::is_mtp_head) `head`.
    pub fn with_mtp_head(&self, head: &Self) -> Result<Self> {
        let (metadata, tensors) = join(self, head)?;
        Ok(self.with_contents(metadata, tensors))
    }
}

/// The settings and the tensors of `model`, with those of `head` in place of any MTP head of its own.
fn join(model: &Checkpoint, head: &Checkpoint) -> Result<(Metadata, Tensors)> {
    let path = head.path();
    if head.container() != model.container() {
        invalid!(
            path,
            "this MTP head is {}, but its model is {}; they must agree",
            head.container(),
            model.container()
        );
    }
    let architecture = head.architecture().trim_end_matches(DS4_SUFFIX).trim_end_matches(MLX_SUFFIX);
    if architecture != model.architecture() {
        invalid!(path, "this is the MTP head of {}, not of {}", quoted(architecture), quoted(model.architecture()));
    }
    if head.hadamard().is_some() {
        invalid!(path, "an MTP head in a file of its own cannot have rotated weights");
    }
    match model.container() {
        Container::Gguf => join_gguf(model, head),
        Container::Safetensors => {
            let is_from_mlx = head.architecture().ends_with(MLX_SUFFIX);
            let rename = |name: &str| match is_from_mlx {
                true => Some(format!("{DEEPSEEK_PREFIX}{}", name.trim_start_matches("decoder."))),
                false => name.starts_with(FOLDER_PREFIX).then(|| name.to_owned()),
            };
            Ok((model.metadata().clone(), replace_tensors(model, FOLDER_PREFIX, head, rename)?))
        }
    }
}

/// The head becomes the block after the model's last. The file's copies of the embedding and the LM head are left out.
fn join_gguf(model: &Checkpoint, head: &Checkpoint) -> Result<(Metadata, Tensors)> {
    let blocks = || model.tensors().filter_map(|tensor| block_of(&tensor.name));
    let layers = first_mtp_block(model).unwrap_or_else(|| blocks().max().map_or(0, |last| last + 1));
    if let Some(block) = first_mtp_block(head).filter(|&block| block != layers) {
        invalid!(head.path(), "this MTP head was made for a model with a depth of {block}, not {layers}");
    }
    let block = format!("blk.{layers}.");
    let rename = |name: &str| {
        if let Some(name) = name.strip_prefix(DEEPSEEK_PREFIX) {
            let renamed = DS4_NAMES.iter().find_map(|(own, usual)| Some([usual, name.strip_prefix(own)?].concat()));
            return Some(format!("{block}{}", renamed.as_deref().unwrap_or(name)));
        }
        // DeepSeek's head merges the residual streams with weights of its own, which have the names of the model's.
        if name.starts_with("output_hc_") {
            return Some(format!("{block}nextn.{name}"));
        }
        name.starts_with(&block).then(|| name.to_owned())
    };
    Ok((settings_with_head(model, head, layers), replace_tensors(model, &block, head, rename)?))
}

fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse::<u32>().ok().map(|block| block as usize)
}

fn first_mtp_block(file: &Checkpoint) -> Option<usize> {
    file.tensors().filter(|tensor| tensor.name.contains(".nextn.")).filter_map(|tensor| block_of(&tensor.name)).min()
}

/// The model's keys, counting one more block than its `layers`. A list with an item for each layer gets one for the
/// head: from the head's own list if it has one.
fn settings_with_head(model: &Checkpoint, head: &Checkpoint, layers: usize) -> Metadata {
    let prefix = format!("{}.", model.architecture());
    let mut settings = model.metadata().clone();
    for (key, own) in model.metadata().entries().filter(|(key, value)| key.starts_with(&prefix) && value.is_list) {
        let of_head = head.metadata().entries().find(|&(other, _)| other == key);
        let mut list = of_head.map_or(own, |(_, list)| list).clone();
        // ds4's files have no lists. That head has no compressor, and clamps as the last layer does.
        match &mut list.items {
            Items::Integers(ratios) if key.ends_with(".compress_ratios") => ratios.resize(layers + 1, 0),
            Items::Floats(limits) if key.contains(".swiglu_clamp") && limits.len() == layers => {
                limits.extend(limits.last().copied());
            }
            _ => {}
        }
        settings.set(key, list);
    }
    for (key, count) in [("block_count", layers + 1), ("nextn_predict_layers", 1)] {
        let items = Items::Integers(vec![count as i128]);
        settings.set(&format!("{prefix}{key}"), crate::Value { items, is_list: false });
    }
    settings
}

/// The model's tensors without those that begin with `prefix`, and then those of the head that `rename` names.
fn replace_tensors(
    model: &Checkpoint,
    prefix: &str,
    head: &Checkpoint,
    rename: impl Fn(&str) -> Option<String>,
) -> Result<Tensors> {
    let kept = model.tensors().filter(|tensor| !tensor.name.starts_with(prefix)).cloned();
    let added = head.tensors().filter_map(|tensor| Some(TensorInfo { name: rename(&tensor.name)?, ..tensor.clone() }));
    let mut tensors = Tensors::default();
    kept.chain(added).try_for_each(|tensor| tensors.push(head.path(), tensor))?;
    Ok(tensors)
}
