//! Feeds damaged schemas, grammars and calls to the parsers. Nothing may panic or be stranded, and strict output stays
//! valid. `TENSORWELD_FUZZ_SECONDS` makes each test go on for that long, and `TENSORWELD_FUZZ_SEED` sets its first
//! seed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};
use tensorweld_text::{Grammar, JsonFormat, ReplyParser, ReplyRules, ToolChoice};

use crate::formats::FORMATS;
use crate::models::{MODEL, Reply};
use crate::spelling::Speller;
use crate::{FREE, as_json, assert_valid, chat_with, lenient, random_schemas};

fn fuzz(quick_cases: u64, case: impl Fn(&mut Rng)) {
    let setting = |name: &str| std::env::var(name).map_or(0, |number| number.parse::<u64>().unwrap());
    let deadline = Instant::now() + Duration::from_secs(setting("TENSORWELD_FUZZ_SECONDS"));
    let mut count = 0;
    while count < quick_cases || Instant::now() < deadline {
        let seed = setting("TENSORWELD_FUZZ_SEED") + count;
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "seed {seed} fails");
        count += 1;
    }
    println!("{count} cases");
}

const KEYWORDS: &str = "type enum const minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength \
    pattern items prefixItems minItems maxItems properties required additionalProperties patternProperties propertyNames \
    minProperties maxProperties dependentRequired dependentSchemas anyOf oneOf allOf not $ref $anchor";

/// Sets a random keyword, somewhere in a schema, to something that may or may not suit it.
fn damage(schema: &mut Value, random: &mut Rng) {
    let mut inner: Vec<&mut Value> = match schema {
        Value::Object(members) => members.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => return,
    };
    inner.retain(|value| value.is_object() || value.is_array());
    if let Some(value) = random.choice(inner).filter(|_| random.bool()) {
        return damage(value, random);
    }
    let [first, second] = [(); 2].map(|()| random_schemas::any(random, 1).0);
    let odd = json!([0, 1, 2, -1, 0.5, 1e308, 1e-300, u64::MAX, true, false, null, "#", "#/properties/p", "integer", "^a|b$", "[", "(a|b)*a(a|b){12}", ["p", "limit"], ["object", "null"], {"p": ["path"]}]);
    let value = match random.u8(..5) {
        0 => first,
        1 => json!([first, second]),
        2 => json!({"p": first, "^pa": second}),
        _ => random.choice(odd.as_array().unwrap()).unwrap().clone(),
    };
    if let Value::Object(members) = schema {
        members.insert(random.choice(Vec::from_iter(KEYWORDS.split(' '))).unwrap().into(), value);
    }
}

/// Removes random parts of a text, and inserts parts of itself and of `other`.
fn scramble(text: &str, other: &str, random: &mut Rng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..random.usize(..4) {
        let source = random.choice([text, other]).unwrap().as_bytes();
        let start = random.usize(..source.len());
        let chunk = source[start..].iter().take(random.usize(..40)).copied();
        let place = random.usize(..=bytes.len());
        bytes.splice(place..(place + random.usize(..8)).min(bytes.len()), chunk);
    }
    bytes
}

#[test]
fn damaged_schemas() {
    fuzz(60, |random| {
        let (mut schema, _) = random_schemas::any(random, 2);
        for _ in 0..random.usize(1..4) {
            damage(&mut schema, random);
        }
        let _ = ReplyParser::plain(&MODEL.tokenizer, as_json(&lenient(schema.clone())));
        let Ok(parser) = ReplyParser::plain(&MODEL.tokenizer, as_json(&JsonFormat::new(schema.clone()))) else {
            return;
        };
        if let Some(reply) = MODEL.sample_randomly(parser, random.bool(), 100, random) {
            let value = serde_json::from_str(&reply.answer).unwrap();
            // The other validator judges only what it takes for a schema.
            if jsonschema::validator_for(&schema).is_ok() {
                assert_valid(&schema, &value);
            }
        }
    });
}

#[test]
fn damaged_calls() {
    fuzz(100, |random| {
        let format = random.choice(FORMATS).unwrap();
        let (schema, arguments) = random_schemas::object(random, 1);
        let name = random.choice(["f", "f", "g"]).unwrap();
        let calls = format.calls(&[(name, &arguments), ("f", &arguments)], &mut Speller::random(random));
        let reasoning = format.think(&calls);
        let written =
            scramble(&[random.choice(["", "a <b>\n", &reasoning]).unwrap(), &calls].concat(), &reasoning, random);
        let is_strict = random.bool();
        let choice =
            random.choice([ToolChoice::Auto, ToolChoice::Auto, ToolChoice::Required, ToolChoice::None]).unwrap();
        let mut parser = MODEL.parser(format, &chat_with(&schema, is_strict, choice), FREE).unwrap();

        // The model keeps to its text wherever it may.
        let mut parts = Vec::new();
        for wanted in written.into_iter().map(u32::from).chain([MODEL.end(); 50]) {
            let mut token = wanted;
            if !parser.allows(wanted).unwrap() {
                let mut logits = Vec::from_iter((0..=MODEL.end()).map(|_| random.f32()));
                parser
                    .mask_logits(&mut logits)
                    .unwrap_or_else(|cause| panic!("{cause} after {:?} under {schema}", parser.text));
                token = (0..).zip(logits).max_by(|first, second| first.1.total_cmp(&second.1)).unwrap().0;
            }
            parts.extend(parser.push(token).unwrap());
            if token == MODEL.end() {
                let calls = Reply::of(parts.into_iter().chain(parser.finish())).parsed_calls();
                if is_strict {
                    for call in calls.as_array().unwrap() {
                        assert_valid(&schema, &call[1]);
                    }
                }
                return;
            }
        }
    });
}

#[test]
fn damaged_grammars() {
    const GBNF: &str =
        "root ::= (item \",\"){1,3} [^a-c\\n]? # é\nitem ::= \"(\" root* \")\" | [0-9\\u00e9]+ . | item \"x\" |";
    const LARK: &str = "?start: item~1..3 [A]\nitem: \"(\" start* \")\"i | item A\n | /[0-9]{2}|\\p{L}/i\nA: \"a\"..\"c\"\n%import common.WS\n%ignore WS";
    const REGEX: &str = r"^(?:[\w-]{1,3}|\u00e9?(b*)*[^\s\]]\x41{2,})\.(?i:é)$";
    fuzz(100, |random| {
        let source = random.choice([GBNF, LARK, REGEX]).unwrap();
        let damaged = String::from_utf8_lossy(&scramble(source, random.choice([GBNF, LARK, REGEX]).unwrap(), random))
            .into_owned();
        let _ = ReplyParser::plain(&MODEL.tokenizer, as_json(&JsonFormat::new(json!({"pattern": damaged}))));
        if let Ok(grammar) = if source == REGEX { Grammar::regex(&damaged) } else { Grammar::parse(&damaged) } {
            let parser = ReplyParser::plain(&MODEL.tokenizer, ReplyRules { grammar: Some(&grammar), ..FREE }).unwrap();
            MODEL.sample_randomly(parser, random.bool(), 6, random);
        }
    });
}
