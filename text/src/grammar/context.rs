//! A compiled grammar, with the schemas and the tools that its actions refer to.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::Program;
use crate::schema::{NodeId, Schemas};

/// A tool that a reply may call.
pub(crate) struct Offer {
    pub name: String,
    pub arguments: NodeId,
    pub is_strict: bool,
}

/// All that the threads of one reply share.
pub(crate) struct Context {
    pub(super) program: Program,
    pub(super) schemas: Schemas,
    /// Sorted by name.
    pub(super) tools: Vec<Offer>,
    /// Where the reply may make up a name, the node of any object.
    pub(super) unchecked_arguments: Option<NodeId>,
    /// Of every run of characters that are treated alike, at least one is here or follows one that is.
    boundaries: BTreeSet<char>,
}

impl Context {
    pub fn new(program: Program, mut schemas: Schemas, mut tools: Vec<Offer>, any_object: Option<NodeId>) -> Self {
        tools.sort_by(|first, second| first.name.cmp(&second.name));
        let mut boundaries = std::mem::take(&mut schemas.boundaries);
        boundaries.extend(('\0'..='\u{80}').chain(program.boundaries()));
        boundaries.extend(tools.iter().flat_map(|tool| tool.name.chars()));
        Self { program, schemas, tools, unchecked_arguments: any_object, boundaries }
    }

    /// Whether arguments that come in front of this tool's name must meet its schema.
    pub(super) fn checks_early_arguments(&self, tool: &Offer) -> bool {
        tool.is_strict || self.unchecked_arguments.is_none()
    }

    /// Characters that stand for all those among some code points.
    pub(super) fn samples(&self, codes: RangeInclusive<u32>) -> impl Iterator<Item = char> {
        let first = char::from_u32(*codes.start()).filter(|_| !codes.is_empty());
        let later = first.into_iter().flat_map(|first| self.boundaries.range(first..).copied());
        first.into_iter().chain(later.take_while(move |&boundary| u32::from(boundary) <= *codes.end()))
    }
}
