//! Metadata values, and their conversion to Rust types.

use std::fmt;

use crate::error::quoted;

/// The value of a metadata key: one item, or a list of items of one kind. Read it with [`crate::Metadata::get`].
#[derive(Clone, Debug)]
pub struct Value {
    pub(crate) items: Items,
    pub(crate) is_list: bool,
}

/// Items of one kind. A file's integer and float widths are not kept, since writers disagree on them.
#[derive(Clone, Debug)]
pub(crate) enum Items {
    Integers(Vec<i128>),
    Floats(Vec<f64>),
    Bools(Vec<bool>),
    Strings(Strings),
}

/// Strings laid end to end, so that a vocabulary takes two allocations and not one per token.
#[derive(Clone, Debug, Default)]
pub(crate) struct Strings {
    pub(crate) joined: String,
    ends: Vec<usize>,
}

/// One number, flag or string.
#[derive(Clone, Copy, Debug)]
pub enum Item<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(&'a str),
}

impl Strings {
    pub(crate) fn push(&mut self, text: &str) {
        self.joined.push_str(text);
        self.ends.push(self.joined.len());
    }

    fn get(&self, index: usize) -> &str {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.joined[start..self.ends[index]]
    }
}

impl<'a> FromIterator<&'a str> for Strings {
    fn from_iter<I: IntoIterator<Item = &'a str>>(strings: I) -> Self {
        let mut all = Self::default();
        for text in strings {
            all.push(text);
        }
        all
    }
}

impl Value {
    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = Item<'_>> {
        let count = match &self.items {
            Items::Integers(items) => items.len(),
            Items::Floats(items) => items.len(),
            Items::Bools(items) => items.len(),
            Items::Strings(strings) => strings.ends.len(),
        };
        (0..count).map(|index| match &self.items {
            Items::Integers(items) => Item::Integer(items[index]),
            Items::Floats(items) => Item::Float(items[index]),
            Items::Bools(items) => Item::Bool(items[index]),
            Items::Strings(strings) => Item::Text(strings.get(index)),
        })
    }

    fn single(&self) -> Option<Item<'_>> {
        self.iter().next().filter(|_| !self.is_list)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.single() {
            Some(item) => item.fmt(f),
            None => write!(f, "a list of length {}", self.iter().len()),
        }
    }
}

impl fmt::Display for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => write!(f, "{number}"),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Text(text) => f.write_str(&quoted(text)),
        }
    }
}

/// A type that a metadata key can be read as: `usize`, `u32`, `i64`, `f32`, `f64`, `bool`, `&str`, or a `Vec` of one.
///
/// An integer of any width converts when it is in range, and also converts to a float. Nothing else converts.
pub trait FromValue<'a>: Sized {
    /// What the type accepts, in the words of an error message.
    fn expected() -> String;

    /// The converted value, or a description of what was found in its place.
    fn from_value(value: &'a Value) -> Result<Self, String>;
}

/// The types of [`FromValue`] that are not lists.
pub trait FromItem<'a>: Sized {
    const EXPECTED: &'static str;

    fn from_item(item: Item<'a>) -> Option<Self>;
}

impl<'a, T: FromItem<'a>> FromValue<'a> for T {
    fn expected() -> String {
        T::EXPECTED.to_owned()
    }

    fn from_value(value: &'a Value) -> Result<Self, String> {
        value.single().and_then(T::from_item).ok_or_else(|| value.to_string())
    }
}

impl<'a, T: FromItem<'a>> FromValue<'a> for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::EXPECTED)
    }

    fn from_value(value: &'a Value) -> Result<Self, String> {
        if !value.is_list {
            return Err(value.to_string());
        }
        let convert = |(index, item)| T::from_item(item).ok_or_else(|| format!("a list with {item} at index {index}"));
        value.iter().enumerate().map(convert).collect()
    }
}

/// Implements [`FromItem`] for a type, from its description and the items that convert to it.
macro_rules! from_item {
    ($type:ty, $expected:literal, $($item:pat => $converted:expr),+) => {
        impl<'a> FromItem<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_item(item: Item<'a>) -> Option<Self> {
                match item {
                    $($item => $converted,)+
                    _ => None,
                }
            }
        }
    };
}

from_item!(usize, "a non-negative integer", Item::Integer(n) => n.try_into().ok());
from_item!(u32, "an integer from 0 to 4294967295", Item::Integer(n) => n.try_into().ok());
from_item!(i64, "a signed 64-bit integer", Item::Integer(n) => n.try_into().ok());
from_item!(f64, "a number", Item::Float(x) => Some(x), Item::Integer(n) => Some(n as f64));
from_item!(f32, "a 32-bit float", Item::Float(x) => narrowed(x), Item::Integer(n) => Some(n as f32));
from_item!(bool, "true or false", Item::Bool(flag) => Some(flag));
from_item!(&'a str, "a string", Item::Text(text) => Some(text));

/// Rounds to single precision, unless that would turn a finite number into an infinity.
fn narrowed(number: f64) -> Option<f32> {
    Some(number as f32).filter(|narrow| narrow.is_finite() == number.is_finite())
}
