//! Granite 3.3 puts tags around an answer that follows reasoning.

use tensorweld_text::{Chat, ChatTemplate, JsonFormat, Message, ReplyParser, ReplyRules};

use crate::models::MODEL;
use crate::{FREE, as_json};

/// The reasoning and the answer in a reply, unless it is rejected.
fn read(rules: ReplyRules, reply: &str) -> Option<[String; 2]> {
    let chat = Chat::new([Message::user("?")]);
    let template = ChatTemplate::new("Use <think></think> and <response></response>.").unwrap();
    let prompt = template.prompt(&chat, &MODEL.tokenizer).unwrap();
    let parser = ReplyParser::chat(&MODEL.tokenizer, &chat, &prompt, rules).unwrap();
    MODEL.replay(parser, reply.as_bytes().chunks(1)).map(|reply| [reply.reasoning, reply.answer])
}

#[test]
fn the_tags_are_dropped_only_around_an_answer_that_follows_reasoning() {
    for (reply, parts) in [
        ("<think>Hm.</think>\n<response>\nYes.\n</response>\n", ["Hm.", "Yes."]),
        ("<think>Hm.</think><response>End </response> so.</response>", ["Hm.", "End </response> so."]),
        ("<think>Hm.</think><response>Cut off", ["Hm.", "Cut off"]),
        ("<think>Hm.</think>No </response>", ["Hm.", "No </response>"]),
        ("<response>XML</response>", ["", "<response>XML</response>"]),
    ] {
        assert_eq!(read(FREE, reply).unwrap(), parts, "{reply:?}");
    }
}

#[test]
fn a_schema_holds_inside_the_tags() {
    let json = JsonFormat::object();
    for reply in ["<think>Hm.</think><response>{}</response>", "<think>Hm.</think>{}"] {
        assert_eq!(read(as_json(&json), reply).unwrap(), ["Hm.", "{}"]);
    }
    assert_eq!(read(as_json(&json), "<think>Hm.</think><response>Yes.</response>"), None);
}
