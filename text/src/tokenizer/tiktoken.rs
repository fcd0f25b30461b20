//! Reads Kimi's `tiktoken.model`, which has a line for each token: its bytes in base64, and its id.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use tensorweld_formats::read_text;
use tokenizers::models::bpe::Vocab;
use tokenizers::{AddedToken, Tokenizer as Pipeline};

use super::byte_encoding::byte_symbols;
use super::definition::CONFIG;
use super::merges::{implied_merges, score_of_rank};
use super::pre_tokenizers::PreTokenizerSpec;
use crate::{Error, Result};

/// The name of the file.
pub(super) const FILE: &str = "tiktoken.model";
/// The `tokenizer_class` of Kimi and Moonlight. The pattern that cuts text into words is only in that class's Python.
const KIMI_CLASS: &str = "TikTokenTokenizer";
/// The number of ids after the file's own that added tokens may have. Kimi's class reserves 256.
const MAX_ADDED_TOKENS: usize = 1 << 16;

/// Builds the tokenizer in the file at `path`, with the added tokens that `config` lists.
pub(super) fn read(path: &Path, config: &Value) -> Result<Pipeline> {
    let class = &config["tokenizer_class"];
    if class != KIMI_CLASS {
        let cause = format!("{FILE} is supported with the tokenizer_class {KIMI_CLASS:?}, but {CONFIG} has {class}");
        return Err(Error::tokenizer(cause));
    }
    let tokens = ranked_tokens(&read_text(path)?)?;
    let mut vocabulary = Vocab::from_iter(tokens.iter().cloned());
    let merges = implied_merges(tokens.iter().map(|(text, id)| (text.as_str(), score_of_rank(*id))), &vocabulary);

    let mut added = Vec::new();
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let is_free = |id: &u32| (tokens.len()..tokens.len() + MAX_ADDED_TOKENS).contains(&(*id as usize));
        let (Some(id), Some(text)) = (id.parse().ok().filter(is_free), token["content"].as_str()) else {
            let cause = format!("added token {id} in {CONFIG} should have a content, and an id after those of {FILE}");
            return Err(Error::tokenizer(cause));
        };
        vocabulary.insert(text.to_owned(), id);
        added.push(AddedToken::from(text, token["special"] == true).normalized(false));
    }
    let mut pipeline = PreTokenizerSpec::named("kimi-k2")?.pipeline(vocabulary, merges)?;
    pipeline.add_tokens(added).map_err(Error::tokenizer)?;
    Ok(pipeline)
}

/// Each token in GPT-2's alphabet, with its id. The ids must count from 0.
fn ranked_tokens(file: &str) -> Result<Vec<(String, u32)>> {
    let symbols = byte_symbols();
    let token = |(id, line): (u32, &str)| {
        let encoded = line.split_once(' ').filter(|(_, rank)| rank.parse() == Ok(id));
        let bytes = encoded.and_then(|(encoded, _)| BASE64_STANDARD.decode(encoded).ok());
        let bytes = bytes.ok_or_else(|| {
            Error::tokenizer(format!("line {} of {FILE} should be a token in base64, a space and the id {id}", id + 1))
        })?;
        Ok((bytes.into_iter().map(|byte| symbols[usize::from(byte)]).collect(), id))
    };
    (0..).zip(file.trim_end().lines()).map(token).collect()
}
