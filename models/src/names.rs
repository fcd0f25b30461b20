//! From the GGUF name of a tensor to its name in a safetensors folder.

use tensorweld_formats::Checkpoint;

/// Tables of GGUF's names and transformers'. The first that has a tensor counts.
pub(crate) type Tables = &'static [&'static [(&'static str, &'static str)]];

/// Where the decoder and the head lie: in transformers' multimodal checkpoints, in MLX's, in Nemotron's, in DeepSeek's
/// and in other text-only ones.
const DECODERS: [[&str; 2]; 5] = [
    ["model.language_model.", "lm_head."],
    ["language_model.model.", "language_model.lm_head."],
    ["backbone.", "lm_head."],
    ["", "lm_head."],
    ["model.", "lm_head."],
];

/// How the names of a draft block begin, where it is not one more layer of the decoder. In a table, such a name is whole.
const DRAFT: &str = "mtp.";
/// Where the layer of such a block lies. Nemotron has one for each of its two sublayers.
const DRAFT_LAYERS: [&str; 3] = ["mtp.layers.0.", "mtp.layers.1.", "mtp.0."];

/// How one part of a folder names its tensors.
pub(crate) struct Names {
    /// Of all but the head's.
    pub prefix: &'static str,
    pub head: &'static str,
    /// What comes before a layer's number, in GGUF and after the prefix.
    pub layers: [&'static str; 2],
    pub tables: Tables,
    /// The number that GGUF gives to a draft block, if the folder keeps one apart.
    pub draft_block: Option<usize>,
}

impl Names {
    pub fn of_decoder(checkpoint: &Checkpoint, tables: Tables) -> Self {
        let has_layers = |[prefix, _]: &[&str; 2]| has_prefix(checkpoint, &format!("{prefix}layers."));
        let [prefix, head] = DECODERS.into_iter().find(has_layers).unwrap_or(DECODERS[DECODERS.len() - 1]);
        Self { prefix, head, layers: ["blk.", "layers."], tables, draft_block: None }
    }

    pub fn with_trunk_of(self, layers: usize, checkpoint: &Checkpoint) -> Self {
        Self { draft_block: has_prefix(checkpoint, DRAFT).then_some(layers), ..self }
    }

    /// Those that a tensor may have, likeliest first.
    pub fn spellings(&self, name: &str) -> Vec<String> {
        let (Self { prefix, head, layers, .. }, outer) =
            (self, [("token_embd", "embed_tokens"), ("output_norm", "norm")]);
        if let Some(rest) = name.strip_prefix("output.") {
            return vec![format!("{head}{rest}"), format!("head.{rest}")];
        }
        let (places, name) = match name.strip_prefix(layers[0]).and_then(|rest| rest.split_once('.')) {
            Some((layer, name)) if self.draft_block.is_some_and(|block| layer.parse() == Ok(block)) => {
                (DRAFT_LAYERS.map(str::to_owned).into(), name)
            }
            Some((layer, name)) => (vec![format!("{prefix}{}{layer}.", layers[1])], name),
            None => (vec![(*prefix).to_owned()], name),
        };
        let spell = |place: &str, (gguf, own): &(&str, &str)| {
            let rest = name.strip_prefix(gguf).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            Some(format!("{}{own}{rest}", if own.starts_with(DRAFT) { "" } else { place }))
        };
        let pairs = || self.tables.iter().copied().flatten().chain(&outer);
        places.iter().flat_map(|place| pairs().filter_map(|pair| spell(place, pair))).collect()
    }
}

pub(crate) fn has_prefix(checkpoint: &Checkpoint, prefix: &str) -> bool {
    checkpoint.tensors().any(|tensor| tensor.name.starts_with(prefix))
}
