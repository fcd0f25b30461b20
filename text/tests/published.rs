//! What publishers' templates write for a reply is read back as that reply. They are not kept in this repository.

#[allow(dead_code)]
mod support;

use serde_json::{Value, json};
use support::{byte_level, from_gguf, gemma, published_templates};
use tensorweld_text::{
    Chat, ChatTemplate, Effort, Message, Part, ReplyParser, ReplyRules, Tokenizer, Tool, ToolCall, ToolChoice,
};

/// What follows a turn of calls in each family.
const ENDS: [&str; 9] = [
    "<|im_end|>",
    "<|observation|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|end_of_text|>",
    "<|call|>",
    "<|end|>\n",
    "<|eot_id|>",
    "[e~[",
];

/// The reply that leads from `prompt` to the `later` one, in which it is history.
fn reply_between(prompt: &str, later: &str) -> String {
    // A template may drop the reasoning of an earlier reply, with the tags that its prompt ended in.
    let shortened = ["<think>\n</think>", "<think>\n"].iter().find_map(|tags| prompt.strip_suffix(tags));
    let (closing, rest) = match later.strip_prefix(prompt) {
        Some(rest) => ("", rest),
        None => {
            let rest = shortened.and_then(|prompt| later.strip_prefix(prompt));
            let closing = if prompt.ends_with("</think>") { "" } else { "</think>" };
            (closing, rest.unwrap_or_else(|| panic!("{later:?} does not extend {prompt:?}")))
        }
    };
    let end = ENDS.iter().filter_map(|end| rest.find(end)).min();
    [closing, &rest[..end.unwrap_or_else(|| panic!("{rest:?} does not end"))]].concat()
}

#[test]
#[ignore = "needs a folder of publishers' templates, in TENSORWELD_TEMPLATES"]
fn a_rendered_turn_of_reasoning_and_calls_passes_its_grammar_and_parses_back() {
    let properties = json!({
        "path": {"type": "string"},
        "limit": {"type": ["number", "null"]},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"b": {"type": "boolean"}}}},
        "all": {"type": "boolean"},
    });
    let read = Tool::new("read", "Reads.", json!({"type": "object", "properties": properties})).unwrap();
    let wait = Tool::from_json(json!({"name": "wait", "description": "Waits."})).unwrap();

    for path in published_templates() {
        println!("{}", path.display());
        let source = std::fs::read_to_string(&path).unwrap();
        let is_gemma = source.contains("<|turn>");
        // LFM2.5's template puts a string between single quotes without escaping its own, so nothing could read that.
        let text = if source.contains("<|tool_call_start|>") { "a\n\"é\" <盆栽>" } else { "a\n'b' \"é\" <盆栽>" };
        let arguments = json!({"path": text, "limit": null, "rows": [{"b": true}], "all": false});
        let mut calling = Message::assistant("");
        calling.reasoning = Some("Two\ncalls.".into());
        calling.calls = vec![ToolCall::new("1", "read", arguments.to_string()), ToolCall::new("2", "wait", "{}")];

        let tokenizer = from_gguf(if is_gemma { gemma() } else { byte_level() }, Tokenizer::open).unwrap();
        let template = ChatTemplate::from_file(&path).unwrap();
        let mut chat = Chat::new([Message::user("?")]).with_tool(read.clone()).with_tool(wait.clone());
        chat.effort = Some(Effort::High);
        let mut later = chat.clone();
        later.messages.extend([calling.clone(), Message::tool("1", "x"), Message::tool("2", "y")]);
        let [prompt, later] = [&chat, &later].map(|chat| template.prompt(chat, &tokenizer).unwrap());
        let reply = reply_between(&prompt.text, &later.text);
        // A template may leave out reasoning, and gpt-oss's has a turn for each call.
        let written_reasoning = calling.reasoning.clone().filter(|text| later.text.contains(text)).unwrap_or_default();
        let written_calls = [json!(["read", arguments]), json!(["wait", {}])];
        let written_calls = &written_calls[..if later.text.contains("<|call|>") { 1 } else { 2 }];

        for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
            chat.tool_choice = tool_choice;
            let mut parser = ReplyParser::chat(&tokenizer, &chat, &prompt, ReplyRules::default()).unwrap();
            let mut reasoning = String::new();
            let mut calls = Vec::new();
            let end = if is_gemma { "<|tool_response>" } else { "<|im_end|>" };
            for token in tokenizer.encode(&format!("{reply}{end}")).unwrap() {
                assert!(parser.allows(token).unwrap(), "{path:?} is refused after {:?}", parser.text);
                for part in parser.push(token).unwrap() {
                    match part {
                        Part::Reasoning(text) => reasoning += &text,
                        Part::Answer(text) => panic!("{path:?} leaks {text:?}"),
                        Part::Call(call) => calls.push(call),
                        Part::Arguments(json) => calls.last_mut().unwrap().arguments += &json,
                    }
                }
            }
            let parsed = |call: &ToolCall| json!([call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()]);
            assert_eq!(Vec::from_iter(calls.iter().map(parsed)), written_calls, "{path:?}");
            assert_eq!(reasoning, written_reasoning, "{path:?}");
        }
    }
}
