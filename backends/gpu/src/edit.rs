//! Checked edits of the source that cubecl prints.
//!
//! An edit that missed in silence could leave a race that shows only on hardware, so every edit goes through this
//! module, and a miss is an error.

use tensorweld_graph::{Error, Result};

/// The error for source that is not as an edit expects it.
pub(crate) fn unexpected_source(what: &str) -> Error {
    Error(format!("cubecl printed a kernel with {what}; this is a bug, so please report it, and use --device cpu"))
}

/// Replaces `from`, which must occur exactly once. A match that is only the start of a longer name does not count, so
/// `buffer_1` is not found in `buffer_10`.
pub(crate) fn replace_only(text: &str, from: &str, to: &str) -> Result<String> {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let is_whole = |&start: &usize| !(from.ends_with(is_in_name) && text[start + from.len()..].starts_with(is_in_name));
    let starts: Vec<usize> = text.match_indices(from).map(|(start, _)| start).filter(is_whole).collect();
    match starts[..] {
        [start] => Ok([&text[..start], to, &text[start + from.len()..]].concat()),
        _ => Err(unexpected_source(&format!("{} matches of {from:?} where one was expected", starts.len()))),
    }
}

/// Replaces the first `from`, which must occur.
pub(crate) fn replace_first(text: &str, from: &str, to: &str) -> Result<String> {
    let (before, after) = text.split_once(from).ok_or_else(|| unexpected_source(&format!("no {from:?}")))?;
    Ok([before, to, after].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_takes_exactly_one_whole_match() {
        assert_eq!(replace_only("buffer_10, buffer_1)", "buffer_1", "x").unwrap(), "buffer_10, x)");
        for text in ["", "buffer_10", "buffer_1, buffer_1"] {
            assert!(replace_only(text, "buffer_1", "x").is_err(), "{text:?}");
        }
    }
}
