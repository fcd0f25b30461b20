//! Structured output: the fields that constrain an answer to JSON or to a grammar, as OpenAI, Anthropic, vLLM and
//! llama.cpp spell them.

use serde_json::Value;
use tensorweld_runtime::{GenerateOptions, Grammar, JsonFormat};

use crate::api_error::Result;
use crate::field::Field;

/// Parsed JSON takes far more memory than its text, and the limits on a body count a string as one value.
const MAX_SCHEMA_TEXT_BYTES: usize = 1 << 20;

enum Format {
    Json(JsonFormat),
    Grammar(Grammar),
}

/// Reads a field that is present. `None` means free text.
type Reader = fn(&Field) -> Result<Option<Format>>;

/// Sets the one format that `body` asks for, if any. `native_field` is the route's own field for that.
pub fn read(options: &mut GenerateOptions, body: &Field, native_field: Field) -> Result<()> {
    let structured = body.get("structured_outputs");
    structured.object()?;
    for key in ["structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"] {
        structured.get(key).refuse("this option of structured outputs is not supported")?;
    }
    let spellings: [(Field, Reader); 12] = [
        (native_field, typed),
        (body.get("json_schema"), schema),
        (body.get("grammar"), grammar),
        (body.get("guided_json"), schema),
        (body.get("guided_regex"), regex),
        (body.get("guided_choice"), choice),
        (body.get("guided_grammar"), grammar),
        (structured.get("json"), schema),
        (structured.get("json_object"), |field| Ok(field.is_set()?.then(|| Format::Json(JsonFormat::object())))),
        (structured.get("regex"), regex),
        (structured.get("choice"), choice),
        (structured.get("grammar"), grammar),
    ];
    let mut first: Option<Field> = None;
    for (field, read) in spellings.into_iter().filter(|(field, _)| !field.is_absent()) {
        match (read(&field)?, &first) {
            (None, _) => continue,
            // Clients that serve several servers give the same schema in each one's spelling.
            (Some(Format::Json(json)), Some(_))
                if options.json.as_ref().is_some_and(|first| first.schema == json.schema) => {}
            (Some(_), Some(first)) => {
                return Err(field.invalid(format!("an answer has one format, and {} has given one", first.path())));
            }
            (Some(Format::Json(json)), None) => options.json = Some(json),
            (Some(Format::Grammar(grammar)), None) => options.grammar = Some(grammar),
        }
        first = first.or(Some(field));
    }
    Ok(())
}

/// The object that has a format's `schema`, `strict` and `description`: its `json_schema`, or else the format itself.
pub fn details<'a>(format: &Field<'a>) -> Field<'a> {
    format.get("json_schema").or(format.clone())
}

/// Reads a format that has a `type`, as `response_format` does.
fn typed(format: &Field) -> Result<Option<Format>> {
    format.object()?;
    let kind = format.get("type");
    let details = details(format);
    let schema = details.get("schema");
    match kind.required_text()? {
        "text" => Ok(None),
        "json_object" if schema.is_absent() => Ok(Some(Format::Json(JsonFormat::object()))),
        "json_object" | "json_schema" => {
            schema.clone().required()?.object()?;
            let mut json = JsonFormat::new(schema.value.clone());
            json.strict = details.get("strict").is_set()?;
            Ok(Some(Format::Json(json)))
        }
        _ => Err(kind.invalid("expected text, json_object or json_schema")),
    }
}

/// Reads a JSON Schema, or its text.
fn schema(field: &Field) -> Result<Option<Format>> {
    let schema = match field.value {
        Value::String(text) if text.len() > MAX_SCHEMA_TEXT_BYTES => {
            return Err(field.invalid(format!("as text, a schema may have {MAX_SCHEMA_TEXT_BYTES} bytes")));
        }
        Value::String(text) => serde_json::from_str(text).map_err(|why| field.invalid(why))?,
        schema => schema.clone(),
    };
    if !schema.is_object() {
        return Err(field.invalid("expected a JSON Schema object"));
    }
    Ok(Some(Format::Json(JsonFormat::new(schema))))
}

fn regex(field: &Field) -> Result<Option<Format>> {
    Grammar::regex(field.required_text()?)
        .map(|grammar| Some(Format::Grammar(grammar)))
        .map_err(|why| field.invalid(why))
}

fn choice(field: &Field) -> Result<Option<Format>> {
    Grammar::choice(field.texts()?).map(|grammar| Some(Format::Grammar(grammar))).map_err(|why| field.invalid(why))
}

/// Reads a grammar. llama.cpp's clients send an empty one for none.
fn grammar(field: &Field) -> Result<Option<Format>> {
    let source = Some(field.required_text()?).filter(|source| !source.trim().is_empty());
    source.map(|source| Grammar::parse(source).map(Format::Grammar).map_err(|why| field.invalid(why))).transpose()
}
