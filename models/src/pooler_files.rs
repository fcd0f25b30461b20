//! Reads a model's [`Pooler`] from its GGUF keys, or from the files that sentence-transformers keeps beside the weights.

use std::path::{Component, Path};

use serde_json::Value as Json;
use tensorweld_formats::read_json;
use tensorweld_graph::{Weights, bail, ensure};

use crate::pooler::CLASSIFIER;
use crate::{EmbeddingConfig, Pooler, Pooling, Purpose, Result, Source};

impl Pooler {
    /// The pooler that the files describe, or `None` for a model that generates. An encoder whose files say nothing takes
    /// the mean, as it does in sentence-transformers.
    pub(crate) fn read(source: &Source<'_>, is_encoder: bool) -> Result<Option<Self>> {
        let has_classifier = source.find(&format!("{CLASSIFIER}.weight")).is_ok();
        let unit_embedding = |pooling| Self {
            pooling,
            purpose: Purpose::Embedding(EmbeddingConfig { normalises: true, ..EmbeddingConfig::default() }),
        };
        let stated = if source.is_gguf() {
            let key = ("pooling_type", &[][..]);
            match source.get::<i64>(key)? {
                None | Some(..=0) if !is_encoder => return Ok(None),
                None | Some(..=0) => None,
                Some(1) => Some(unit_embedding(Pooling::Mean)),
                Some(2) => Some(unit_embedding(Pooling::First)),
                Some(3) => Some(unit_embedding(Pooling::Last)),
                Some(4) if has_classifier => None,
                Some(4) => bail!("{} is that of a reranker, but {CLASSIFIER}.weight is missing", source.spelling(key)),
                Some(other) => bail!("{} is {other}; expected 0 to 4", source.spelling(key)),
            }
        } else if has_classifier {
            None
        } else {
            read_modules(source.checkpoint.path())?
        };
        Ok(match stated {
            None if has_classifier => {
                check_labels(source)?;
                let pooling = if is_encoder { Pooling::First } else { Pooling::Last };
                Some(Self { pooling, purpose: Purpose::Relevance { has_sigmoid: has_sigmoid(source, is_encoder)? } })
            }
            None if is_encoder => Some(unit_embedding(Pooling::Mean)),
            stated => stated,
        })
    }
}

/// Refuses a classifier that tells something else than relevance.
fn check_labels(source: &Source<'_>) -> Result<()> {
    let classifier = source.find(&format!("{CLASSIFIER}.weight"))?;
    let labels = classifier.shape.padded()[1];
    let names = source.get::<Vec<&str>>(("classifier.output_labels", &[]))?;
    ensure!(
        labels == 1 || (labels == 2 && names.is_some_and(|names| names == ["yes", "no"])),
        "tensor {} has {labels} labels; of classifiers, only rerankers are supported, which have one",
        classifier.tensor
    );
    Ok(())
}

/// Whether a reranker's score is a probability. GGUF does not say, so it gets llama.cpp's: an encoder's plain logit.
fn has_sigmoid(source: &Source<'_>, is_encoder: bool) -> Result<bool> {
    let key = ("", &["sentence_transformers.activation_fn", "sbert_ce_default_activation_function"][..]);
    match source.get::<&str>(key)?.and_then(|class| class.rsplit('.').next()) {
        None => Ok(!(source.is_gguf() && is_encoder)),
        Some("Sigmoid") => Ok(true),
        Some("Identity") => Ok(false),
        Some(other) => bail!("{} is {other:?}; only Sigmoid and Identity are supported", source.spelling(key)),
    }
}

/// Reads the list of stages in sentence-transformers' `modules.json`. Without a pooling stage, it gives `None`.
fn read_modules(folder: &Path) -> Result<Option<Pooler>> {
    let mut pooling_config = None;
    let mut normalises = false;
    for module in read_optional(folder, "modules.json")?.as_array().into_iter().flatten() {
        let class = module["type"].as_str().unwrap_or_default();
        match class.rsplit('.').next() {
            // The second reads a language model's logits of "yes" and "no".
            Some("Transformer" | "LogitScore") => {}
            Some("Normalize") => normalises = true,
            Some("Pooling") => {
                let path = Path::new(module["path"].as_str().unwrap_or_default());
                let is_inside = path.components().all(|part| matches!(part, Component::Normal(_)));
                ensure!(is_inside, "modules.json names the path {path:?}, which is not inside the model's folder");
                pooling_config = Some(read_json::<Json>(&folder.join(path).join("config.json"))?);
            }
            _ => bail!("modules.json has the module {class:?}; only Transformer, Pooling and Normalize are supported"),
        }
    }
    let Some(pooling_config) = pooling_config else { return Ok(None) };

    let settings = read_optional(folder, "config_sentence_transformers.json")?;
    let prompts = settings["prompts"].as_object().into_iter().flatten();
    let config = EmbeddingConfig {
        normalises,
        lowercases: read_optional(folder, "sentence_bert_config.json")?["do_lower_case"] == true,
        prompts: prompts.filter_map(|(name, text)| Some((name.clone(), text.as_str()?.to_owned()))).collect(),
        default_prompt: settings["default_prompt_name"].as_str().map(str::to_owned),
    };
    ensure!(
        pooling_config["include_prompt"] != false || config.prompts.values().all(String::is_empty),
        "the pooling module's include_prompt is false; pooling that leaves out the prompt is not supported"
    );
    Ok(Some(Pooler { pooling: pooling_mode(&pooling_config)?, purpose: Purpose::Embedding(config) }))
}

/// The one mode that a pooling module has: in `pooling_mode` or, in older files, as a flag for each mode.
fn pooling_mode(config: &Json) -> Result<Pooling> {
    let flags = config.as_object().into_iter().flatten().filter(|(_, is_set)| **is_set == true);
    let modes: Vec<&str> = match &config["pooling_mode"] {
        Json::String(mode) => vec![mode],
        Json::Array(modes) => modes.iter().filter_map(Json::as_str).collect(),
        _ => flags.filter_map(|(name, _)| name.strip_prefix("pooling_mode_")).collect(),
    };
    match modes[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["lasttoken"] => Ok(Pooling::Last),
        _ => bail!("the pooling mode is {modes:?}; supported is one of mean, cls and lasttoken"),
    }
}

/// A JSON file of the folder, or `null` if there is none.
fn read_optional(folder: &Path, name: &str) -> Result<Json> {
    let path = folder.join(name);
    Ok(if path.exists() { read_json(&path)? } else { Json::Null })
}
