//! The pre-tokenizers: how each family cuts text into words before BPE merges them. A GGUF file holds only a name for
//! its pre-tokenizer, in `tokenizer.ggml.pre`.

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

/// A pre-tokenizer, and the other settings that its name implies.
pub(super) struct PreTokenizerSpec {
    /// The values of `tokenizer.ggml.pre` that select it.
    names: &'static [&'static str],
    /// The patterns that cut text into words, which are applied in turn.
    pub splits: &'static [&'static str],
    /// Whether text is first normalised to NFC.
    pub nfc: bool,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub ignore_merges: bool,
    /// Whether texts begin with BOS, unless the file says otherwise.
    pub bos: bool,
}

const PRE_TOKENIZERS: [PreTokenizerSpec; 8] = [
    PreTokenizerSpec { nfc: true, ..PreTokenizerSpec::new(&["qwen35"], &[QWEN35]) },
    PreTokenizerSpec { nfc: true, ..PreTokenizerSpec::new(&["qwen2"], &[QWEN2]) },
    PreTokenizerSpec {
        ignore_merges: true,
        bos: true,
        ..PreTokenizerSpec::new(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3])
    },
    PreTokenizerSpec { ignore_merges: true, ..PreTokenizerSpec::new(&["glm4", "glm5"], &[LLAMA3]) },
    PreTokenizerSpec::new(&["joyai-llm", "deepseek-v3"], &DEEPSEEK3),
    PreTokenizerSpec { ignore_merges: true, bos: true, ..PreTokenizerSpec::new(&["pixtral", "tekken"], &[TEKKEN]) },
    PreTokenizerSpec::new(&["smollm"], &[r"\p{N}", GPT2]),
    PreTokenizerSpec::new(&["gpt-2", "default"], &[GPT2]),
];

impl PreTokenizerSpec {
    const fn new(names: &'static [&'static str], splits: &'static [&'static str]) -> Self {
        Self { names, splits, nfc: false, ignore_merges: false, bos: false }
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        PRE_TOKENIZERS.iter().find(|pre_tokenizer| pre_tokenizer.names.contains(&name)).ok_or_else(|| {
            let known = PRE_TOKENIZERS.map(|pre_tokenizer| pre_tokenizer.names).concat().join(", ");
            Error::tokenizer(format!("tokenizer.ggml.pre is {name:?}; supported are {known}"))
        })
    }
}
