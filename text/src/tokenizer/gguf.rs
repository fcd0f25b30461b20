//! Rebuilds a model's original tokenizer from the `tokenizer.ggml.*` keys of a GGUF file.

use tensorweld_formats::Metadata;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, Precompiled, Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizers;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{AddedToken, NormalizerWrapper};

use super::byte_encoding::{ByteEncoding, SPACE, WORD_GOES_ON};
use super::definition::{Definition, PairFormat, check_merge, split_merge};
use super::merges::{implied_merges, score_of_rank};
use super::pre_tokenizers::PreTokenizerSpec;
use super::{charsmap, ends};
use crate::{Error, Result};

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

/// Control tokens of Gemma 4, which the converter leaves as normal ones unless the model's settings name them.
const GEMMA_CONTROLS: [&str; 4] = ["<bos>", "<eos>", "<|turn>", "<turn|>"];

/// Phi-3's added tokens swallow the white space after them, except for these. GGUF has no key that says so.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// The kinds of tokenizer that `tokenizer.ggml.model` can name.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    ByteLevel,
    SentencePiece,
    Gemma,
    WordPiece,
    Unigram,
}

/// One entry of the vocabulary.
struct Token<'a> {
    id: u32,
    text: &'a str,
    /// The token's `tokenizer.ggml.token_type`.
    kind: i64,
}

/// Builds the tokenizer that a GGUF file's keys describe.
pub(super) fn read(metadata: &Metadata) -> Result<Definition> {
    let pre = metadata.get::<&str>("tokenizer.ggml.pre")?;
    let kind = match (metadata.get("tokenizer.ggml.model")?, pre) {
        (Some("gemma4"), _) | (Some("gpt2"), Some("gemma4")) => Kind::Gemma,
        (Some("gpt2"), _) => Kind::ByteLevel,
        (Some("llama"), _) => Kind::SentencePiece,
        (Some("bert"), _) => Kind::WordPiece,
        (Some("t5"), _) => Kind::Unigram,
        (None | Some("none" | "no_vocab"), _) => return Err(Error::tokenizer("the file has no vocabulary")),
        (Some(other), _) => {
            let cause = format!("tokenizer.ggml.model is {other:?}; supported are gpt2, llama, gemma4, bert and t5");
            return Err(Error::tokenizer(cause));
        }
    };
    let is_gemma = kind == Kind::Gemma;
    let byte_encoding = match kind {
        Kind::ByteLevel => ByteEncoding::ByteLevel,
        Kind::WordPiece => ByteEncoding::WordPiece,
        Kind::SentencePiece | Kind::Gemma | Kind::Unigram => ByteEncoding::SentencePiece,
    };
    let mut tokens = tokens(metadata)?;
    for token in &mut tokens {
        if is_gemma && GEMMA_CONTROLS.contains(&token.text)
            || token.kind == NORMAL && ends::is_known_end_token(token.text)
        {
            token.kind = CONTROL;
        }
    }
    // Only a SentencePiece vocabulary has its own rule for a space in front, which is `add_space_prefix`.
    let scheme = metadata.get::<&str>("tokenizer.ggml.metaspace.prepend_scheme")?.filter(|&scheme| scheme != "never");
    if let Some(scheme) = scheme.filter(|_| !matches!(kind, Kind::SentencePiece | Kind::Unigram)) {
        let cause = format!("tokenizer.ggml.metaspace.prepend_scheme is {scheme:?}; only \"never\" is supported");
        return Err(Error::tokenizer(cause));
    }
    let BaseTokenizer { mut pipeline, usually_bos } = match kind {
        Kind::ByteLevel => byte_level(metadata, &tokens)?,
        Kind::SentencePiece => sentence_piece(metadata, &tokens)?,
        Kind::Gemma => gemma_bpe(metadata, &tokens)?,
        Kind::WordPiece => word_piece(metadata, &tokens)?,
        Kind::Unigram => unigram(metadata, &tokens)?,
    };
    let added = tokens.iter().filter(|token| matches!(token.kind, UNKNOWN | CONTROL | USER_DEFINED));
    let is_phi3 = kind == Kind::SentencePiece && metadata.get("general.architecture")? == Some("phi3");
    let added = added.map(|token| {
        let strips_space = is_phi3 && !PHI3_UNSTRIPPED.contains(&token.text);
        AddedToken::from(token.text, token.kind != USER_DEFINED).normalized(false).rstrip(strips_space)
    });
    pipeline.add_tokens(added).map_err(Error::tokenizer)?;

    // Converters write -1 or 2^32 - 1 for a role that no token has.
    let role = |name: &str| -> Result<Option<&Token>> {
        let id = metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(id.and_then(|id| tokens.get(usize::try_from(id).ok()?)))
    };
    let named = |text| tokens.iter().find(|token| token.text == text);
    let [bos, eos] = match kind {
        Kind::Unigram => [role("bos")?.or(named("<s>")), role("eos")?.or(named("</s>"))],
        Kind::WordPiece => [role("cls")?.or(named("[CLS]")).or(role("bos")?), role("seperator")?.or(named("[SEP]"))],
        _ => [role("bos")?, role("eos")?],
    };
    // An encoder always has a token on each side of a text, whatever its converter has written.
    let is_encoder = metadata.get("general.architecture")? == Some("bert");
    let pair = if kind == Kind::WordPiece { PairFormat::bert } else { PairFormat::roberta };
    // Gemma 4 needs its BOS, although early files deny it.
    let adds_bos = is_gemma || is_encoder || metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_bos);
    let adds_eos = is_encoder || metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
    let ends = [eos, role("eot")?, role("eom")?, role("fim_pad")?, role("fim_rep")?, role("fim_sep")?];
    let named =
        [("bos_token", bos), ("eos_token", eos), ("unk_token", role("unknown")?), ("pad_token", role("padding")?)];
    Ok(Definition {
        pipeline,
        byte_encoding,
        bos: bos.filter(|_| adds_bos).map(|token| token.id),
        closing: eos.filter(|_| adds_eos).map(|token| token.id),
        pair: pair(eos.map(|token| token.id)),
        ends: ends.into_iter().flatten().map(|token| token.id).collect(),
        named: named.into_iter().filter_map(|(name, token)| Some((name.into(), token?.text.into()))).collect(),
    })
}

/// A tokenizer before its added tokens have been added.
struct BaseTokenizer {
    pipeline: tokenizers::Tokenizer,
    /// Whether texts begin with BOS if the file does not say.
    usually_bos: bool,
}

/// Builds a byte-level BPE, as GPT-2 has.
fn byte_level(metadata: &Metadata, tokens: &[Token]) -> Result<BaseTokenizer> {
    let pre_tokenizer = PreTokenizerSpec::named(metadata.get("tokenizer.ggml.pre")?.unwrap_or("gpt-2"))?;
    let vocabulary = vocabulary(tokens);
    let merges = match pre_tokenizer.merges_by_rank {
        true => merges_by_score(tokens, &[], &vocabulary),
        false => listed_merges(metadata, &vocabulary)?,
    };
    Ok(BaseTokenizer { pipeline: pre_tokenizer.pipeline(vocabulary, merges)?, usually_bos: pre_tokenizer.bos })
}

/// Builds a SentencePiece BPE, whose merges follow from its tokens' scores.
fn sentence_piece(metadata: &Metadata, tokens: &[Token]) -> Result<BaseTokenizer> {
    let scores = per_token(metadata.get("tokenizer.ggml.scores")?, "scores", tokens.len(), 0.0)?;
    let vocabulary = vocabulary(tokens);
    let merges = merges_by_score(tokens, &scores, &vocabulary);
    let adds_space_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    // Mistral's templates write their own space after `[INST]`, so only the start of the whole text gets one.
    let is_mistral = tokens.iter().any(|token| token.kind == CONTROL && token.text == "[INST]");
    let mut pipeline = bpe_with_byte_fallback(tokens, vocabulary, merges, adds_space_prefix && !is_mistral)?;
    if adds_space_prefix && is_mistral {
        pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::First, false)));
    }
    Ok(BaseTokenizer { pipeline, usually_bos: true })
}

/// Builds Gemma 4's BPE. Its tokens are written as SentencePiece's are, but it has a list of merges, and its scores
/// mean nothing.
fn gemma_bpe(metadata: &Metadata, tokens: &[Token]) -> Result<BaseTokenizer> {
    let vocabulary = vocabulary(tokens);
    let merges = listed_merges(metadata, &vocabulary)?;
    let adds_space_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(false);
    let pipeline = bpe_with_byte_fallback(tokens, vocabulary, merges, adds_space_prefix)?;
    Ok(BaseTokenizer { pipeline, usually_bos: true })
}

/// Builds BERT's WordPiece. GGUF marks the tokens that begin a word, with `▁`, and not those that continue one.
fn word_piece(metadata: &Metadata, tokens: &[Token]) -> Result<BaseTokenizer> {
    let original = |token: &Token| match token.text.strip_prefix(SPACE) {
        Some(word) => word.to_owned(),
        None if token.kind == NORMAL && token.text != "[UNK]" => format!("{WORD_GOES_ON}{}", token.text),
        None => token.text.to_owned(),
    };
    let vocabulary = Vocab::from_iter(tokens.iter().map(|token| (original(token), token.id)));
    let model = WordPiece::builder().vocab(vocabulary).build().map_err(Error::tokenizer)?;
    let mut normalizer = BertNormalizer::default();
    normalizer.lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
    normalizer.strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents")?;

    let mut pipeline = tokenizers::Tokenizer::new(model);
    pipeline.with_normalizer(Some(normalizer)).map_err(Error::tokenizer)?.with_pre_tokenizer(Some(BertPreTokenizer));
    Ok(BaseTokenizer { pipeline, usually_bos: true })
}

/// Builds SentencePiece's unigram model, as XLM-R has.
fn unigram(metadata: &Metadata, tokens: &[Token]) -> Result<BaseTokenizer> {
    let scores: Vec<f32> = per_token(metadata.get("tokenizer.ggml.scores")?, "scores", tokens.len(), 0.0)?;
    let pieces = tokens.iter().zip(scores).map(|(token, score)| (token.text.to_owned(), f64::from(score)));
    let unknown = tokens.iter().position(|token| token.kind == UNKNOWN);
    let model = Unigram::from(pieces.collect(), unknown, false).map_err(Error::tokenizer)?;
    let mut pipeline = tokenizers::Tokenizer::new(model);

    if let Some(map) = metadata.get::<Vec<i64>>("tokenizer.ggml.precompiled_charsmap")? {
        // Converters have written its bytes both with and without a sign.
        let map = Vec::from_iter(map.into_iter().map(|byte| byte as u8));
        charsmap::check(&map)?;
        pipeline.with_normalizer(Some(Precompiled::from(&map).map_err(Error::tokenizer)?)).map_err(Error::tokenizer)?;
    }
    let adds_space_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    let metaspace =
        Metaspace::new('▁', if adds_space_prefix { PrependScheme::Always } else { PrependScheme::Never }, true);
    if adds_space_prefix && metadata.get("tokenizer.ggml.remove_extra_whitespaces")? == Some(true) {
        pipeline.with_pre_tokenizer(Some(PreTokenizers::new(vec![WhitespaceSplit.into(), metaspace.into()])));
    } else {
        pipeline.with_pre_tokenizer(Some(metaspace));
    }
    Ok(BaseTokenizer { pipeline, usually_bos: false })
}

/// Builds a BPE over characters, with no pre-tokenizer. A character that is not a token falls back to its bytes.
fn bpe_with_byte_fallback(
    tokens: &[Token],
    vocabulary: Vocab,
    merges: Merges,
    adds_space_prefix: bool,
) -> Result<tokenizers::Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = tokens.iter().find(|token| token.kind == UNKNOWN) {
        model = model.unk_token(unknown.text.into());
    }

    let mut stages: Vec<NormalizerWrapper> = Vec::new();
    if adds_space_prefix {
        stages.push(Prepend::new(SPACE.into()).into());
    }
    stages.push(Replace::new(" ", SPACE).map_err(Error::tokenizer)?.into());

    let mut pipeline = tokenizers::Tokenizer::new(model.build().map_err(Error::tokenizer)?);
    pipeline.with_normalizer(Some(Normalizers::new(stages))).map_err(Error::tokenizer)?;
    Ok(pipeline)
}

/// The merges in `tokenizer.ggml.merges`, in order of rank.
fn listed_merges(metadata: &Metadata, vocabulary: &Vocab) -> Result<Merges> {
    let longest = vocabulary.keys().map(String::len).max().unwrap_or(0);
    let merges = metadata.require::<Vec<&str>>("tokenizer.ggml.merges")?.into_iter().map(|merge| {
        let (left, right) = split_merge(merge)?;
        check_merge(left, right, longest).map(|()| (left.to_owned(), right.to_owned()))
    });
    merges.collect()
}

/// The merges that lead to the normal tokens, in the order of their `scores`. If those are missing, or are the constant of
/// a converter that had none, the order is that of the ids.
fn merges_by_score(tokens: &[Token], scores: &[f32], vocabulary: &Vocab) -> Merges {
    let has_scores = scores.windows(2).any(|pair| pair[0] != pair[1]);
    let score = |id: u32| if has_scores { scores[id as usize] } else { score_of_rank(id) };
    let normal = tokens.iter().filter(|token| token.kind == NORMAL);
    implied_merges(normal.map(|token| (token.text, score(token.id))), vocabulary)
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

/// The map from text to id. It leaves out unused ids, which only pad the embedding.
fn vocabulary(tokens: &[Token]) -> Vocab {
    let mut vocabulary = Vocab::with_capacity(tokens.len());
    vocabulary.extend(tokens.iter().filter(|token| token.kind != UNUSED).map(|token| (token.text.into(), token.id)));
    vocabulary
}
