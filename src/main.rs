//! The `tensorweld` command.

use std::env;

/// With no desktop, the Vulkan layer by which Mesa puts the display's GPU first prints lines that begin with `error:`.
#[allow(unsafe_code)]
fn main() -> std::process::ExitCode {
    if cfg!(target_os = "linux") && env::var_os("XDG_RUNTIME_DIR").is_none_or(|folder| folder.is_empty()) {
        // SAFETY: This runs first, so there is no other thread.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
    tensorweld::cli::main(tensorweld::Registry::default())
}
