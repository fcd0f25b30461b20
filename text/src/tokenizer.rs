//! A model's tokenizer, whichever container it came in.

mod folder;
mod gguf;
mod spelling;

use aho_corasick::AhoCorasick;
use serde_json::{Map, Value};
use tensorweld_formats::{Checkpoint, Container};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

pub(crate) use self::folder::{CONFIG, read_optional};
use self::spelling::Spelling;
use crate::{Error, Result, reasoning};

/// Tokens that end a turn wherever they exist, although converters often declare only one of them.
const TURN_ENDS: [&str; 3] = ["<|endoftext|>", "<|im_end|>", "<|eot_id|>"];

/// Turns text into the token ids that a model was trained on.
pub struct Tokenizer {
    definition: Definition,
    /// Finds the text of every special token.
    specials: AhoCorasick,
}

/// What a container says about its tokenizer.
struct Definition {
    pipeline: tokenizers::Tokenizer,
    spelling: Spelling,
    /// The token that opens every plain text, if the model wants one.
    bos: Option<u32>,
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
        let added = definition.pipeline.get_added_vocabulary();
        definition.ends.extend(TURN_ENDS.iter().filter_map(|&text| added.get_vocab().get(text)));
        let specials = added.get_added_tokens_decoder().values().filter(|token| token.special);
        let specials = AhoCorasick::new(specials.map(|token| &token.content)).map_err(Error::tokenizer)?;
        Ok(Self { definition, specials })
    }

    /// The ids of `text`. The text of a special token becomes that token, and nothing is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_shielded(text, None)
    }

    /// The ids of a text that the model is to continue: [`encode`](Self::encode), after the beginning-of-sequence
    /// token if the model wants one and the text does not already start with it.
    pub fn encode_with_bos(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text)?;
        if let Some(bos) = self.definition.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// Whether this token ends a reply.
    pub fn is_end(&self, id: u32) -> bool {
        self.definition.ends.contains(&id)
    }

    /// The bytes that a token adds to a reply; they need not be whole characters. Special tokens, padding and ids
    /// outside the vocabulary add none, except for the reasoning tags, which some models mark as special.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let Definition { pipeline, spelling, .. } = &self.definition;
        match pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            Some(added) if added.special && !reasoning::is_tag(&added.content) => Vec::new(),
            Some(added) => added.content.clone().into_bytes(),
            None => pipeline.get_model().id_to_token(id).map(|token| spelling.bytes(&token)).unwrap_or_default(),
        }
    }

    /// Whether the first word of a text carries a space that is not part of the text.
    pub(crate) fn pads_first_word(&self) -> bool {
        self.definition.spelling == Spelling::SentencePiece
    }

    pub(crate) fn named_tokens(&self) -> &Map<String, Value> {
        &self.definition.named
    }

    /// Breaks up the text of every special token with `shield`, which [`Self::encode_shielded`] takes out again.
    pub(crate) fn shield(&self, text: &str, shield: char) -> String {
        let mut starts: Vec<usize> = self.specials.find_overlapping_iter(text).map(|found| found.start()).collect();
        starts.sort_unstable();
        let mut shielded = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            shielded.push(character);
            if starts.binary_search(&at).is_ok() {
                shielded.push(shield);
            }
        }
        shielded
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
