//! The other ways in which people name a model of the hub: by its URL, or by a short name once it is cached.

use crate::id::{HubId, MAIN};
use crate::outcome::Outcome;
use crate::{cache, environment};

const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// The id that a text stands for. A text that is neither a URL nor a cached model's short name is returned as it is.
pub(crate) fn expand(text: &str) -> Outcome<String> {
    if let Some(path) = url_path(text) {
        let id = id_of_url_path(path).filter(|id| HubId::parse(id).is_some());
        id.ok_or_else(|| format!("{text} is not the address of a model, or of one of its GGUF files"))
    } else if text.starts_with("http://") || text.starts_with("https://") {
        Err(format!("{text} is not on the Hugging Face hub; download the model, and give its path"))
    } else if text.contains(['/', '\\']) {
        Ok(text.to_owned())
    } else {
        let ids = Vec::from_iter(cache::list().into_iter().map(|model| model.id));
        Ok(id_of_short_name(text, &ids)?.unwrap_or_else(|| text.to_owned()))
    }
}

/// What follows the host, in a URL of the hub or of its mirror.
fn url_path(text: &str) -> Option<&str> {
    let bare = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
    let on_mirror = text.strip_prefix(&environment::endpoint()).and_then(|rest| rest.strip_prefix('/'));
    on_mirror.or(text.strip_prefix("hf://")).or_else(|| HOSTS.iter().find_map(|host| bare.strip_prefix(host)))
}

fn id_of_url_path(path: &str) -> Option<String> {
    let parts = Vec::from_iter(path.split(['?', '#']).next()?.trim_end_matches('/').split('/'));
    let (owner, repo, revision, file) = match parts[..] {
        [owner, repo] => (owner, repo, MAIN, None),
        [owner, repo, "tree", revision] => (owner, repo, revision, None),
        [owner, repo, "blob" | "resolve", revision, .., file] if file.ends_with(".gguf") => {
            (owner, repo, revision, Some(file))
        }
        _ => return None,
    };
    let revision = revision.replace("%2F", "/");
    Some(
        HubId { owner, repo, revision: Some(&*revision).filter(|&revision| revision != MAIN), quant: file }.to_string(),
    )
}

/// Looks among the cached `ids` for a repository's name, with or without `-GGUF` and perhaps with `:quant`, or for a
/// GGUF file's name. Case does not matter.
fn id_of_short_name(text: &str, ids: &[String]) -> Outcome<Option<String>> {
    let (name, quant) = text.split_once(':').map_or((text, None), |(name, quant)| (name, Some(quant)));
    let is_named = |full: &str, ending: &str| {
        [name, &format!("{name}{ending}")].iter().any(|name| name.eq_ignore_ascii_case(full))
    };
    let is_match = |id: &HubId| is_named(id.repo, "-gguf") || id.quant.is_some_and(|file| is_named(file, ".gguf"));
    let mut matches = Vec::from_iter(ids.iter().filter_map(|id| HubId::parse(id)).filter(is_match));
    if matches.iter().any(|id| id.revision.is_none()) {
        matches.retain(|id| id.revision.is_none());
    }
    let Some(&first) = matches.first() else { return Ok(None) };
    let is_one_repository = matches.iter().all(|id| HubId { quant: first.quant, ..*id } == first);
    if matches.len() == 1 || (is_one_repository && quant.is_some()) {
        return Ok(Some(HubId { quant: quant.or(first.quant), ..first }.to_string()));
    }
    Err(format!("{text} could mean any of {}", Vec::from_iter(matches.iter().map(HubId::to_string)).join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_of_a_page_or_a_file_gives_its_id() {
        for (url, id) in [
            ("https://huggingface.co/a/b/", "a/b"),
            ("hf.co/a/b:Q8_0", "a/b:Q8_0"),
            ("hf://a/b", "a/b"),
            ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", "a/b@refs/pr/1"),
            ("https://huggingface.co/a/b/resolve/main/small/m.gguf?download=true", "a/b:m.gguf"),
            ("huggingface.co/a/b/blob/v2/m.gguf", "a/b@v2:m.gguf"),
        ] {
            assert_eq!(expand(url).as_deref(), Ok(id));
        }
        for url in ["https://huggingface.co/a", "https://hf.co/datasets/a/b", "hf://../b", "https://a.test/m.gguf"] {
            assert!(expand(url).is_err(), "{url}");
        }
    }

    #[test]
    fn a_short_name_must_mean_one_model() {
        let ids = ["a/Big-GGUF:big-F16.gguf", "a/Big-GGUF:big-Q8_0.gguf", "a/small", "a/small@v1", "a/twin", "b/twin"];
        let find = |name| id_of_short_name(name, &ids.map(String::from));
        assert_eq!(find("SMALL"), Ok(Some("a/small".into())));
        assert_eq!(find("big:Q8_0"), Ok(Some("a/Big-GGUF:Q8_0".into())));
        assert_eq!(find("big-f16"), Ok(Some(ids[0].into())));
        assert_eq!(find("sma"), Ok(None));
        assert_eq!(find("twin"), Err("twin could mean any of a/twin, b/twin".into()));
        assert!(find("big").is_err());
    }
}
