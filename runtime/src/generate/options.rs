//! What a caller asks for: a prompt, and the options for its reply.

use tensorweld_text::{Chat, Grammar, JsonFormat};

use crate::{Group, Image, Sampling};

/// What the model is asked to continue. Made from a `&str`, a `&[u32]` or a `&Chat`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Plain text, with no template around it. The text of a special token becomes that token.
    Raw(&'a str),
    /// Exactly these tokens.
    Tokens(&'a [u32]),
    /// The texts before and after a gap, for a model with infill tokens to fill.
    Infill(&'a str, &'a str),
    /// A conversation, which goes through the chat template.
    Chat(&'a Chat),
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self::Raw(text)
    }
}

impl<'a> From<&'a [u32]> for Prompt<'a> {
    fn from(tokens: &'a [u32]) -> Self {
        Self::Tokens(tokens)
    }
}

impl<'a> From<&'a Chat> for Prompt<'a> {
    fn from(chat: &'a Chat) -> Self {
        Self::Chat(chat)
    }
}

/// How to generate one reply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. The default is the model's `max_new_tokens`; without that, the reply may fill the
    /// context. With 0, the prompt is only prefilled into the prefix cache.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen. The default is the model's own [`sampling`](crate::ModelFile::sampling).
    pub sampling: Option<Sampling>,
    /// The same seed, prompt and sampling give the same reply. The default is a random one.
    pub seed: Option<u64>,
    /// For a prompt that is no [`Chat`]: an image for each run of its [image token](crate::Tokenizer::image_token). A
    /// run is one token, or as many as the image takes.
    pub images: Vec<Image>,
    /// The answer ends in front of the first of these: at most 64, of 1,024 bytes each. Reasoning and calls go past
    /// them.
    pub stop_strings: Vec<String>,
    /// The reply ends at the first of these tokens, even with `ignore_eos`. Its text is left out.
    pub stop_tokens: Vec<u32>,
    /// Guided decoding, which holds the answer to JSON. The model is not told, so the prompt should ask for it too.
    pub json: Option<JsonFormat>,
    /// Guided decoding, which holds the answer to a regular expression, a choice of texts or a grammar, in place of
    /// `json`.
    pub grammar: Option<Grammar>,
    /// Closes the reasoning after this many tokens, or sooner if the answer would have no room.
    pub thinking_budget: Option<usize>,
    /// Goes on past the tokens that end a reply.
    pub ignore_eos: bool,
    /// Turns speculative decoding off for this reply. The reply is the same either way.
    pub no_drafts: bool,
    /// The [name](crate::adapter_name) of one of the model's [adapters](crate::LoadOptions::adapters), to act on this
    /// reply.
    pub adapter: Option<String>,
    /// Requests share cached prefixes, in memory and on disk, only if their salts are equal. A cache hit shows that
    /// somebody sent the same prompt, so give users who must not learn each other's prompts different salts.
    pub cache_salt: String,
    /// Takes nothing from the prefix cache, and leaves nothing in it. The reply is the same either way.
    pub no_cache: bool,
    /// The replies that this one belongs with.
    pub group: Option<Group>,
    /// Gives each token its [log-probability](crate::Score), with this many alternatives. On a GPU, that reads the
    /// logits back.
    pub scores: Option<usize>,
    /// Gives the prompt's tokens log-probabilities too, from the second on. The whole prompt is then prefilled, cached
    /// or not.
    pub score_prompt: bool,
}
