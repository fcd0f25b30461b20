//! Reads a request's JSON, so that every complaint names its field. `null` is the same as absent.

use std::fmt::Display;

use serde_json::{Map, Value};
use tensorweld_runtime::Chat;

use crate::refusal::{Refusal, Result};

/// The most entries in a list of messages, parts, tools or the like.
const MAX_ITEMS: usize = Chat::MAX_MESSAGES;

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    /// Such as `messages[2].content`.
    path: String,
}

impl<'a> Field<'a> {
    pub fn named(value: &'a Value, path: &str) -> Self {
        Self { value, path: path.to_owned() }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn get(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path }
    }

    /// This field or, if it is absent, another name for it.
    pub fn or(self, other: Self) -> Self {
        if self.is_absent() && !other.is_absent() { other } else { self }
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn invalid(&self, why: impl Display) -> Refusal {
        Refusal::invalid(format!("{}: {why}", self.path)).with_param(&self.path)
    }

    /// For a known field that cannot be honoured. False and empty ask for nothing.
    pub fn refuse(&self, why: &str) -> Result<()> {
        let is_empty = match self.value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(members) => members.is_empty(),
            _ => false,
        };
        if is_empty { Ok(()) } else { Err(self.invalid(why)) }
    }

    /// For a known field of which only these values can be honoured.
    pub fn refuse_unless<T>(&self, honoured: &[T], why: &str) -> Result<()>
    where
        Value: PartialEq<T>,
    {
        if self.is_absent() || honoured.iter().any(|value| self.value == value) {
            Ok(())
        } else {
            Err(self.invalid(why))
        }
    }

    pub fn required(self) -> Result<Self> {
        if self.is_absent() { Err(self.invalid("this field is required")) } else { Ok(self) }
    }

    fn read<T>(&self, expected: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let converted = || convert(self.value).ok_or_else(|| self.invalid(format!("expected {expected}")));
        (!self.is_absent()).then(converted).transpose()
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.invalid("this field is required"))
    }

    pub fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub fn is_set(&self) -> Result<bool> {
        Ok(self.flag()?.unwrap_or(false))
    }

    pub fn number(&self) -> Result<Option<f32>> {
        self.read("a number", |value| value.as_f64().map(|number| number as f32))
    }

    /// Some clients write every number with a fraction.
    pub fn integer(&self) -> Result<Option<i128>> {
        let whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        self.read("an integer", |value| value.as_number()?.as_i128().or_else(|| whole(value)))
    }

    pub fn count(&self, least: usize, most: usize) -> Result<Option<usize>> {
        let within = |number: i128| match number.min(usize::MAX as i128).try_into() {
            Ok(count) if (least..=most).contains(&count) => Ok(count),
            _ if most == usize::MAX => Err(self.invalid(format!("expected at least {least}, not {number}"))),
            _ => Err(self.invalid(format!("expected {least} to {most}, not {number}"))),
        };
        self.integer()?.map(within).transpose()
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    /// An absent list is empty.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let (items, path) = (self.read("a list", Value::as_array)?, self.path.clone());
        if let Some(count) = items.map(Vec::len).filter(|&count| count > MAX_ITEMS) {
            return Err(self.invalid(format!("a list may have {MAX_ITEMS} entries, not {count}")));
        }
        Ok(items
            .into_iter()
            .flatten()
            .enumerate()
            .map(move |(at, value)| Self { value, path: format!("{path}[{at}]") }))
    }

    /// A string or a list of them.
    pub fn texts(&self) -> Result<Vec<String>> {
        match self.value {
            Value::String(text) => Ok(vec![text.clone()]),
            _ => self.items()?.map(|item| item.required_text().map(String::from)).collect(),
        }
    }
}
