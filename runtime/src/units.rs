//! Quantities as people read them.

/// A number of bytes, such as `7.16 GB`.
pub(crate) fn bytes(quantity: u64) -> String {
    scaled(quantity, [" B", " kB", " MB", " GB", " TB"])
}

/// A number of bytes for a flag, such as `7200MB`: no less than the quantity, and within 1% of it.
pub(crate) fn size_flag(quantity: u64) -> String {
    let power = (quantity.max(1).ilog10().saturating_sub(2) / 3).min(3);
    format!("{}{}", quantity.div_ceil(1000u64.pow(power)), ["B", "kB", "MB", "GB"][power as usize])
}

/// A large count, such as `26.9 billion`.
pub(crate) fn count(quantity: u64) -> String {
    scaled(quantity, ["", " thousand", " million", " billion", " trillion"])
}

/// Three significant digits of a quantity, with the unit for its power of 1,000.
fn scaled(quantity: u64, units: [&str; 5]) -> String {
    let power = (quantity.max(1).ilog10() as usize / 3).min(units.len() - 1);
    let value = quantity as f64 / 1000f64.powi(power as i32);
    let decimals = if power == 0 { 0 } else { 2usize.saturating_sub(value.log10() as usize) };
    format!("{value:.decimals$}{}", units[power])
}
