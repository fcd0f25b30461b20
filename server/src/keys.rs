//! API keys, which are kept only as digests.

use std::fmt;

use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::Error;

/// The keys of which a request must have one.
#[derive(Default)]
pub struct Keys(Vec<[u8; 32]>);

impl Keys {
    /// Adds one, without the white space around it.
    pub fn add(&mut self, key: &str) -> Result<(), Error> {
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::BadKey);
        }
        self.0.push(Sha256::digest(key).into());
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its time tells nothing about any key.
    pub(crate) fn contains(&self, offered: &str) -> bool {
        let digest: [u8; 32] = Sha256::digest(offered.trim()).into();
        self.0.iter().fold(Choice::from(0), |found, key| found | key.ct_eq(&digest)).into()
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} keys", self.0.len())
    }
}
