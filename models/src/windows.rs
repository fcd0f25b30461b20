//! Which layers of a Llama or a Qwen3 attend only to the latest tokens.

use tensorweld_graph::{Error, Extent, ensure};

use crate::{Result, Source};

/// What each layer's cache holds. GGUF files of these families have no windows.
///
/// `is_on` is whether a `sliding_window` counts without `use_sliding_window`.
pub(crate) fn extents(source: &Source<'_>, layers: usize, is_on: bool) -> Result<Vec<Extent>> {
    let key = ("", &["sliding_window"][..]);
    let is_on = source.get(("", &["use_sliding_window"]))?.unwrap_or(is_on);
    let window = if is_on && source.get::<usize>(key)?.is_some() { Some(source.size(key)?) } else { None };
    // A window that no sequence can outgrow needs no ring.
    let context = source.context_length()?;
    let windowed = window.map(|tokens| if tokens < context { Extent::Window(tokens) } else { Extent::Whole });

    let Some(kinds) = source.get::<Vec<&str>>(("", &["layer_types"]))? else {
        source.require_if_present(("", &["attention_chunk_size"]), context)?;
        let first = source.get(("", &["max_window_layers"]))?.unwrap_or(0);
        return Ok((0..layers).map(|layer| windowed.filter(|_| layer >= first).unwrap_or(Extent::Whole)).collect());
    };
    ensure!(kinds.len() >= layers, "layer_types covers {} of the {layers} layers", kinds.len());
    let extent = |kind: &str| match (kind, windowed) {
        ("full_attention", _) => Ok(Extent::Whole),
        ("sliding_attention", Some(extent)) => Ok(extent),
        ("sliding_attention", None) => {
            Err(Error("layer_types has sliding_attention, but no sliding_window is in use".into()))
        }
        _ => Err(Error(format!("layer_types holds {kind:?}; expected full_attention or sliding_attention"))),
    };
    Ok(kinds.into_iter().map(extent).collect::<std::result::Result<_, _>>()?)
}
