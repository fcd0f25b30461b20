//! Calls in every format are parsed as they stream, and grammars admit exactly what the parsers can read.

mod channels;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Value, json};
use support::{assert_refused, byte_level, from_gguf, gemma};
use tensorweld_text::{
    Chat, ChatTemplate, JsonFormat, Message, Part, Reader, ReplyParser, ReplyRules, Result, Tokenizer, Tool, ToolChoice,
};

/// A format's call: its head with `NAME`, an argument with `KEY`, `VALUE` and `FLAG`, what stands between two, and its tail.
#[derive(Clone, Copy, Debug)]
struct Format([&'static str; 4]);

const QWEN: Format = Format([
    "<tool_call>\n<function=NAME>\n",
    "<parameter=KEY>\nVALUE\n</parameter>\n",
    "",
    "</function>\n</tool_call>",
]);
const GLM: Format =
    Format(["<tool_call>NAME", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", "", "</tool_call>"]);
const DSML: Format = Format([
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"NAME\">\n",
    "<｜DSML｜parameter name=\"KEY\" string=\"FLAG\">VALUE</｜DSML｜parameter>\n",
    "",
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
]);
const DSML_41: Format = Format([
    "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"NAME\">\n",
    "<｜DSML｜ parameter name=\"KEY\" string=\"FLAG\">VALUE</｜DSML｜ parameter>\n",
    "",
    "</｜DSML｜ invoke>\n</｜DSML｜ calls>",
]);
const HERMES: Format =
    Format(["<tool_call>\n{\"name\": \"NAME\", \"arguments\": {", "\"KEY\": VALUE", ", ", "}}\n</tool_call>"]);
const GEMMA: Format = Format(["<|tool_call>call:NAME{", "KEY:VALUE", ",", "}<tool_call|>"]);
const FORMATS: [Format; 6] = [QWEN, GLM, DSML, DSML_41, HERMES, GEMMA];

impl Format {
    fn call(self, name: &str, arguments: &Value) -> String {
        let [head, argument, between, tail] = self.0;
        let arguments = arguments.as_object().unwrap().iter().map(|(key, value)| {
            argument
                .replace("KEY", key)
                .replace("FLAG", &value.is_string().to_string())
                .replace("VALUE", &self.value(value))
        });
        head.replace("NAME", name) + &Vec::from_iter(arguments).join(between) + tail
    }

    fn value(self, value: &Value) -> String {
        let joined = |items: Vec<String>| items.join(",");
        match (value, self.0[2]) {
            (Value::String(text), "") => text.clone(),
            (Value::String(text), ",") => format!("<|\"|>{text}<|\"|>"),
            (Value::Array(items), ",") => format!("[{}]", joined(items.iter().map(|item| self.value(item)).collect())),
            (Value::Object(members), ",") => {
                format!(
                    "{{{}}}",
                    joined(members.iter().map(|(key, value)| format!("{key}:{}", self.value(value))).collect())
                )
            }
            _ => value.to_string(),
        }
    }

    /// It shows what a template of this format would, and leaves the reasoning open if `opened` is set.
    fn template(self) -> ChatTemplate {
        let (call, open) =
            (self.call("f", &json!({"k": "#value#"})), if self.0[2] == "," { "<|channel>thought" } else { "<think>" });
        ChatTemplate::new(&format!(
            "{{{{ tools }}}}{{{{ messages }}}}{{% raw %}}{call}{{% endraw %}}{{{{ '{open}' if opened }}}}"
        ))
        .unwrap()
    }

    /// A vocabulary of this format's kind, and a token that ends a reply in it.
    fn tokenizer(self) -> (&'static Tokenizer, &'static str) {
        if self.0[2] == "," { (&TOKENIZERS[1], "<|tool_response>") } else { (&TOKENIZERS[0], "<|im_end|>") }
    }

    fn think(self, thought: &str) -> String {
        if self.0[2] == "," {
            format!("<|channel>thought\n{thought}\n<channel|>")
        } else {
            format!("<think>\n{thought}\n</think>\n\n")
        }
    }
}

static TOKENIZERS: LazyLock<[Tokenizer; 2]> =
    LazyLock::new(|| [byte_level(), gemma()].map(|file| from_gguf(file, Tokenizer::open).unwrap()));

fn chat() -> Chat {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "mode": {"enum": ["a b", "7"]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
        "label": {"$ref": "#/$defs/label"},
    });
    let row = json!({"type": "object", "properties": {"id": {"type": "number"}, "tag": {"type": "string"}}, "required": ["id"]});
    let definitions = json!({"row": row, "label": {"type": ["string", "null"]}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["text", "flag"], "$defs": definitions});
    let nothing = Tool::from_json(json!({"name": "write_nothing"})).unwrap();
    Chat::new([Message::user("?")]).with_tool(Tool::new("write", "", schema).unwrap()).with_tool(nothing)
}

/// Reasoning, answer, and each call's name and arguments.
type Parsed = (String, String, Vec<(String, String)>);

fn gather(parts: impl IntoIterator<Item = Part>) -> Parsed {
    let mut parsed = Parsed::default();
    for part in parts {
        match part {
            Part::Reasoning(text) => parsed.0 += &text,
            Part::Answer(text) => parsed.1 += &text,
            Part::Call(call) => parsed.2.push((call.name, call.arguments)),
            Part::Arguments(json) => parsed.2.last_mut().unwrap().1 += &json,
        }
    }
    parsed
}

fn parse<'a>(format: Format, chat: &Chat, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let mut parser = ReplyParser::new(chat, &format.template().prompt(chat, format.tokenizer().0).unwrap());
    let parts: Vec<Part> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    gather(parts.into_iter().chain(parser.finish()))
}

fn reader(format: Format, chat: &Chat, rules: ReplyRules) -> Result<Reader> {
    let (tokenizer, _) = format.tokenizer();
    Reader::chat(tokenizer, chat, &format.template().prompt(chat, tokenizer)?, rules)
}

/// `None` if the grammar refuses a token of the reply, or its end.
fn read(format: Format, chat: &Chat, rules: ReplyRules, reply: &str) -> Option<Parsed> {
    let (mut reader, mut parts) = (reader(format, chat, rules).unwrap(), Vec::new());
    let (tokenizer, end) = format.tokenizer();
    for token in tokenizer.encode(&format!("{reply}{end}")).unwrap() {
        reader.allows(token).unwrap().then(|| parts.extend(reader.push(token).unwrap()))?;
    }
    Some(gather(parts.into_iter().chain(reader.finish())))
}

fn calls(parsed: &Parsed) -> Value {
    parsed.2.iter().map(|(name, arguments)| json!([name, serde_json::from_str::<Value>(arguments).unwrap()])).collect()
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
        for (format, tool_choice) in
            FORMATS.into_iter().flat_map(|it| [(it, ToolChoice::Auto), (it, ToolChoice::Required)])
        {
            let (said, mut chat) = (if tool_choice == ToolChoice::Auto { "Sure." } else { "" }, chat());
            chat.tool_choice = tool_choice;
            let [first, second] =
                [("write", &arguments), ("write_nothing", &json!({}))].map(|(name, it)| format.call(name, it));
            let reply = format!("{}{said}\n\n{first}\n{second}\n", format.think("Is 2 < 3?"));
            let parsed =
                read(format, &chat, ReplyRules::default(), &reply).unwrap_or_else(|| panic!("refused: {reply}"));
            assert_eq!((&*parsed.0, &*parsed.1), ("Is 2 < 3?", said), "{reply}");
            assert_eq!(calls(&parsed), json!([["write", arguments], ["write_nothing", {}]]), "{reply}");
        }
    }
}

#[test]
fn the_variants_that_models_write_are_read() {
    let want = json!([["write", {"flag": true, "text": "a"}]]);
    for (format, reply) in [
        (
            QWEN,
            "<tool_call><function=write><parameter=flag>True</parameter><parameter=text>a</parameter></function></tool_call>",
        ),
        (
            GLM,
            "<tool_call>write\n<arg_key>flag</arg_key>\n<arg_value>true</arg_value>\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n</tool_call>",
        ),
        (GEMMA, "<|tool_call>call:write{flag: true, text: <|\"|>a<|\"|>}<tool_call|>"),
        (GEMMA, "<|tool_call>call:write{<|\"|>flag<|\"|>:true,text:<|\"|>a<|\"|>}<tool_call|>"),
        (GEMMA, "<|channel>thought\nHm.<|tool_call>call:write{flag:true,text:<|\"|>a<|\"|>}<tool_call|>"),
    ] {
        assert_eq!(calls(&read(format, &chat(), ReplyRules::default(), reply).expect(reply)), want);
    }
    for reply in [
        r#"<tool_call>{"arguments": {"flag": true, "text": "a"}, "name": "write"}</tool_call>"#,
        r#"<tool_call>{"name": "write", "arguments": "{\"flag\": true, \"text\": \"a\"}"}</tool_call>"#,
    ] {
        assert_eq!(calls(&parse(HERMES, &chat(), [reply])), want);
    }
    let block = DSML.call("write_nothing", &json!({})).replace("</｜DSML｜tool_calls>", "");
    let twice = block.clone() + &DSML.call("write_nothing", &json!({})).replace("<｜DSML｜tool_calls>\n", "");
    assert_eq!(read(DSML, &chat(), ReplyRules::default(), &twice).unwrap().2.len(), 2);
}

#[test]
fn once_a_call_opens_its_grammar_holds() {
    for format in FORMATS {
        for (name, arguments) in [
            ("unknown", json!({})),
            ("write", json!({"flag": true})),
            ("write", json!({"text": "a", "flag": 3})),
            ("write", json!({"text": "a", "flag": true, "mode": "c"})),
            ("write", json!({"text": "a", "flag": true, "rows": [{"tag": "no id"}]})),
        ] {
            let reply = format.call(name, &arguments);
            assert_eq!(read(format, &chat(), ReplyRules::default(), &reply), None, "{reply}");
        }
    }
}

#[test]
fn in_reasoning_a_whole_call_counts_and_a_mention_does_not() {
    for format in FORMATS {
        let [call, unknown] = ["write_nothing", "unknown"].map(|name| format.call(name, &json!({})));
        let parsed = read(format, &chat(), ReplyRules::default(), &format.think(&format!("So: {call}"))).unwrap();
        assert_eq!((&*parsed.0, calls(&parsed)), ("So:", json!([["write_nothing", {}]])));

        let mention = format!(
            "I could write {} or {unknown} or {}",
            &call[..call.find('>').unwrap() + 1],
            &call[..call.find("</").unwrap_or(20)]
        );
        let parsed = read(format, &chat(), ReplyRules::default(), &(format.think(mention.trim_end()) + "No.")).unwrap();
        assert_eq!((&*parsed.0, &*parsed.1, parsed.2.len()), (mention.trim_end(), "No.", 0));
    }
}

#[test]
fn without_tools_markup_is_text_and_with_calls_forbidden_it_cannot_be_written() {
    for format in FORMATS {
        let (reply, mut chat) = (format.call("write_nothing", &json!({})), chat());
        assert_eq!(parse(format, &Chat::default(), [&*reply]), (String::new(), reply.clone(), Vec::new()));
        chat.tool_choice = ToolChoice::None;
        assert_eq!(read(format, &chat, ReplyRules::default(), &reply), None);
        assert_eq!(read(format, &chat, ReplyRules::default(), "a <b").unwrap().1, "a <b");
    }
}

#[test]
fn reasoning_opens_only_at_the_start() {
    for (opened, reply, reasoning, answer) in [
        (true, "Is 2 < 3?\n</think>\n\nYes.", "Is 2 < 3?", "Yes."),
        (false, "\n<think>\nHm.\n</think>\n\nYes. </think>", "Hm.", "Yes. </think>"),
        (false, "<think>\n\n</think>\n\nYes.\n", "", "Yes.\n"),
        (false, " Write <think> first.", "", " Write <think> first."),
        (false, "<thin", "", "<thin"),
        (true, "Cut off at </thi", "Cut off at </thi", ""),
        (false, "A cut call: <tool_call>\n<func", "", "A cut call:"),
    ] {
        let parsed = parse(QWEN, &chat().with_variable("opened", opened), [reply]);
        assert_eq!((&*parsed.0, &*parsed.1), (reasoning, answer), "{reply:?}");
    }
}

#[test]
fn a_schema_holds_from_the_end_of_reasoning_and_tags_inside_it_are_text() {
    let (json, chat) = (JsonFormat::object(), chat().with_variable("opened", true));
    let rules = ReplyRules { json: Some(&json), ..Default::default() };
    let answer = r#"{"a": "<tool_call>write_nothing</tool_call>"}"#;
    assert_eq!(
        read(GLM, &chat, rules, &format!("Hm.</think>\n{answer}")),
        Some(("Hm.".into(), answer.into(), Vec::new()))
    );
    assert_eq!(read(GLM, &chat, rules, "Hm.</think><tool_call>write_nothing</tool_call>").unwrap().2.len(), 1);
    assert!(
        ["Hm.", "Hm.</think>", "Hm.</think>Yes.", "</think>{"]
            .iter()
            .all(|reply| read(GLM, &chat, rules, reply).is_none())
    );
}

#[test]
fn one_bad_schema_is_relaxed_unless_its_tool_is_strict() {
    for (keyword, property) in [
        ("uniqueItems", json!({"type": "array", "uniqueItems": true})),
        ("missing", json!({"type": "array", "items": {"$ref": "#/missing"}})),
    ] {
        for format in &FORMATS[..if keyword == "missing" { 5 } else { 6 }] {
            let parameters = json!({"type": "object", "properties": {"list": property}});
            let with = |strict: bool| {
                chat().with_tool(
                    Tool::from_json(json!({"name": "odd", "parameters": parameters, "strict": strict})).unwrap(),
                )
            };
            let admits = |name, arguments| {
                read(*format, &with(false), ReplyRules::default(), &format.call(name, &arguments)).is_some()
            };
            assert!(admits("odd", json!({"list": [1, 1]})) && !admits("write", json!({})), "{format:?}");
            [keyword, "odd"]
                .iter()
                .for_each(|cause| assert_refused(reader(*format, &with(true), ReplyRules::default()), cause));
        }
    }
}

#[test]
fn a_random_walk_through_a_forced_call_gives_arguments_of_its_schema() {
    let properties = json!({
        "word": {"type": "string", "minLength": 1, "maxLength": 5},
        "digit": {"type": "integer", "minimum": 0, "maximum": 9},
        "pair": {"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 2, "maxItems": 2},
        "either": {"enum": ["left", null]},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["word", "digit", "pair"]});
    let mut chat =
        chat().with_tool(Tool::from_json(json!({"name": "f", "parameters": parameters, "strict": true})).unwrap());
    chat.tool_choice = ToolChoice::Named("f".into());
    let chat = chat.with_variable("opened", true);
    for (format, seed) in FORMATS.into_iter().flat_map(|format| (0..6).map(move |seed| (format, seed))) {
        let mut reader = reader(format, &chat, ReplyRules { thinking_budget: Some(4), ..Default::default() }).unwrap();
        let (mut random, mut parts) = (fastrand::Rng::with_seed(seed), Vec::new());
        for step in 0.. {
            let mut logits = Vec::from_iter((0..2000).map(|_| random.f32()));
            reader.mask(&mut logits).unwrap();
            let best = (0..2000).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
            let token = reader.forced().unwrap().unwrap_or(best);
            assert!(reader.allows(token).unwrap() && step < 900, "{step} {:?}", reader.text);
            parts.extend(reader.push(token).unwrap());
            if reader.is_end(token) {
                break;
            }
        }
        let (calls, text) = (calls(&gather(parts)), &reader.text);
        let arguments = &calls[0][1];
        assert!(calls[0][0] == "f" && calls[1].is_null() && arguments["digit"].as_u64().unwrap() < 10, "{text}");
        assert!((1..=5).contains(&arguments["word"].as_str().unwrap().chars().count()), "{text}");
        assert!(
            arguments["pair"].as_array().unwrap().len() == 2
                && (arguments["either"].is_null() || arguments["either"] == "left"),
            "{text}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

    /// Replies are real calls and thoughts, whole and in shreds.
    #[test]
    fn cuts_do_not_change_the_result(
        format in prop::sample::select(&FORMATS[..]),
        opened: bool,
        shreds in prop::collection::vec((0..4usize, prop_oneof![Just(0), 0..200usize], prop_oneof![Just(999), 0..60usize]), 0..6),
        lengths in prop::collection::vec(1..12usize, 1..20),
    ) {
        let arguments = json!({"text": "é\n\"<", "rows": [{"id": 1}], "label": "null", "flag": true});
        let sources = [format.call("write", &arguments), format.call("write_nothing", &json!({})), format.think("é <"), " a\n<".into()];
        let reply: Vec<char> = shreds.iter().flat_map(|&(source, skip, take)| sources[source].chars().skip(skip).take(take)).collect();
        let (mut rest, mut pieces, chat) = (&reply[..], Vec::new(), chat().with_variable("opened", opened));
        for length in lengths.iter().cycle() {
            let Some(piece) = rest.split_off(..*length.min(&rest.len())).filter(|piece| !piece.is_empty()) else { break };
            pieces.push(String::from_iter(piece));
        }
        prop_assert_eq!(parse(format, &chat, pieces.iter().map(String::as_str)), parse(format, &chat, [&*pieces.concat()]));
    }
}
