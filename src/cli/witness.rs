//! Says which rank was killed. MPI's launcher ends all other ranks at once, and gives only a process id.

use std::io::Write;
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, Result};

/// It prints its argument if its input ends with no line. The launcher learns of a death from files that the shell has
/// inherited, so it waits for the shell.
const SCRIPT: &str = r#"read -r line || echo "$0" >&2"#;

/// A shell that outlives this process, and reports its end unless it has been dismissed.
pub struct Witness(Option<ChildStdin>);

impl Witness {
    pub fn start(rank: usize) -> Result<Self> {
        if !cfg!(unix) {
            return Ok(Self(None));
        }
        let report = format!("error: rank {rank} has ended abruptly; it was killed, ran out of memory or crashed");
        let shell = Command::new("sh").args(["-c", SCRIPT, &report]).stdin(Stdio::piped()).spawn();
        Ok(Self(shell.context("cannot start sh")?.stdin))
    }

    pub fn dismiss(&self) {
        if let Some(mut input) = self.0.as_ref() {
            // A signal may have ended the shell.
            _ = input.write_all(b"\n");
        }
    }
}
