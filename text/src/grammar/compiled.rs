//! A compiled grammar, with the schemas and the tools that its actions refer to.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::Program;
use crate::schema::{NodeId, Schemas};

/// A tool that a reply may call.
pub(crate) struct CallableTool {
    pub name: String,
    /// The schema of the tool's arguments.
    pub arguments: NodeId,
    pub is_strict: bool,
}

/// The compiled grammar of one reply, which all of its threads share.
pub(crate) struct CompiledGrammar {
    pub(super) program: Program,
    pub(super) schemas: Schemas,
    /// The tools that may be called, sorted by name.
    pub(super) tools: Vec<CallableTool>,
    /// The schema of any object, if the reply may call tools that were not declared.
    pub(super) unchecked_arguments: Option<NodeId>,
    /// Characters that divide Unicode into runs which the grammar and the schemas treat alike. Every such run has a
    /// character in this set, or directly follows one.
    boundaries: BTreeSet<char>,
}

impl CompiledGrammar {
    pub fn new(
        program: Program,
        mut schemas: Schemas,
        mut tools: Vec<CallableTool>,
        any_object: Option<NodeId>,
    ) -> Self {
        tools.sort_by(|first, second| first.name.cmp(&second.name));
        let mut boundaries = std::mem::take(&mut schemas.boundaries);
        boundaries.extend(('\0'..='\u{80}').chain(program.boundaries()));
        boundaries.extend(tools.iter().flat_map(|tool| tool.name.chars()));
        Self { program, schemas, tools, unchecked_arguments: any_object, boundaries }
    }

    /// Whether arguments that come in front of this tool's name must match its schema.
    pub(super) fn checks_early_arguments(&self, tool: &CallableTool) -> bool {
        tool.is_strict || self.unchecked_arguments.is_none()
    }

    /// A few characters among these code points, with at least one of each kind that the grammar can tell apart.
    pub(super) fn samples(&self, codes: RangeInclusive<u32>) -> impl Iterator<Item = char> {
        let first = char::from_u32(*codes.start()).filter(|_| !codes.is_empty());
        let later = first.into_iter().flat_map(|first| self.boundaries.range(first..).copied());
        first.into_iter().chain(later.take_while(move |&boundary| u32::from(boundary) <= *codes.end()))
    }
}
