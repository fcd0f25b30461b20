//! Reads PEFT's folders: `adapter_config.json` and `adapter_model.safetensors`.

use std::path::Path;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::module::{Contents, Halves, Layout, Module};
use crate::error::{invalid, quoted, unsupported};
use crate::safetensors::{PEFT_CONFIG, read_floats};
use crate::{Result, TensorInfo, read_json};

const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts in front of the base model's own names.
const PREFIX: &str = "base_model.model.";
/// The endings of `A` and `B`, for a linear layer and for an embedding.
const SUFFIXES: [[&str; 2]; 2] = [[".lora_A.weight", ".lora_B.weight"], [".lora_embedding_A", ".lora_embedding_B"]];

/// The options that do not change what a trained adapter computes, or whose effect shows in its tensors' names.
#[rustfmt::skip]
const HARMLESS_OPTIONS: &[&str] = &[
    "auto_mapping", "base_model_name_or_path", "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout",
    "megatron_config", "megatron_core", "qalora_group_size", "revision", "runtime_config", "target_modules",
    "target_modules_to_tie", "task_type",
];
/// The values of `init_lora_weights` that leave the base's weights as they are.
const PLAIN_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// The first PEFT that is known to give the inputs of stacked experts to `A`. Older ones may give it their outputs.
const ORIENTED_SINCE: [u32; 2] = [0, 22];

/// `adapter_config.json`.
#[derive(Deserialize)]
struct Config {
    peft_type: String,
    peft_version: Option<String>,
    r: Option<usize>,
    lora_alpha: Option<f32>,
    rank_pattern: Option<Map<String, Json>>,
    alpha_pattern: Option<Map<String, Json>>,
    use_rslora: Option<bool>,
    target_parameters: Option<Vec<String>>,
    #[serde(flatten)]
    others: Map<String, Json>,
}

/// A number that patterns override for some modules.
struct ByModule {
    default: f64,
    patterns: Vec<(Regex, f64)>,
}

/// The PEFT folder that `path` is or names a file of, unless it names a GGUF file.
pub(super) fn folder_of(path: &Path) -> Option<&Path> {
    if path.is_dir() {
        return Some(path);
    }
    let is_peft_file = path.file_name().is_some_and(|name| name == PEFT_CONFIG || name == WEIGHTS);
    is_peft_file.then(|| path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}

pub(super) fn read(folder: &Path) -> Result<Contents> {
    if let Some(missing) = [PEFT_CONFIG, WEIGHTS].into_iter().find(|name| !folder.join(name).exists()) {
        invalid!(folder, "{missing} is missing; a PEFT adapter is a folder with {PEFT_CONFIG} and {WEIGHTS}");
    }
    let config_path = &folder.join(PEFT_CONFIG);
    let config: Config = read_json(config_path)?;
    config.check(config_path)?;
    // The defaults are PEFT's.
    let ranks = ByModule::new(config_path, config.r.unwrap_or(8) as f64, "rank_pattern", &config.rank_pattern)?;
    let alphas =
        ByModule::new(config_path, config.lora_alpha.unwrap_or(8.0).into(), "alpha_pattern", &config.alpha_pattern)?;

    let path = &folder.join(WEIGHTS);
    let mut contents = Contents::default();
    let mut halves = Halves::default();
    for tensor in read_floats(path)? {
        let name = tensor.name.strip_prefix(PREFIX).unwrap_or(&tensor.name);
        match name.strip_suffix(".base_layer.weight") {
            Some(module) => contents.base_copies.push(TensorInfo { name: module.to_owned(), ..tensor.clone() }),
            None => halves.take(path, name, &SUFFIXES, &tensor)?,
        }
    }
    for (name, pair) in halves.pairs(path)? {
        let (name, layout) = match config.stacked_parameter(&name) {
            Some(parameter) => {
                config.check_orientation(path, &pair)?;
                let rank = ranks.of(&parameter) as usize;
                (parameter, Layout::Experts { rank })
            }
            None => (name, Layout::Plain),
        };
        let divisor = |rank: usize| if config.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 };
        let module = Module::new(path, pair, layout, |rank| (alphas.of(&name) / divisor(rank)) as f32)?;
        if contents.modules.insert(name.clone(), module).is_some() {
            invalid!(path, "the module {} has two pairs of LoRA matrices", quoted(&name));
        }
    }
    Ok(contents)
}

impl Config {
    /// Refuses every option that is set and not known to be harmless, so also those of a later PEFT.
    fn check(&self, path: &Path) -> Result<()> {
        if self.peft_type != "LORA" {
            unsupported!(path, "peft_type is {}; only LORA is supported", quoted(&self.peft_type));
        }
        for (option, value) in &self.others {
            let is_plain = match (option.as_str(), value) {
                (_, Json::Null | Json::Bool(false)) | ("init_lora_weights", Json::Bool(true)) => true,
                (_, Json::Array(items)) if items.is_empty() => true,
                (_, Json::Object(fields)) if fields.is_empty() => true,
                ("bias", _) => value == "none",
                ("init_lora_weights", Json::String(method)) => PLAIN_INITIALISATIONS.contains(&method.as_str()),
                _ => HARMLESS_OPTIONS.contains(&option.as_str()),
            };
            if !is_plain {
                let [option, value] = [option, &value.to_string()].map(|text| quoted(text));
                unsupported!(
                    path,
                    "{option} is {value}, which is more than plain LoRA; merge this adapter into its base"
                );
            }
        }
        Ok(())
    }

    /// The full name of the stacked experts that a module stands for, if it does.
    ///
    /// PEFT names both of a layer's stacks after their module, and wraps the down projection's around the other.
    fn stacked_parameter(&self, module: &str) -> Option<String> {
        let inner = module.strip_suffix(".base_layer");
        let experts = Some(inner.unwrap_or(module)).filter(|name| name.ends_with(".experts"))?;
        let own = self.target_parameters.iter().flatten().filter_map(|target| match target.rsplit_once('.') {
            Some((owner, parameter)) => experts.ends_with(owner).then_some(parameter),
            None => Some(target),
        });
        let (down, others): (Vec<&str>, Vec<&str>) = own.partition(|&parameter| parameter == "down_proj");
        let parameter = down.first().filter(|_| inner.is_none()).or(others.first())?;
        Some(format!("{experts}.{parameter}"))
    }

    /// Refuses square experts from a PEFT that may have transposed their update. In others, the shapes would show it.
    fn check_orientation(&self, path: &Path, [a, b]: &[TensorInfo; 2]) -> Result<()> {
        let numbers =
            self.peft_version.iter().flat_map(|version| version.split('.')).map_while(|part| part.parse::<u32>().ok());
        if a.shape.last() == b.shape.first() && numbers.lt(ORIENTED_SINCE) {
            let [major, minor] = ORIENTED_SINCE;
            let name = quoted(&a.name);
            unsupported!(
                path,
                "{name} is for square experts, whose target_parameters need PEFT {major}.{minor} or later"
            );
        }
        Ok(())
    }
}

impl ByModule {
    /// A pattern is a regular expression for the end of a module's name, from a dot on.
    fn new(path: &Path, default: f64, option: &str, patterns: &Option<Map<String, Json>>) -> Result<Self> {
        let compile = |(pattern, number): (&String, &Json)| match Regex::new(&format!(r"^(.*\.)?({pattern})$"))
            .ok()
            .zip(number.as_f64())
        {
            Some(compiled) => Ok(compiled),
            None => invalid!(path, "{option} has {}; expected a regular expression with a number", quoted(pattern)),
        };
        Ok(Self { default, patterns: patterns.iter().flatten().map(compile).collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.default, |&(_, number)| number)
    }
}
