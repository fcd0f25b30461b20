//! Which texts are tool calls and which are not, and which constraints apply to a call.

use serde_json::json;
use tensorweld_text::{Chat, JsonFormat, Message, Part, Tool, ToolChoice};

use crate::formats::{DSML, FORMATS, GEMMA, GLM, HERMES, LFM2, LLAMA, MAIN_FORMATS, QWEN, Style};
use crate::models::{MODEL, Reply, read};
use crate::spelling::Speller;
use crate::{FREE, as_json, chat, chat_with};

fn text(answer: &str) -> Option<Reply> {
    Some(Reply { answer: answer.into(), ..Reply::default() })
}

#[test]
fn every_format_gives_typed_arguments_and_verbatim_strings() {
    let awkward =
        "\n say \"hi\" \\n 盆栽\t</parameter>\nx</arg_value> </b> </tool_call> </｜DSML｜parameter>. }, 12 \n";
    let rows = json!([{"id": 1.5, "tag": "</arg_value><arg_key>"}, {"id": -2}]);
    for arguments in [
        json!({"text": awkward, "count": 12, "flag": true, "mode": "7", "rows": rows, "label": null}),
        json!({"text": "123", "count": null, "flag": false, "rows": [], "label": "true"}),
        json!({"text": "", "flag": false}),
    ] {
        for (format, choice) in
            FORMATS.into_iter().flat_map(|format| [(format, ToolChoice::Auto), (format, ToolChoice::Required)])
        {
            let said = if choice == ToolChoice::Auto && format != LLAMA { "Sure." } else { "" };
            let mut chat = chat();
            chat.tool_choice = choice;
            let calls = format.calls(&[("write", &arguments), ("write_nothing", &json!({}))], &mut Speller::plain());
            let written = format!("{}{said}\n\n{calls}\n", format.think("Is 2 < 3?"));
            let reply = read(format, &chat, FREE, &written).unwrap_or_else(|| panic!("refused: {written}"));
            assert_eq!((&*reply.reasoning, &*reply.answer), ("Is 2 < 3?", said), "{written}");
            assert_eq!(reply.parsed_calls(), json!([["write", arguments], ["write_nothing", {}]]), "{written}");
        }
    }
}

#[test]
fn the_variants_that_models_write_are_read() {
    let arguments = r#"{"flag": true, "text": "a"}"#;
    for (format, written) in [
        (
            QWEN,
            "<tool_call><function=write><parameter=flag>True</parameter><parameter=text>a</parameter></function></tool_call>",
        ),
        (QWEN, "<tool_call><function=write><parameter=flag>true</parameter><parameter=text>a</parameter></function>"),
        (
            GLM,
            "<tool_call>write\n<arg_key>flag</arg_key>\n<arg_value>true</arg_value>\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n</tool_call>",
        ),
        (GEMMA, "<|tool_call>call:write{flag: true, text: \"a\"}<tool_call|>"),
        (GEMMA, "<|channel>thought\nHm.<|tool_call>call:write{flag:true,text:<|\"|>a<|\"|>}<tool_call|>"),
        (HERMES, &format!(r#"<tool_call>{{"arguments": {arguments}, "name": "write"}}</tool_call>"#)),
        (HERMES, &format!(r#"<tool_call>{{"name": "wr\u0069te", "id": "7", "parameters": {arguments}}}"#)),
        (LLAMA, &format!(r#"<|python_tag|>{{"type": "function", "name": "write", "parameters": {arguments}}}"#)),
    ] {
        let reply = read(format, &chat(), FREE, written).expect(written);
        assert_eq!(reply.parsed_calls(), json!([["write", {"flag": true, "text": "a"}]]), "{written}");
    }
    let lines = read(LFM2, &chat(), FREE, "<|tool_call_start|>[write(flag=True, text='a\nb')]<|tool_call_end|>");
    assert_eq!(lines.unwrap().parsed_calls(), json!([["write", {"flag": true, "text": "a\nb"}]]));
    let bare = read(HERMES, &chat(), FREE, r#"<tool_call>{"name": "write_nothing"}</tool_call>"#).unwrap();
    assert_eq!(bare.parsed_calls(), json!([["write_nothing", {}]]));
    let python = QWEN.call("write", &json!({"flag": true, "text": "[1]", "rows": "[{'id': 1}]"}));
    assert_eq!(
        read(QWEN, &chat(), FREE, &python).unwrap().calls[0].1,
        r#"{"flag":true,"text":"[1]","rows":[{"id":1}]}"#
    );
}

#[test]
fn a_mention_of_the_tags_is_text() {
    for format in FORMATS {
        let call = format.call("write_nothing", &json!({}));
        let tag = &call[..call.find(['>', ']', ':']).unwrap() + 1];
        let end = call.rfind('<').filter(|&start| start > 0).map_or("", |start| &call[start..]);
        for prose in [
            format!("The tag {tag} opens a call."),
            format!("Use {tag} and {end}, as in {tag}"),
            format!("{tag}...{end}"),
        ] {
            for is_strict in [false, true] {
                // Its one tag is the whole opening, after which a strict tool's name must come.
                if !(is_strict && call.starts_with("<function=")) {
                    assert_eq!(
                        read(format, &chat_with(&json!({}), is_strict, ToolChoice::Auto), FREE, &prose),
                        text(&prose)
                    );
                }
            }
        }
    }
    let answer = r#"{"name": "write", "age": 3}"#;
    assert_eq!(read(LLAMA, &chat(), FREE, answer), text(answer));
}

#[test]
fn a_call_to_an_undeclared_tool_arrives_as_written_unless_tools_are_strict_or_forced() {
    for format in FORMATS {
        for name in ["show_file", "ff", "functions.f"] {
            let written = format.call(name, &json!({"path": "b.txt"}));
            let reply = |is_strict, choice| read(format, &chat_with(&json!({}), is_strict, choice), FREE, &written);
            assert_eq!(
                reply(false, ToolChoice::Auto).unwrap().parsed_calls(),
                json!([[name, {"path": "b.txt"}]]),
                "{written}"
            );
            assert!(reply(true, ToolChoice::Auto).is_none_or(|reply| reply.calls.is_empty()), "{written}");
            assert_eq!(reply(false, ToolChoice::Required), None, "{written}");
        }
    }
}

#[test]
fn a_call_to_an_undeclared_tool_is_text_if_no_client_could_read_its_arguments() {
    for value in ["1e999".to_owned(), "[".repeat(200) + &"]".repeat(200)] {
        let written = format!(r#"<tool_call>{{"name": "other", "arguments": {{"a": {value}}}}}</tool_call>"#);
        assert_eq!(read(HERMES, &chat(), FREE, &written), text(&written));
    }
}

#[test]
fn a_made_up_key_arrives_as_written_unless_the_tool_is_strict_or_forced() {
    let parameters = json!({"properties": {"force": {"type": "boolean"}}, "additionalProperties": false});
    for format in MAIN_FORMATS {
        let written = format.call("f", &json!({"follow": true}));
        let reply = |is_strict, choice| read(format, &chat_with(&parameters, is_strict, choice), FREE, &written);
        assert_eq!(reply(false, ToolChoice::Auto).unwrap().parsed_calls(), json!([["f", {"follow": true}]]));
        assert_eq!([reply(true, ToolChoice::Auto), reply(false, ToolChoice::Required)], [None, None]);
    }
}

#[test]
fn a_complete_call_to_a_declared_tool_counts_without_its_opening_tag() {
    let arguments = json!({"text": "7", "flag": true});
    for (format, opening) in [
        (QWEN, "<tool_call>\n"),
        (GLM, "<tool_call>"),
        (DSML, DSML.open),
        (HERMES, "<tool_call>\n"),
        (GEMMA, "<|tool_call>"),
        (LLAMA, ""),
    ] {
        let [declared, other] =
            ["write", "other"].map(|name| format!("Well.\n{}", &format.call(name, &arguments)[opening.len()..]));
        let reply = read(format, &chat(), FREE, &declared).unwrap();
        assert_eq!((&*reply.answer, reply.parsed_calls()), ("Well.", json!([["write", arguments]])), "{declared}");
        assert_eq!(read(format, &chat(), FREE, &other), text(&other));
    }
    let reply = read(QWEN, &chat(), FREE, "<function=write_nothing>\n</function>\nDone.").unwrap();
    assert_eq!((&*reply.answer, reply.parsed_calls()), ("Done.", json!([["write_nothing", {}]])));
    let example = "Write this:\n```\n{\"name\": \"write_nothing\", \"arguments\": {}}\n```";
    assert_eq!([HERMES, LLAMA].map(|format| read(format, &chat(), FREE, example)), [text(example), text(example)]);
}

#[test]
fn once_a_call_names_a_declared_tool_its_schema_holds() {
    for format in FORMATS {
        for arguments in [
            json!({"flag": true}),
            json!({"text": "a", "flag": 3}),
            json!({"text": "a", "flag": true, "mode": "c"}),
            json!({"text": "a", "flag": true, "rows": [{"tag": "no id"}]}),
        ] {
            let written = format.call("write", &arguments);
            assert_eq!(read(format, &chat(), FREE, &written), None, "{written}");
        }
    }
}

#[test]
fn a_raw_string_never_swallows_the_end_of_a_call_that_lacks_an_argument() {
    let parameters = json!({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": ["a", "b"]});
    for format in FORMATS.into_iter().filter(|format| matches!(format.style, Style::Tags(_))) {
        let written = format.call("f", &json!({"a": "x"}));
        let reply = read(format, &chat_with(&parameters, false, ToolChoice::Auto), FREE, &written).unwrap();
        assert_eq!(reply.parsed_calls(), json!([["f", {"a": "x"}]]), "{written}");

        // A strict tool refuses the end where it parts from the tag of a further argument.
        let mut parser = MODEL.parser(format, &chat_with(&parameters, true, ToolChoice::Auto), FREE).unwrap();
        let allowed =
            written.bytes().take_while(|&byte| parser.allows(byte.into()).unwrap() && parser.push(byte.into()).is_ok());
        let allowed = allowed.count();
        assert!(
            format.call("f", &json!({"a": "x", "b": "y"})).as_bytes().starts_with(&written.as_bytes()[..allowed]),
            "{written}"
        );
    }
}

#[test]
fn a_raw_string_that_was_too_short_to_close_can_close_at_its_limit() {
    let text = "x</arg_value>";
    let parameters = json!({"properties": {"a": {"type": "string", "minLength": text.len(), "maxLength": text.len()}}});
    let reply = read(GLM, &chat_with(&parameters, true, ToolChoice::Auto), FREE, &GLM.call("f", &json!({"a": text})));
    assert_eq!(reply.unwrap().parsed_calls(), json!([["f", {"a": text}]]));
}

#[test]
fn arguments_stream_before_their_call_ends() {
    for format in FORMATS {
        let written = format.call("write", &json!({"text": "a long text", "flag": true}));
        let mut parser = MODEL.parser(format, &chat(), FREE).unwrap();
        let beginning = written[..written.find(" text\"").or(written.find("g text")).unwrap()].bytes();
        let parts: Vec<Part> = beginning.flat_map(|byte| parser.push(byte.into()).unwrap()).collect();
        assert!(Reply::of(parts).calls[0].1.contains("\"a lon"), "{written}");
    }
}

#[test]
fn in_reasoning_a_whole_call_counts_and_a_mention_does_not() {
    for format in MAIN_FORMATS {
        let arguments = json!({"text": "12", "count": 12});
        let [call, unknown] = ["write", "unknown"].map(|name| format.call(name, &arguments));
        let reply = read(format, &chat(), FREE, &format.think(&format!("So: {call}"))).unwrap();
        assert_eq!((&*reply.reasoning, reply.parsed_calls()), ("So:", json!([["write", arguments]])));

        let mention = format!("I could write {unknown} or {}", &call[..call.find("12").unwrap() + 1]);
        let reply = read(format, &chat(), FREE, &(format.think(&mention) + "No.")).unwrap();
        assert_eq!(reply, Reply { reasoning: mention, answer: "No.".into(), calls: Vec::new() });
    }
}

#[test]
fn without_tools_tags_are_text_and_with_calls_forbidden_they_can_only_be_mentioned() {
    for format in MAIN_FORMATS {
        let call = format.call("write_nothing", &json!({}));
        assert_eq!(read(format, &Chat::new([Message::user("?")]), FREE, &call), text(&call));
        let mut chat = chat();
        chat.tool_choice = ToolChoice::None;
        assert_eq!([&call, &format!("Sure.\n{call}")].map(|reply| read(format, &chat, FREE, reply)), [None, None]);
        let mention = format!("The tag {} opens a call.", &call[..=call.find('>').unwrap()]);
        assert_eq!(read(format, &chat, FREE, &mention), text(&mention));
    }
}

#[test]
fn reasoning_opens_only_at_the_start() {
    for (opened, written, reasoning, answer) in [
        (true, "Is 2 < 3?\n</think>\n\nYes.", "Is 2 < 3?", "Yes."),
        (false, "\n<think>\nHm.\n</think>\n\nYes. </think>", "Hm.", "Yes. </think>"),
        (false, "<think>\n\n</think>\n\nYes.\n", "", "Yes.\n"),
        (false, " Write <think> first.", "", " Write <think> first."),
        (false, "<thin", "", "<thin"),
        (true, "Cut off at </thi", "Cut off at </thi", ""),
    ] {
        let reply = read(QWEN, &chat().with_variable("opened", opened), FREE, written).unwrap();
        assert_eq!((&*reply.reasoning, &*reply.answer), (reasoning, answer), "{written:?}");
    }
}

#[test]
fn a_call_that_is_cut_off_keeps_its_name_and_loses_its_tags() {
    let mut parser = MODEL.parser(QWEN, &chat(), FREE).unwrap();
    let written = "Well.\n<tool_call>\n<function=write>\n<parameter=text>\nab\n</param";
    let parts: Vec<Part> = written.bytes().flat_map(|byte| parser.push(byte.into()).unwrap()).collect();
    let reply = Reply::of(parts.into_iter().chain(parser.finish()));
    assert_eq!((&*reply.answer, reply.calls), ("Well.", vec![("write".into(), r#"{"text":"ab"#.into())]));
}

#[test]
fn a_schema_holds_from_the_end_of_reasoning_and_tags_inside_it_are_text() {
    let json = JsonFormat::object();
    let chat = chat().with_variable("opened", true);
    let read = |written: &str| read(GLM, &chat, as_json(&json), written);
    let answer = r#"{"a": "<tool_call>write_nothing</tool_call>"}"#;
    let reply = Reply { reasoning: "Hm.".into(), answer: answer.into(), calls: Vec::new() };
    assert_eq!(read(&format!("Hm.</think>\n{answer}")), Some(reply));
    assert_eq!(read("Hm.</think><tool_call>write_nothing</tool_call>").unwrap().calls.len(), 1);
    assert!(["Hm.", "Hm.</think>", "Hm.</think>Yes.", "</think>{"].iter().all(|written| read(written).is_none()));
}

#[test]
fn arguments_in_front_of_the_name_must_suit_the_tool_that_it_names() {
    let tool = |name: &str, kind: &str| {
        Tool::from_json(json!({"name": name, "parameters": {"properties": {"a": {"type": kind}}}, "strict": true}))
            .unwrap()
    };
    let mut chat = Chat::new([Message::user("?")]).with_tool(tool("f", "string")).with_tool(tool("g", "integer"));
    chat.tool_choice = ToolChoice::Required;
    let is_read = |value: &str, name: &str| {
        read(
            HERMES,
            &chat,
            FREE,
            &format!(r#"<tool_call>{{"arguments": {{"a": {value}}}, "name": "{name}"}}</tool_call>"#),
        )
        .is_some()
    };
    assert_eq!(
        [is_read("1", "g"), is_read("1", "f"), is_read("\"1\"", "f"), is_read("[]", "g")],
        [true, false, true, false]
    );
}
