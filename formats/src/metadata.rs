//! A model's settings, by key, from either container.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::error::{invalid, quoted};
use crate::value::Items;
use crate::{Error, FromValue, Result, Value, files};

/// A GGUF file's keys as they are, or a `config.json` flattened with dots (`text_config.rope_parameters.rope_theta`).
///
/// In JSON, `null` counts as absent, and an object is not a key of its own. An array whose items are not all
/// numbers, all flags or all strings is flattened like an object, by index.
#[derive(Debug, Clone)]
pub struct Metadata {
    path: PathBuf,
    values: BTreeMap<String, Value>,
    nulls: BTreeSet<String>,
}

impl Metadata {
    /// Reads the settings in a JSON file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_json(path, &files::read_json(path)?)
    }

    /// Adds the fields of an object, under `key`.
    pub fn with(mut self, key: &str, json: &Json) -> Result<Self> {
        self.flatten(key, json).map(|()| self)
    }

    /// The value of `key`, or `None` if it is absent. A value of the wrong type or range is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| T::from_value(value).map_err(|found| self.bad_value(key, T::expected(), found));
        self.values.get(key).map(convert).transpose()
    }

    /// The value of a key that must be present.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey { path: self.path.clone(), key: key.to_owned() })
    }

    /// Whether `key` is present.
    pub fn contains(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// Whether `key` is written as `null`, which for some settings is not the same as leaving it out.
    pub fn is_null(&self, key: &str) -> bool {
        self.nulls.contains(key)
    }

    /// Every key, in alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries().map(|(key, _)| key)
    }

    /// Passes every key and item to `sink`, in a form and an order that depend on nothing else, for hashing.
    pub fn canonical(&self, mut sink: impl FnMut(&[u8])) {
        for (key, value) in self.entries() {
            sink(key.as_bytes());
            match &value.items {
                Items::Integers(items) => {
                    for item in items {
                        sink(&item.to_le_bytes());
                    }
                }
                Items::Floats(items) => {
                    for item in items {
                        sink(&item.to_le_bytes());
                    }
                }
                Items::Bools(items) => {
                    for &item in items {
                        sink(&[item.into()]);
                    }
                }
                Items::Strings(items) => sink(items.joined.as_bytes()),
            }
        }
    }

    /// Every key with its value, in alphabetical order.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.values.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The file that the keys came from.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn bad_value(&self, key: &str, expected: impl ToString, found: impl ToString) -> Error {
        let expected = expected.to_string();
        let found = found.to_string();
        Error::BadValue { path: self.path.clone(), key: key.to_owned(), expected, found }
    }

    pub(crate) fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), values: BTreeMap::new(), nulls: BTreeSet::new() }
    }

    pub(crate) fn insert(&mut self, key: &str, value: Value) -> Result<()> {
        if self.values.insert(key.to_owned(), value).is_some() {
            invalid!(self.path, "the key {} appears twice", quoted(key));
        }
        Ok(())
    }

    /// Adds a key, or replaces its value.
    pub(crate) fn set(&mut self, key: &str, value: Value) {
        self.values.insert(key.to_owned(), value);
    }

    pub(crate) fn from_json(path: &Path, json: &Json) -> Result<Self> {
        let Json::Object(fields) = json else { invalid!(path, "expected a JSON object") };
        let mut metadata = Self::new(path);
        fields.iter().try_for_each(|(key, json)| metadata.flatten(key, json))?;
        Ok(metadata)
    }

    /// Adds a JSON value under `key`, and what it contains under dotted keys. The JSON parser's nesting limit bounds
    /// this recursion.
    fn flatten(&mut self, key: &str, json: &Json) -> Result<()> {
        /// Real keys are a tenth of this. Without a limit, flattening would copy a huge prefix for every field.
        const MAX_KEY_BYTES: usize = 1024;
        /// A file may have a few keys for each of tens of thousands of quantised experts.
        const MAX_KEYS: usize = 1 << 19;
        if key.len() > MAX_KEY_BYTES {
            invalid!(self.path, "the key {} is longer than the limit of {MAX_KEY_BYTES} bytes", quoted(key));
        }
        if self.values.len() + self.nulls.len() >= MAX_KEYS {
            invalid!(self.path, "it has more settings than the limit of {MAX_KEYS}");
        }
        let list = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
        if let Some(items) = items_of_one_kind(list) {
            return self.insert(key, Value { items, is_list: json.is_array() });
        }
        let mut nested = |name: &str, json| self.flatten(&format!("{key}.{name}"), json);
        match json {
            Json::Object(fields) => fields.iter().try_for_each(|(name, json)| nested(name, json)),
            Json::Array(list) => list.iter().enumerate().try_for_each(|(index, json)| nested(&index.to_string(), json)),
            _ => {
                self.nulls.insert(key.to_owned());
                Ok(())
            }
        }
    }
}

fn items_of_one_kind(list: &[Json]) -> Option<Items> {
    fn all<'a, T, C: FromIterator<T>>(list: &'a [Json], convert: impl Fn(&'a Json) -> Option<T>) -> Option<C> {
        list.iter().map(convert).collect()
    }
    let integers = all(list, |json| json.as_number()?.as_i128()).map(Items::Integers);
    integers
        .or_else(|| all(list, Json::as_f64).map(Items::Floats))
        .or_else(|| all(list, Json::as_bool).map(Items::Bools))
        .or_else(|| all(list, Json::as_str).map(Items::Strings))
}
