//! Reads llama.cpp's adapters.

use std::path::Path;

use super::module::{Contents, Halves, Layout, Module};
use crate::Result;
use crate::error::{invalid, quoted, unsupported};
use crate::gguf::split::{ModelFiles, read_all_parts};

/// The key of an activated LoRA, which begins to act only after these tokens.
const INVOCATION_TOKENS: &str = "adapter.alora.invocation_tokens";

pub(super) fn read(path: &Path) -> Result<Contents> {
    let ModelFiles { metadata, tensors, .. } = read_all_parts(path)?;
    let kind = metadata.get("general.type")?.unwrap_or("model");
    if kind != "adapter" {
        invalid!(path, "this is no LoRA adapter: its general.type is {}", quoted(kind));
    }
    let method: &str = metadata.require("adapter.type")?;
    if method != "lora" {
        unsupported!(path, "adapter.type is {}; only LoRA is supported", quoted(method));
    }
    if metadata.contains(INVOCATION_TOKENS) {
        unsupported!(path, "{INVOCATION_TOKENS} is set; activated LoRA is not supported");
    }
    let alpha: f32 = metadata.get("adapter.lora.alpha")?.unwrap_or(0.0);

    let mut halves = Halves::default();
    for tensor in tensors.iter() {
        halves.take(path, &tensor.name, &[[".weight.lora_a", ".weight.lora_b"]], tensor)?;
    }
    let architecture = Some(metadata.require::<&str>("general.architecture")?.to_owned());
    let mut contents = Contents { architecture, ..Contents::default() };
    for (name, pair) in halves.pairs(path)? {
        let layout = if name.ends_with("token_embd") { Layout::TransposedA } else { Layout::Plain };
        let module = Module::new(path, pair, layout, |rank| if alpha == 0.0 { 1.0 } else { alpha / rank as f32 })?;
        contents.modules.insert(name, module);
    }
    Ok(contents)
}
