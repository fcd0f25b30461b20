//! The description of one architecture.

use tensorweld_graph::{Scope, Transform, Value};

use crate::names::{NamedFile, Names};
use crate::{NameTable, Reordering, Result, Source};

/// Chooses the transforms for a file's tensors. See [`Family::with_transforms`].
type ChooseTransforms = fn(&Source<'_>) -> Result<Vec<(&'static str, Transform)>>;

/// Lists how a file's matrices are reordered. See [`Family::with_reorderings`].
type ListReorderings = fn(&Source<'_>) -> Result<Vec<Reordering>>;

/// One architecture: the files that it claims, the names of its weights, and the function that builds its graph.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Family {
    /// The family's `general.architecture` in GGUF.
    pub name: &'static str,
    /// The family's values of `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// The safetensors names of the family's tensors.
    pub layer_names: &'static [NameTable],
    /// Builds the logits in the outermost scope.
    pub build: for<'g> fn(Scope<'g>, &Source<'_>) -> Result<Value<'g>>,
    pub(crate) is_encoder: bool,
    pub(crate) config_defaults: Option<&'static str>,
    pub(crate) count_layers: Option<fn(&Source<'_>) -> Result<usize>>,
    pub(crate) transforms: Option<ChooseTransforms>,
    pub(crate) reorderings: Option<ListReorderings>,
    pub(crate) other_architectures: &'static [&'static str],
    pub(crate) assistant: Option<Assistant>,
    /// Present if the family has [strict checks](Self::with_strict_checks).
    pub(crate) harmless_keys: Option<&'static [&'static str]>,
}

impl Family {
    /// A family that is read from GGUF files of the architecture `name`.
    pub const fn new(name: &'static str, build: for<'g> fn(Scope<'g>, &Source<'_>) -> Result<Value<'g>>) -> Self {
        Self {
            name,
            model_types: &[],
            layer_names: &[],
            build,
            is_encoder: false,
            config_defaults: None,
            count_layers: None,
            transforms: None,
            reorderings: None,
            other_architectures: &[],
            assistant: None,
            harmless_keys: None,
        }
    }

    /// Also reads safetensors folders of these model types. A tensor takes the first of its names in `layer_names` that
    /// the folder has.
    pub const fn with_safetensors(
        self,
        model_types: &'static [&'static str],
        layer_names: &'static [NameTable],
    ) -> Self {
        Self { model_types, layer_names, ..self }
    }

    /// Reads `config.json` as transformers' config class does. `json` is an object of the values that the class gives
    /// to absent fields.
    ///
    /// If the file has a `text_config`, the fields outside it are then ignored, except for `tie_word_embeddings`.
    pub const fn with_config_defaults(self, json: &'static str) -> Self {
        Self { config_defaults: Some(json), ..self }
    }

    /// Counts the decoder layers of a safetensors folder with `count`, for a family whose `config.json` need not have
    /// `num_hidden_layers`. The result is what [`Source::layers`] returns from then on.
    pub const fn with_layer_count(self, count: fn(&Source<'_>) -> Result<usize>) -> Self {
        Self { count_layers: Some(count), ..self }
    }

    /// Declares how a file's tensors differ from the values that the family's mathematics expects, as `sanitize` does
    /// in mlx-lm.
    ///
    /// `choose` is called once for each file. It names a tensor by its GGUF name, without `blk.N.` and without
    /// `.weight`, as in `("attn_norm", Transform::AddOne)`.
    pub const fn with_transforms(self, choose: ChooseTransforms) -> Self {
        Self { transforms: Some(choose), ..self }
    }

    /// Declares how llama.cpp's converter reorders the family's matrices, so that a LoRA adapter from PEFT fits a GGUF
    /// file, and the reverse. `list` is called only if there are adapters.
    pub const fn with_reorderings(self, list: ListReorderings) -> Self {
        Self { reorderings: Some(list), ..self }
    }

    /// Accepts GGUF adapters of these architectures too, which a converter may give to the family's models.
    pub const fn with_adapters_of(self, other_architectures: &'static [&'static str]) -> Self {
        Self { other_architectures, ..self }
    }

    /// Makes the family one of encoders, whose models only ever give embeddings or relevance scores. Its graph must end
    /// in [`Decoder::head`](crate::layers::Decoder::head).
    pub const fn encoding(self) -> Self {
        Self { is_encoder: true, ..self }
    }

    /// Lets the family's models draft with an assistant from a second file.
    pub const fn with_assistant(self, assistant: Assistant) -> Self {
        Self { assistant: Some(assistant), ..self }
    }

    /// Refuses every file that holds something which the family does not read and which might change the logits: a GGUF
    /// key for a scale, a norm or the like, a GGUF tensor outside the layers, or a bias that `config.json` does not ask
    /// for. Without this, only unused tensors in a layer or beside a used weight are refused.
    ///
    /// `harmless_keys` are GGUF keys that the family rightly leaves unread. A `*` in one stands for any text.
    pub const fn with_strict_checks(self, harmless_keys: &'static [&'static str]) -> Self {
        Self { harmless_keys: Some(harmless_keys), ..self }
    }

    /// The safetensors names of the family's tensors, in one file.
    pub(crate) fn names(&self, file: &dyn NamedFile) -> Names {
        let names_of = if self.is_encoder { Names::of_encoder } else { Names::of_decoder };
        names_of(file, self.layer_names)
    }
}

/// A drafter that only one family's models can use, and that drafts a token at a time, as Gemma 4's does.
#[derive(Debug, Clone, Copy)]
pub struct Assistant {
    /// Its values of `general.architecture` and of `model_type`, each of which ends in `assistant`.
    pub architectures: &'static [&'static str],
    /// The safetensors names of its tensors: relative to `model.layers.N.` or, outside the layers, whole.
    pub names: &'static [NameTable],
    /// Builds the assistant in its scope, from the output of the model's last layer, the model's file and its own. It
    /// returns the logits, which must be those of the [draft entry point](Scope::drafting).
    pub build: for<'g> fn(Scope<'g>, Value<'g>, &Source<'_>, &Source<'_>) -> Result<Value<'g>>,
}
