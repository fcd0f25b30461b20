//! Sets up minijinja as `transformers` sets up Jinja2.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::{Map, Value as Json};

use super::python::{self, invalid};
use super::rewrite;

/// The name of the one template in an environment.
const NAME: &str = "chat";

/// Templates come inside downloaded files, so a render gets a budget of fuel: one unit is an instruction or 64 bytes of
/// data. This much is there for any input.
const BASE_FUEL: u64 = 10_000_000;
/// Each value in the input adds this much, and each byte of its text one unit.
const FUEL_PER_VALUE: u64 = 256;
/// Some published templates compare every message with every other, so each pair adds this much.
const FUEL_PER_PAIR: u64 = 16;
/// The maximum fuel that pairs add, so that no conversation can make a render take long.
const MAX_PAIR_FUEL: u64 = 100_000_000;

/// An environment that holds the template, with the filters, tests and functions that transformers provides.
pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, state, value| {
        let value = python::printable(state, value)?;
        minijinja::escape_formatter(out, state, &value)
    });

    environment.add_filter("string", |state: &minijinja::State, value: &Value| {
        minijinja::filters::string(state, &python::printable(state, value)?)
    });
    environment.add_filter(rewrite::INDEXABLE, |value: Value| match value.kind() {
        ValueKind::Iterable => value.try_iter().map(Value::from_iter),
        _ => Ok(value),
    });
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("fromjson", from_json);
    environment.add_filter("from_json", from_json);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
    });
    // In Python `None` cannot be iterated, and whatever has a length and items is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });

    environment.add_template_owned(NAME, rewrite::for_minijinja(source))?;
    Ok(environment)
}

/// Renders the environment's template, within a budget of fuel that grows with the input.
pub(super) fn render(environment: &Environment, variables: &Map<String, Json>) -> Result<String, Error> {
    let messages = variables.get("messages").and_then(Json::as_array).map_or(0, Vec::len) as u64;
    let pair_fuel = messages.saturating_pow(2).saturating_mul(FUEL_PER_PAIR).min(MAX_PAIR_FUEL);
    let mut environment = environment.clone();
    environment.set_fuel(Some(BASE_FUEL + pair_fuel + variables.values().map(fuel_for).sum::<u64>()));
    environment.get_template(NAME)?.render(Serde(variables))
}

fn fuel_for(value: &Json) -> u64 {
    let inner = match value {
        Json::String(text) => text.len() as u64,
        Json::Array(items) => items.iter().map(fuel_for).sum(),
        Json::Object(members) => members.iter().map(|(key, value)| key.len() as u64 + fuel_for(value)).sum(),
        _ => 0,
    };
    FUEL_PER_VALUE + inner
}

/// Converts minijinja's error into one that says what went wrong, and on which line.
pub(super) fn explain(error: Error) -> crate::Error {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it ran past the step limit".to_owned(),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    crate::Error::Template(match error.line() {
        Some(line) => format!("{cause} (line {line})"),
        None => cause,
    })
}

fn from_json(text: &str) -> Result<Value, Error> {
    Ok(Serde(serde_json::from_str::<Json>(text).map_err(invalid)?).into())
}
