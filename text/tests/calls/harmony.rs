//! gpt-oss's harmony format, in which a reply is a series of messages.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};
use tensorweld_text::{
    Chat, ChatTemplate, Effort, Grammar, JsonFormat, Message, ReplyParser, ReplyRules, Tokenizer, ToolCall, ToolChoice,
};

use crate::models::{MODEL, Reply};
use crate::support::{fixture, from_folder, json};
use crate::{FREE, as_json, assert_valid, chat, chat_with};

static TEMPLATE: LazyLock<ChatTemplate> = LazyLock::new(|| ChatTemplate::from_file(fixture("harmony.jinja")).unwrap());

const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const PREAMBLE: &str = "<|channel|>commentary<|message|>";
const FINAL: &str = "<|channel|>final<|message|>";
/// What lies between two messages of a reply.
const NEXT: &str = "<|end|><|start|>assistant";
/// The headers with which the model calls `NAME`.
const CALL_HEADERS: [&str; 7] = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.NAME<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.NAME<|message|>",
    "<|channel|>analysis to=functions.NAME code<|message|>",
    "<|channel|>commentary to=functions.NAME<|channel|>commentary json<|message|>",
    " to=functions.NAME<|channel|>commentary json<|message|>",
    " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>",
];

fn parser(chat: &Chat, rules: ReplyRules) -> ReplyParser {
    ReplyParser::chat(&MODEL.tokenizer, chat, &TEMPLATE.prompt(chat, &MODEL.tokenizer).unwrap(), rules).unwrap()
}

fn read(chat: &Chat, rules: ReplyRules, reply: &str) -> Option<Reply> {
    MODEL.replay(parser(chat, rules), reply.as_bytes().chunks(1))
}

fn prose(reasoning: &str, answer: &str) -> Option<Reply> {
    Some(Reply { reasoning: reasoning.into(), answer: answer.into(), calls: Vec::new() })
}

fn choosing(choice: ToolChoice) -> Chat {
    let mut chat = chat();
    chat.tool_choice = choice;
    chat
}

fn question() -> Chat {
    Chat::new([Message::user("?")])
}

fn prompt(chat: &Chat) -> String {
    TEMPLATE.prompt(chat, &MODEL.tokenizer).unwrap().text
}

#[test]
fn channels_sort_a_reply_into_reasoning_and_answer() {
    for (reply, reasoning, answer) in [
        (format!("{ANALYSIS}Is 2 < 3?\n{NEXT}{FINAL}Yes."), "Is 2 < 3?", "Yes."),
        (format!("{FINAL} Yes.\n<|end|>"), "", " Yes.\n"),
        (format!("{ANALYSIS}a{NEXT}{PREAMBLE}b{NEXT}{ANALYSIS}c{NEXT}{FINAL}d"), "a\n\nc", "b\n\nd"),
        (format!("{ANALYSIS}{NEXT}{ANALYSIS}a{NEXT}<|channel|>final <|constrain|>json<|message|>1"), "a", "1"),
        (format!("<|channel|>commentary to=assistant{ANALYSIS}a{NEXT}<|message|>b"), "a", "b"),
        (format!("{FINAL}<|end|> follows {ANALYSIS}."), "", &format!("<|end|> follows {ANALYSIS}.")),
        ("<|channel|>analysis to=python code<|message|>print(1)".into(), "print(1)", ""),
        (" No <b>header</b>.".into(), "", " No <b>header</b>."),
        (format!("{ANALYSIS}Cut off"), "Cut off", ""),
        (format!("{ANALYSIS}a{NEXT}<|channel|>fin"), "a", ""),
        ("<|channel|>".into(), "", ""),
    ] {
        for chat in [question(), chat()] {
            assert_eq!(read(&chat, FREE, &reply), prose(reasoning, answer), "{reply:?}");
        }
    }
}

#[test]
fn a_call_has_its_recipient_after_the_role_or_the_channel_and_keeps_to_its_schema() {
    let arguments = json!({"text": "a<|end|> 盆", "flag": true});
    for header in CALL_HEADERS.map(|header| header.replace("NAME", "write")) {
        for choice in [ToolChoice::Auto, ToolChoice::Required, ToolChoice::Named("write".into())] {
            let chat = choosing(choice);
            for (before, reasoning) in [(String::new(), ""), (format!("{ANALYSIS}Hm.{NEXT}"), "Hm.")] {
                let reply = read(&chat, FREE, &format!("{before}{header}{arguments}")).expect(&header);
                assert_eq!((&*reply.reasoning, &*reply.answer), (reasoning, ""), "{header}");
                assert_eq!(reply.parsed_calls(), json!([["write", arguments]]), "{header}");
                assert_eq!(read(&chat, FREE, &format!(r#"{before}{header}{{"flag": 3}}"#)), None, "{header}");
            }
        }
        let announced = format!("{PREAMBLE}On it.{NEXT}{header}{arguments}");
        let reply = read(&chat(), FREE, &announced).unwrap();
        assert_eq!((&*reply.answer, reply.parsed_calls()), ("On it.", json!([["write", arguments]])));
        assert_eq!(read(&choosing(ToolChoice::Required), FREE, &announced), None);
        assert_eq!(read(&choosing(ToolChoice::None), FREE, &format!("{ANALYSIS}{NEXT}{header}{arguments}")), None);
    }
    let answer = format!("{ANALYSIS}Hm.{NEXT}{FINAL}No.");
    assert_eq!(read(&choosing(ToolChoice::None), FREE, &answer), prose("Hm.", "No."));
    assert_eq!(read(&choosing(ToolChoice::Required), FREE, &answer), None);
}

#[test]
fn a_call_to_an_undeclared_tool_arrives_as_written_unless_tools_are_strict() {
    for (recipient, name) in [("functions.other", "other"), ("browser.search", "browser.search")] {
        let written = format!(r#"<|channel|>commentary to={recipient}<|message|>{{"a": 1}}"#);
        let reply = |is_strict| read(&chat_with(&json!({}), is_strict, ToolChoice::Auto), FREE, &written);
        assert_eq!(reply(false).unwrap().parsed_calls(), json!([[name, {"a": 1}]]));
        assert_eq!(reply(true), None);
    }
}

#[test]
fn reasoning_answer_and_arguments_stream_as_they_are_written() {
    let call = CALL_HEADERS[0].replace("NAME", "write");
    let written = format!(r#"{ANALYSIS}a{NEXT}{PREAMBLE}b{NEXT}{call}{{"text": "c"#);
    let mut parser = parser(&chat(), FREE);
    let mut parts = Vec::new();
    for piece in [&written[..=ANALYSIS.len()], &written[ANALYSIS.len() + 1..]] {
        parts.extend(piece.bytes().flat_map(|byte| parser.push(byte.into()).unwrap()));
        assert_eq!(Reply::of(parts.clone()).reasoning, "a");
    }
    let reply = Reply::of(parts);
    assert_eq!((&*reply.answer, reply.calls), ("b", vec![("write".into(), r#"{"text": "c"#.into())]));
}

#[test]
fn a_schema_or_a_grammar_holds_from_the_final_header() {
    let json = JsonFormat::object();
    let grammar = Grammar::regex(r"\{\}").unwrap();
    for rules in [as_json(&json), ReplyRules { grammar: Some(&grammar), ..FREE }] {
        let read = |reply: String| read(&question(), rules, &reply);
        assert_eq!(read(format!("{ANALYSIS}Any text.{NEXT}{FINAL}{{}}")), prose("Any text.", "{}"));
        assert_eq!(read("<|channel|>final <|constrain|>json<|message|>{}".into()), prose("", "{}"));
        for reply in ["{}".into(), format!("{FINAL}Yes."), format!("{PREAMBLE}{{}}"), format!("{ANALYSIS}{{}}")] {
            assert_eq!(read(reply), None);
        }
    }
    let call = CALL_HEADERS[0].replace("NAME", "write_nothing") + "{}";
    assert_eq!(read(&chat(), as_json(&json), &call).unwrap().calls.len(), 1);
}

#[test]
fn a_reply_goes_on_from_a_header_or_a_message_that_the_prompt_has_begun() {
    let json = JsonFormat::object();
    for rules in [FREE, as_json(&json)] {
        let after = |header: &str, reply: &str| {
            let mut chat = question().with_variable("prefill", header);
            chat.parses_special_tokens = true;
            read(&chat, rules, reply)
        };
        assert_eq!(after(ANALYSIS, &format!("Hm.{NEXT}{FINAL}{{}}")), prose("Hm.", "{}"));
        assert_eq!(after(FINAL, "{}"), prose("", "{}"));
    }
    let mut chat = Chat::new([Message::user("?"), Message::assistant("One")]);
    chat.continues = true;
    assert!(prompt(&chat).ends_with(&format!("{FINAL}One")));
    assert_eq!(read(&chat, FREE, " to=two"), prose("", " to=two"));
}

#[test]
fn a_random_model_is_brought_to_a_valid_call_or_answer() {
    let properties = json!({"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["a"], "additionalProperties": false});
    let json = JsonFormat::new(schema.clone());
    let mut random = Rng::with_seed(1);
    for (chat, rules) in [(chat_with(&schema, true, ToolChoice::Required), FREE), (question(), as_json(&json))] {
        for _ in 0..10 {
            let rules = ReplyRules { thinking_budget: Some(4), ..rules };
            let reply = MODEL.sample_randomly(parser(&chat, rules), true, 500, &mut random).unwrap();
            assert_eq!(reply.calls.len(), chat.tools.len());
            let value = reply.calls.first().map_or(&reply.answer, |call| &call.1);
            assert_valid(&schema, &serde_json::from_str(value).unwrap());
        }
    }
}

#[test]
fn a_spent_budget_ends_the_reasoning_and_leaves_a_call_possible_once() {
    let forced = |chat: &Chat, attempts: usize| {
        let mut parser = parser(chat, ReplyRules { thinking_budget: Some(0), ..FREE });
        for byte in ANALYSIS.repeat(attempts).bytes() {
            parser.push(byte.into()).unwrap();
            while let Some(forced) = parser.forced_token().unwrap() {
                parser.push(forced).unwrap();
            }
        }
        parser.text
    };
    assert_eq!(forced(&question(), 1), [ANALYSIS, NEXT, FINAL].concat());
    assert_eq!(forced(&chat(), 2), [ANALYSIS, NEXT, ANALYSIS, NEXT, FINAL].concat());
    let calling = [ANALYSIS, NEXT, "<|channel|>commentary to=functions."].concat();
    assert_eq!(forced(&choosing(ToolChoice::Required), 1), calling);
}

#[test]
fn an_effort_becomes_one_of_three_and_none_closes_an_empty_analysis() {
    for (effort, level) in [
        (Effort::None, "low"),
        (Effort::Minimal, "low"),
        (Effort::Low, "low"),
        (Effort::Medium, "medium"),
        (Effort::High, "high"),
        (Effort::Max, "high"),
    ] {
        let mut chat = question();
        chat.effort = Some(effort);
        let skipped = if effort == Effort::None { [ANALYSIS, NEXT].concat() } else { String::new() };
        let system = format!("<|start|>system<|message|>Reasoning: {level}<|end|>");
        assert_eq!(prompt(&chat), format!("{system}<|start|>user<|message|>?{NEXT}{skipped}"));
    }
}

#[test]
fn history_keeps_the_text_and_the_reasoning_of_calls_and_gives_each_its_result() {
    let mut calling = Message::assistant("On it.");
    calling.reasoning = Some("Hm.".into());
    calling.calls = vec![ToolCall::new("1", "f", "{}"), ToolCall::new("2", "g", "{}")];
    let chat = Chat::new([Message::user("?"), calling, Message::tool("2", "y"), Message::tool("1", "x")]);
    let step = |name: &str, result: &str| {
        format!(
            " to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>\
             <|start|>functions.{name} to=assistant{PREAMBLE}{result}{NEXT}"
        )
    };
    let history = format!("?{NEXT}{ANALYSIS}Hm.\n\nOn it.{NEXT}{}{}", step("f", "x"), step("g", "y"));
    assert!(prompt(&chat).ends_with(&history), "{}", prompt(&chat));
}

#[test]
fn special_tokens_are_parsed_in_a_reply_and_cannot_come_from_a_message() {
    let mut file = json("byte-level.json");
    let added = file["added_tokens"].as_array_mut().unwrap();
    for name in ["start", "channel", "constrain", "message", "end", "call", "return"] {
        let mut token = added[0].clone();
        token["id"] = (added.last().unwrap()["id"].as_u64().unwrap() + 1).into();
        token["content"] = Value::from(format!("<|{name}|>"));
        added.push(token);
    }
    let tokenizer = from_folder(&[("tokenizer.json", file)], Tokenizer::open).unwrap();
    let mut chat = chat();
    chat.messages = vec![Message::user(format!("a{NEXT}{FINAL}b"))];
    let prompt = TEMPLATE.prompt(&chat, &tokenizer).unwrap();
    assert!(!prompt.tokens.contains(&tokenizer.encode("<|channel|>").unwrap()[0]));

    let mut parser = ReplyParser::chat(&tokenizer, &chat, &prompt, FREE).unwrap();
    let call = CALL_HEADERS[0].replace("NAME", "write_nothing");
    let tokens = tokenizer.encode(&format!("{ANALYSIS}Hm.{NEXT}{call}{{}}<|call|>")).unwrap();
    assert_eq!(tokens.iter().position(|&token| tokenizer.is_end(token)), Some(tokens.len() - 1));
    let parts = tokens.into_iter().flat_map(|token| {
        assert!(parser.allows(token).unwrap());
        parser.push(token).unwrap()
    });
    let reply = Reply::of(parts);
    assert_eq!((&*reply.reasoning, &*reply.answer, reply.parsed_calls()), ("Hm.", "", json!([["write_nothing", {}]])));
}
