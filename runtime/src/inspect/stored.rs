//! What stored dumps and profiles have in common.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{Error, Result};

/// The fields that tell what a stored file is.
#[derive(Deserialize)]
pub(super) struct Header {
    version: u32,
    /// Only the dump of a graph has outputs.
    pub outputs: Option<IgnoredAny>,
}

/// Reads the header of a stored `what`, and refuses any version but `known` before its other fields are read.
pub(super) fn read_header(text: &str, what: &str, known: u32) -> Result<Header> {
    match serde_json::from_str::<Header>(text) {
        Ok(header) if header.version == known => Ok(header),
        Ok(Header { version, .. }) => {
            Err(Error::InvalidOption(format!("{what} version {version} is unknown; this build reads {known}")))
        }
        Err(why) => Err(Error::InvalidOption(format!("not a {what}: {why}"))),
    }
}
