//! The `tensorweld` command.

use std::env;

/// With no desktop, the Vulkan layer by which Mesa puts the display's GPU first prints lines that begin with `error:`.
const QUIET_MESA: &str = "NODEVICE_SELECT";
/// macOS otherwise ends GPU work that keeps the window server waiting, which loses the model.
const RELAX_APPLE_WATCHDOG: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";

#[allow(unsafe_code)]
fn main() -> std::process::ExitCode {
    if cfg!(target_os = "linux") && env::var_os("XDG_RUNTIME_DIR").is_none_or(|folder| folder.is_empty()) {
        // SAFETY: This runs first, so there is no other thread.
        unsafe { env::set_var(QUIET_MESA, "1") };
    }
    if cfg!(target_os = "macos") && env::var_os(RELAX_APPLE_WATCHDOG).is_none() {
        // SAFETY: There is still no other thread.
        unsafe { env::set_var(RELAX_APPLE_WATCHDOG, "1") };
    }
    tensorweld::cli::main(tensorweld::Registry::default())
}
