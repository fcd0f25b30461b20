//! Schemas and patterns that are very large, or made to explode. Each is served, or refused by a stated limit.

use serde_json::{Map, Value, json};
use tensorweld_text::{JsonFormat, ReplyParser, ToolChoice};

use crate::formats::{HERMES, QWEN};
use crate::models::{MODEL, Model, admits, read};
use crate::support::assert_refused;
use crate::{FREE, as_json, chat_with, lenient};

/// A schema of `length` definitions, each made by `link` from a reference to the next.
fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let next = |index: usize| if index < length { json!({"$ref": format!("#/$defs/{index}")}) } else { json!({}) };
    json!({"$ref": "#/$defs/0", "$defs": Map::from_iter((0..length).map(|index| (index.to_string(), link(next(index + 1)))))})
}

fn refused_if_strict(schema: &Value, cause: &str) {
    assert_refused(ReplyParser::plain(&MODEL.tokenizer, as_json(&JsonFormat::new(schema.clone()))), cause);
}

#[test]
fn a_long_chain_of_references_needs_no_stack() {
    let optional = chain(1840, |next| json!({"type": "object", "properties": {"a": next}}));
    let format = JsonFormat::new(optional);
    assert!(admits(as_json(&format), r#"{"a":{"a":{}}}"#) && !admits(as_json(&format), r#"{"a":{"a":1}}"#));

    let required = chain(1840, |next| json!({"type": "object", "properties": {"a": next}, "required": ["a"]}));
    refused_if_strict(&required, "within 100 levels");
    let call = HERMES.call("f", &json!({"a": 1}));
    assert_eq!(read(HERMES, &chat_with(&required, false, ToolChoice::Auto), FREE, &call).unwrap().calls.len(), 1);

    let in_place = chain(1840, |next| json!({"allOf": [next]}));
    refused_if_strict(&in_place, "64 schemas in a row");
    assert!(admits(as_json(&lenient(in_place)), "1"));
    refused_if_strict(&json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), "leads back to itself");
}

#[test]
fn unions_that_multiply_are_refused() {
    let either =
        |index: usize| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    refused_if_strict(&json!({"allOf": Vec::from_iter((0..40).map(either))}), "2048 alternatives");
}

#[test]
fn patterns_that_explode_are_refused_or_left_out() {
    for (pattern, cause) in [("a?".repeat(25_000), "limit is 8192"), ("(a{999}){999}".into(), "too complex")] {
        let schema = json!({"type": "string", "pattern": pattern, "maxLength": 1});
        refused_if_strict(&schema, cause);
        let relaxed = lenient(schema);
        assert!(admits(as_json(&relaxed), "\"z\"") && !admits(as_json(&relaxed), "\"zz\""));
    }
    let patterns = Map::from_iter((0..800).map(|index| (format!("k{index}"), json!({"type": "null"}))));
    let schema = json!({"patternProperties": patterns, "additionalProperties": false});
    refused_if_strict(&schema, "`patternProperties`: more than 64 patterns");
    assert!(admits(as_json(&lenient(schema)), r#"{"k1":null}"#));
}

#[test]
fn large_bounds_and_many_properties_are_enforced() {
    let format = JsonFormat::new(json!({"type": "string", "minLength": 3000, "maxLength": 3001}));
    let admits_length = |length: usize| admits(as_json(&format), &format!("\"{}\"", "a".repeat(length)));
    assert_eq!([2999, 3001, 3002].map(admits_length), [false, true, false]);
    assert!(admits(as_json(&JsonFormat::new(json!({"maxLength": u64::MAX, "maxItems": 1e18}))), "\"a\""));

    let keys = Vec::from_iter((0..100).map(|index| format!("k{index}")));
    let properties = Map::from_iter(keys.iter().map(|key| (key.clone(), json!({"type": "integer"}))));
    let chat = chat_with(&json!({"properties": properties, "required": keys}), true, ToolChoice::Auto);
    let is_read = |count: usize| {
        let arguments = Value::from_iter(keys.iter().rev().take(count).map(|key| (key.clone(), 1)));
        read(QWEN, &chat, FREE, &QWEN.call("f", &arguments)).is_some()
    };
    assert_eq!([100, 99].map(is_read), [true, false]);
}

#[test]
fn a_value_nests_at_most_100_deep() {
    let any = JsonFormat::new(json!({}));
    assert_eq!([100, 101].map(|depth| admits(as_json(&any), &("[".repeat(depth) + &"]".repeat(depth)))), [true, false]);
}

#[test]
fn where_most_of_a_large_vocabulary_is_allowed_the_likeliest_tokens_are_kept() {
    let letters = || b'a'..=b'z';
    let words = letters().flat_map(|a| letters().flat_map(move |b| letters().map(move |c| vec![a, b, c, a, b])));
    let model = Model::new(words.chain([b"zz\n".to_vec()]));
    let format = JsonFormat::new(json!({"type": "string"}));
    let mut parser = ReplyParser::plain(&model.tokenizer, as_json(&format)).unwrap();
    parser.push(model.token(b"\"")).unwrap();
    let mut logits = Vec::from_iter((0..=model.end()).map(|token| token as f32));
    parser.mask_logits(&mut logits).unwrap();
    let is_kept = |chunk: &[u8]| logits[model.token(chunk) as usize].is_finite();
    assert_eq!([is_kept(b"zzzzz"), is_kept(b"zz\n"), is_kept(b"aaaaa")], [true, false, false]);
}
