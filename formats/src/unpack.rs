//! Each quantised format's one lossless unpack, from which every backend repacks its weights.
//!
//! A format is described once, as data: a [`BlockLayout`] says where the bits of its codes, scales, minima and signs
//! lie in a block, and what they mean. Backends refer to those fields by name, and read them in one of three ways:
//!
//! - [`Format::unpack`](crate::Format::unpack) gives all the fields of 128 weights of one row.
//! - [`Field::read`] and its relatives read single elements, and inline into the caller's loop.
//! - [`Field::bit_positions`] lets a backend plan a permutation of bits once, and apply it to many rows at a time.
//!
//! [`Format::decode`](crate::Format::decode) shares no code with this module, so each is a check on the other.

mod field;
mod layout;
mod table;
mod unpacked;

pub use field::Field;
pub use layout::{BlockLayout, Levels, ScaleCoding};
pub use unpacked::Unpacked;
