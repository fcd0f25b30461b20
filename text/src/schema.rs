//! JSON Schemas for guided decoding, compiled so that a value can be checked while it is being generated.
//!
//! A *node* is a set of values, and is the union of its *branches*. A branch has one JSON type and no choice left in
//! it, so a [`Cursor`] can tell after every character whether the value can still become valid. The cursor sees keys
//! and strings after their escapes are decoded, and takes members in any order. So one compiled schema serves JSON and
//! every tool-call format.

mod automaton;
mod branch;
mod budget;
mod compile;
mod compiled;
mod count;
mod cursor;
mod document;
mod formats;
mod keywords;
mod numbers;
mod pattern;
mod refusal;
mod shape;
mod strictness;
mod strings;

pub(crate) use automaton::character_sets;
pub(crate) use branch::{Kind, Kinds, MAX_DEPTH, NodeId};
pub(crate) use compiled::Schemas;
pub(crate) use cursor::{Cursor, JsonEvent};
pub(crate) use pattern::parse_regex;
use refusal::Refusal;
pub(crate) use strictness::Strictness;
pub(crate) use strings::with_prefix;
