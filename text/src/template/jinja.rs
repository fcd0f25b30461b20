//! Sets up minijinja as `transformers` sets up Jinja2.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::python;

/// The name of the one template in an environment.
pub(super) const NAME: &str = "chat";

/// Templates come inside downloaded files, so a render gets a budget: one unit is an instruction or 64 bytes of data.
/// Some published templates are quadratic in the number of turns, and need a few million for a thousand.
const FUEL: u64 = 10_000_000;

pub(super) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &python::printable(value)));

    environment.add_filter("string", |state: &minijinja::State, value: &Value| {
        minijinja::filters::string(state, &python::printable(value))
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

    environment.add_template_owned(NAME, prepare(source))?;
    Ok(environment)
}

/// Says what went wrong, and on which line.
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

pub(super) fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Jinja2 reads every kind of line end as `\n`. `generation` blocks only mark text for training, so they become plain
/// blocks, which trim white space in the same way.
fn prepare(source: &str) -> String {
    let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid");
    generation.replace_all(&source.replace("\r\n", "\n").replace('\r', "\n"), "${1}with${2}").into_owned()
}

fn from_json(text: &str) -> Result<Value, Error> {
    Ok(Serde(serde_json::from_str::<serde_json::Value>(text).map_err(invalid)?).into())
}
