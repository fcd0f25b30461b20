//! Rebuilds a model's original tokenizer from the `tokenizer.ggml.*` keys of a GGUF file.

use tensorweld_formats::Metadata;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence as Splitters;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::dialect::Dialect;
use super::spelling::{SPACE, Spelling};
use super::{Definition, check_merge, ends, split_merge};
use crate::{Error, Result};

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

/// Every cut of a SentencePiece token is looked up, at a cost quadratic in its length. Real ones are far shorter.
const LONGEST_PIECE: usize = 1024;

/// Control tokens of Gemma 4, which the converter leaves as normal ones unless the model's settings name them.
const GEMMA_CONTROLS: [&str; 4] = ["<bos>", "<eos>", "<|turn>", "<turn|>"];

struct Token<'a> {
    id: u32,
    text: &'a str,
    kind: i64,
}

pub(super) fn read(metadata: &Metadata) -> Result<Definition> {
    let pre = metadata.get::<&str>("tokenizer.ggml.pre")?;
    let (build, spelling, is_gemma): (Build, _, _) = match (metadata.get("tokenizer.ggml.model")?, pre) {
        (Some("gemma4"), _) | (Some("gpt2"), Some("gemma4")) => (ranked_pieces, Spelling::SentencePiece, true),
        (Some("gpt2"), _) => (byte_level, Spelling::ByteLevel, false),
        (Some("llama"), _) => (sentence_piece, Spelling::SentencePiece, false),
        (None | Some("none" | "no_vocab"), _) => return Err(Error::tokenizer("the file has no vocabulary")),
        (Some(other), _) => {
            let why = format!("tokenizer.ggml.model is {other:?}; supported are gpt2, llama and gemma4");
            return Err(Error::tokenizer(why));
        }
    };
    let mut tokens = tokens(metadata)?;
    for token in &mut tokens {
        if is_gemma && GEMMA_CONTROLS.contains(&token.text) || token.kind == NORMAL && ends::is_named_so(token.text) {
            token.kind = CONTROL;
        }
    }
    // Only a SentencePiece vocabulary has its own rule for a space in front, which is `add_space_prefix`.
    let scheme = metadata.get::<&str>("tokenizer.ggml.metaspace.prepend_scheme")?.filter(|&scheme| scheme != "never");
    if let Some(scheme) = scheme.filter(|_| is_gemma || spelling == Spelling::ByteLevel) {
        let why = format!("tokenizer.ggml.metaspace.prepend_scheme is {scheme:?}; only \"never\" is supported");
        return Err(Error::tokenizer(why));
    }
    let (mut pipeline, usually_bos) = build(metadata, &tokens)?;
    let added = tokens.iter().filter(|token| matches!(token.kind, UNKNOWN | CONTROL | USER_DEFINED));
    let added = added.map(|token| AddedToken::from(token.text, token.kind != USER_DEFINED).normalized(false));
    pipeline.add_tokens(added).map_err(Error::tokenizer)?;

    // Converters write -1 or 2^32 - 1 for a role that no token has.
    let role = |name: &str| -> Result<Option<&Token>> {
        let id = metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(id.and_then(|id| tokens.get(usize::try_from(id).ok()?)))
    };
    let (bos, eos) = (role("bos")?, role("eos")?);
    // Gemma 4 needs its BOS, although early files deny it.
    let adds_bos = is_gemma || metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_bos);
    let adds_eos = metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
    let ends = [eos, role("eot")?, role("eom")?, role("fim_pad")?, role("fim_rep")?, role("fim_sep")?];
    let named =
        [("bos_token", bos), ("eos_token", eos), ("unk_token", role("unknown")?), ("pad_token", role("padding")?)];
    Ok(Definition {
        pipeline,
        spelling,
        bos: bos.filter(|_| adds_bos).map(|token| token.id),
        closing: eos.filter(|_| adds_eos).map(|token| token.id),
        ends: ends.into_iter().flatten().map(|token| token.id).collect(),
        named: named.into_iter().filter_map(|(name, token)| Some((name.into(), token?.text.into()))).collect(),
    })
}

/// Builds a pipeline without its added tokens, and says whether texts of this kind usually begin with BOS.
type Build = fn(&Metadata, &[Token]) -> Result<(tokenizers::Tokenizer, bool)>;

fn byte_level(metadata: &Metadata, tokens: &[Token]) -> Result<(tokenizers::Tokenizer, bool)> {
    let dialect = Dialect::named(metadata.get("tokenizer.ggml.pre")?.unwrap_or("default"))?;
    let vocabulary = vocabulary(tokens);
    let merges = listed_merges(metadata, &vocabulary)?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges);

    let mut stages: Vec<PreTokenizerWrapper> = Vec::new();
    for &pattern in dialect.splits {
        let split = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false);
        stages.push(split.map_err(Error::tokenizer)?.into());
    }
    stages.push(ByteLevel::default().add_prefix_space(false).use_regex(false).into());

    let model = model.ignore_merges(dialect.whole_words).build().map_err(Error::tokenizer)?;
    let mut pipeline = tokenizers::Tokenizer::new(model);
    pipeline.with_normalizer(dialect.nfc.then_some(NFC)).map_err(Error::tokenizer)?;
    pipeline.with_pre_tokenizer(Some(Splitters::new(stages)));
    Ok((pipeline, dialect.bos))
}

fn sentence_piece(metadata: &Metadata, tokens: &[Token]) -> Result<(tokenizers::Tokenizer, bool)> {
    let scores = per_token(metadata.get("tokenizer.ggml.scores")?, "scores", tokens.len(), 0.0)?;
    let vocabulary = vocabulary(tokens);
    let merges = implied_merges(tokens, &scores, &vocabulary);
    let pads = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    Ok((pieces(tokens, vocabulary, merges, pads)?, true))
}

/// Gemma 4's tokens are spelt as SentencePiece's, but join in the order of a list of merges. Its scores mean nothing.
fn ranked_pieces(metadata: &Metadata, tokens: &[Token]) -> Result<(tokenizers::Tokenizer, bool)> {
    let vocabulary = vocabulary(tokens);
    let merges = listed_merges(metadata, &vocabulary)?;
    let pads = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(false);
    Ok((pieces(tokens, vocabulary, merges, pads)?, true))
}

/// Merges the characters of a text that is not cut into words, and spells any that is no token in bytes. With `pads`, a
/// space goes in front.
fn pieces(tokens: &[Token], vocabulary: Vocab, merges: Merges, pads: bool) -> Result<tokenizers::Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = tokens.iter().find(|token| token.kind == UNKNOWN) {
        model = model.unk_token(unknown.text.into());
    }

    let mut stages: Vec<NormalizerWrapper> = Vec::new();
    if pads {
        stages.push(Prepend::new(SPACE.into()).into());
    }
    stages.push(Replace::new(" ", SPACE).map_err(Error::tokenizer)?.into());

    let mut pipeline = tokenizers::Tokenizer::new(model.build().map_err(Error::tokenizer)?);
    pipeline.with_normalizer(Some(Normalizers::new(stages))).map_err(Error::tokenizer)?;
    Ok(pipeline)
}

fn listed_merges(metadata: &Metadata, vocabulary: &Vocab) -> Result<Merges> {
    let longest = vocabulary.keys().map(String::len).max().unwrap_or(0);
    let merges = metadata.require::<Vec<&str>>("tokenizer.ggml.merges")?.into_iter().map(|merge| {
        let (left, right) = split_merge(merge)?;
        check_merge(left, right, longest).map(|()| (left.to_owned(), right.to_owned()))
    });
    merges.collect()
}

/// SentencePiece joins whichever neighbours make the token of highest score. As a list of merges, that is every cut of
/// a token into two others, best score first. Runs of spaces tie, and grow from the left, so longer parts go first.
fn implied_merges(tokens: &[Token], scores: &[f32], vocabulary: &Vocab) -> Merges {
    // A converter that had no scores writes a constant; then the order of the ids is the order of training.
    let scored = scores.windows(2).any(|pair| pair[0] != pair[1]);
    let mut merges = Vec::new();
    for (token, &score) in tokens.iter().zip(scores) {
        if token.kind == NORMAL && token.text.len() <= LONGEST_PIECE {
            let score = if scored { score } else { -(token.id as f32) };
            let cuts = token.text.char_indices().skip(1).map(|(at, _)| token.text.split_at(at));
            let cuts = cuts.filter(|&(left, right)| vocabulary.contains_key(left) && vocabulary.contains_key(right));
            merges.extend(cuts.map(|(left, right)| (score, (left.len(), right.len()), left, right)));
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
    merges.into_iter().map(|(_, _, left, right)| (left.to_owned(), right.to_owned())).collect()
}

fn tokens(metadata: &Metadata) -> Result<Vec<Token<'_>>> {
    let texts: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
    let kinds = per_token(metadata.get("tokenizer.ggml.token_type")?, "token_type", texts.len(), NORMAL)?;
    Ok((0..).zip(texts).zip(kinds).map(|((id, text), kind)| Token { id, text, kind }).collect())
}

/// An optional list with an entry for each token.
fn per_token<T: Clone>(list: Option<Vec<T>>, name: &str, tokens: usize, default: T) -> Result<Vec<T>> {
    match list {
        Some(list) if list.len() != tokens => {
            Err(Error::tokenizer(format!("tokenizer.ggml.{name} has {} entries for {tokens} tokens", list.len())))
        }
        list => Ok(list.unwrap_or_else(|| vec![default; tokens])),
    }
}

/// Unused ids only pad the embedding, so no text leads to them.
fn vocabulary(tokens: &[Token]) -> Vocab {
    let mut vocabulary = Vocab::with_capacity(tokens.len());
    vocabulary.extend(tokens.iter().filter(|token| token.kind != UNUSED).map(|token| (token.text.into(), token.id)));
    vocabulary
}
