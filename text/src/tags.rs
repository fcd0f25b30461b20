//! The tags with which models mark their reasoning, and the table of tool-call formats.
//!
//! In a format's patterns, `·` stands for optional white space, `…` for a tool's name or an argument's key, and `¤` for
//! a call's id, which is read and dropped.

/// The tags that some vocabularies have as special tokens. A reply keeps their text, so that it can be parsed, and a
/// conversation's text cannot turn into them.
pub(crate) const TAGS: [&str; 57] = [
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<seed:think>",
    "</seed:think>",
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    "<tool_call>",
    "</tool_call>",
    "<tool_calls>",
    "</tool_calls>",
    "<TOOLCALL>",
    "</TOOLCALL>",
    "<tool_response>",
    "</tool_response>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "｜DSML｜",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    KIMI_ARGUMENTS,
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    "<seed:tool_call>",
    "</seed:tool_call>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|tools_prefix|>",
    "<|tools_suffix|>",
    "<|START_ACTION|>",
    "<|END_ACTION|>",
    "<|function_call|>",
    "<|tool_call|>",
    PYTHON_TAG,
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    GEMMA_QUOTE,
    harmony::START,
    harmony::CHANNEL,
    harmony::CONSTRAIN,
    harmony::MESSAGE,
    harmony::END,
];

/// The tokens of gpt-oss's harmony format, in which a message is `START` ROLE `CHANNEL` NAME `MESSAGE` TEXT `END`.
pub(crate) mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    /// This may come in front of a message's content type, at the end of its header.
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    /// The beginning of each message of the model's.
    pub const ASSISTANT: &str = "<|start|>assistant";
    /// The rest of the answer's header.
    pub const FINAL: &str = "<|channel|>final<|message|>";
}

/// Kimi K2 writes this between a call's id and its arguments.
pub(crate) const KIMI_ARGUMENTS: &str = "<|tool_call_argument_begin|>";
/// Llama 3 may write this in front of a call.
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";
/// The token on each side of a string in Gemma 4's calls.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// The tags around reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// Tokens that are never part of prose. A model that has any may reason again after it has begun to answer, and one
    /// that neither opens nor closes reasoning is dropped.
    pub marks: &'static [&'static str],
    /// The tags around an answer that follows reasoning, if the model writes any.
    pub answer: Option<[&'static str; 2]>,
}

impl ReasoningTags {
    /// The header and the end of a message on gpt-oss's `analysis` channel.
    const HARMONY: Self = Self::plain("<|channel|>analysis<|message|>", harmony::END);
    const THINK: Self = Self::plain("<think>", "</think>");

    const fn plain(open: &'static str, close: &'static str) -> Self {
        Self { open, close, marks: &[], answer: None }
    }

    /// The tags that the template with this source uses, or else `<think>`.
    pub fn of(source: &str) -> Self {
        let gemma = Self { marks: &["<|channel>", "<channel|>"], ..Self::plain("<|channel>thought", "<channel|>") };
        let granite = Self { answer: Some(["<response>", "</response>"]), ..Self::THINK };
        let by_telltale = [
            (harmony::CHANNEL, Self::HARMONY),
            ("<|channel>", gemma),
            ("[THINK]", Self::plain("[THINK]", "[/THINK]")),
            ("<seed:think>", Self::plain("<seed:think>", "</seed:think>")),
            ("<|START_THINKING|>", Self::plain("<|START_THINKING|>", "<|END_THINKING|>")),
            ("<response></response>", granite),
        ];
        by_telltale.into_iter().find(|(telltale, _)| source.contains(telltale)).map_or(Self::THINK, |(_, tags)| tags)
    }

    /// Whether a reply is a series of messages in the [`harmony`] format.
    pub fn is_harmony(&self) -> bool {
        *self == Self::HARMONY
    }
}

/// A tool-call format: `open`, then one call or several with `between` between them, then `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallFormat {
    pub open: &'static str,
    pub call: Call,
    /// The separator of calls in one block. It is `None` if each call has its own `open` and `close`.
    pub between: Option<&'static str>,
    pub close: &'static str,
}

/// How one call gives its tool's name and its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    /// A JSON object with the name and the arguments under these keys.
    Object { name: &'static str, arguments: &'static str },
    /// A heading with the name in it, then the arguments, then `end`.
    Headed { heading: &'static str, arguments: Arguments, end: &'static str },
}

/// The syntax of a call's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arguments {
    /// A JSON object.
    Json,
    /// Like JSON, but with bare keys, and raw strings between [`GEMMA_QUOTE`]s.
    Gemma,
    /// Python's keyword arguments, in their parentheses.
    Python,
    /// XML-like tags around each argument.
    Tagged(Tagged),
}

/// Tags around each argument, with strings left raw and other values in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tagged {
    /// The pattern in front of a value, with the argument's key in it.
    pub key: &'static str,
    /// What follows `key` in front of a string, and what follows it in front of any other value. In a format without
    /// these, the schema decides whether a value is a string.
    pub flags: Option<[&'static str; 2]>,
    /// The tag that ends a value.
    pub value_end: &'static str,
    /// Whether a value has a newline at each end.
    pub is_padded: bool,
}

const OBJECT: Call = Call::Object { name: "name", arguments: "arguments" };
const COHERE_OBJECT: Call = Call::Object { name: "tool_name", arguments: "parameters" };

/// A format in which each call has its own opening and closing tags.
const fn single(open: &'static str, call: Call, close: &'static str) -> CallFormat {
    CallFormat { open, call, between: None, close }
}

/// A format in which one pair of tags encloses all calls.
const fn block(open: &'static str, call: Call, between: &'static str, close: &'static str) -> CallFormat {
    CallFormat { open, call, between: Some(between), close }
}

/// A call whose arguments are JSON, after a heading with the tool's name.
const fn json_after(heading: &'static str, end: &'static str) -> Call {
    Call::Headed { heading, arguments: Arguments::Json, end }
}

/// A call with tags around each argument.
const fn tagged(heading: &'static str, key: &'static str, value_end: &'static str, end: &'static str) -> Call {
    Call::Headed {
        heading,
        arguments: Arguments::Tagged(Tagged { key, flags: None, value_end, is_padded: false }),
        end,
    }
}

/// The XML-like call of Qwen3-Coder and the models that followed it.
const FUNCTION_TAGS: Call = Call::Headed {
    heading: "<function=…>",
    arguments: Arguments::Tagged(Tagged {
        key: "<parameter=…>",
        flags: None,
        value_end: "</parameter>",
        is_padded: true,
    }),
    end: "</function>",
};

/// One version of DeepSeek's DSML format, from the prefix of its tags and the name of its block.
macro_rules! dsml {
    ($mark:literal, $block:literal) => {{
        let tags = Tagged {
            key: concat!("<", $mark, "parameter name=\"…\" string=\""),
            flags: Some(["true\">", "false\">"]),
            value_end: concat!("</", $mark, "parameter>"),
            is_padded: false,
        };
        let heading = concat!("<", $mark, "invoke name=\"…\">");
        let call = Call::Headed { heading, arguments: Arguments::Tagged(tags), end: concat!("</", $mark, "invoke>") };
        block(concat!("<", $mark, $block, ">·"), call, "·", concat!("·</", $mark, $block, ">"))
    }};
}

impl CallFormat {
    /// The Hermes format of Qwen2.5 and Qwen3. It is also used for any model whose template ignores tools.
    pub const HERMES: Self = single("<tool_call>·", OBJECT, "·</tool_call>");
    /// Gemma 4's format.
    pub const GEMMA: Self = single(
        "<|tool_call>·",
        Call::Headed { heading: "call:…", arguments: Arguments::Gemma, end: "" },
        "·<tool_call|>",
    );

    /// LFM2's format, which is a Python list of calls.
    pub const LFM2: Self = block(
        "<|tool_call_start|>·[·",
        Call::Headed { heading: "…", arguments: Arguments::Python, end: "" },
        "·,·",
        "·]·<|tool_call_end|>",
    );

    /// A call as gpt-oss's template writes it. It is a whole message, whose header the model may spell in other ways, so
    /// it has a grammar of its own and is not among [`ALL`](Self::ALL).
    pub const HARMONY: Self = single("", json_after(" to=functions.…<|channel|>commentary json<|message|>", ""), "");

    /// Every format whose calls stand in the answer's text. Detection takes the first that fits, so a format comes before any whose calls could be found
    /// inside its own.
    pub const ALL: [Self; 25] = [
        Self::HERMES,
        Self::GEMMA,
        // Qwen3.5, Qwen3-Coder and Nemotron; then Seed-OSS.
        single("<tool_call>·", FUNCTION_TAGS, "·</tool_call>"),
        single("<seed:tool_call>·", FUNCTION_TAGS, "·</seed:tool_call>"),
        // GLM.
        single("<tool_call>", tagged("…", "<arg_key>…</arg_key>·<arg_value>", "</arg_value>", "</tool_call>"), ""),
        // MiniMax.
        block(
            "<minimax:tool_call>·",
            tagged("<invoke name=\"…\">", "<parameter name=\"…\">", "</parameter>", "</invoke>"),
            "·",
            "·</minimax:tool_call>",
        ),
        // DeepSeek V4.1, V4, V3.2, R1 and V3.1.
        dsml!("｜DSML｜ ", "calls"),
        dsml!("｜DSML｜", "tool_calls"),
        dsml!("｜DSML｜", "function_calls"),
        block(
            "<｜tool▁calls▁begin｜>·",
            json_after("<｜tool▁call▁begin｜>function<｜tool▁sep｜>…·```json·", "·```·<｜tool▁call▁end｜>"),
            "·",
            "·<｜tool▁calls▁end｜>",
        ),
        block(
            "<｜tool▁calls▁begin｜>·",
            json_after("<｜tool▁call▁begin｜>…<｜tool▁sep｜>·", "·<｜tool▁call▁end｜>"),
            "·",
            "·<｜tool▁calls▁end｜>",
        ),
        // Kimi K2.
        block(
            "<|tool_calls_section_begin|>·",
            json_after("<|tool_call_begin|>·functions.…:¤·<|tool_call_argument_begin|>·", "·<|tool_call_end|>"),
            "·",
            "·<|tool_calls_section_end|>",
        ),
        // Mistral: today's, Small 3.2's and the older models'.
        single("[TOOL_CALLS]", json_after("…[ARGS]·", ""), ""),
        single("[TOOL_CALLS]", json_after("…[CALL_ID]¤[ARGS]·", ""), ""),
        block("[TOOL_CALLS]·[·", OBJECT, "·,·", "·]"),
        // Granite 3.3, Nemotron Nano 2, Apriel, Apertus, and Command A and R+.
        block("<|tool_call|>·[·", OBJECT, "·,·", "·]"),
        block("<TOOLCALL>·[·", OBJECT, "·,·", "·]·</TOOLCALL>"),
        block("<tool_calls>·[·", OBJECT, "·,·", "·]·</tool_calls>"),
        block("<|tools_prefix|>·[·", json_after("{·\"…\"·:·", "·}"), "·,·", "·]·<|tools_suffix|>"),
        block("<|START_ACTION|>·[·", COHERE_OBJECT, "·,·", "·]·<|END_ACTION|>"),
        block("Action:·```json·[·", COHERE_OBJECT, "·,·", "·]·```"),
        Self::LFM2,
        // GigaChat, Functionary, and Llama 3.1 to 3.3.
        single("<|function_call|>·", OBJECT, ""),
        single("", json_after("<function=…>·", "·</function>"), ""),
        single("", Call::Object { name: "name", arguments: "parameters" }, ""),
    ];

    /// The text that this format's calls begin with. It is empty if they are bare JSON.
    pub fn first_tag(&self) -> &'static str {
        let pattern = match self.call {
            Call::Headed { heading, .. } if self.open.is_empty() => heading,
            _ => self.open,
        };
        pattern.split(['·', '…']).next().unwrap_or_default()
    }

    /// The text that this format's calls end with. It is empty if only their arguments or the reply's end close them.
    pub fn last_tag(&self) -> &'static str {
        self.close.rsplit('·').next().unwrap_or_default()
    }
}
