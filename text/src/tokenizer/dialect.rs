//! How each family cuts text into words before merging. A GGUF file holds only a name for it, in `tokenizer.ggml.pre`.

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
/// Digits in threes, then runs of Chinese and kana, then words.
const DEEPSEEK3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    concat!(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
/// A capital after a small letter begins a new word.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

pub(super) struct Dialect {
    names: &'static [&'static str],
    /// Patterns that cut text into words, one after the other.
    pub splits: &'static [&'static str],
    /// Text is composed to NFC first.
    pub nfc: bool,
    /// A word that is a token is taken whole, whatever the merges would make of it.
    pub whole_words: bool,
    /// Texts begin with BOS unless the file says otherwise.
    pub bos: bool,
}

const DIALECTS: [Dialect; 8] = [
    Dialect { nfc: true, ..Dialect::new(&["qwen35"], &[QWEN35]) },
    Dialect { nfc: true, ..Dialect::new(&["qwen2"], &[QWEN2]) },
    Dialect { whole_words: true, bos: true, ..Dialect::new(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3]) },
    Dialect { whole_words: true, ..Dialect::new(&["glm4", "glm5"], &[LLAMA3]) },
    Dialect::new(&["joyai-llm", "deepseek-v3"], &DEEPSEEK3),
    Dialect { whole_words: true, bos: true, ..Dialect::new(&["pixtral", "tekken"], &[TEKKEN]) },
    Dialect::new(&["smollm"], &[r"\p{N}", GPT2]),
    Dialect::new(&["gpt-2", "default"], &[GPT2]),
];

impl Dialect {
    const fn new(names: &'static [&'static str], splits: &'static [&'static str]) -> Self {
        Self { names, splits, nfc: false, whole_words: false, bos: false }
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        DIALECTS.iter().find(|dialect| dialect.names.contains(&name)).ok_or_else(|| {
            let known = DIALECTS.map(|dialect| dialect.names).concat().join(", ");
            Error::tokenizer(format!("tokenizer.ggml.pre is {name:?}; supported are {known}"))
        })
    }
}
