//! The pre-tokenizers: how each family cuts text into words before BPE merges them. A GGUF file holds only a name for
//! its pre-tokenizer, in `tokenizer.ggml.pre`.

use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer as Pipeline};

use crate::{Error, Result};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// DeepSeek-V3 splits off digits in threes, then runs of Chinese and kana, and then words.
const DEEPSEEK3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    concat!(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
/// In Mistral's Tekken, a capital after a small letter begins a new word.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// OpenAI's o200k is Tekken with contractions, and with digits in threes.
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Kimi's is o200k with runs of Han characters set apart, and no slashes after a line break.
const KIMI: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// DeepSeek-V2 splits off line breaks, words, punctuation, trailing space, Asian scripts and numbers. Its words are of the
/// letters that have a case, in the blocks that are listed here.
const DEEPSEEK2: [&str; 6] = [
    r"[\r\n]",
    concat!(
        r"\s?[[\p{Lu}\p{Ll}\p{Lt}\x{295}]&&[A-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13fd}\x{1c90}-\x{2cf3}",
        r"\x{a640}-\x{a78e}\x{ab70}-\x{104fb}\x{10c80}-\x{10cf2}\x{118a0}-\x{118df}\x{1e900}-\x{1e943}]]+",
    ),
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
    r"\p{N}+",
];
/// What llama.cpp calls `default`: punctuation, GPT-2's words, numbers, and then digits in threes.
const DEFAULT: [&str; 4] = [r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"];

/// A pre-tokenizer, and the other settings that its name implies.
pub(super) struct PreTokenizerSpec {
    /// The values of `tokenizer.ggml.pre` that select it.
    names: &'static [&'static str],
    /// The patterns that cut text into words, which are applied in turn.
    splits: &'static [&'static str],
    /// Whether text is first normalised to NFC.
    nfc: bool,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    ignore_merges: bool,
    /// Whether the merges follow from the order of the ids, as in tiktoken. A file's own list is then not needed.
    pub merges_by_rank: bool,
    /// Whether texts begin with BOS, unless the file says otherwise.
    pub bos: bool,
}

const PRE_TOKENIZERS: [PreTokenizerSpec; 14] = [
    PreTokenizerSpec { nfc: true, ..PreTokenizerSpec::new(&["qwen35"], &[QWEN35]) },
    PreTokenizerSpec { nfc: true, ..PreTokenizerSpec::new(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    PreTokenizerSpec {
        ignore_merges: true,
        bos: true,
        ..PreTokenizerSpec::new(&["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"], &[LLAMA3])
    },
    PreTokenizerSpec { ignore_merges: true, ..PreTokenizerSpec::new(&["glm4", "glm5", "chatglm-bpe"], &[LLAMA3]) },
    PreTokenizerSpec::new(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    PreTokenizerSpec { ignore_merges: true, ..PreTokenizerSpec::new(&["gpt-4o", "llama4"], &[O200K]) },
    PreTokenizerSpec { nfc: true, ..PreTokenizerSpec::new(&["minimax-m2"], &[O200K]) },
    PreTokenizerSpec { ignore_merges: true, merges_by_rank: true, ..PreTokenizerSpec::new(&["kimi-k2"], &[KIMI]) },
    PreTokenizerSpec::new(&["deepseek-llm"], &DEEPSEEK2),
    PreTokenizerSpec::new(&["joyai-llm", "deepseek-v3"], &DEEPSEEK3),
    PreTokenizerSpec { ignore_merges: true, bos: true, ..PreTokenizerSpec::new(&["pixtral", "tekken"], &[TEKKEN]) },
    PreTokenizerSpec::new(&["smollm", "refact", "starcoder"], &[r"\p{N}", GPT2]),
    PreTokenizerSpec::new(&["gpt-2", "phi-2"], &[GPT2]),
    PreTokenizerSpec::new(&["default"], &DEFAULT),
];

impl PreTokenizerSpec {
    const fn new(names: &'static [&'static str], splits: &'static [&'static str]) -> Self {
        Self { names, splits, nfc: false, ignore_merges: false, merges_by_rank: false, bos: false }
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        PRE_TOKENIZERS.iter().find(|pre_tokenizer| pre_tokenizer.names.contains(&name)).ok_or_else(|| {
            let known = PRE_TOKENIZERS.map(|pre_tokenizer| pre_tokenizer.names).concat().join(", ");
            Error::tokenizer(format!("tokenizer.ggml.pre is {name:?}; supported are {known}"))
        })
    }

    /// Builds a byte-level BPE behind this pre-tokenizer, without added tokens.
    pub fn pipeline(&self, vocabulary: Vocab, merges: Merges) -> Result<Pipeline> {
        let mut stages: Vec<PreTokenizerWrapper> = Vec::new();
        for &pattern in self.splits {
            let split = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false);
            stages.push(split.map_err(Error::tokenizer)?.into());
        }
        stages.push(ByteLevel::default().add_prefix_space(false).use_regex(false).into());

        let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(self.ignore_merges);
        let mut pipeline = Pipeline::new(model.build().map_err(Error::tokenizer)?);
        pipeline.with_normalizer(self.nfc.then_some(NFC)).map_err(Error::tokenizer)?;
        pipeline.with_pre_tokenizer(Some(Sequence::new(stages)));
        Ok(pipeline)
    }
}
