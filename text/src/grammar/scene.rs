//! What all threads share while they read one character.

use std::cell::Cell;

use super::{Context, Log};

/// The instructions that one character may take, on the model's thread. Only a wildly ambiguous grammar or schema needs more.
pub(super) const MAX_WORK_PER_CHARACTER: usize = 50_000;
/// The longest run of white space between two parts of a value or a call.
const MAX_SPACES: usize = 1024;
/// A steered model may write one character of white space, or a newline and this much indentation.
const MAX_STEERED_INDENT: usize = 32;

/// What is the same for every thread at one point in the text.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// The number of characters that have been read.
    pub count: usize,
    pub last: Option<char>,
    /// The length of the run of white space that ends here.
    spaces: usize,
    /// Whether that run is a newline and indentation.
    is_indent: bool,
}

impl Position {
    /// Whether the run of white space that ends here is short enough.
    pub fn has_room_for_space(self, is_steered: bool) -> bool {
        let is_tidy = self.spaces == 1 || (self.is_indent && self.spaces <= 1 + MAX_STEERED_INDENT);
        if is_steered { is_tidy } else { self.spaces <= MAX_SPACES }
    }

    pub fn after(self, character: char) -> Self {
        let is_space = matches!(character, ' ' | '\t' | '\r' | '\n');
        let is_indent = if self.spaces == 0 { character == '\n' } else { self.is_indent && character != '\n' };
        Self {
            count: self.count + 1,
            last: Some(character),
            spaces: if is_space { self.spaces + 1 } else { 0 },
            is_indent,
        }
    }
}

/// What an action works with.
pub(super) struct Scene<'a> {
    pub context: &'a Context,
    pub position: Position,
    pub is_steered: bool,
    /// `None` while a text is only being tried.
    pub log: Option<&'a mut Log>,
    /// The work on this character so far, in instructions.
    pub work: &'a Cell<usize>,
}

impl Scene<'_> {
    /// Adds to the work on this character. After `false`, that has passed its limit.
    pub fn spend(&self, instructions: usize) -> bool {
        self.work.update(|work| work + instructions);
        self.work.get() <= MAX_WORK_PER_CHARACTER
    }

    /// The same scene, in which nothing is written.
    pub fn trial(&self) -> Scene<'_> {
        Scene { log: None, ..*self }
    }
}
