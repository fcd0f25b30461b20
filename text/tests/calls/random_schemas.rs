//! Random schemas, each with a value that meets it.

use fastrand::Rng;
use serde_json::{Map, Value, json};

const KEYS: [&str; 8] = ["path", "offset", "limit", "p", "path2", "é盆", "a-b", "𝄞"];
const WORDS: [&str; 12] =
    ["Besançon", " ", "\n", "\"", "\\", "/", "𝄞😀", "\u{7f}\u{1}", "<b>", "</parameter>x", "<tool_call>", "}, ]'"];

/// The schema of an object, and such an object.
pub fn object(random: &mut Rng, depth: usize) -> (Value, Value) {
    let mut properties = Map::new();
    let mut members = Map::new();
    let mut required = Vec::new();
    let count = random.usize(..5);
    for key in random.choose_multiple(KEYS, count) {
        let (schema, value) = any(random, depth);
        properties.insert(key.into(), schema);
        let presence = random.u8(..4);
        members.extend((presence > 0).then(|| (key.into(), value)));
        required.extend((presence > 1).then_some(key));
    }
    let mut schema = json!({"type": "object", "properties": properties, "required": required});
    match random.u8(..6) {
        0 | 1 => schema["additionalProperties"] = false.into(),
        2 => _ = members.insert("other".into(), json!([1, {"a": null}])),
        3 => {
            let (extra, value) = any(random, 0);
            schema["patternProperties"] = json!({"^x-[a-c]$": extra});
            schema["additionalProperties"] = false.into();
            members.insert("x-b".into(), value);
        }
        4 => schema["maxProperties"] = members.len().into(),
        _ => {}
    }
    (schema, members.into())
}

pub fn any(random: &mut Rng, depth: usize) -> (Value, Value) {
    match random.u8(..if depth == 0 { 8 } else { 13 }) {
        0 => (json!({"type": ["boolean", "null"]}), random.choice([json!(true), json!(false), Value::Null]).unwrap()),
        1 | 2 => number(random),
        3..=6 => string(random),
        7 => {
            let values = [
                json!("a b"),
                json!("Besançon/😀"),
                json!("a"),
                json!(-2.5),
                json!(10),
                json!([1, {"k": "v"}]),
                Value::Null,
            ];
            (json!({"enum": values}), random.choice(values).unwrap())
        }
        8 | 9 => object(random, depth - 1),
        10 => {
            let (schema, item) = any(random, depth - 1);
            let length = random.usize(..3);
            (
                json!({"type": "array", "items": schema, "minItems": length / 2, "maxItems": length + 1}),
                vec![item; length].into(),
            )
        }
        11 => {
            let [(first, a), (second, b)] = [(); 2].map(|()| any(random, depth - 1));
            (json!({"type": "array", "prefixItems": [first, second], "items": false}), json!([a, b]))
        }
        _ => {
            let [(first, value), (second, _)] =
                [(); 2].map(|()| if random.bool() { object(random, depth - 1) } else { any(random, 0) });
            (json!({"anyOf": if random.bool() { [first, second] } else { [second, first] }}), value)
        }
    }
}

fn number(random: &mut Rng) -> (Value, Value) {
    let whole = random.i64(-3000..3000) / 10_i64.pow(random.u32(..4));
    match random.u8(..5) {
        0 => (
            json!({"type": "integer", "minimum": whole - random.i64(0..3), "exclusiveMaximum": whole + random.i64(1..30)}),
            whole.into(),
        ),
        1 => (json!({"type": "integer", "multipleOf": 7, "maximum": 7 * whole + 3}), (7 * whole).into()),
        2 => (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
            random.choice([i64::MIN, i64::MAX, whole]).into(),
        ),
        3 => {
            (json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1}), random.choice([1.0, 0.25, 1.5e-7]).into())
        }
        _ => (json!({"type": "number"}), (whole as f64 / 8.0).into()),
    }
}

fn string(random: &mut Rng) -> (Value, Value) {
    let text = String::from_iter((0..random.usize(..4)).map(|_| random.choice(WORDS).unwrap()));
    let length = text.chars().count();
    let (mut schema, text) = match random.u8(..7) {
        0 => (json!({"minLength": length, "maxLength": length + random.usize(..2)}), text),
        1 => (json!({"pattern": "^[a-zç]+/\\d{2}😀?$", "minLength": 6}), "besançon/25😀".into()),
        2 => (json!({"pattern": "^(ab)*$", "minLength": 3, "maxLength": 5}), "abab".into()),
        3 => (json!({"format": "date-time"}), "2024-02-29T23:59:00.5+01:00".into()),
        _ => (json!({}), text),
    };
    schema["type"] = "string".into();
    (schema, text.into())
}
