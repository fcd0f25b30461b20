//! All that the commands read and write: results on stdout, everything else on stderr.
//!
//! Replies, names and error messages hold text from downloaded files, so none of it reaches a terminal unescaped.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use console::{Style, style};

const STDIN_NOTE_DELAY: Duration = Duration::from_secs(3);

/// The reader of stdout has gone.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stdout was closed")
    }
}

impl std::error::Error for Closed {}

/// Writes a result that ends with exactly one newline.
pub fn print_line(result: impl Display) -> Result<()> {
    print(&format!("{}\n", result.to_string().trim_end_matches('\n')), &Style::new())
}

/// Writes part of a result at once. A pipe or a file gets the text exactly as it is.
pub fn print(text: &str, style: &Style) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = if stdout.is_terminal() {
        write!(stdout, "{}", style.apply_to(escape_controls(text)))
    } else {
        stdout.write_all(text.as_bytes())
    };
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => result.context("cannot write to stdout"),
    }
}

/// Tells the user something that is not a result.
pub fn note(text: impl Display) {
    log(style(escape_controls(&text.to_string())).dim().for_stderr());
}

/// Tells the user what failed.
pub fn report(error: &anyhow::Error) {
    log(format_args!("{} {}", style("error:").red().bold().for_stderr(), escape_controls(&format!("{error:#}"))));
}

fn log(line: impl Display) {
    // There is nowhere to report a failure to write to stderr.
    let _ = super::log::Stderr.write_all(format!("{line}\n").as_bytes());
}

/// Reads a text file: UTF-8, or what its byte order mark says, as PowerShell writes UTF-16.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    decode(&bytes, path.display())
}

/// Reads all of stdin as text. If that takes long it says so, since a script may have left the pipe open by mistake.
pub fn read_stdin() -> Result<String> {
    let (reading, ended) = mpsc::channel::<()>();
    // The note is only a courtesy.
    let _ = thread::Builder::new().spawn(move || {
        if ended.recv_timeout(STDIN_NOTE_DELAY) == Err(RecvTimeoutError::Timeout) {
            note("waiting for the end of stdin, which is part of the prompt");
        }
    });
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).context("cannot read stdin")?;
    drop(reading);
    decode(&bytes, "stdin")
}

fn decode(bytes: &[u8], source: impl Display) -> Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, "{source} is not {} text", encoding.name());
    Ok(text.into_owned())
}

pub fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make the folder {}", path.display()))
}

/// Spells control characters as JSON does, so that escaped JSON is still the same JSON. Carriage returns, which could
/// overwrite a line, are dropped.
fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars().filter(|&character| character != '\r') {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_cannot_reach_a_terminal() {
        let hostile = "a\u{1b}]0;title\u{7}\u{9b}2J\u{7f}\r\n\t盆栽";
        assert_eq!(escape_controls(hostile), "a\\u001b]0;title\\u0007\\u009b2J\\u007f\n\t盆栽");
    }
}
