//! The `tensorweld` command.

#[allow(unsafe_code)]
fn main() -> std::process::ExitCode {
    for (name, value) in tensorweld::cli::missing_environment() {
        // SAFETY: This runs first, so there is no other thread.
        unsafe { std::env::set_var(name, value) };
    }
    tensorweld::cli::main(tensorweld::Registry::default())
}
