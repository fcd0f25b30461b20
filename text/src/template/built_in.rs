//! Chat templates for the families that are published without one.

/// The source of our template for the GGUF architecture or the `model_type` of this name, if there is one.
pub(super) fn source(architecture: &str) -> Option<String> {
    let is_v4 = match architecture {
        "deepseek4" | "deepseek_v4" => true,
        "deepseek32" | "deepseek_v32" => false,
        _ => return None,
    };
    Some(format!("{{% set is_v4 = {is_v4} %}}{}", include_str!("deepseek.jinja")))
}
