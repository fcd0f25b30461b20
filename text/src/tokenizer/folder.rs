//! Reads the tokenizer of a safetensors folder: `tokenizer.json` or `tiktoken.model`, and the settings that lie beside it.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};
use tensorweld_formats::read_json;
use tokenizers::{DecoderWrapper, Tokenizer as Pipeline};

use super::byte_encoding::ByteEncoding;
use super::definition::{CONFIG, Definition, PairFormat, check_merge, split_merge};
use super::{charsmap, tiktoken};
use crate::{Error, Result};

/// Reads a folder's tokenizer, with the BOS and end tokens that its settings name.
pub(super) fn read(folder: &Path) -> Result<Definition> {
    let config = read_optional(folder, CONFIG)?;
    let (pipeline, byte_encoding) = pipeline(folder, &config)?;
    let named = named_tokens([&config, &read_optional(folder, "special_tokens_map.json")?]);
    let id_of = |name: &str| pipeline.token_to_id(named.get(name)?.as_str()?);

    // Gemma 4 needs its BOS, whatever the settings say.
    let is_gemma = read_optional(folder, "config.json")?["model_type"]
        .as_str()
        .is_some_and(|model_type| model_type.starts_with("gemma4"));
    let Enclosure { opening, closing, pair } = Enclosure::of(&pipeline)?;
    let bos = if is_gemma || config["add_bos_token"] == true { id_of("bos_token") } else { opening };
    let closing = if config["add_eos_token"] == true { id_of("eos_token") } else { closing };
    let mut ends = Vec::from_iter(id_of("eos_token"));
    for file in ["config.json", "generation_config.json"] {
        let settings = read_optional(folder, file)?;
        for stated in [&settings["eos_token_id"], &settings["text_config"]["eos_token_id"]] {
            let not_ids =
                || Error::tokenizer(format!("eos_token_id in {file} should be a token id, or a list of them"));
            ends.extend(ids(stated).ok_or_else(not_ids)?);
        }
    }
    Ok(Definition { pipeline, byte_encoding, bos, closing, pair, ends, named })
}

/// A JSON file of the folder, or `null` if there is none.
pub(crate) fn read_optional(folder: &Path, name: &str) -> Result<Value> {
    let path = folder.join(name);
    Ok(if path.exists() { read_json(&path)? } else { Value::Null })
}

/// Parses `tokenizer.json` or, if there is none, `tiktoken.model`.
fn pipeline(folder: &Path, config: &Value) -> Result<(Pipeline, ByteEncoding)> {
    let json = read_optional(folder, "tokenizer.json")?;
    let ranks = folder.join(tiktoken::FILE);
    if json.is_null() && ranks.exists() {
        return Ok((tiktoken::read(&ranks, config)?, ByteEncoding::ByteLevel));
    } else if json.is_null() {
        return Err(Error::tokenizer(format!("{} has no tokenizer.json", folder.display())));
    }
    check_before_parsing(&json)?;
    let pipeline: Pipeline =
        serde_json::from_value(json).map_err(|cause| Error::tokenizer(format!("tokenizer.json: {cause}")))?;
    let byte_encoding = pipeline.get_decoder().and_then(byte_encoding).ok_or_else(|| {
        Error::tokenizer("the decoder in tokenizer.json is not byte-level, SentencePiece or WordPiece")
    })?;
    Ok((pipeline, byte_encoding))
}

/// Refuses a `tokenizer.json` that could make `tokenizers` panic. No supported family has a BPE with a
/// `continuing_subword_prefix`.
fn check_before_parsing(json: &Value) -> Result<()> {
    let model = &json["model"];
    check_normalizer(&json["normalizer"])?;
    if !model["merges"].is_null()
        && model["continuing_subword_prefix"].as_str().is_some_and(|prefix| !prefix.is_empty())
    {
        return Err(Error::tokenizer("tokenizer.json has a continuing_subword_prefix, which is not supported"));
    }
    let longest = model["vocab"].as_object().into_iter().flat_map(Map::keys).map(String::len).max().unwrap_or(0);
    for merge in model["merges"].as_array().into_iter().flatten() {
        let (left, right) = match merge.as_str() {
            Some(pair) => split_merge(pair)?,
            None => (merge[0].as_str().unwrap_or_default(), merge[1].as_str().unwrap_or_default()),
        };
        check_merge(left, right, longest)?;
    }
    Ok(())
}

/// Refuses a `Precompiled` normalizer, at any depth, whose map is damaged. The JSON parser's nesting limit bounds this.
fn check_normalizer(normalizer: &Value) -> Result<()> {
    if normalizer["type"] == "Precompiled" {
        let map = normalizer["precompiled_charsmap"].as_str().and_then(|map| BASE64_STANDARD.decode(map).ok());
        charsmap::check(&map.unwrap_or_default())?;
    }
    normalizer["normalizers"].as_array().into_iter().flatten().try_for_each(check_normalizer)
}

/// The byte encoding that a decoder in `tokenizer.json` undoes, if it is a known one.
fn byte_encoding(decoder: &DecoderWrapper) -> Option<ByteEncoding> {
    match decoder {
        DecoderWrapper::ByteLevel(_) => Some(ByteEncoding::ByteLevel),
        DecoderWrapper::Metaspace(_) | DecoderWrapper::ByteFallback(_) => Some(ByteEncoding::SentencePiece),
        DecoderWrapper::WordPiece(_) => Some(ByteEncoding::WordPiece),
        DecoderWrapper::Sequence(stages) => stages.get_decoders().iter().find_map(byte_encoding),
        _ => None,
    }
}

/// The texts of `bos_token` and the like, each from the first of `files` that gives it. A token is written as its text,
/// or as an object with its text as `content`.
fn named_tokens(files: [&Value; 2]) -> Map<String, Value> {
    let text = |token: &Value| token.get("content").unwrap_or(token).as_str().map(Value::from);
    ["bos_token", "eos_token", "unk_token", "pad_token"]
        .into_iter()
        .filter_map(|name| Some((name.to_owned(), files.iter().find_map(|file| text(&file[name]))?)))
        .collect()
}

/// The special tokens that the post-processor puts around texts.
#[derive(Default)]
struct Enclosure {
    opening: Option<u32>,
    closing: Option<u32>,
    pair: PairFormat,
}

impl Enclosure {
    fn of(pipeline: &Pipeline) -> Result<Self> {
        let processor = serde_json::to_value(pipeline.get_post_processor()).map_err(Error::tokenizer)?;
        let mut stages = processor["processors"].as_array().into_iter().flatten().chain([&processor]);
        let Some(stage) = stages.find(|stage| stage["single"].is_array() || stage["sep"].is_array()) else {
            return Ok(Self::default());
        };
        let id_of = |text: &Value| pipeline.token_to_id(text.as_str()?);
        let Some(single) = stage["single"].as_array() else {
            let closing = id_of(&stage["sep"][0]);
            let pair = if stage["type"] == "BertProcessing" { PairFormat::bert } else { PairFormat::roberta };
            return Ok(Self { opening: id_of(&stage["cls"][0]), closing, pair: pair(closing) });
        };
        let special = |item: &Value| id_of(&item["SpecialToken"]["id"]);
        let pair = stage["pair"].as_array().map_or(&[][..], Vec::as_slice);
        let after_first = pair.iter().skip_while(|item| item["Sequence"].is_null()).skip(1);
        Ok(Self {
            opening: single.first().and_then(special),
            closing: single.last().and_then(special),
            pair: PairFormat {
                separator: after_first.map_while(special).collect(),
                has_token_types: pair.iter().any(|item| item["Sequence"]["type_id"] == 1),
            },
        })
    }
}

/// The token ids in a setting that is one id or a list of them. `null` and negative numbers stand for no token.
fn ids(value: &Value) -> Option<Vec<u32>> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let numbers: Option<Vec<i64>> = list.iter().filter(|id| !id.is_null()).map(Value::as_i64).collect();
    Some(numbers?.into_iter().filter_map(|id| id.try_into().ok()).collect())
}
