//! Checks SentencePiece's precompiled normalisation map, which `tokenizers` follows without looking at its bounds.

use crate::{Error, Result};

/// A node's children lie in one block of this many units, at their bytes.
const BLOCK_UNITS: usize = 256;
/// The bit of a unit that holds a value, and is no node.
const IS_VALUE: u32 = 1 << 31;
/// The bit of a node at which a key ends.
const HAS_VALUE: u32 = 1 << 8;

/// Refuses a map that could make `tokenizers` panic.
///
/// A map is the length in bytes of a double-array trie, its 32-bit units, and the text that its values point into.
pub(super) fn check(map: &[u8]) -> Result<()> {
    let parts =
        map.split_first_chunk().and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
    let is_sound = parts.is_some_and(|(trie, text)| str::from_utf8(text).is_ok_and(|text| is_sound(trie, text)));
    if is_sound { Ok(()) } else { Err(Error::tokenizer("its precompiled_charsmap is damaged")) }
}

fn is_sound(trie: &[u8], text: &str) -> bool {
    let units = Vec::from_iter(trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)));
    let is_sound_node = |(index, &unit): (usize, &u32)| {
        let offset = (unit as usize >> 10) << ((unit & 1 << 9) >> 6);
        let points_at_text = |value: &u32| text.is_char_boundary((value & !IS_VALUE) as usize);
        units.get(index ^ offset).is_some_and(|child| unit & HAS_VALUE == 0 || points_at_text(child))
    };
    let mut nodes = units.iter().enumerate().filter(|&(index, unit)| index == 0 || unit & IS_VALUE == 0);
    !trie.is_empty() && trie.len().is_multiple_of(4 * BLOCK_UNITS) && nodes.all(is_sound_node)
}
