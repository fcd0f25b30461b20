//! Tells a hub id from a path.

use std::fmt;

/// The branch that an id without a revision means.
pub(crate) const MAIN: &str = "main";

/// A model's id on the hub: `owner/repo[@revision][:quant]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct HubId<'a> {
    pub owner: &'a str,
    pub repo: &'a str,
    /// A branch, a tag, a commit, or a name such as `refs/pr/1`.
    pub revision: Option<&'a str>,
    pub quant: Option<&'a str>,
}

impl<'a> HubId<'a> {
    /// Parses an id. It gives `None` for whatever can only be meant as a path. The revision may also follow the
    /// quantisation.
    pub fn parse(text: &'a str) -> Option<Self> {
        let part_after = |mark: char| text.split_once(mark).and_then(|(_, rest)| rest.split([':', '@']).next());
        let revision = part_after('@');
        let quant = part_after(':');
        let (owner, repo) = text.split([':', '@']).next()?.split_once('/')?;
        let mut names =
            [owner, repo].into_iter().chain(quant).chain(revision.into_iter().flat_map(|revision| revision.split('/')));
        let has_each_once = [':', '@'].into_iter().all(|mark| text.matches(mark).count() <= 1);
        let is_file = [".gguf", ".safetensors", ".bin", ".json"].iter().any(|end| text.to_lowercase().ends_with(end));
        let is_id = has_each_once && names.all(is_name) && (quant.is_some() || !is_file);
        is_id.then_some(Self { owner, repo, revision, quant })
    }

    /// The revision that the id means.
    pub fn reference(&self) -> &'a str {
        self.revision.unwrap_or(MAIN)
    }
}

impl fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.repo)?;
        self.revision.map_or(Ok(()), |revision| write!(f, "@{revision}"))?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

/// Whether a revision is a commit's whole hash.
pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_have_an_owner_a_repository_and_perhaps_a_revision_and_a_quantisation() {
        for (text, revision, quant) in [
            ("a/b-3.5", None, None),
            ("a/b-3.5:PQ2_0", None, Some("PQ2_0")),
            ("a/b-3.5@refs/pr/7", Some("refs/pr/7"), None),
            ("a/b-3.5@v1:m.gguf", Some("v1"), Some("m.gguf")),
            ("a/b-3.5:Q8_0@4.0bpw", Some("4.0bpw"), Some("Q8_0")),
        ] {
            assert_eq!(HubId::parse(text), Some(HubId { owner: "a", repo: "b-3.5", revision, quant }));
        }
    }

    #[test]
    fn paths_are_not_ids() {
        let paths = ["model", "models/a.GGUF", "./a", "../a", "/a", "~/a", "a/b/c", "a/b/", "C:/a", "my models/a"];
        for path in paths.into_iter().chain(["a/b:", "a/b@", "a/b@../c", "a/b@c@d", "a/b@2.gguf"]) {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
    }
}
