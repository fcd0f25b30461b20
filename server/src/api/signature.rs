//! The signature of a thinking block. Clients keep thinking only if it is signed, and send the signature back.
//!
//! It proves nothing, and any is accepted. When a client asks for thinking to be omitted, it carries that thinking, so
//! that the model sees it again in the next turn.

use base64::prelude::{BASE64_STANDARD, Engine};

const PREFIX: &str = "tensorweld";

/// Makes a signature that carries `omitted`, the thinking that the block does not show, which may be empty.
pub fn sign(omitted: &str) -> String {
    BASE64_STANDARD.encode([PREFIX, omitted].concat())
}

/// The thinking that one of our signatures carries, if any.
pub fn omitted_thinking(signature: &str) -> Option<String> {
    let text = String::from_utf8(BASE64_STANDARD.decode(signature).ok()?).ok()?;
    text.strip_prefix(PREFIX).filter(|thinking| !thinking.is_empty()).map(String::from)
}
