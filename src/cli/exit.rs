//! Exit statuses.

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
/// The exit status that shells give a process stopped by Ctrl-C.
pub const INTERRUPTED: u8 = 130;
