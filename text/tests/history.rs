//! A conversation reaches each template in a shape that it can show in full.

#[allow(dead_code)]
mod support;

use serde_json::json;
use support::{assert_refused, byte_level, from_folder, from_gguf};
use tensorweld_text::{
    Chat, ChatTemplate, Effort, Message, ReplyParser, ReplyRules, Tokenizer, Tool, ToolCall, ToolChoice,
};

const TOOLS: &str = "{% for tool in tools or [] %}({{ tool.function.description }}){% endfor %}";

fn tokenizer() -> Tokenizer {
    from_gguf(byte_level(), Tokenizer::open).unwrap()
}

fn text(source: &str, chat: &Chat) -> String {
    ChatTemplate::new(source).unwrap().prompt(chat, &tokenizer()).unwrap().text
}

/// A template that shows tools, and then each message's role, `more` and its content.
fn showing(more: &str) -> String {
    format!("{TOOLS}{{% for m in messages %}}[{{{{ m.role }}}} {more}{{{{ m.content }}}}]{{% endfor %}}")
}

/// Two calls, whose results come in the other order.
fn round_trip() -> Chat {
    let mut calling = Message::assistant("");
    calling.calls = vec![ToolCall::new("call_first", "f", r#"{"a":1}"#), ToolCall::new("second002", "g", r#"{"b":2}"#)];
    let messages = [Message::user("?"), calling, Message::tool("second002", "y"), Message::tool("call_first", "x")];
    Chat::new(messages).with_tool(Tool::new("f", "Does.", json!({"type": "object"})).unwrap())
}

#[test]
fn a_template_keeps_its_own_tool_prompt_and_calls_without_a_parser_are_refused() {
    let source =
        showing("{% for call in m.tool_calls %}§{{ call.function.name }}{{ call.function.arguments }}{% endfor %}");
    let mut chat = round_trip();
    let prompt = ChatTemplate::new(&source).unwrap().prompt(&chat, &tokenizer()).unwrap();
    assert_eq!(prompt.text, "(Does.)[user ?][assistant §f{'a': 1}§g{'b': 2}][tool y][tool x]");
    assert_refused(ReplyParser::chat(&tokenizer(), &chat, &prompt, ReplyRules::default()), "format that has no parser");
    chat.tool_choice = ToolChoice::None;
    ReplyParser::chat(&tokenizer(), &chat, &prompt, ReplyRules::default()).unwrap();
}

#[test]
fn calls_that_a_template_leaves_out_are_written_as_its_prompt_asks() {
    let calls = [r#"{"name": "f", "arguments": {"a": 1}}"#, r#"{"name": "g", "arguments": {"b": 2}}"#];
    for (tag, written) in [
        ("<tool_call>", calls.map(|call| format!("<tool_call>\n{call}\n</tool_call>")).join("\n")),
        ("<|tool_call|>", format!("<|tool_call|>[{}]", calls.join(","))),
        ("List of tools: ", "<|tool_call_start|>[f(a=1),g(b=2)]<|tool_call_end|>".to_owned()),
    ] {
        let source = format!("Use {tag}.{}", showing(""));
        assert!(ChatTemplate::new(&source).unwrap().knows_tools());
        assert_eq!(
            text(&source, &round_trip()),
            format!("Use {tag}.(Does.)[user ?][assistant {written}][tool y][tool x]")
        );
    }
}

#[test]
fn a_template_that_takes_one_call_gets_each_with_its_result() {
    let first = "{{ m.tool_calls[0].function.arguments|tojson if m.tool_calls }}";
    for more in [first.to_owned(), format!("{{{{ raise_exception('One.') if m.tool_calls|length > 1 }}}}{first}")] {
        let source = showing(&more.replace("m.tool_calls|length", "(m.tool_calls or [])|length"));
        assert_eq!(
            text(&source, &round_trip()),
            r#"(Does.)[user ?][assistant {"a": 1}][tool x][assistant {"b": 2}][tool y]"#
        );
    }
}

#[test]
fn arguments_are_text_and_results_have_names_where_the_template_needs_that() {
    let source = showing(
        "{% for call in m.tool_calls %}{{ '' + call.function.arguments }}{% endfor %}{{ m.name + '=' if m.role == 'tool' }}",
    );
    assert_eq!(text(&source, &round_trip()), r#"(Does.)[user ?][assistant {"a":1}{"b":2}][tool g=y][tool f=x]"#);
}

#[test]
fn ids_have_nine_characters_where_the_template_demands_that() {
    let source = showing(
        "{% for id in (m.tool_calls or [])|map(attribute='id')|list + [m.tool_call_id] if id %}\
         {{ raise_exception('Nine.') if id|length != 9 or not id.isalnum() }}#{{ id }}#{% endfor %}{{ m.tool_calls|tojson }}",
    );
    let text = text(&source, &round_trip());
    let [first, second, second_result, first_result] = Vec::from_iter(text.split('#').skip(1).step_by(2))[..] else {
        panic!("{text}")
    };
    assert!(first == first_result && [second, second_result] == ["second002"; 2] && first != second, "{text}");
}

#[test]
fn a_conversation_that_a_template_refuses_gets_a_first_user_and_alternating_speakers() {
    let calls = showing("{{ m.tool_calls|map(attribute='function.arguments')|list if m.tool_calls }}");
    let needs_user =
        format!("{{{{ raise_exception('No query.') if 'user' not in messages|map(attribute='role') }}}}{calls}");
    let mut compacted = round_trip();
    compacted.messages[0] = Message::system("So far.");
    assert_eq!(
        text(&needs_user, &compacted),
        "(Does.)[system So far.][user ][assistant [{'a': 1}, {'b': 2}]][tool y][tool x]"
    );

    let alternating = showing("{{ raise_exception('Alternate.') if (m.role == 'user') != (loop.index is odd) }}");
    let chat = Chat::new([Message::user("a"), Message::user("b"), Message::assistant("c"), Message::assistant("d")]);
    assert_eq!(text(&alternating, &chat), "[user a\n\nb][assistant c\n\nd]");
}

#[test]
fn a_name_goes_where_the_template_puts_it_or_else_in_front_of_the_text() {
    let mut message = Message::user("Hi");
    message.name = Some("Ann".into());
    let chat = Chat::new([message]);
    assert_eq!(
        [text(&showing("{{ m.name }}/"), &chat), text(&showing(""), &chat)],
        ["[user Ann/Hi]", "[user Ann: Hi]"]
    );
}

#[test]
fn only_a_block_that_opens_a_reply_is_its_reasoning() {
    let source = "{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}";
    let chat = Chat::new(["<think>a</think>b</think>c", "The tag </think> ends it."].map(Message::assistant));
    assert_eq!(text(source, &chat), "[b</think>c][The tag </think> ends it.]");
}

#[test]
fn the_template_named_tool_use_renders_conversations_with_tools() {
    let named = json!([{"name": "tool_use", "template": TOOLS}, {"name": "default", "template": "plain"}]);
    let file = byte_level().set("tokenizer.chat_template", "plain").set("tokenizer.chat_template.tool_use", TOOLS);
    for template in [
        from_folder(&[("tokenizer_config.json", json!({"chat_template": named}))], ChatTemplate::open).unwrap(),
        from_gguf(file, ChatTemplate::open).unwrap(),
    ] {
        let texts = [Chat::default(), round_trip()].map(|chat| template.prompt(&chat, &tokenizer()).unwrap().text);
        assert_eq!(texts, ["plain", "(Does.)"]);
    }
}

#[test]
fn a_search_from_every_message_ends_at_its_flag() {
    // Run to their ends, these loops would take several times the step limit.
    let source = "{% for m in messages %}{% set ns = namespace(found=false, stopped=false) %}\
        {% for i in range(loop.index0, -1, -1) %}{% if not ns.found %}{% set ns.found = true %}a{% endif %}{% endfor %}\
        {% for i in range(messages|length) %}{% if ns.stopped %}{% else %}{% set ns.stopped = true %}b{% endif %}{% endfor %}\
        {% endfor %}";
    let variables = json!({"messages": vec![0; 10_000]});
    assert_eq!(ChatTemplate::new(source).unwrap().render(variables.as_object().unwrap()).unwrap(), "ab".repeat(10_000));

    for (body, want) in [
        ("{% if not ns.found %}a{% set ns.found = true %}{% else %}b{% endif %}", "abb"),
        ("{% if not ns.found %}a{% set ns.found = true %}{% endif %}b", "abbb"),
        ("{% if ns.found %}b{% else %}a{% set ns.found = true %}{% endif %}", "abb"),
        ("{% if not ns.found %}a{% set ns.found = true %}{% endif %}{% if true %}b{% endif %}", "abbb"),
    ] {
        let source = format!("{{% set ns = namespace(found=false) %}}{{% for i in range(3) %}}{body}{{% endfor %}}");
        assert_eq!(text(&source, &Chat::default()), want);
    }
}

#[test]
fn an_item_of_a_slice_is_found_at_once() {
    // Walking the slice for each item would take several times the step limit.
    let source = "{% set rest = messages[1:] %}{% set tail = word[1:] %}{{ tail[0] }}{{ tail }}\
        {% for i in range(rest|length) %}{{ rest[i] }}{% endfor %}";
    let variables = json!({"messages": vec![0; 30_001], "word": "abc"});
    let text = ChatTemplate::new(source).unwrap().render(variables.as_object().unwrap()).unwrap();
    assert_eq!(text, format!("bbc{}", "0".repeat(30_000)));
}

#[test]
fn reasoning_that_a_template_drops_may_be_many_times_the_limit_but_not_endless() {
    let template = ChatTemplate::new(&showing("")).unwrap();
    let prompt = |bytes: usize| {
        let mut reply = Message::assistant("a");
        reply.reasoning = Some("b".repeat(bytes));
        template.prompt_within(&Chat::new([reply]), &tokenizer(), 100)
    };
    assert_eq!(prompt(100_000).unwrap().text, "[assistant a]");
    assert_refused(prompt(8_000_000), "about 2000000 tokens");
}

#[test]
fn the_step_limit_grows_with_the_conversation() {
    // This copies 2 GB, where an input of no size may copy 640 MB.
    let source = "{% set ns = namespace(all='') %}{% for m in messages %}{% set ns.all = ns.all + m %}{% endfor %}{{ ns.all|length }}";
    let variables = json!({"messages": vec!["a".repeat(1000); 2000]});
    assert_eq!(ChatTemplate::new(source).unwrap().render(variables.as_object().unwrap()).unwrap(), "2000000");
}

#[test]
fn kimi_gets_ids_that_name_their_tools_and_count_its_calls() {
    let source = showing(
        "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}\
         <|tool_call_argument_begin|>{{ call.function.arguments|tojson }}<|tool_call_end|>{% endfor %}\
         <|tool_calls_section_end|>{% endif %}{{ m.tool_call_id }} ",
    );
    assert!(ChatTemplate::new(&source).unwrap().knows_tools());
    let mut chat = round_trip();
    chat.messages.extend(round_trip().messages);
    let text = text(&source, &chat);
    let ids = Vec::from_iter(text.split("functions.").skip(1).map(|rest| &rest[..3]));
    assert_eq!(ids, ["f:0", "g:1", "g:1", "f:0", "f:2", "g:3", "g:3", "f:2"]);
}

#[test]
fn results_get_the_ids_of_a_template_that_numbers_the_calls_of_each_message() {
    let source = showing(
        "{% for call in m.tool_calls %}functions.{{ call.function.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>\
         {{ call.function.arguments|tojson }}{% endfor %}{{ m.tool_call_id }} ",
    );
    let mut chat = round_trip();
    chat.messages.extend(round_trip().messages);
    let text = text(&source, &chat);
    let ids = Vec::from_iter(text.split("functions.").skip(1).map(|rest| &rest[..3]));
    assert_eq!(ids, ["f:0", "g:1", "g:1", "f:0"].repeat(2));
}

#[test]
fn a_list_in_a_namespace_can_be_a_queue() {
    let source = "{% set queue = namespace(items=[]) %}{% for i in range(3) %} {%- set _ = queue.items.append(i) -%} \
        {% endfor %}{% set first = queue.items.pop(0) %}{{ first }}{{ queue.items }}";
    assert_eq!(text(source, &Chat::default()), "0[1, 2]");
}

#[test]
fn calls_without_text_are_followed_by_no_empty_reply() {
    let source = "{{ tools|tojson if tools }}{% for m in messages %}{% for call in m.tool_calls %}\
        ({{ call.function.arguments|tojson }}){% endfor %}{% if m.content is not none %}[{{ m.content }}]{% endif %}{% endfor %}";
    let text = text(source, &round_trip());
    assert!(text.ends_with(r#"[?]({"a": 1})({"b": 2})[y][x]"#), "{text}");
}

#[test]
fn a_system_message_that_only_a_last_question_shows_stays_in_that_question() {
    let source = "{% for m in messages if m.role != 'system' %}[{% if loop.last and m.role == 'user' and \
        messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}]{% endfor %}";
    let mut chat = Chat::new([Message::system("s"), Message::user("a"), Message::assistant("b"), Message::user("c")]);
    assert_eq!(text(source, &chat), "[a][b][s\n\nc]");
    chat.messages.push(Message::assistant("d"));
    assert_eq!(text(source, &chat), "[a][b][s\n\nc][d]");
}

#[test]
fn a_refused_system_message_does_not_part_calls_from_their_results() {
    let source = showing(
        "{{ raise_exception('A result is due.') if loop.previtem is defined and loop.previtem.tool_calls and m.role != 'tool' }}\
         {{ m.tool_calls|map(attribute='function.arguments')|list if m.tool_calls }}",
    );
    let mut chat = round_trip();
    chat.messages.insert(2, Message::system("Hurry."));
    assert_eq!(text(&source, &chat), "(Does.)[user ?][assistant [{'a': 1}, {'b': 2}]][tool Hurry.\n\ny][tool x]");
}

#[test]
fn a_template_that_writes_calls_but_ignores_tools_gets_a_prompt_for_its_own_format() {
    let source = "{% for m in messages %}[{{ m.content }}{% if m.tool_calls %}<｜tool▁calls▁begin｜>\
        {% for call in m.tool_calls %}<｜tool▁call▁begin｜>{{ call.function.name }}<｜tool▁sep｜>\
        {{ '' + call.function.arguments }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %}]{% endfor %}";
    let call = |name: &str, json: &str| format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{json}<｜tool▁call▁end｜>");
    let block = |calls: &[String]| format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.concat());
    let example = block(&[call("function_name", r#"{"parameter_name":"value"}"#)]);
    let history = block(&[call("f", r#"{"a":1}"#), call("g", r#"{"b":2}"#)]);
    let text = text(source, &round_trip());
    assert!(text.contains("Does.") && text.ends_with(&format!("\n{example}][?][{history}][y][x]")), "{text}");
}

#[test]
fn a_switch_that_is_called_thinking_follows_the_effort_unless_it_is_set_itself() {
    let source = "{{ '</think>' if thinking is defined and not thinking else '<think>' }}";
    let with_effort = |effort| {
        let mut chat = Chat::new([Message::user("?")]);
        chat.effort = effort;
        chat
    };
    for (chat, expected) in [
        (with_effort(None), "<think>"),
        (with_effort(Some(Effort::None)), "</think>"),
        (with_effort(Some(Effort::Low)), "<think>"),
        (with_effort(None).with_variable("enable_thinking", false), "</think>"),
        (with_effort(Some(Effort::None)).with_variable("thinking", true), "<think>"),
    ] {
        assert_eq!(text(source, &chat), expected, "{chat:?}");
    }
}

#[test]
fn deepseek_has_a_built_in_template_unless_it_brings_its_own() {
    let mut chat = round_trip();
    chat.messages[1].reasoning = Some("Hm.".into());
    chat.messages.insert(0, Message::system("Be brief."));
    chat.messages.extend([Message::assistant("Done."), Message::user("!")]);
    chat.effort = Some(Effort::High);
    let call = |name: &str, key: &str, value: u32| {
        format!(
            "<｜DSML｜invoke name=\"{name}\">\n<｜DSML｜parameter name=\"{key}\" string=\"false\">{value}\
             </｜DSML｜parameter>\n</｜DSML｜invoke>\n"
        )
    };
    let v4_results = "<｜User｜><tool_result>y</tool_result>\n\n<tool_result>x</tool_result><｜Assistant｜><think>";
    let v32_results = "\n\n<function_results>\n<result>y</result>\n<result>x</result>\n</function_results>\n\n";
    for (model_type, block, reasoning, results) in
        [("deepseek_v4", "tool_calls", "<think>Hm.", v4_results), ("deepseek_v32", "function_calls", "", v32_results)]
    {
        let config = || ("config.json", json!({"model_type": model_type}));
        let template = from_folder(&[config()], ChatTemplate::open).unwrap();
        assert!(template.knows_tools());
        let text = template.prompt(&chat, &tokenizer()).unwrap().text;
        let (system, turns) = text.split_once("<｜User｜>").unwrap();
        assert!(system.starts_with("<｜begin▁of▁sentence｜>Be brief.\n\n## Tools") && system.contains("Does."));
        let calls = format!("<｜DSML｜{block}>\n{}{}</｜DSML｜{block}>", call("f", "a", 1), call("g", "b", 2));
        let expected = format!(
            "?<｜Assistant｜>{reasoning}</think>\n\n{calls}<｜end▁of▁sentence｜>{results}</think>Done.\
             <｜end▁of▁sentence｜><｜User｜>!<｜Assistant｜><think>"
        );
        assert_eq!(turns, expected);

        let question = Chat::new([Message::user("?")]);
        let plain = template.prompt(&question, &tokenizer()).unwrap().text;
        assert_eq!(plain, "<｜begin▁of▁sentence｜><｜User｜>?<｜Assistant｜></think>");
        let own = from_folder(&[config(), ("chat_template.jinja", json!("Own."))], ChatTemplate::open).unwrap();
        assert_eq!(own.prompt(&question, &tokenizer()).unwrap().text, "Own.");
    }
}
