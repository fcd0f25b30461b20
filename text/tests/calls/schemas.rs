//! The keywords of JSON Schema, one by one.

use std::path::PathBuf;

use fastrand::Rng;
use serde_json::{Value, json};
use tensorweld_formats::read_json;
use tensorweld_text::{JsonFormat, ReplyParser, ToolChoice};

use crate::formats::MAIN_FORMATS;
use crate::models::{MODEL, admits, read};
use crate::support::assert_refused;
use crate::{FREE, as_json, chat_with, lenient};

#[test]
fn each_keyword_admits_what_another_validator_does() {
    let texts = |list: &'static str| list.split(" | ");
    for (schema, candidates) in [
        (
            json!({"type": "integer", "minimum": -5, "maximum": 120}),
            "-5 | -6 | 120 | 121 | 1.0 | 1.5 | 1.2e2 | 1.3E+2 | -0 | 5e-1",
        ),
        (
            json!({"exclusiveMinimum": 0, "exclusiveMaximum": 1}),
            "0 | 0.0 | 1e-9 | 0.999 | 1 | 0.99999999999999999999 | \"a\"",
        ),
        (json!({"multipleOf": 0.25, "allOf": [{"multipleOf": 0.1}]}), "0.5 | 0.25 | 0.1 | -1.5 | 3"),
        (
            json!({"type": "integer", "maximum": u64::MAX, "minimum": i64::MIN}),
            "18446744073709551615 | -9223372036854775808 | 28446744073709551615",
        ),
        (json!({"minLength": 2, "maxLength": 2}), r#""😀" | "😀😀" | "\ud83d\ude00" | "\ud83d\ude00\n" | "abc""#),
        (json!({"pattern": "b\\d|^x.$"}), r#""ab1c" | "ab" | "xé" | "xéé" | "x\n""#),
        (json!({"pattern": "^[\\w.-]+\\/[^\\s\\]]{2}\\p{Lu}$"}), r#""a.-/béÉ" | "a/b]É" | "a/b É" | "a/bbé""#),
        (json!({"pattern": "^(?!\\.)(?=.*\\d)[a-z.\\d]+$"}), r#""a1" | ".1" | "a." | "a.1""#),
        (json!({"format": "date"}), r#""2000-02-29" | "1900-02-29" | "2023-04-31" | "2023-12-31" | "2023-13-01""#),
        (
            json!({"format": "ipv6"}),
            r#""::" | "1::2:3" | "1:2:3:4:5:6:7:8" | "1:2:3:4:5:6:7" | "::1.2.3.4" | "1::2::3""#,
        ),
        (json!({"format": "uri"}), r#""a:b" | "http://u@h:1/p?q#f" | "//h" | "http://h/a b" | "http://h/%zz""#),
        (json!({"format": "int64", "x-note": 1, "not": {"type": "null"}}), "1 | null | \"a\""),
        (
            json!({"prefixItems": [{"const": 1}], "items": {"type": "string"}, "minItems": 1}),
            r#"[] | [1] | [1,"a"] | [1,1] | ["a"]"#,
        ),
        (
            json!({"minProperties": 2, "propertyNames": {"maxLength": 1}}),
            r#"{"a":1} | {"a":1,"b":1} | {"a":1,"a":1} | {"a":1,"bc":1}"#,
        ),
        (json!({"dependentRequired": {"a": ["b"]}}), r#"{"a":1} | {"b":1} | {"b":1,"a":1} | 3"#),
        (json!({"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}]}), r#""a" | "b" | "c""#),
        (json!({"oneOf": [{"maximum": 1}, {"minimum": 2}], "type": "number"}), "1 | 1.5 | 2"),
        (
            json!({"properties": {"a": {"$ref": "#/properties/b%20c~1"}, "b c/": {"type": "null"}}}),
            r#"{"a":null} | {"a":1}"#,
        ),
    ] {
        let validator = jsonschema::options().should_validate_formats(true).build(&schema).unwrap();
        let format = JsonFormat::new(schema.clone());
        for text in texts(candidates) {
            let is_valid = validator.is_valid(&serde_json::from_str(text).unwrap());
            assert_eq!(admits(as_json(&format), text), is_valid, "{text} under {schema}");
        }
    }
}

#[test]
fn what_is_no_json_is_refused() {
    let any = JsonFormat::new(json!({}));
    for text in [
        "",
        "01",
        "1.",
        "+1",
        "1e999",
        "[1,]",
        "{\"a\":1,}",
        "{a:1}",
        "'a'",
        "True",
        "\"\n\"",
        r#""\x41""#,
        r#""\ud83d""#,
        "1 1",
    ] {
        assert!(!admits(as_json(&any), text), "{text}");
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named_if_strict_and_else_left_out_alone() {
    for (keyword, odd, value) in [
        ("uniqueItems", json!({"type": "array", "uniqueItems": true, "maxItems": 2}), json!([1, 1])),
        ("pattern", json!({"type": "string", "pattern": "a(?=b)", "maxLength": 2}), json!("zz")),
        ("$ref", json!({"type": "array", "items": {"$ref": "#/missing"}, "maxItems": 2}), json!([1])),
        ("oneOf", json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), json!(1)),
        ("if", json!({"type": "integer", "if": {"const": 1}, "then": false}), json!(1)),
        ("minLength", json!({"type": "string", "minLength": "3", "maxLength": 2}), json!("a")),
    ] {
        let schema = json!({"type": "object", "properties": {"odd": odd, "mode": {"enum": ["a"]}}});
        let too_long = if value.is_string() { json!("abc") } else { json!([1, 2, 3]) };
        let values = [json!({"odd": value, "mode": "a"}), json!({"odd": value, "mode": "b"}), json!({"odd": too_long})];
        let relaxed = lenient(schema.clone());
        // A schema that breaks the standard is forgiven only in a tool.
        if matches!(keyword, "$ref" | "minLength") {
            assert_refused(ReplyParser::plain(&MODEL.tokenizer, as_json(&relaxed)), keyword);
        } else {
            assert_eq!(
                values.each_ref().map(|value| admits(as_json(&relaxed), &value.to_string())),
                [true, false, false],
                "{keyword}"
            );
        }
        assert_refused(
            ReplyParser::plain(&MODEL.tokenizer, as_json(&JsonFormat::new(schema.clone()))),
            &format!("`{keyword}`"),
        );
        for format in MAIN_FORMATS {
            let chat = chat_with(&schema, false, ToolChoice::Auto);
            let are_read = values.each_ref().map(|value| read(format, &chat, FREE, &format.call("f", value)).is_some());
            assert_eq!(are_read, [true, false, false], "{keyword} in {format:?}");
            let refusal = format!("strict tool f cannot be enforced: `{keyword}`");
            assert_refused(MODEL.parser(format, &chat_with(&schema, true, ToolChoice::Auto), FREE), &refusal);
        }
    }
}

#[test]
fn a_schema_without_any_value_is_refused() {
    let endless = json!({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]});
    for schema in [json!(false), json!({"type": "integer", "minimum": 0.1, "maximum": 0.9}), endless] {
        assert_refused(ReplyParser::plain(&MODEL.tokenizer, as_json(&JsonFormat::new(schema))), "admits no value");
    }
}

/// Every schema of the suite is either refused, or admits exactly its valid instances and yields only valid values.
#[test]
#[ignore = "JSON_SCHEMA_TEST_SUITE must name the folder of draft 6 or later in the JSON Schema Test Suite"]
fn the_json_schema_test_suite_passes() {
    let folder = PathBuf::from(std::env::var_os("JSON_SCHEMA_TEST_SUITE").unwrap());
    let draft = match folder.file_name().unwrap().to_str().unwrap() {
        "draft6" => jsonschema::Draft::Draft6,
        "draft7" => jsonschema::Draft::Draft7,
        "draft2019-09" => jsonschema::Draft::Draft201909,
        _ => jsonschema::Draft::Draft202012,
    };
    let mut random = Rng::with_seed(5);
    let mut faults = Vec::new();
    let mut compiled = 0;
    let mut refused = 0;
    let mut instances = 0;
    let mut generated = 0;
    let mut files = Vec::from_iter(std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()));
    files.sort();
    // The standard lets a validator ignore formats and vocabularies, and these files test that choice.
    files.retain(|file| file.is_file() && !["format.json", "vocabulary.json"].iter().any(|name| file.ends_with(name)));
    for group in files.iter().flat_map(|file| read_json::<Vec<Value>>(file).unwrap()) {
        let format = JsonFormat::new(group["schema"].clone());
        let parser = || ReplyParser::plain(&MODEL.tokenizer, as_json(&format));
        if group["description"] == "ref overrides any sibling keywords" {
            // Since 2019 those keywords apply, and every schema is read that way.
            continue;
        } else if parser().is_err() {
            refused += 1;
            continue;
        }
        compiled += 1;
        for test in group["tests"].as_array().unwrap() {
            instances += 1;
            if admits(as_json(&format), &test["data"].to_string()) != test["valid"] {
                faults.push(format!("{}: {}", group["description"], test["description"]));
            }
        }
        let validator = jsonschema::options().with_draft(draft).build(&format.schema).unwrap();
        for reply in (0..4).filter_map(|nth| MODEL.sample_randomly(parser().unwrap(), nth % 2 == 0, 150, &mut random)) {
            generated += 1;
            if !validator.is_valid(&serde_json::from_str::<Value>(&reply.answer).unwrap()) {
                faults.push(format!("{}: wrote {}", group["description"], reply.answer));
            }
        }
    }
    println!("{compiled} schemas compiled and {refused} refused; {instances} instances; {generated} values generated");
    assert!(faults.is_empty() && compiled > refused, "{}", faults.join("\n"));
}
