//! What a person enters in a conversation: messages, of one line or several, and commands.

use std::io;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

/// It opens and closes a message of several lines.
const QUOTES: &str = "\"\"\"";

#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    Message(String),
    /// A command's name, without its slash, and the text after it.
    Command(String, String),
    /// Ctrl-C, which drops what was being typed.
    Interrupt,
}

/// Where the lines come from.
pub enum Input {
    /// An editor with history. It draws on the terminal itself, so stdout may still go to a file.
    Typed(Box<DefaultEditor>),
    Piped,
}

impl Input {
    pub fn typed() -> Result<Self> {
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
        Ok(Self::Typed(DefaultEditor::with_config(config).context("cannot use the terminal")?.into()))
    }

    pub fn is_typed(&self) -> bool {
        matches!(self, Self::Typed(_))
    }

    /// The next entry, or `None` at the end of the input.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let is_typed = self.is_typed();
        match read_entry(|prompt| self.line(prompt), is_typed) {
            Err(ReadlineError::Eof) => Ok(None),
            Err(ReadlineError::Interrupted) => Ok(Some(Entry::Interrupt)),
            entry => {
                entry.map(Some).context(if is_typed { "cannot read from the terminal" } else { "cannot read stdin" })
            }
        }
    }

    fn line(&mut self, prompt: &str) -> rustyline::Result<String> {
        match self {
            Self::Typed(editor) => editor.readline(prompt),
            Self::Piped => Ok(io::stdin().lines().next().ok_or(ReadlineError::Eof)??),
        }
    }
}

/// Reads one entry from the lines that `read_line` gives after showing a prompt. If they are typed, a backslash at the
/// end of a line continues it.
fn read_entry(
    mut read_line: impl FnMut(&str) -> rustyline::Result<String>,
    is_typed: bool,
) -> rustyline::Result<Entry> {
    let mut text = read_line("> ")?.trim_start_matches('\u{feff}').trim().to_owned();
    let is_quoted = text.starts_with(QUOTES);
    let is_open = |text: &str| match is_quoted {
        true => !text[QUOTES.len()..].contains(QUOTES),
        false => is_typed && text.ends_with('\\'),
    };
    while is_open(&text) {
        let line = match read_line(". ") {
            Err(ReadlineError::Eof) => break,
            line => line?,
        };
        if !is_quoted {
            text.pop();
        }
        text = format!("{text}\n{line}");
    }

    if let Some(quoted) = text.strip_prefix(QUOTES) {
        let inside = quoted.trim_end().strip_suffix(QUOTES).unwrap_or(quoted);
        return Ok(Entry::Message(inside.trim_start_matches('\n').trim_end().to_owned()));
    }
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((&text, ""));
    // A path such as `/etc/hosts` is a message, and so is a switch such as Qwen's `/no_think`.
    let name = word.strip_prefix('/').filter(|name| name.chars().all(|c| c.is_ascii_alphabetic() || c == '?'));
    Ok(name
        .map_or_else(|| Entry::Message(text.clone()), |name| Entry::Command(name.to_owned(), rest.trim().to_owned())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(text: &str, is_typed: bool) -> Entry {
        let mut lines = text.lines();
        read_entry(|_| lines.next().map(String::from).ok_or(ReadlineError::Eof), is_typed).unwrap()
    }

    #[test]
    fn quotes_and_backslashes_join_lines() {
        let message = |text: &str| Entry::Message(text.into());
        assert_eq!(entry("\"\"\"\n  a\n\n/exit\"\"\"\nb", false), message("  a\n\n/exit"));
        assert_eq!(entry("\"\"\"/think\"\"\"", false), message("/think"));
        assert_eq!(entry("\"\"\"a\nb", false), message("a\nb"));
        assert_eq!(entry("a\\\nb\nc", true), message("a\nb"));
        assert_eq!(entry("a\\\nb", false), message("a\\"));
        assert_eq!(entry("/etc/hosts is what?", true), message("/etc/hosts is what?"));
        assert_eq!(entry("/system a\\\nb", true), Entry::Command("system".into(), "a\nb".into()));
    }
}
