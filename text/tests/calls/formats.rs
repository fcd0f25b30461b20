//! Writes calls as each family's template does, without any of the product's code.

use std::sync::LazyLock;

use serde_json::{Value, json};
use tensorweld_text::ChatTemplate;

use crate::spelling::Speller;

/// How a format writes a call's arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Json,
    Gemma,
    Python,
    /// One argument, with `KEY`, `VALUE` and `FLAG` in it.
    Tags(&'static str),
}

/// A reply's calls are `open`, each `call` with `between`, and `close`. A call has `NAME` and `ARGUMENTS` in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub open: &'static str,
    pub call: &'static str,
    pub style: Style,
    pub between: &'static str,
    pub close: &'static str,
}

const fn each(call: &'static str, style: Style, between: &'static str) -> Format {
    Format { open: "", call, style, between, close: "" }
}

const fn block([open, between, close]: [&'static str; 3], call: &'static str, style: Style) -> Format {
    Format { open, call, style, between, close }
}

const OBJECT: &str = r#"{"name": "NAME", "arguments": ARGUMENTS}"#;
const COHERE: &str = r#"{"tool_call_id": "0", "tool_name": "NAME", "parameters": ARGUMENTS}"#;
const DEEPSEEK: [&str; 3] = ["<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"];
const DSML_CALL: &str = "<｜DSML｜invoke name=\"NAME\">\nARGUMENTS</｜DSML｜invoke>";
const DSML_TAGS: Style = Style::Tags("<｜DSML｜parameter name=\"KEY\" string=\"FLAG\">VALUE</｜DSML｜parameter>\n");

pub const QWEN: Format = each(
    "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    Style::Tags("<parameter=KEY>\nVALUE\n</parameter>\n"),
    "\n",
);
pub const GLM: Format =
    each("<tool_call>NAMEARGUMENTS</tool_call>", Style::Tags("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"), "");
pub const DSML: Format = block(["<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"], DSML_CALL, DSML_TAGS);
pub const HERMES: Format =
    each("<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>", Style::Json, "\n");
pub const GEMMA: Format = each("<|tool_call>call:NAMEARGUMENTS<tool_call|>", Style::Gemma, "");
pub const LLAMA: Format = each(r#"{"name": "NAME", "parameters": ARGUMENTS}"#, Style::Json, "\n");
pub const LFM2: Format = block(["<|tool_call_start|>[", ", ", "]<|tool_call_end|>"], "NAMEARGUMENTS", Style::Python);

/// One format for each way to write arguments.
pub const MAIN_FORMATS: [Format; 6] = [QWEN, GLM, DSML, HERMES, GEMMA, LFM2];

pub const FORMATS: [Format; 25] = [
    QWEN,
    GLM,
    DSML,
    HERMES,
    GEMMA,
    LFM2,
    LLAMA,
    each("<seed:tool_call>\n<function=NAME>\nARGUMENTS</function>\n</seed:tool_call>", QWEN.style, "\n"),
    block(["<｜DSML｜function_calls>\n", "\n", "\n</｜DSML｜function_calls>"], DSML_CALL, DSML_TAGS),
    block(
        ["<｜DSML｜ calls>\n", "\n", "\n</｜DSML｜ calls>"],
        "<｜DSML｜ invoke name=\"NAME\">\nARGUMENTS</｜DSML｜ invoke>",
        Style::Tags("<｜DSML｜ parameter name=\"KEY\" string=\"FLAG\">VALUE</｜DSML｜ parameter>\n"),
    ),
    block(
        ["<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"],
        "<invoke name=\"NAME\">\nARGUMENTS</invoke>",
        Style::Tags("<parameter name=\"KEY\">VALUE</parameter>\n"),
    ),
    block(DEEPSEEK, "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>", Style::Json),
    block(
        DEEPSEEK,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        Style::Json,
    ),
    block(
        ["<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"],
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        Style::Json,
    ),
    each("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", Style::Json, ""),
    each("[TOOL_CALLS]NAME[CALL_ID]a1B2c3D4e[ARGS]ARGUMENTS", Style::Json, ""),
    block(["[TOOL_CALLS][", ", ", "]"], r#"{"name": "NAME", "arguments": ARGUMENTS, "id": "a1B2c3D4e"}"#, Style::Json),
    block(["<TOOLCALL>[", ", ", "]</TOOLCALL>"], OBJECT, Style::Json),
    block(["<tool_calls>[", ", ", "]</tool_calls>"], OBJECT, Style::Json),
    block(["<|tool_call|>[", ", ", "]"], OBJECT, Style::Json),
    block(["<|tools_prefix|>[", ", ", "]<|tools_suffix|>"], r#"{"NAME": ARGUMENTS}"#, Style::Json),
    block(["<|START_ACTION|>[\n    ", ",\n    ", "\n]<|END_ACTION|>"], COHERE, Style::Json),
    block(["Action:\n```json\n[\n    ", ",\n    ", "\n]\n```"], COHERE, Style::Json),
    each("<|function_call|>{\"name\": \"NAME\", \"arguments\": ARGUMENTS}", Style::Json, ""),
    each("<function=NAME>ARGUMENTS</function>", Style::Json, ""),
];

impl Format {
    /// One call, plainly spelled.
    pub fn call(self, name: &str, arguments: &Value) -> String {
        self.calls(&[(name, arguments)], &mut Speller::plain())
    }

    pub fn calls(self, calls: &[(&str, &Value)], speller: &mut Speller) -> String {
        let call = |&(name, arguments): &(&str, &Value)| {
            let (heading, end) = self.call.split_once("ARGUMENTS").unwrap();
            heading.replace("NAME", name) + &self.arguments(arguments, speller) + end
        };
        [self.open, &Vec::from_iter(calls.iter().map(call)).join(self.between), self.close].concat()
    }

    fn arguments(self, arguments: &Value, speller: &mut Speller) -> String {
        match self.style {
            Style::Json => speller.json(arguments),
            Style::Gemma => speller.gemma(arguments),
            Style::Python => {
                let members = speller.members(arguments).into_iter();
                format!(
                    "({})",
                    Vec::from_iter(members.map(|(key, value)| format!("{key}={}", speller.python(value)))).join(", ")
                )
            }
            Style::Tags(tags) => String::from_iter(speller.members(arguments).into_iter().map(|(key, value)| {
                let text = value.as_str().map_or_else(|| speller.json(value), str::to_owned);
                let (before, after) = tags.split_once("VALUE").unwrap();
                before.replace("FLAG", &value.is_string().to_string()).replace("KEY", key) + &text + after
            })),
        }
    }

    /// A template that shows calls as one of this format would. It leaves the reasoning open if `opened` is set.
    pub fn template(self) -> &'static ChatTemplate {
        static TEMPLATES: LazyLock<[ChatTemplate; FORMATS.len()]> = LazyLock::new(|| {
            FORMATS.map(|format| {
                let call = format.call("f", &json!({"k": "#value#"}));
                let open = format.reasoning_tags()[0];
                let history = "{{ tools }}{{ messages }}{{ '\\n' }}";
                ChatTemplate::new(&format!("{{% raw %}}{call}{{% endraw %}}{history}{{{{ '{open}' if opened }}}}"))
                    .unwrap()
            })
        });
        &TEMPLATES[FORMATS.iter().position(|format| *format == self).unwrap()]
    }

    fn reasoning_tags(self) -> [&'static str; 2] {
        if self == GEMMA { ["<|channel>thought", "<channel|>"] } else { ["<think>", "</think>\n\n"] }
    }

    pub fn think(self, reasoning: &str) -> String {
        let [open, close] = self.reasoning_tags();
        format!("{open}\n{reasoning}\n{close}")
    }
}
