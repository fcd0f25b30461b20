//! What publishers' templates write for a reply is read back as that reply. They are not kept in this repository.

#[allow(dead_code)]
mod support;

use serde_json::{Value, json};
use support::{byte_level, from_gguf, gemma, published_templates};
use tensorweld_text::{
    Chat, ChatTemplate, Effort, Message, Part, ReplyParser, ReplyRules, Tokenizer, Tool, ToolCall, ToolChoice,
};

/// What follows a turn of calls in each family.
const ENDS: [&str; 4] = ["<|im_end|>", "<|observation|>", "<|tool_response>", "<｜end▁of▁sentence｜>"];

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
    let arguments = json!({"path": "a\n'b' \"é\" <盆栽>", "limit": null, "rows": [{"b": true}], "all": false});
    let mut calling = Message::assistant("");
    calling.reasoning = Some("Two\ncalls.".into());
    calling.calls = vec![ToolCall::new("1", "read", arguments.to_string()), ToolCall::new("2", "wait", "{}")];

    for path in published_templates() {
        let is_gemma = std::fs::read_to_string(&path).unwrap().contains("<|turn>");
        let tokenizer = from_gguf(if is_gemma { gemma() } else { byte_level() }, Tokenizer::open).unwrap();
        let template = ChatTemplate::from_file(&path).unwrap();
        let mut chat = Chat::new([Message::user("?")]).with_tool(read.clone()).with_tool(wait.clone());
        chat.effort = Some(Effort::High);
        let mut later = chat.clone();
        later.messages.extend([calling.clone(), Message::tool("1", "x"), Message::tool("2", "y")]);
        let [prompt, later] = [&chat, &later].map(|chat| template.prompt(chat, &tokenizer).unwrap());
        let rest = later.text.strip_prefix(&prompt.text).expect("the turn extends its prompt");
        let reply = &rest[..ENDS.iter().filter_map(|end| rest.find(end)).min().expect("the turn ends")];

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
            assert_eq!(
                Value::from_iter(calls.iter().map(parsed)),
                json!([["read", arguments], ["wait", {}]]),
                "{path:?}"
            );
            assert_eq!(Some(reasoning), calling.reasoning, "{path:?}");
        }
    }
}
