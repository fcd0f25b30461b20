//! What a publisher's files ask of every reply, whatever its sampling: tokens to avoid or favour, and where it may end.

use std::collections::BTreeMap;

use serde::Deserialize;
use tensorweld_formats::{Checkpoint, Container, read_json};

use crate::Result;

/// The bias of a token that must not be taken. It is finite, because some GPUs take every value to be.
const BANNED: f32 = -1e9;

/// The rules of `generation_config.json`, under its names. A GGUF file has only the first.
#[derive(Default, Deserialize)]
pub(crate) struct GenerationConfig {
    suppress_tokens: Option<Vec<i64>>,
    /// Tokens that are suppressed only as a reply's first.
    begin_suppress_tokens: Option<Vec<i64>>,
    /// Sequences of tokens that the reply must not complete.
    bad_words_ids: Option<Vec<Vec<u32>>>,
    /// Sequences, each with a bias for the token that would complete it.
    sequence_bias: Option<Vec<(Vec<u32>, f32)>>,
    /// No run of this many tokens may occur twice in prompt and reply.
    no_repeat_ngram_size: Option<usize>,
    /// The fewest tokens in a reply before one that ends it.
    min_new_tokens: Option<usize>,
    /// The fewest tokens in prompt and reply together. It counts only without `min_new_tokens`.
    min_length: Option<usize>,
    /// The limit on a reply for which none is given.
    pub max_new_tokens: Option<usize>,
    stop_strings: Option<Strings>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected stop_strings to be a string or a list of strings")]
enum Strings {
    One(String),
    Several(Vec<String>),
}

impl GenerationConfig {
    /// Reads the rules. As in transformers, a folder without `generation_config.json` may have them in `config.json`.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        if checkpoint.container() == Container::Gguf {
            let suppress_tokens = checkpoint.metadata().get("tokenizer.ggml.suppress_tokens")?;
            return Ok(Self { suppress_tokens, ..Self::default() });
        }
        let own = checkpoint.path().join("generation_config.json");
        Ok(read_json(&if own.exists() { own } else { checkpoint.path().join("config.json") })?)
    }

    /// Strings that end the answer.
    pub fn stop_strings(&self) -> &[String] {
        match &self.stop_strings {
            Some(Strings::One(text)) => std::slice::from_ref(text),
            Some(Strings::Several(texts)) => texts,
            None => &[],
        }
    }

    /// Whether these rules can ever bias a token.
    pub fn have_biases(&self) -> bool {
        [&self.suppress_tokens, &self.begin_suppress_tokens].into_iter().flatten().any(|ids| !ids.is_empty())
            || self.bad_words_ids.is_some()
            || self.sequence_bias.is_some()
            || [self.no_repeat_ngram_size, self.min_new_tokens, self.min_length]
                .into_iter()
                .any(|count| count > Some(0))
    }

    /// What is added to the logits of the token after `tokens`, whose reply has `reply_len` tokens. `end_tokens` end a
    /// reply.
    pub fn biases(&self, tokens: &[u32], reply_len: usize, end_tokens: &[u32]) -> BTreeMap<u32, f32> {
        let completes =
            |sequence: &[u32]| sequence.split_last().filter(|(_, start)| tokens.ends_with(start)).map(|(&id, _)| id);
        let mut biases = BTreeMap::new();
        for (sequence, bias) in self.sequence_bias.iter().flatten() {
            if let Some(id) = completes(sequence) {
                *biases.entry(id).or_default() += bias.clamp(BANNED, -BANNED);
            }
        }

        let at_start = self.begin_suppress_tokens.iter().filter(|_| reply_len == 0);
        let suppressed = self.suppress_tokens.iter().chain(at_start).flatten().filter_map(|&id| id.try_into().ok());
        // transformers never bans an end token as a bad word.
        let bad_words =
            self.bad_words_ids.iter().flatten().filter(|word| !matches!(word[..], [id] if end_tokens.contains(&id)));
        let ngrams =
            self.no_repeat_ngram_size.filter(|&size| size > 0).into_iter().flat_map(|size| tokens.windows(size));
        let completing = bad_words.map(Vec::as_slice).chain(ngrams).filter_map(completes);
        let is_early = match self.min_new_tokens {
            Some(minimum) => reply_len < minimum,
            None => Some(tokens.len()) < self.min_length,
        };
        let early_ends = end_tokens.iter().copied().filter(|_| is_early);
        biases.extend(suppressed.chain(completing).chain(early_ends).map(|id| (id, BANNED)));
        biases
    }
}
