//! Reads a request's JSON, so that every complaint names its field. `null` is the same as absent.

use std::fmt::Display;

use serde_json::{Map, Value};
use tensorweld_runtime::Chat;

use crate::api_error::{ApiError, Result};

/// The most entries in a list of messages, parts, tools or the like.
const MAX_ITEMS: usize = Chat::MAX_MESSAGES;

/// A value in a request's JSON, and where it is.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    /// The value's place in the request, such as `messages[2].content`.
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

    /// A 400 error that names this field.
    pub fn invalid(&self, why: impl Display) -> ApiError {
        ApiError::invalid(format!("{}: {why}", self.path)).with_param(&self.path)
    }

    /// Refuses a known field that cannot be honoured, unless it is false or empty, and so asks for nothing.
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

    /// Refuses a known field unless it is absent, or has one of the values that can be honoured.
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

    /// Whether this flag is present and true.
    pub fn is_set(&self) -> Result<bool> {
        Ok(self.flag()?.unwrap_or(false))
    }

    pub fn number(&self) -> Result<Option<f32>> {
        self.read("a number", |value| value.as_f64().map(|number| number as f32))
    }

    /// Reads an integer, which may be written as `1.0`, since some clients write every number with a fraction.
    pub fn integer(&self) -> Result<Option<i128>> {
        let whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        self.read("an integer", |value| value.as_number()?.as_i128().or_else(|| whole(value)))
    }

    /// Reads an integer from `min` to `max`.
    pub fn count(&self, min: usize, max: usize) -> Result<Option<usize>> {
        let within = |number: i128| match number.min(usize::MAX as i128).try_into() {
            Ok(count) if (min..=max).contains(&count) => Ok(count),
            _ if max == usize::MAX => Err(self.invalid(format!("expected at least {min}, not {number}"))),
            _ => Err(self.invalid(format!("expected {min} to {max}, not {number}"))),
        };
        self.integer()?.map(within).transpose()
    }

    pub fn object(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    /// The entries of a list. An absent list is empty.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = self.read("a list", Value::as_array)?;
        let path = self.path.clone();
        if let Some(count) = items.map(Vec::len).filter(|&count| count > MAX_ITEMS) {
            return Err(self.invalid(format!("a list may have {MAX_ITEMS} entries, not {count}")));
        }
        let values = items.into_iter().flatten().enumerate();
        Ok(values.map(move |(at, value)| Self { value, path: format!("{path}[{at}]") }))
    }

    /// Reads a string or a list of strings.
    pub fn texts(&self) -> Result<Vec<String>> {
        match self.value {
            Value::String(text) => Ok(vec![text.clone()]),
            _ => self.items()?.map(|item| item.required_text().map(String::from)).collect(),
        }
    }
}
