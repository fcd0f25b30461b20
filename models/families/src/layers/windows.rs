//! Reads which layers have sliding-window attention.

use tensorweld_extend::{BuildResult, Key, Source, bail, ensure};

pub(crate) const SLIDING_WINDOW: Key<'static> = ("attention.sliding_window", &["sliding_window"]);

/// Each layer's sliding window, or `None` for full attention.
pub(crate) type Windows = Vec<Option<usize>>;

/// The window that `key` gives, unless that is absent or zero.
pub(crate) fn read_window(source: &Source<'_>, key: Key<'_>) -> BuildResult<Option<usize>> {
    if source.get(key)? == Some(0usize) { Ok(None) } else { source.size_if_present(key) }
}

/// A folder's `sliding_window`, if `use_sliding_window` or else `by_default` turns it on.
pub(crate) fn read_switched_window(source: &Source<'_>, by_default: bool) -> BuildResult<Option<usize>> {
    let is_on = source.get(("", &["use_sliding_window"]))?.unwrap_or(by_default);
    if is_on { source.size_if_present(("", &["sliding_window"])) } else { Ok(None) }
}

/// `window` in the layers that `layer_types` names or, without that setting, in those that `is_sliding` selects.
pub(crate) fn by_layer_types(
    source: &Source<'_>,
    window: Option<usize>,
    is_sliding: impl Fn(usize) -> bool,
) -> BuildResult<Windows> {
    let is_sliding = read_is_sliding(source, |layer| window.is_some() && is_sliding(layer))?;
    let has_window = window.is_some() || !is_sliding.contains(&true);
    ensure!(has_window, "layer_types has sliding_attention, but no sliding_window is in use");
    // A window that no sequence can outgrow needs no ring buffer.
    let context_length = source.context_length()?;
    let window = window.filter(|&tokens| tokens < context_length);
    Ok(is_sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect())
}

/// Whether `layer_types` makes each layer `sliding_attention`. Without that setting, `default` decides.
pub(crate) fn read_is_sliding(source: &Source<'_>, default: impl Fn(usize) -> bool) -> BuildResult<Vec<bool>> {
    let layers = source.layers()?;
    let Some(layer_types) = source.get::<Vec<&str>>(("", &["layer_types"]))? else {
        return Ok((0..layers).map(default).collect());
    };
    ensure!(layer_types.len() >= layers, "layer_types covers {} of the {layers} layers", layer_types.len());
    let is_sliding = |layer_type: &str| match layer_type {
        "full_attention" => Ok(false),
        "sliding_attention" => Ok(true),
        other => bail!("layer_types holds {other:?}; expected full_attention or sliding_attention"),
    };
    layer_types.into_iter().map(is_sliding).collect()
}

/// Whether each layer has a window, from a list of flags or from the period of the global layers, which is
/// `default_period` unless the file gives one.
pub(crate) fn read_pattern(source: &Source<'_>, default_period: usize) -> BuildResult<Vec<bool>> {
    let key: Key<'_> = ("attention.sliding_window_pattern", &["sliding_window_pattern"]);
    let period = match source.get::<usize>(key) {
        Ok(period) => period.unwrap_or(default_period),
        Err(_) => return Ok(source.per_layer(key)?.unwrap_or_default()),
    };
    Ok((1..=source.layers()?).map(|nth| !nth.is_multiple_of(period)).collect())
}
