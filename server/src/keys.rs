//! API keys, which are kept only as digests, and the callers that they tell apart.

use std::fmt;

use axum::http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::Error;

/// The keys of which a request must have one.
#[derive(Default)]
pub struct Keys(Vec<[u8; 32]>);

/// The key that a request came with. What one caller leaves in the server is hidden from all others.
///
/// The guard puts it among the extensions of every request that needs a key. Without keys, all are the same caller.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Caller(Option<[u8; 32]>);

impl Caller {
    /// The cache salt of a request that gives `salt`. No salt that another caller gives leads to the same one.
    pub fn cache_salt(self, salt: &str) -> String {
        self.0.iter().flatten().map(|byte| format!("{byte:02x}")).chain([salt.to_owned()]).collect()
    }
}

impl Keys {
    /// Adds a key, without the white space around it.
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

    /// Who sent these headers, or `None` if they lack a key that is needed.
    pub(crate) fn identify(&self, headers: &HeaderMap) -> Option<Caller> {
        if self.is_empty() {
            return Some(Caller::default());
        }
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        bearer.into_iter().chain(text("x-api-key")).find_map(|key| self.find(key))
    }

    /// Looks up an offered key in constant time, so that timing tells nothing about any key.
    fn find(&self, offered: &str) -> Option<Caller> {
        let digest: [u8; 32] = Sha256::digest(offered.trim()).into();
        let is_known = self.0.iter().fold(Choice::from(0), |found, key| found | key.ct_eq(&digest));
        bool::from(is_known).then_some(Caller(Some(digest)))
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} keys", self.0.len())
    }
}
