//! A model's tokenizer, read from GGUF or from a safetensors folder.

mod byte_encoding;
mod charsmap;
mod definition;
mod ends;
mod folder;
mod gguf;
mod merges;
mod pre_tokenizers;
mod reserved;
mod sorted_vocabulary;
mod tiktoken;

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use tensorweld_formats::{Checkpoint, Container};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use self::byte_encoding::ByteEncoding;
use self::definition::Definition;
pub(crate) use self::definition::{CONFIG, PairFormat};
pub(crate) use self::folder::read_optional;
pub(crate) use self::reserved::Reserved;
use self::reserved::ReservedTextFinder;
pub(crate) use self::sorted_vocabulary::{SortedToken, SortedVocabulary};
use crate::tags::TAGS;
use crate::{Error, Result};

/// Each known set of fill-in-the-middle (FIM) tokens: the one before the prefix, the one before the suffix, and the one
/// before the text that fills the gap.
const INFILL: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];

/// Each known set of image tokens: the one before an image, the placeholder for each of its embeddings, and the one
/// after it.
const IMAGE: [[&str; 3]; 5] = [
    ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"],
    ["<|image>", "<|image|>", "<image|>"],
    [GEMMA3_IMAGE_START, "<image_soft_token>", "<end_of_image>"],
    // Some of Gemma 3's GGUF files end just before its placeholder, whose embedding is never read.
    [GEMMA3_IMAGE_START, "<pad>", "<end_of_image>"],
];
const GEMMA3_IMAGE_START: &str = "<start_of_image>";

/// Turns text into the token ids that a model was trained on, and back. Cloning it is cheap.
#[derive(Clone)]
pub struct Tokenizer {
    definition: Arc<Definition>,
    reserved_finder: Arc<ReservedTextFinder>,
    /// The sorted vocabulary, which is built on first use because only guided decoding needs it.
    vocabulary: Arc<OnceLock<SortedVocabulary>>,
}

impl Tokenizer {
    /// Reads the vocabulary of a GGUF file, or the `tokenizer.json` or `tiktoken.model` of a folder.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let mut definition = match checkpoint.container() {
            Container::Gguf => gguf::read(checkpoint.metadata())?,
            Container::Safetensors => folder::read(checkpoint.path())?,
        };
        definition.ends = ends::completed(&definition.pipeline, &definition.ends);
        let reserved_finder = ReservedTextFinder::new(&definition.pipeline, &definition.ends)?;
        Ok(Self { definition: definition.into(), reserved_finder: reserved_finder.into(), vocabulary: Arc::default() })
    }

    /// The token ids of `text`. The text of a special token becomes that token, and no token is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_escaped(text, None)
    }

    /// The token ids of a text that the model is to continue. This is [`encode`](Self::encode), with the
    /// beginning-of-sequence (BOS) token in front if the model wants one and the text does not already start with it. A
    /// few models also ask for an end token after it.
    pub fn encode_with_bos(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        if let Some(bos) = self.definition.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids.extend(self.definition.closing.filter(|closing| ids.last() != Some(closing)));
        Ok(ids)
    }

    /// The token ids of a fill-in-the-middle (FIM) prompt, which asks for the text between `prefix` and `suffix`.
    pub fn encode_infill(&self, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let [before, after, between] = (self.first_known(&INFILL))
            .ok_or_else(|| Error::Invalid("the model has no infill tokens, so it cannot take a suffix".into()))?;
        self.encode_with_bos(&[before, prefix, after, suffix, between].concat())
    }

    /// The placeholder token that stands in a prompt for an image, or for each of its embeddings.
    pub fn image_token(&self) -> Result<u32> {
        Ok(self.definition.pipeline.get_added_vocabulary().get_vocab()[self.image_markers()?[1]])
    }

    /// The text that stands for an image in a conversation. Gemma 3 has a blank line on each side.
    pub(crate) fn image_text(&self) -> Result<String> {
        let markers = self.image_markers()?;
        let margin = if markers[0] == GEMMA3_IMAGE_START { "\n\n" } else { "" };
        Ok([margin, &markers.concat(), margin].concat())
    }

    fn image_markers(&self) -> Result<[&'static str; 3]> {
        self.first_known(&IMAGE).ok_or_else(|| Error::Invalid("the model has no tokens for images".into()))
    }

    /// The first of these sets of tokens that the vocabulary has in full.
    fn first_known(&self, sets: &[[&'static str; 3]]) -> Option<[&'static str; 3]> {
        let added = self.definition.pipeline.get_added_vocabulary().get_vocab();
        sets.iter().copied().find(|tokens| tokens.iter().all(|&token| added.contains_key(token)))
    }

    /// Refuses texts that together have more than twice `limit` tokens, with [`Error::TooLong`]. It stops tokenizing
    /// there, since tokenizing takes a hundred times a text's size in memory.
    pub fn check_length<'t>(&self, texts: impl IntoIterator<Item = &'t str> + Clone, limit: usize) -> Result<()> {
        const CHUNK_BYTES: usize = 1 << 16;
        let total_bytes: usize = texts.clone().into_iter().map(str::len).sum();
        if total_bytes <= limit.saturating_mul(8).max(8 * CHUNK_BYTES) {
            return Ok(());
        }
        let mut bytes = 0;
        let mut tokens = 0;
        for mut text in texts {
            while !text.is_empty() {
                let (chunk, rest) = text.split_at(text.floor_char_boundary(CHUNK_BYTES));
                text = rest;
                bytes += chunk.len();
                tokens += self.encode(chunk)?.len();
                if tokens / 2 > limit {
                    return Err(Error::TooLong {
                        tokens: (tokens as f64 * total_bytes as f64 / bytes as f64) as usize,
                    });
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

    /// The bytes that a token adds to a reply; they need not be whole characters. End tokens, special tokens, padding
    /// and ids outside the vocabulary add none, except for the tags of reasoning and calls, which some models mark as
    /// special.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let Definition { pipeline, byte_encoding, .. } = &*self.definition;
        match pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            _ if self.is_end(id) => Vec::new(),
            Some(added) if added.special && !TAGS.contains(&added.content.as_str()) => Vec::new(),
            Some(added) => byte_encoding.added_bytes(&added.content),
            None => pipeline.get_model().id_to_token(id).map(|token| byte_encoding.bytes(&token)).unwrap_or_default(),
        }
    }

    /// A token as a person would read it: its bytes or, if it is a special token, its name.
    pub fn spell(&self, id: u32) -> Vec<u8> {
        let added = self.definition.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        added.map_or_else(|| self.bytes(id), |added| added.content.clone().into_bytes())
    }

    /// The text of a whole sequence, with its special tokens spelled out. The space that SentencePiece puts in front of a
    /// text is taken away again.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes = Vec::from_iter(ids.iter().flat_map(|&id| self.spell(id)));
        let text = bytes.strip_prefix(b" ").filter(|_| self.adds_space_prefix()).unwrap_or(&bytes);
        String::from_utf8_lossy(text).into_owned()
    }

    /// The tokens in the order of their bytes, for computing token masks.
    pub(crate) fn vocabulary(&self) -> &SortedVocabulary {
        self.vocabulary.get_or_init(|| {
            let id_limit = self.definition.pipeline.get_vocab(true).into_values().max().map_or(0, |id| id + 1);
            SortedVocabulary::new((0..id_limit).map(|id| SortedToken { bytes: self.bytes(id).into(), id }))
        })
    }

    /// Whether tokenizing puts a space in front of a text's first word, as SentencePiece does.
    pub(crate) fn adds_space_prefix(&self) -> bool {
        let is_padded = |ids: Vec<u32>| ids.first().is_some_and(|&id| self.bytes(id).starts_with(b" "));
        self.definition.byte_encoding == ByteEncoding::SentencePiece && self.encode("a").is_ok_and(is_padded)
    }

    /// The tokens that the model wants in front of a text and after it, if any.
    pub(crate) fn enclosing_tokens(&self) -> [Option<u32>; 2] {
        [self.definition.bos, self.definition.closing]
    }

    pub(crate) fn pair_format(&self) -> &PairFormat {
        &self.definition.pair
    }

    /// `bos_token`, `eos_token` and the like, as variables for a chat template.
    pub(crate) fn named_tokens(&self) -> &Map<String, Value> {
        &self.definition.named
    }

    /// The texts that must not come from a conversation, under the template with this source.
    pub(crate) fn reserved(&self, source: &str) -> Reserved<'_> {
        self.reserved_finder.reserved(source)
    }

    /// Tokenizes a text that may have been escaped with the mark `breaker`.
    ///
    /// It runs the stages of the pipeline one by one, in order to drop the mark after special tokens have been cut out
    /// and before words are. This also leaves out any truncation and padding that a `tokenizer.json` asks for.
    pub(crate) fn encode_escaped(&self, text: &str, breaker: Option<char>) -> Result<Vec<u32>> {
        let pipeline = &self.definition.pipeline;
        let mut splits = pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text);
        if let Some(breaker) = breaker.filter(|&breaker| text.contains(breaker)) {
            splits.normalize(|split| split.replace(breaker, "")).map_err(Error::tokenizer)?;
        }
        if let Some(pre_tokenizer) = pipeline.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits).map_err(Error::tokenizer)?;
        }
        splits.tokenize(|word| pipeline.get_model().tokenize(word.get())).map_err(Error::tokenizer)?;
        let words = splits.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(words.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|token| token.id).collect())
    }
}
