//! Replies are parsed as they stream, and guided decoding holds them to their schemas and grammars without changing a
//! valid one.

mod channels;
mod examples;
mod formats;
mod fuzz;
mod grammars;
mod granite;
mod harmony;
mod limits;
mod models;
mod properties;
mod random_schemas;
mod schemas;
mod spelling;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use serde_json::{Value, json};
use tensorweld_text::{Chat, JsonFormat, Message, ReplyRules, Tool, ToolChoice};

/// No rules beyond those of the conversation.
const FREE: ReplyRules = ReplyRules { stop_strings: &[], json: None, grammar: None, thinking_budget: None };

fn as_json(format: &JsonFormat) -> ReplyRules<'_> {
    ReplyRules { json: Some(format), ..FREE }
}

fn lenient(schema: Value) -> JsonFormat {
    let mut format = JsonFormat::new(schema);
    format.strict = false;
    format
}

/// A conversation with one tool, `f`.
fn chat_with(parameters: &Value, is_strict: bool, choice: ToolChoice) -> Chat {
    let tool = Tool::from_json(json!({"name": "f", "parameters": parameters, "strict": is_strict})).unwrap();
    let mut chat = Chat::new([Message::user("?")]).with_tool(tool);
    chat.tool_choice = choice;
    chat
}

/// A conversation with the tools `write` and `write_nothing`.
fn chat() -> Chat {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "mode": {"enum": ["a b", "7"]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
        "label": {"$ref": "#/$defs/label"},
    });
    let row = json!({"type": "object", "properties": {"id": {"type": "number"}, "tag": {"type": "string"}}, "required": ["id"]});
    let definitions = json!({"row": row, "label": {"type": ["string", "null"]}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["text", "flag"], "$defs": definitions});
    let nothing = Tool::from_json(json!({"name": "write_nothing"})).unwrap();
    Chat::new([Message::user("?")]).with_tool(Tool::new("write", "", schema).unwrap()).with_tool(nothing)
}

/// Checks a value with the `jsonschema` crate, formats included.
#[track_caller]
fn assert_valid(schema: &Value, value: &Value) {
    let validator = jsonschema::options().should_validate_formats(true).build(schema).unwrap();
    if let Err(cause) = validator.validate(value) {
        panic!("{cause}\nvalue: {value}\nschema: {schema}");
    }
}

/// The value with every small number as a float, since `2` and `2.0` are one number.
fn by_value(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.as_f64().unwrap().abs() < 1e15 => number.as_f64().unwrap().into(),
        Value::Array(items) => items.iter().map(by_value).collect(),
        Value::Object(members) => members.iter().map(|(key, value)| (key.clone(), by_value(value))).collect(),
        other => other.clone(),
    }
}
