//! Tells a hub id from a path.

use std::fmt;

/// `owner/repo[:quant]`.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct HubId<'a> {
    pub(super) owner: &'a str,
    pub(super) repo: &'a str,
    pub(super) quant: Option<&'a str>,
}

impl<'a> HubId<'a> {
    /// `None` for whatever can only be meant as a path.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let (name, quant) = text.split_once(':').map_or((text, None), |(name, quant)| (name, Some(quant)));
        let (owner, repo) = name.split_once('/')?;
        let is_file = [".gguf", ".safetensors", ".bin", ".json"].iter().any(|end| repo.to_lowercase().ends_with(end));
        let is_id = [owner, repo].into_iter().chain(quant).all(is_name) && (quant.is_some() || !is_file);
        is_id.then_some(Self { owner, repo, quant })
    }
}

impl fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.repo)?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_have_an_owner_a_repository_and_perhaps_a_quantisation() {
        assert_eq!(HubId::parse("Qwen/Qwen3.5-4B"), Some(HubId { owner: "Qwen", repo: "Qwen3.5-4B", quant: None }));
        assert_eq!(HubId::parse("a/b-gguf:PQ2_0"), Some(HubId { owner: "a", repo: "b-gguf", quant: Some("PQ2_0") }));
    }

    #[test]
    fn paths_are_not_ids() {
        for path in
            ["model", "models/a.GGUF", "./a", "../a", "/a", "~/a", "a/b/c", "a/b/", "a/b:", "C:/a", "my models/a"]
        {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
    }
}
