//! Picks the files of one model out of a repository's.

use tensorweld_formats::{PartName, is_projector};

use super::id::HubId;

/// The quantisations to take when none is named, best first: the ternary and binary packings, which lose nothing on
/// the models published in them, then the general ones.
const PREFERRED: [&str; 10] = ["PQ2_0", "PTQ1_0", "Q2_0", "Q1_0", "Q4_K_M", "Q8_0", "Q4_0", "BF16", "F16", "F32"];

/// The files beside safetensors weights that are ever read.
const SETTINGS: [&str; 8] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

/// The files of one model, and its projector. The weights come last, so that a download which has them all is complete.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Choice<'a> {
    pub(super) files: Vec<&'a str>,
    /// The GGUF file to open; `None` for a safetensors folder.
    gguf: Option<&'a str>,
}

impl Choice<'_> {
    /// Logs which file it is, if the id left that open.
    pub(super) fn announce(&self, id: &HubId) {
        if let (Some(file), None) = (self.gguf, id.quant) {
            tracing::info!("using {file}; for another quantisation, write {id}:QUANT");
        }
    }

    /// What to open, from the folder that holds the files.
    pub(super) fn entry(&self) -> &str {
        self.gguf.unwrap_or_default()
    }
}

/// Only models with all their parts are considered. The error is a clause that says what there is instead.
pub(super) fn choose<'a>(files: &[&'a str], quant: Option<&str>) -> Result<Choice<'a>, String> {
    let is_gguf = |file: &str| file.to_lowercase().ends_with(".gguf");
    let ggufs = whole_models(files, |file| is_gguf(file) && !is_projector(file));
    let projectors = files.iter().copied().filter(|file| is_gguf(file) && is_projector(file) && !file.contains('/'));
    let projector = projectors.min_by_key(|file| PREFERRED.iter().take_while(|quant| !mentions(file, quant)).count());
    let named = |quant: &str| ggufs.iter().filter(|parts| mentions(parts[0], quant)).min_by_key(|parts| parts[0].len());
    let gguf = |parts: &Vec<&'a str>| Choice { files: [projector.as_slice(), parts].concat(), gguf: Some(parts[0]) };

    let choice = match quant {
        Some(quant) => named(quant).map(gguf),
        None => (PREFERRED.into_iter().find_map(named).map(gguf))
            .or_else(|| safetensors(files))
            .or_else(|| ggufs.first().filter(|_| ggufs.len() == 1).map(gguf)),
    };
    let listed = ggufs.iter().map(|parts| parts[0]).collect::<Vec<_>>().join(", ");
    choice.ok_or_else(|| match quant {
        None if ggufs.is_empty() => "the repository holds neither a GGUF model nor safetensors weights".into(),
        None => format!("the repository has none of the quantisations {}; it has {listed}", PREFERRED.join(", ")),
        Some(quant) if ggufs.is_empty() => format!("the repository has no GGUF files; leave out `:{quant}`"),
        Some(quant) => format!("the repository has no {quant} file; it has {listed}"),
    })
}

fn safetensors<'a>(files: &[&'a str]) -> Option<Choice<'a>> {
    let is_weights = |file: &str| file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/');
    let weights = whole_models(files, is_weights).into_iter().min_by_key(|parts| parts[0].len())?;
    let settings = files.iter().copied().filter(|file| SETTINGS.contains(file));
    files.contains(&"config.json").then(|| Choice { files: settings.chain(weights).collect(), gguf: None })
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

/// Whether `quant` is a whole word of the name, in any case: `Q2_0` is neither in `PQ2_0` nor in `Q2_0_g64`.
fn mentions(file: &str, quant: &str) -> bool {
    let (file, quant) = (file.to_lowercase(), quant.to_lowercase());
    file.match_indices(&quant).any(|(at, _)| {
        !file[..at].ends_with(char::is_alphanumeric)
            && !file[at + quant.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const BONSAI: [&str; 6] =
        ["B-F16.gguf", "B-PTQ1_0.gguf", "B-PQ2_0.gguf", "B-mmproj-Q8_0.gguf", "B-mmproj-BF16.gguf", "README.md"];

    fn chosen<'a>(files: &[&'a str], quant: Option<&str>) -> Vec<&'a str> {
        choose(files, quant).unwrap().files
    }

    #[test]
    fn without_a_name_the_choice_is_a_small_file_that_runs() {
        assert_eq!(chosen(&BONSAI, None), ["B-mmproj-Q8_0.gguf", "B-PQ2_0.gguf"]);
        assert_eq!(chosen(&["m.f16.gguf", "m.q4_k_m.gguf", "m.q8_0.gguf"], None), ["m.q4_k_m.gguf"]);
        assert_eq!(chosen(&["only.gguf", "mmproj.gguf"], None), ["mmproj.gguf", "only.gguf"]);
        assert!(choose(&["m-Q5_K_M.gguf", "m-Q6_K.gguf"], None).unwrap_err().ends_with("m-Q5_K_M.gguf, m-Q6_K.gguf"));
    }

    #[test]
    fn a_name_matches_whole_words_of_models_only() {
        assert_eq!(chosen(&BONSAI, Some("ptq1_0"))[1..], ["B-PTQ1_0.gguf"]);
        assert_eq!(chosen(&BONSAI, Some("B-F16.gguf"))[1..], ["B-F16.gguf"]);
        assert_eq!(chosen(&["m-BF16.gguf", "m-x-F16.gguf"], Some("F16")), ["m-x-F16.gguf"]);
        assert_eq!(chosen(&["m-Q4_0_4_4.gguf", "m-x-y-z-Q4_0.gguf"], Some("Q4_0")), ["m-x-y-z-Q4_0.gguf"]);
        for quant in ["Q2_0", "Q8_0"] {
            let expected =
                format!("the repository has no {quant} file; it has B-F16.gguf, B-PQ2_0.gguf, B-PTQ1_0.gguf");
            assert_eq!(choose(&BONSAI, Some(quant)), Err(expected));
        }
    }

    #[test]
    fn a_split_model_needs_all_its_parts() {
        let parts = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"];
        assert_eq!(chosen(&[parts[1], "m-F16.gguf", parts[0]], None), parts);
        assert_eq!(chosen(&["m-F16.gguf", parts[0]], None), ["m-F16.gguf"]);
    }

    #[test]
    fn a_safetensors_model_is_its_settings_and_then_its_shards() {
        let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
        let others = ["consolidated.safetensors", "onnx/model.safetensors", "pytorch_model.bin", "README.md"];
        let files = [&shards[..], &others, &["config.json", "tokenizer.json"]].concat();
        assert_eq!(chosen(&files, None), ["config.json", "tokenizer.json", shards[0], shards[1]]);
        assert!(choose(&files[1..], None).is_err());
    }
}
