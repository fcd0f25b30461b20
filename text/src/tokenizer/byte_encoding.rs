//! How a vocabulary writes the bytes of its tokens as text.

/// The way in which a token's text stands for its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ByteEncoding {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Plain text with `▁` for a space, and `<0x0A>` for a byte that no other token covers.
    SentencePiece,
    /// Plain text, with `##` in front of a token that continues a word, as in BERT. Any other begins with a space.
    WordPiece,
}

/// SentencePiece's visible space.
pub(super) const SPACE: &str = "▁";

/// What WordPiece puts in front of a token that continues a word.
pub(super) const WORD_GOES_ON: &str = "##";

impl ByteEncoding {
    /// The bytes that a token's text stands for.
    pub(super) fn bytes(self, token: &str) -> Vec<u8> {
        match self {
            // A token with characters outside the alphabet was added as plain text.
            Self::ByteLevel => token.chars().map(symbol_byte).collect::<Option<_>>().unwrap_or_else(|| token.into()),
            Self::SentencePiece => match fallback_byte(token) {
                Some(byte) => vec![byte],
                None => token.replace(SPACE, " ").into_bytes(),
            },
            Self::WordPiece => {
                token.strip_prefix(WORD_GOES_ON).map_or_else(|| format!(" {token}"), String::from).into()
            }
        }
    }

    /// The bytes of an added token, whose text is not encoded. Gemma 3's runs of spaces are still written with `▁`.
    pub(super) fn added_bytes(self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel | Self::WordPiece => token.into(),
            Self::SentencePiece => token.replace(SPACE, " ").into_bytes(),
        }
    }
}

/// The character of GPT-2's alphabet for each byte.
pub(super) fn byte_symbols() -> [char; 256] {
    let mut symbols = ['\0'; 256];
    for symbol in '\0'..='\u{143}' {
        if let Some(byte) = symbol_byte(symbol) {
            symbols[usize::from(byte)] = symbol;
        }
    }
    symbols
}

/// The byte that a character of GPT-2's alphabet stands for. Printable Latin-1 stands for itself, and the other 68
/// bytes follow from U+0100 in ascending order.
fn symbol_byte(symbol: char) -> Option<u8> {
    let byte = match u32::from(symbol) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    u8::try_from(byte).ok()
}

/// The byte of a token such as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
