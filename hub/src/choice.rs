//! Picks the files of one model out of a repository's.

use std::collections::BTreeSet;

use tensorweld_formats::{PartName, is_accessory, is_projector};

use crate::id::HubId;
use crate::outcome::Outcome;

/// The quantisations to take when none is named, best first. Each packing of one or two bits loses nothing on a model
/// that was trained to it, and ruins any other: see [`suits`].
const PREFERRED: [&str; 10] = ["PQ2_0", "PTQ1_0", "Q2_0", "Q1_0", "Q4_K_M", "Q8_0", "Q4_0", "BF16", "F16", "F32"];
/// The words by which publishers name drafters.
const DRAFTER_WORDS: [&str; 7] = ["dflash", "dflash2", "dspark", "eagle3", "draft", "drafter", "mtp"];

const INDEX: &str = "model.safetensors.index.json";
/// The files beside safetensors weights that are ever read, except for the index.
pub(crate) const SETTINGS: [&str; 15] = [
    "config.json",
    "hadamard.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
];
/// The files among those that may hold the vocabulary. A model needs one of them.
pub(crate) const VOCABULARIES: [&str; 2] = ["tokenizer.json", "tiktoken.model"];

/// The files of one model, and its projector.
#[derive(Debug, Default)]
pub(crate) struct Choice {
    /// The files' names in the repository. The weights come last.
    pub files: Vec<String>,
    /// The GGUF file to open; `None` for a safetensors folder.
    gguf: Option<String>,
    /// Whether it was taken only because there was nothing else, and would not be in other company.
    pub is_last_resort: bool,
}

impl Choice {
    /// What to open, from the folder that holds the files.
    pub fn entry(&self) -> &str {
        self.gguf.as_deref().unwrap_or_default()
    }
}

/// Chooses the files of the model that an id names.
///
/// Only models with all their parts are considered. `beginning` gives all of a small file, and the header of weights.
///
/// A drafter or another accessory is taken only by its whole name, or if the repository holds nothing else.
pub(crate) fn choose(files: &[&str], id: &HubId, beginning: impl Fn(&str) -> Outcome<Vec<u8>>) -> Outcome<Choice> {
    let all = whole_models(files, |file| is_gguf(file) && !is_projector(file));
    let gguf = |parts: &[&str], is_last_resort| Choice {
        files: projector(files).iter().chain(parts).map(|file| file.to_string()).collect(),
        gguf: Some(parts[0].to_owned()),
        is_last_resort,
    };
    let is_named = |file: &&str| {
        let name = file.rsplit('/').next().unwrap_or_default();
        id.quant.is_some_and(|quant| quant.eq_ignore_ascii_case(name))
    };
    if let Some(parts) = all.iter().find(|parts| parts.iter().any(is_named)) {
        return Ok(gguf(parts, false));
    }

    let mut models = Vec::from_iter(all.iter().filter(|parts| !is_named_as_drafter(parts[0], id.repo)));
    models.sort_by_key(|parts| parts[0].len());
    // A name may hide what a file is, so the header has the last word.
    let first_model = |wanted: &dyn Fn(&str) -> bool| -> Outcome<Option<&Vec<&str>>> {
        for &parts in models.iter().filter(|parts| wanted(parts[0])) {
            if !is_accessory(&beginning(parts[0])?) {
                return Ok(Some(parts));
            }
        }
        Ok(None)
    };
    let quants = || id.quant.into_iter().chain(PREFERRED.into_iter().filter(|_| id.quant.is_none()));
    let fits = |file: &str, quant: &str| mentions(file, quant) && (id.quant.is_some() || suits(quant, file, id.repo));
    for quant in quants() {
        if let Some(parts) = first_model(&|file| fits(file, quant))? {
            return Ok(gguf(parts, false));
        }
    }
    if id.quant.is_none() {
        if let Some(choice) = safetensors(files, &beginning)? {
            return Ok(choice);
        }
        if let [only] = models[..] {
            return Ok(gguf(only, true));
        }
    }
    // What is left is a repository of drafters, or one in which only a drafter has the name.
    let named = quants().find_map(|quant| all.iter().find(|parts| fits(parts[0], quant)));
    if let Some(parts) = named.or(all.first().filter(|_| all.len() == 1 && id.quant.is_none()))
        && first_model(&|_| true)?.is_none()
    {
        return Ok(gguf(parts, true));
    }

    let listed = Vec::from_iter(all.iter().map(|parts| parts[0])).join(", ");
    Err(match id.quant {
        None if all.is_empty() => "the repository holds neither a GGUF model nor safetensors weights".into(),
        None => format!("no file of the repository is a safe default; write {id}:QUANT for one of {listed}"),
        Some(quant) if all.is_empty() => format!("the repository has no GGUF files; leave out `:{quant}`"),
        Some(quant) => format!("the repository has no {quant} file of the model; it has {listed}"),
    })
}

pub(crate) fn is_gguf(file: &str) -> bool {
    file.to_lowercase().ends_with(".gguf")
}

/// Whether a name says that the weights have less than two bits.
pub(crate) fn is_one_bit(file: &str) -> bool {
    ["Q1_0", "IQ1_S", "IQ1_M", "TQ1_0"].iter().any(|quant| mentions(file, quant))
}

/// The vision projector that goes with a repository's GGUF models.
pub(crate) fn projector<'a>(files: &[&'a str]) -> Option<&'a str> {
    let projectors = files.iter().copied().filter(|file| is_gguf(file) && is_projector(file) && !file.contains('/'));
    projectors.min_by_key(|file| PREFERRED.iter().take_while(|quant| !mentions(file, quant)).count())
}

/// Whether a quantisation is a fair default for a file. Any model can be rounded to Q2_0 or Q1_0, and only its name
/// says that it was trained to three levels or to two.
fn suits(quant: &str, file: &str, repo: &str) -> bool {
    let says = |word: &str| mentions(file, word) || mentions(repo, word);
    let is_ternary = says("ternary") || says("bitnet");
    match quant {
        "Q2_0" => is_ternary || says("bonsai"),
        "Q1_0" => says("bonsai") && !is_ternary,
        _ => true,
    }
}

/// Whether a file is named as a drafter is.
///
/// A word that the repository's own name has is part of the model's. `MTP` also marks whole models that have an MTP
/// head, so it counts only at the start.
fn is_named_as_drafter(file: &str, repo: &str) -> bool {
    let marks = |word: &str| match word {
        "mtp" => ["mtp-", "mtp/"].iter().any(|start| file.to_lowercase().starts_with(start)),
        _ => mentions(file, word) && !mentions(repo, word),
    };
    DRAFTER_WORDS.into_iter().any(marks)
}

/// The settings, and the weights that a folder would be opened with: one file, or the shards that the index names.
fn safetensors(files: &[&str], beginning: &impl Fn(&str) -> Outcome<Vec<u8>>) -> Outcome<Option<Choice>> {
    let has = |file: &str| files.contains(&file);
    let loose = Vec::from_iter(files.iter().filter(|file| file.ends_with(".safetensors") && !file.contains('/')));
    let weights = match loose[..] {
        _ if !has("config.json") => return Ok(None),
        _ if has("model.safetensors") => vec!["model.safetensors".to_owned()],
        _ if has(INDEX) => {
            let index: serde_json::Value =
                serde_json::from_slice(&beginning(INDEX)?).map_err(|cause| format!("{INDEX} is not valid: {cause}"))?;
            let map = index["weight_map"].as_object().ok_or_else(|| format!("{INDEX} has no weight_map"))?;
            let shards = BTreeSet::from_iter(map.values().filter_map(|shard| shard.as_str()));
            if let Some(shard) = shards.iter().find(|shard| !has(shard)) {
                return Err(format!("{INDEX} names the shard {shard:?}, which the repository lacks"));
            }
            [INDEX].into_iter().chain(shards).map(str::to_owned).collect()
        }
        [only] if split_name(only).1 == 1 => vec![only.to_string()],
        _ => return Ok(None),
    };
    let settings = SETTINGS.into_iter().filter(|file| has(file)).map(str::to_owned);
    let is_last_resort = weights.len() == 1 && !has("model.safetensors");
    Ok(Some(Choice { files: settings.chain(weights).collect(), gguf: None, is_last_resort }))
}

/// Groups the wanted files into models, each a list of its parts in order, and leaves out those that lack a part.
fn whole_models<'a>(files: &[&'a str], wanted: impl Fn(&str) -> bool) -> Vec<Vec<&'a str>> {
    let mut files: Vec<&str> = files.iter().copied().filter(|file| wanted(file)).collect();
    files.sort_unstable();
    let models = files.chunk_by(|a, b| split_name(a) == split_name(b));
    models.filter(|parts| parts.len() == split_name(parts[0]).1).map(<[_]>::to_vec).collect()
}

/// What the parts of a model like `a-00002-of-00005.gguf` have in common: a name and their number.
fn split_name(file: &str) -> (&str, usize) {
    PartName::parse(file).map_or((file, 1), |name| (name.prefix, name.count))
}

/// Whether `word` is a whole word of the name, in any case: `Q2_0` is neither in `PQ2_0` nor in `Q2_0_g64`.
fn mentions(name: &str, word: &str) -> bool {
    let name = name.to_lowercase();
    let word = word.to_lowercase();
    name.match_indices(&word).any(|(at, _)| {
        !name[..at].ends_with(char::is_alphanumeric)
            && !name[at + word.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const BONSAI: [&str; 6] =
        ["B-F16.gguf", "B-PTQ1_0.gguf", "B-PQ2_0.gguf", "B-mmproj-Q8_0.gguf", "B-mmproj-BF16.gguf", "README.md"];

    /// Every header is a model's, and the index names two shards.
    fn try_choose(files: &[&str], id: &str) -> Outcome<Vec<String>> {
        let index = br#"{"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}"#;
        choose(files, &HubId::parse(id).unwrap(), |_| Ok(index.to_vec())).map(|choice| choice.files)
    }

    fn chosen(files: &[&str], id: &str) -> Vec<String> {
        try_choose(files, id).unwrap()
    }

    #[test]
    fn without_a_name_the_choice_is_a_small_file_that_runs() {
        assert_eq!(chosen(&BONSAI, "a/b"), ["B-mmproj-Q8_0.gguf", "B-PQ2_0.gguf"]);
        assert_eq!(chosen(&["m.f16.gguf", "m.q4_k_m.gguf", "m.q8_0.gguf"], "a/b"), ["m.q4_k_m.gguf"]);
        assert_eq!(chosen(&["only.gguf", "mmproj.gguf"], "a/b"), ["mmproj.gguf", "only.gguf"]);
        let refusal = try_choose(&["m-Q5_K_M.gguf", "m-Q6_K.gguf"], "a/b").unwrap_err();
        assert!(refusal.ends_with("m-Q5_K_M.gguf, m-Q6_K.gguf"));
    }

    #[test]
    fn few_bits_are_the_default_only_for_a_model_that_was_trained_to_them() {
        let files = ["m-Q1_0.gguf", "m-F16.gguf"];
        assert_eq!(chosen(&files, "a/Bonsai-8B"), ["m-Q1_0.gguf"]);
        assert_eq!(chosen(&files, "a/Ternary-Bonsai-8B"), ["m-F16.gguf"]);
        assert_eq!(chosen(&files, "a/b:Q1_0"), ["m-Q1_0.gguf"]);
        let files = ["m-Q1_0.gguf", "m-Q2_0.gguf", "m-Q8_0.gguf"];
        assert_eq!(chosen(&files, "a/b"), ["m-Q8_0.gguf"]);
        assert_eq!(chosen(&files, "a/Ternary-Bonsai-8B"), ["m-Q2_0.gguf"]);
    }

    #[test]
    fn a_drafter_is_taken_only_by_its_whole_name_or_from_a_repository_of_drafters() {
        let files = ["m-dspark-bf16.gguf", "mtp-m-Q8_0.gguf", "DFlash/m-Q4_K_M.gguf", "m-MTP-Q5_K_M.gguf"];
        assert_eq!(chosen(&files, "a/b"), ["m-MTP-Q5_K_M.gguf"]);
        assert!(try_choose(&files, "a/b:BF16").unwrap_err().contains("no BF16 file of the model"));
        assert_eq!(chosen(&files, "a/b:m-dspark-bf16.gguf"), ["m-dspark-bf16.gguf"]);
        assert_eq!(chosen(&["m-dflash-F16.gguf", "m-dflash-Q8_0.gguf"], "a/b"), ["m-dflash-Q8_0.gguf"]);
    }

    #[test]
    fn a_name_matches_whole_words_of_models_only() {
        assert_eq!(chosen(&BONSAI, "a/b:ptq1_0")[1..], ["B-PTQ1_0.gguf"]);
        assert_eq!(chosen(&BONSAI, "a/b:B-F16.gguf")[1..], ["B-F16.gguf"]);
        assert_eq!(chosen(&["m-BF16.gguf", "m-x-F16.gguf"], "a/b:F16"), ["m-x-F16.gguf"]);
        assert_eq!(chosen(&["m-Q4_0_4_4.gguf", "m-x-y-z-Q4_0.gguf"], "a/b:Q4_0"), ["m-x-y-z-Q4_0.gguf"]);
        for quant in ["Q2_0", "Q8_0"] {
            let refusal = try_choose(&BONSAI, &format!("a/b:{quant}")).unwrap_err();
            assert!(refusal.ends_with("it has B-F16.gguf, B-PQ2_0.gguf, B-PTQ1_0.gguf"), "{refusal}");
        }
    }

    #[test]
    fn a_split_model_needs_all_its_parts() {
        let parts = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"];
        assert_eq!(chosen(&[parts[1], "m-F16.gguf", parts[0]], "a/b"), parts);
        assert_eq!(chosen(&["m-F16.gguf", parts[0]], "a/b"), ["m-F16.gguf"]);
    }

    #[test]
    fn a_safetensors_model_is_its_settings_and_then_the_shards_in_its_index() {
        let wanted = ["config.json", "tokenizer.json", INDEX, "a.safetensors", "b.safetensors"];
        let others = ["consolidated.safetensors", "onnx/model.safetensors", "pytorch_model.bin", "README.md"];
        assert_eq!(chosen(&[&others[..], &wanted].concat(), "a/b"), wanted);
        assert!(try_choose(&wanted[..4], "a/b").unwrap_err().contains("\"b.safetensors\""));
        let rarer = ["config.json", "hadamard.json", "tiktoken.model", "model.safetensors"];
        assert_eq!(chosen(&[&rarer[..], &["tokenization_kimi.py"]].concat(), "a/b"), rarer);
    }
}
