//! A model's tokenizer, whichever container it came in.

mod dialect;
mod ends;
mod folder;
mod gguf;
mod reserved;
mod spelling;

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use tensorweld_formats::{Checkpoint, Container};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

pub(crate) use self::folder::{CONFIG, read_optional};
use self::reserved::Markup;
pub(crate) use self::reserved::Reserved;
use self::spelling::Spelling;
use crate::grammar::Vocabulary;
use crate::markup::TAGS;
use crate::{Error, Result};

/// The tokens in front of the text before a gap, of that after it, and of what fills it.
const INFILL: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];

/// The tokens before an image, in each of its places, and after it.
const IMAGE: [[&str; 3]; 2] =
    [["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"], ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]];

/// Turns text into the token ids that a model was trained on. Clones share everything.
#[derive(Clone)]
pub struct Tokenizer {
    definition: Arc<Definition>,
    markup: Arc<Markup>,
    vocabulary: Arc<OnceLock<Vocabulary>>,
}

/// What a container says about its tokenizer.
struct Definition {
    pipeline: tokenizers::Tokenizer,
    spelling: Spelling,
    /// The token that opens every plain text, if the model wants one.
    bos: Option<u32>,
    /// The token that closes every plain text, if the model wants one.
    closing: Option<u32>,
    ends: Vec<u32>,
    /// `bos_token`, `eos_token` and their kin, as templates name them.
    named: Map<String, Value>,
}

impl Tokenizer {
    /// Reads the vocabulary of a GGUF file, or the `tokenizer.json` of a folder.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let mut definition = match checkpoint.container() {
            Container::Gguf => gguf::read(checkpoint.metadata())?,
            Container::Safetensors => folder::read(checkpoint.path())?,
        };
        definition.ends.extend(ends::undeclared(&definition.pipeline));
        let markup = Markup::new(&definition.pipeline, &definition.ends)?;
        Ok(Self { definition: definition.into(), markup: markup.into(), vocabulary: Arc::default() })
    }

    /// The ids of `text`. The text of a special token becomes that token, and nothing is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_shielded(text, None)
    }

    /// The ids of a text that the model is to continue: [`encode`](Self::encode), after the beginning-of-sequence
    /// token if the model wants one and the text does not already start with it. A few models ask for an end token too.
    pub fn encode_with_bos(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        if let Some(bos) = self.definition.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids.extend(self.definition.closing.filter(|closing| ids.last() != Some(closing)));
        Ok(ids)
    }

    /// The ids of a prompt that asks for the text between `prefix` and `suffix`.
    pub fn encode_infill(&self, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let [before, after, between] = (self.first_known(&INFILL))
            .ok_or_else(|| Error::Invalid("the model has no infill tokens, so it cannot take a suffix".into()))?;
        self.encode_with_bos(&[before, prefix, after, suffix, between].concat())
    }

    /// The token that stands in a prompt for an image, or for each part of one.
    pub fn image_token(&self) -> Result<u32> {
        Ok(self.definition.pipeline.get_added_vocabulary().get_vocab()[self.image_markers()?[1]])
    }

    pub(crate) fn image_markers(&self) -> Result<[&'static str; 3]> {
        self.first_known(&IMAGE).ok_or_else(|| Error::Invalid("the model has no tokens for images".into()))
    }

    fn first_known(&self, sets: &[[&'static str; 3]]) -> Option<[&'static str; 3]> {
        let added = self.definition.pipeline.get_added_vocabulary().get_vocab();
        sets.iter().copied().find(|tokens| tokens.iter().all(|&token| added.contains_key(token)))
    }

    /// Refuses texts that together have over twice `limit` tokens, with [`Error::TooLong`]. It stops reading there, since
    /// encoding takes a hundred times a text's size in memory.
    pub fn check_length<'t>(&self, texts: impl IntoIterator<Item = &'t str> + Clone, limit: usize) -> Result<()> {
        const PIECE: usize = 1 << 16;
        let total: usize = texts.clone().into_iter().map(str::len).sum();
        let (mut bytes, mut tokens) = (0, 0);
        for mut text in texts.into_iter().filter(|_| total > limit.saturating_mul(8).max(8 * PIECE)) {
            while !text.is_empty() {
                let piece;
                (piece, text) = text.split_at(text.floor_char_boundary(PIECE));
                (bytes, tokens) = (bytes + piece.len(), tokens + self.encode(piece)?.len());
                if tokens / 2 > limit {
                    return Err(Error::TooLong { tokens: (tokens as f64 * total as f64 / bytes as f64) as usize });
                }
            }
        }
        Ok(())
    }

    /// Whether this token ends a reply.
    pub fn is_end(&self, id: u32) -> bool {
        self.definition.ends.contains(&id)
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.definition.ends
    }

    /// The bytes that a token adds to a reply; they need not be whole characters. End tokens, special tokens, padding and ids
    /// outside the vocabulary add none, except for the tags of reasoning and calls, which some models mark as special.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let Definition { pipeline, spelling, .. } = &*self.definition;
        match pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            _ if self.is_end(id) => Vec::new(),
            Some(added) if added.special && !TAGS.contains(&added.content.as_str()) => Vec::new(),
            Some(added) => added.content.clone().into_bytes(),
            None => pipeline.get_model().id_to_token(id).map(|token| spelling.bytes(&token)).unwrap_or_default(),
        }
    }

    /// A token as a person would read it: its bytes or, if it is special, its name.
    pub fn spell(&self, id: u32) -> Vec<u8> {
        let added = self.definition.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        added.map_or_else(|| self.bytes(id), |added| added.content.clone().into_bytes())
    }

    /// No token has this id or a higher one.
    pub(crate) fn id_limit(&self) -> u32 {
        self.definition.pipeline.get_vocab(true).into_values().max().map_or(0, |id| id + 1)
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        self.vocabulary.get_or_init(|| Vocabulary::new(self))
    }

    /// Whether the first word of a text carries a space that is not part of the text.
    pub(crate) fn pads_first_word(&self) -> bool {
        let is_padded = |ids: Vec<u32>| ids.first().is_some_and(|&id| self.bytes(id).starts_with(b" "));
        self.definition.spelling == Spelling::SentencePiece && self.encode("a").is_ok_and(is_padded)
    }

    pub(crate) fn named_tokens(&self) -> &Map<String, Value> {
        &self.definition.named
    }

    /// The texts that a conversation may not spell, under the template with this source.
    pub(crate) fn reserved(&self, source: &str) -> Reserved<'_> {
        self.markup.reserved(source)
    }

    /// Runs the stages of the pipeline one by one, to drop `shield` once special tokens have been cut out and before
    /// words are. This also leaves out the truncation and padding that a `tokenizer.json` may ask for.
    pub(crate) fn encode_shielded(&self, text: &str, shield: Option<char>) -> Result<Vec<u32>> {
        let pipeline = &self.definition.pipeline;
        let mut pieces = pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text);
        if let Some(shield) = shield.filter(|&shield| text.contains(shield)) {
            pieces.normalize(|piece| piece.replace(shield, "")).map_err(Error::tokenizer)?;
        }
        if let Some(splitter) = pipeline.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces).map_err(Error::tokenizer)?;
        }
        pieces.tokenize(|word| pipeline.get_model().tokenize(word.get())).map_err(Error::tokenizer)?;
        let words = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(words.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|token| token.id).collect())
    }
}

/// Refuses a merge that is longer than every token. `tokenizers` reports other bad merges, but panics on these.
fn check_merge(left: &str, right: &str, longest_token: usize) -> Result<()> {
    if left.len() + right.len() > longest_token {
        return Err(Error::tokenizer(format!("merging {left:?} and {right:?} gives no token of the vocabulary")));
    }
    Ok(())
}

/// The two tokens of a merge that is written `left right`.
fn split_merge(merge: &str) -> Result<(&str, &str)> {
    merge.split_once(' ').ok_or_else(|| Error::tokenizer(format!("the merge {merge:?} is not a pair of tokens")))
}
