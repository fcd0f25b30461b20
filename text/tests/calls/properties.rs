//! A valid reply is never changed, and a constrained one is always valid.

use fastrand::Rng;
use serde_json::{Value, json};
use tensorweld_text::{JsonFormat, ReplyParser, ToolChoice};

use crate::formats::{FORMATS, HERMES, LLAMA, MAIN_FORMATS, Style};
use crate::models::{MODEL, Model};
use crate::spelling::Speller;
use crate::support::json;
use crate::{FREE, as_json, assert_valid, by_value, chat_with, lenient, random_schemas};

/// Typical schemas of pydantic and zod, and then random ones, each with a value that meets it.
fn cases(random: &mut Rng, random_count: usize) -> Vec<(Value, Value)> {
    let typical = json("schemas.json");
    let typical = typical.as_object().unwrap().values().map(|case| (case["schema"].clone(), case["value"].clone()));
    typical.chain((0..random_count).map(|_| random_schemas::object(random, 2))).collect()
}

/// Cuts a text into chunks of random lengths, which may end inside a character, and makes a model that has them as
/// tokens.
fn cut<'t>(text: &'t str, random: &mut Rng) -> (Model, Vec<&'t [u8]>) {
    let mut rest = text.as_bytes();
    let longest = random.choice([2, 6, 40]).unwrap();
    let chunks = std::iter::from_fn(|| {
        rest.split_off(..random.usize(1..=longest).min(rest.len())).filter(|chunk| !chunk.is_empty())
    });
    let chunks = Vec::from_iter(chunks);
    (Model::new(chunks.iter().map(|chunk| chunk.to_vec())), chunks)
}

#[test]
fn a_valid_call_is_the_same_for_any_order_of_keys_any_escapes_and_any_cutting_into_tokens() {
    let mut random = Rng::with_seed(1);
    for (index, (schema, arguments)) in cases(&mut random, 6 * FORMATS.len()).into_iter().enumerate() {
        assert_valid(&schema, &arguments);
        // Each typical schema meets every way to write arguments, and the random ones go round the formats.
        let is_typical = schema.get("title").or(schema.get("$schema")).or(schema.get("$defs")).is_some();
        let formats =
            if is_typical { &MAIN_FORMATS[..] } else { std::slice::from_ref(&FORMATS[index % FORMATS.len()]) };
        for &format in formats {
            let choice =
                random.choice([ToolChoice::Auto, ToolChoice::Required, ToolChoice::Named("f".into())]).unwrap();
            let count = if matches!(choice, ToolChoice::Named(_)) { 1 } else { random.usize(1..=2) };
            let said = if choice == ToolChoice::Auto && format != LLAMA { "See <b> and {}." } else { "" };
            let reasoning = if random.bool() { "Hm, é <" } else { "" };
            let tagged_reasoning = if reasoning.is_empty() { String::new() } else { format.think(reasoning) };
            let calls = format.calls(&vec![("f", &arguments); count], &mut Speller::random(&mut random));
            let written = format!("{tagged_reasoning}{said}\n{calls}");

            let (model, chunks) = cut(&written, &mut random);
            let parser = model.parser(format, &chat_with(&schema, random.bool(), choice), FREE).unwrap();
            let reply = model.replay(parser, chunks).unwrap_or_else(|| panic!("refused: {written}\nschema: {schema}"));
            assert_eq!((&*reply.reasoning, &*reply.answer), (reasoning, said), "{written}");
            assert_eq!(
                by_value(&reply.parsed_calls()),
                by_value(&vec![json!(["f", arguments]); count].into()),
                "{written}"
            );
            assert!(format.style != Style::Json || written.contains(&reply.calls[0].1), "{written}");
        }
    }
}

#[test]
fn a_valid_json_answer_is_the_same_byte_for_byte() {
    let mut random = Rng::with_seed(2);
    let others = Vec::from_iter((0..100).map(|_| random_schemas::any(&mut random, 2)));
    for (schema, value) in cases(&mut random, 50).into_iter().chain(others) {
        assert_valid(&schema, &value);
        let format = match random.u8(..5) {
            0 if value.is_object() => JsonFormat::object(),
            1 => lenient(schema.clone()),
            _ => JsonFormat::new(schema.clone()),
        };
        let [before, after] = [(); 2].map(|()| random.choice(["", " ", "\n\n"]).unwrap());
        let written = [before, &Speller::random(&mut random).json(&value), after].concat();
        let (model, chunks) = cut(&written, &mut random);
        let parser = match random.bool() {
            true => ReplyParser::plain(&model.tokenizer, as_json(&format)),
            false => model.parser(HERMES, &chat_with(&json!({}), false, ToolChoice::Auto), as_json(&format)),
        };
        let answer = model.replay(parser.unwrap(), chunks).map(|reply| reply.answer);
        assert_eq!(answer, Some(written), "{schema}");
    }
}

#[test]
fn a_random_model_under_a_strict_schema_writes_valid_json() {
    let mut random = Rng::with_seed(3);
    let cases = cases(&mut random, 40);
    let mut finished = 0;
    for (index, (schema, _)) in cases.iter().enumerate() {
        let format = JsonFormat::new(schema.clone());
        let parser = ReplyParser::plain(&MODEL.tokenizer, as_json(&format)).unwrap();
        if let Some(reply) = MODEL.sample_randomly(parser, index < 10 || index % 4 > 0, 600, &mut random) {
            assert_valid(schema, &serde_json::from_str(&reply.answer).unwrap());
            finished += 1;
        }
    }
    assert!(finished >= cases.len() * 3 / 4, "{finished}");
}

#[test]
fn a_random_model_writes_valid_calls_to_a_strict_tool_in_every_format() {
    let mut random = Rng::with_seed(4);
    let cases = cases(&mut random, FORMATS.len());
    for (index, (schema, _)) in cases.iter().enumerate() {
        let format = FORMATS[index % FORMATS.len()];
        let chat = chat_with(schema, true, ToolChoice::Named("f".into()));
        let sample_randomly =
            |_| MODEL.sample_randomly(MODEL.parser(format, &chat, FREE).unwrap(), true, 900, &mut random);
        let calls = (0..4)
            .find_map(sample_randomly)
            .unwrap_or_else(|| panic!("{format:?} never ends under {schema}"))
            .parsed_calls();
        assert!(calls[0][0] == "f" && calls[1].is_null(), "{calls}");
        assert_valid(schema, &calls[0][1]);
    }
}
