//! Exit statuses.

/// The exit status that shells give a process stopped by Ctrl-C.
pub const INTERRUPTED: u8 = 130;
