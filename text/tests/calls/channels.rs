//! What is peculiar to Gemma: its channels, its keys and its vocabulary.

use serde_json::json;
use tensorweld_text::{JsonFormat, ReplyParser, ReplyRules, Tokenizer, Tool, ToolChoice};

use crate::formats::GEMMA;
use crate::models::{MODEL, read};
use crate::support::{from_gguf, gemma};
use crate::{FREE, as_json, chat};

#[test]
fn gemma_may_reason_again_and_its_stray_marks_are_dropped() {
    for (reply, reasoning, answer) in [
        ("<|channel>thought\n<channel|>Yes.<channel|>", "", "Yes."),
        ("Yes.<|channel>thought\n<channel|><channel|>", "", "Yes."),
        ("<|channel><|channel>thought\nHm.<channel|>Yes.<|channel>", "Hm.", "Yes."),
        ("Yes.\n<|channel>thought\nOr?\n<channel|>\nNo.", "Or?", "Yes.\nNo."),
        ("<channel|><|channel>though <channel <|chan", "", "though <channel <|chan"),
    ] {
        for tool_choice in [ToolChoice::Auto, ToolChoice::None] {
            let mut chat = chat();
            chat.tool_choice = tool_choice;
            let parsed = read(GEMMA, &chat, FREE, reply).unwrap();
            assert_eq!((&*parsed.reasoning, &*parsed.answer), (reasoning, answer), "{reply:?}");
        }
    }
    let json = JsonFormat::object();
    let answer = r#"{"a": "<channel|> <|channel>thought"}"#;
    let rules = as_json(&json);
    assert_eq!(read(GEMMA, &chat(), rules, answer).unwrap().answer, answer);
}

#[test]
fn a_spent_budget_also_closes_reasoning_that_opens_again() {
    let mut parser =
        MODEL.parser(GEMMA, &chat(), ReplyRules { thinking_budget: Some(0), ..Default::default() }).unwrap();
    for token in MODEL.tokenizer.encode(&"<|channel>thought".repeat(2)).unwrap() {
        parser.push(token).unwrap();
        while let Some(forced) = parser.forced_token().unwrap() {
            parser.push(forced).unwrap();
        }
    }
    assert_eq!(parser.text, "<|channel>thought\n<channel|>".repeat(2));
}

#[test]
fn gemma_may_quote_the_keys_of_an_open_object() {
    let chat = chat().with_tool(Tool::new("f", "", json!({"type": "object"})).unwrap());
    let reply = r#"<|tool_call>call:f{"a-b":1,'c d':2,<|"|>e:f<|"|>:3,it's:4}<tool_call|>"#;
    let parsed = read(GEMMA, &chat, FREE, reply).unwrap();
    assert_eq!(parsed.parsed_calls(), json!([["f", {"a-b": 1, "c d": 2, "e:f": 3, "it's": 4}]]));
}

#[test]
fn a_grammar_sees_pieces_and_fallback_bytes_as_the_text_that_they_spell() {
    let tokenizer = &from_gguf(gemma(), Tokenizer::open).unwrap();
    let json = JsonFormat::new(json!({"const": "a 盆"}));
    let mut parser = ReplyParser::plain(tokenizer, as_json(&json)).unwrap();
    // The byte tokens follow the 17 special ones.
    let text = "\"a 盆\"".as_bytes();
    let byte_token = |byte: u8| u32::from(byte) + 17;
    for at in 0..text.len() {
        let mut logits = [0.0; 1000];
        parser.mask_logits(&mut logits).unwrap();
        for (id, logit) in (0..).zip(logits) {
            let bytes = tokenizer.bytes(id);
            let fits = !bytes.is_empty() && text[at..].starts_with(&bytes);
            assert_eq!((logit == 0.0, parser.allows(id).unwrap()), (fits, fits), "{bytes:?} at {at}");
        }
        parser.push(byte_token(text[at])).unwrap();
    }
    assert_eq!(parser.text.as_bytes(), text);
}
