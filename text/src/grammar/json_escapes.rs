//! The characters that JSON's escapes stand for.

use std::ops::RangeInclusive;

/// The character that `letter` stands for after a backslash.
pub(super) fn unescaped(letter: char) -> char {
    match letter {
        'b' => '\u{8}',
        'f' => '\u{c}',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        _ => letter,
    }
}

/// The digits of a `\u` escape so far. More than four are those of a surrogate pair.
#[derive(Clone, Copy, Default)]
pub(super) struct HexEscape {
    value: u32,
    digits: u32,
}

impl HexEscape {
    pub fn push(&mut self, digit: char) {
        self.value = self.value << 4 | digit.to_digit(16).unwrap_or(0);
        self.digits += 1;
    }

    /// The character that a complete escape stands for. Half of a surrogate pair stands for none.
    pub fn character(self) -> Option<char> {
        char::from_u32(if self.digits == 8 { paired(self.value >> 16, self.value & 0xffff) } else { self.value })
    }

    /// The code points whose escapes begin with these digits. Some of the ranges may be empty.
    pub fn possible_codes(self) -> Vec<RangeInclusive<u32>> {
        let missing_bits = 4 * (self.digits.next_multiple_of(4) - self.digits);
        let first = self.value << missing_bits;
        let last = first | ((1 << missing_bits) - 1);
        if self.digits > 4 {
            let high = first >> 16;
            return vec![paired(high, (first & 0xffff).max(0xdc00))..=paired(high, last & 0xffff)];
        }
        let mut codes = vec![first..=last.min(0xd7ff), first.max(0xe000)..=last];
        if first <= 0xdbff && last >= 0xd800 {
            codes.push(paired(first.max(0xd800), 0xdc00)..=paired(last.min(0xdbff), 0xdfff));
        }
        codes
    }
}

/// The code point of a surrogate pair.
fn paired(high: u32, low: u32) -> u32 {
    0x1_0000 + ((high & 0x3ff) << 10 | low & 0x3ff)
}
