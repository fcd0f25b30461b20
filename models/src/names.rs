//! Maps the GGUF name of a tensor, by which a model asks for it, to its name in a safetensors folder.

use tensorweld_formats::{Adapter, Checkpoint};

/// Pairs of a tensor's GGUF name and its safetensors name, such as `("attn_q", "self_attn.q_proj")`.
///
/// Both names are relative to their layer or, for a tensor outside the layers, to the decoder. A pair also covers the
/// names that continue after a dot, such as `attn_q.weight` and `attn_q.bias`. A safetensors name that begins with
/// `mtp.`, `classifier` or `score` is absolute.
pub type NameTable = &'static [(&'static str, &'static str)];

/// The names of the tensors outside the layers that most decoders have.
const OUTER_NAMES: NameTable = &[("token_embd", "embed_tokens"), ("output_norm", "norm"), ("cls.output", "score")];
/// The beginnings of the safetensors names that take no prefix.
const ABSOLUTE_NAMES: [&str; 3] = [MTP_PREFIX, "classifier", "score"];

/// What comes before a layer's number in an encoder.
const ENCODER_LAYERS: &str = "encoder.layer.";
/// The prefixes of an encoder that is saved with a head.
const ENCODER_PREFIXES: [&str; 2] = ["bert.", "roberta."];

/// The prefixes of the decoder and of the LM head: in transformers' multimodal checkpoints, in MLX's, in Nemotron's, in
/// DeepSeek's, and in other text-only ones.
const DECODER_PREFIXES: [(&str, &str); 5] = [
    ("model.language_model.", "lm_head."),
    ("language_model.model.", "language_model.lm_head."),
    ("backbone.", "lm_head."),
    ("", "lm_head."),
    ("model.", "lm_head."),
];

/// The prefix of an MTP head, in folders that do not store it as one more layer of the decoder.
const MTP_PREFIX: &str = "mtp.";
/// The prefixes that the layer of such a head may have. Nemotron has one for each of its two sublayers.
const MTP_LAYER_PREFIXES: [&str; 3] = ["mtp.layers.0.", "mtp.layers.1.", "mtp.0."];

/// A file whose names tell which prefixes it uses.
pub(crate) trait NamedFile {
    /// Whether any of its names begins with `prefix`.
    fn has_prefix(&self, prefix: &str) -> bool;
}

impl NamedFile for Checkpoint {
    fn has_prefix(&self, prefix: &str) -> bool {
        has_prefix(self, prefix)
    }
}

impl NamedFile for Adapter {
    fn has_prefix(&self, prefix: &str) -> bool {
        self.modules().any(|module| module.starts_with(prefix))
    }
}

/// How a decoder, a vision tower or a drafter names its tensors.
pub(crate) struct Names {
    /// The prefix of all safetensors names except those of the LM head.
    pub prefix: &'static str,
    /// The prefix of the LM head's safetensors names.
    pub lm_head_prefix: &'static str,
    /// What comes before a layer's number in GGUF, such as `blk.`.
    pub gguf_layer_prefix: &'static str,
    /// What comes between `prefix` and a layer's number in safetensors, such as `layers.`.
    pub folder_layer_prefix: &'static str,
    pub tables: &'static [NameTable],
    /// The layer number that GGUF gives to the MTP head, if the folder keeps the head apart from the decoder's layers.
    pub mtp_layer: Option<usize>,
}

impl Names {
    /// The names of a decoder, under whichever of the known prefixes its file uses.
    pub fn of_decoder(file: &dyn NamedFile, tables: &'static [NameTable]) -> Self {
        // When transformers saves Kimi K2.5, the decoder's layers get the name that its vision tower's have.
        let layers = if file.has_prefix("language_model.model.blocks.") { "blocks." } else { "layers." };
        let has_layers = |(prefix, _): &(&str, &str)| file.has_prefix(&format!("{prefix}{layers}"));
        let [.., usual] = DECODER_PREFIXES;
        let (prefix, lm_head_prefix) = DECODER_PREFIXES.into_iter().find(has_layers).unwrap_or(usual);
        Self { prefix, lm_head_prefix, gguf_layer_prefix: "blk.", folder_layer_prefix: layers, tables, mtp_layer: None }
    }

    /// The names of an encoder, under whichever of the known prefixes its file uses.
    pub fn of_encoder(file: &dyn NamedFile, tables: &'static [NameTable]) -> Self {
        let prefix = ENCODER_PREFIXES.into_iter().find(|prefix| file.has_prefix(prefix)).unwrap_or("");
        Self { prefix, folder_layer_prefix: ENCODER_LAYERS, ..Self::of_decoder(file, tables) }
    }

    /// Looks for an MTP head that is kept apart, given that the decoder has `layers` layers.
    pub fn locate_mtp_head(&mut self, checkpoint: &Checkpoint, layers: usize) {
        self.mtp_layer = has_prefix(checkpoint, MTP_PREFIX).then_some(layers);
    }

    /// The safetensors names that the tensor with this GGUF name may have, with the likeliest first.
    pub fn candidates(&self, gguf_name: &str) -> Vec<String> {
        if let Some(suffix) = gguf_name.strip_prefix("output.") {
            return vec![format!("{}{suffix}", self.lm_head_prefix), format!("head.{suffix}")];
        }
        let in_layer = gguf_name.strip_prefix(self.gguf_layer_prefix).and_then(|rest| rest.split_once('.'));
        let relative_name = in_layer.map_or(gguf_name, |(_, relative_name)| relative_name);
        let prefixes = match in_layer {
            Some((layer, _)) if self.mtp_layer.is_some_and(|mtp_layer| layer.parse() == Ok(mtp_layer)) => {
                MTP_LAYER_PREFIXES.map(str::to_owned).into()
            }
            Some((layer, _)) => vec![format!("{}{}{layer}.", self.prefix, self.folder_layer_prefix)],
            None => vec![self.prefix.to_owned()],
        };
        let mut candidates = Vec::new();
        for prefix in &prefixes {
            for (gguf, safetensors) in self.tables.iter().copied().flatten().chain(OUTER_NAMES) {
                let suffix = relative_name.strip_prefix(gguf).filter(|rest| rest.is_empty() || rest.starts_with('.'));
                let prefix =
                    if ABSOLUTE_NAMES.iter().any(|start| safetensors.starts_with(start)) { "" } else { prefix };
                candidates.extend(suffix.map(|suffix| format!("{prefix}{safetensors}{suffix}")));
            }
        }
        candidates
    }
}

/// Whether the name of any tensor in the checkpoint begins with `prefix`.
pub(crate) fn has_prefix(checkpoint: &Checkpoint, prefix: &str) -> bool {
    checkpoint.tensors().any(|tensor| tensor.name.starts_with(prefix))
}
