//! The settings of the integer packings in `config.json`.

use crate::blocks::Packing;
use crate::error::{quoted, unsupported};
use crate::{FromValue, Metadata, Result};

/// Where `quantization_config` may be.
pub(super) const CONFIGS: [&str; 2] = ["quantization_config", "text_config.quantization_config"];

/// What `quantization_config` says about all layers.
pub(super) struct Settings {
    /// The packing of the tensors named `qweight`, if the method has such tensors.
    pub packing: Option<Packing>,
    /// The width of compressed-tensors' codes, if all its groups of layers have the same.
    pub bits: Option<usize>,
    /// GPTQ's `sym`.
    pub is_symmetric: bool,
}

impl Settings {
    pub fn read(config: &Metadata) -> Result<Self> {
        let packing = match setting(config, "quant_method")? {
            Some(method @ ("awq" | "gptq")) => Some(read_packing(config, method)?),
            _ => None,
        };
        let is_width = |key: &&str| key.contains("quantization_config.") && key.ends_with(".weights.num_bits");
        let mut widths: Vec<usize> =
            config.keys().filter(is_width).map(|key| config.require(key)).collect::<Result<_>>()?;
        widths.dedup();
        let bits = widths.pop().filter(|_| widths.is_empty());
        let is_symmetric = packing.is_some() && setting(config, "sym")? == Some(true);
        Ok(Self { packing, bits, is_symmetric })
    }
}

/// The packing that AWQ's `version` or GPTQ's `checkpoint_format` names. Newer files call either `format`.
fn read_packing(config: &Metadata, method: &str) -> Result<Packing> {
    let field = if method == "awq" { "version" } else { "checkpoint_format" };
    let layout = setting::<&str>(config, field)?.or(setting(config, "format")?).map(str::to_lowercase);
    match (method, layout.as_deref()) {
        ("awq", None | Some("gemm")) => Ok(Packing::Awq),
        ("gptq", None | Some("gptq")) => Ok(Packing::Gptq { lowers_zeros: true }),
        ("gptq", Some("gptq_v2")) => Ok(Packing::Gptq { lowers_zeros: false }),
        (_, layout) => {
            unsupported!(config.path(), "{method}'s {field} {} is not supported", quoted(layout.unwrap_or("")))
        }
    }
}

/// A field of `quantization_config`.
fn setting<'a, T: FromValue<'a>>(config: &'a Metadata, field: &str) -> Result<Option<T>> {
    CONFIGS.iter().find_map(|object| config.get(&format!("{object}.{field}")).transpose()).transpose()
}
