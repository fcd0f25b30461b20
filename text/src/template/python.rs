//! Formats values as Python does, which is how models saw them in training.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use regex::{Captures, Regex};

/// The maximum `indent` of `tojson`. A wider one could only serve to exhaust memory.
const MAX_INDENT: usize = 64;
/// The maximum depth of a value in `tojson`, which also stops a namespace that contains itself.
const MAX_NESTING: usize = 128;

/// The variable that lists the characters which `tojson` never escapes. No template can spell its name.
pub(super) const UNESCAPED: &str = "unescaped characters";

/// `value` itself, or Python's text for it where minijinja would print another.
pub(super) fn printable(state: &State, value: &Value) -> Result<Value, Error> {
    Ok(match value.kind() {
        ValueKind::Number => number(value).into(),
        ValueKind::Seq | ValueKind::Map => container(&minijinja::filters::string(state, value)?.to_string()).into(),
        _ => value.clone(),
    })
}

fn number(value: &Value) -> String {
    f64::try_from(value.clone()).ok().filter(|_| !value.is_integer()).map_or_else(|| value.to_string(), float)
}

/// Python's text for a list or a map, from minijinja's, which has bare exponents and leaves invisible characters as
/// they are.
fn container(text: &str) -> String {
    static STRING_OR_FLOAT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[0-9.]+e-?[0-9]+"#).expect("the pattern is valid")
    });
    static INVISIBLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{Cf}\p{Z}--[ ]]").expect("the pattern is valid"));
    let text =
        STRING_OR_FLOAT.replace_all(text, |found: &Captures| found[0].parse().map_or_else(|_| found[0].into(), float));
    let escape = |found: &Captures| match found[0].chars().next().map_or(0, u32::from) {
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x1_0000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    INVISIBLE.replace_all(&text, escape).into_owned()
}

/// Python's `repr`. Rust's `Debug` picks the same digits and the same notation, but writes exponents bare.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.to_lowercase(),
    }
}

/// `json.dumps` with its usual spacing.
pub(super) fn dumps(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(dumps)).join(", ")),
        serde_json::Value::Object(members) => {
            let members =
                members.iter().map(|(key, value)| format!("{}: {}", dumps(&key.as_str().into()), dumps(value)));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
        serde_json::Value::Number(number) if number.is_f64() => number.as_f64().map(float).unwrap_or_default(),
        scalar => scalar.to_string(),
    }
}

/// `json.dumps`, with the defaults of `transformers`: keys in their order, and nothing escaped for HTML or ASCII.
pub(super) fn tojson(state: &State, value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if indent.is_integer() => Some(" ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT))),
        indent => indent.map(|indent| indent.to_string()),
    };
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(separators) => separators.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let mut writer = JsonWriter { state, text: String::new(), indent, comma, colon, ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// The options and the output of one call of `tojson`.
struct JsonWriter<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sort_keys: bool,
}

impl JsonWriter<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth == MAX_NESTING => {
                Err(invalid("tojson met a value that is nested too deeply"))
            }
            ValueKind::Seq | ValueKind::Iterable => self.entries(value, ["[", "]"], depth),
            ValueKind::Map => self.entries(value, ["{", "}"], depth),
            ValueKind::None | ValueKind::Undefined => self.write("null"),
            ValueKind::Bool => self.write(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => self.write(&number(value)),
            _ => self.string(&value.to_string()),
        }
    }

    /// Writes a list or a map, between its brackets.
    fn entries(&mut self, value: &Value, [open, close]: [&str; 2], depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut entries = value.try_iter()?;
        if is_map && self.sort_keys {
            entries = Value::from_iter(entries.collect::<BTreeSet<_>>()).try_iter()?;
        }
        self.write(open)?;
        let mut entries = entries.peekable();
        while let Some(entry) = entries.next() {
            self.write(&self.new_line(depth + 1))?;
            if is_map {
                self.string(&entry.to_string())?;
                self.write(&self.colon.clone())?;
            }
            self.value(&if is_map { value.get_item(&entry)? } else { entry }, depth + 1)?;
            self.write(&if entries.peek().is_some() { self.comma.clone() } else { self.new_line(depth) })?;
        }
        self.write(close)
    }

    fn new_line(&self, depth: usize) -> String {
        self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default()
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return self.write(&quoted);
        }
        let unescaped = self.state.lookup(UNESCAPED).unwrap_or_default();
        let unescaped = unescaped.as_str().unwrap_or_default();
        let mut escaped = String::with_capacity(quoted.len());
        for character in quoted.chars() {
            if character < '\x7f' || unescaped.contains(character) {
                escaped.push(character);
            } else {
                escaped.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
        self.write(&escaped)
    }

    /// Appends text, and charges fuel for it. A list can hold another many times over, so a small value may have an
    /// enormous text.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + text.len() as u64 / 64)?;
        self.text += text;
        Ok(())
    }
}

/// The error with which a filter or a function fails a render.
pub(super) fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
