//! The variables that GPU drivers should find when they start.

use std::env;

/// With no desktop, the Vulkan layer by which Mesa puts the display's GPU first prints lines that begin with `error:`.
const QUIET_MESA: &str = "NODEVICE_SELECT";
/// macOS otherwise ends GPU work that keeps the window server waiting, which loses the model.
const RELAX_APPLE_WATCHDOG: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";

/// The names and values of the environment variables to set before [`main`](super::main), while there is only one thread.
pub fn missing_environment() -> Vec<(&'static str, &'static str)> {
    let mut missing = Vec::new();
    if cfg!(target_os = "linux") && env::var_os("XDG_RUNTIME_DIR").is_none_or(|folder| folder.is_empty()) {
        missing.push((QUIET_MESA, "1"));
    }
    if cfg!(target_os = "macos") && env::var_os(RELAX_APPLE_WATCHDOG).is_none() {
        missing.push((RELAX_APPLE_WATCHDOG, "1"));
    }
    missing
}
