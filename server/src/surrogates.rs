//! Repairs lone UTF-16 surrogates in JSON.
//!
//! JavaScript cuts strings between UTF-16 units, so a client's history may hold half a surrogate pair. JSON can spell
//! that, but it is not a character.

/// Replaces each half of a pair that lacks its other half, in JSON text, with U+FFFD.
pub fn replace_lone(json: &mut [u8]) {
    const ESCAPE_BYTES: usize = br"\ufffd".len();
    let mut at = 0;
    while let Some(skipped) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += skipped;
        at += match escaped_unit(&json[at..]) {
            Some(0xd800..=0xdbff) if matches!(escaped_unit(&json[at + ESCAPE_BYTES..]), Some(0xdc00..=0xdfff)) => {
                2 * ESCAPE_BYTES
            }
            Some(0xd800..=0xdfff) => {
                json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            // The escaped character may be another backslash.
            _ => 2,
        };
    }
}

/// The UTF-16 unit of the escape that `json` begins with.
fn escaped_unit(json: &[u8]) -> Option<u32> {
    let digits = json.strip_prefix(br"\u")?.get(..4)?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit * 16 + char::from(digit).to_digit(16)?))
}
