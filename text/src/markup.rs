//! The tags with which models mark their reasoning and their calls. Parsers and grammars both read these tables.
//!
//! In a pattern, `·` stands for optional white space and `…` for a name.

/// The most white space that `·` stands for. Without a bound, a constrained model could emit it for ever.
pub(crate) const MOST_SPACES: usize = 8;
const LONGEST_NAME: usize = 256;

/// Tags that some vocabularies make special tokens. A reply keeps their text, and a user cannot spell them.
pub(crate) const TAGS: [&str; 17] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "｜DSML｜",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    GEMMA_QUOTE,
];

/// The tags around reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Thought {
    pub open: &'static str,
    pub close: &'static str,
    /// Tokens that are never prose. A model that has any may reason again after it has begun to answer, and where
    /// one neither opens nor closes reasoning, it is dropped.
    pub marks: &'static [&'static str],
}

pub(crate) const THINK: Thought = Thought { open: "<think>", close: "</think>", marks: &[] };
pub(crate) const CHANNEL: Thought =
    Thought { open: "<|channel>thought", close: "<channel|>", marks: &["<|channel>", "<channel|>"] };

/// How a family writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallSyntax {
    /// A JSON object with `name` and `arguments`.
    Hermes,
    /// `call:NAME{key:value}`, with bare keys and strings between [`GEMMA_QUOTE`]s.
    Gemma,
    Tagged(&'static Tagged),
}

pub(crate) const HERMES_CLOSE: &str = "·</tool_call>";
pub(crate) const GEMMA_NAME: &str = "·call:…{";
pub(crate) const GEMMA_CLOSE: &str = "·<tool_call|>";
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// A syntax with tags around each argument, and strings left raw.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Tagged {
    pub open: &'static str,
    pub name: &'static str,
    /// What begins an argument. After a name or a value comes this, or `end`.
    pub next: &'static str,
    /// The rest of an argument's heading. A second name in it is `true` for a string; without one, the schema decides.
    pub key: &'static str,
    pub value_end: &'static str,
    pub end: &'static str,
    /// What ends a block of calls, if one `open` may be followed by several.
    pub close: Option<&'static str>,
    /// Whether a value has a newline at each end, and may be one of Python's constants.
    pub is_padded: bool,
}

const QWEN: Tagged = Tagged {
    open: "<tool_call>",
    name: "·<function=…>",
    next: "·<parameter=",
    key: "…>",
    value_end: "</parameter>",
    end: "·</function>·</tool_call>",
    close: None,
    is_padded: true,
};

const GLM: Tagged = Tagged {
    open: "<tool_call>",
    name: "·…",
    next: "·<arg_key>",
    key: "…</arg_key>·<arg_value>",
    value_end: "</arg_value>",
    end: "·</tool_call>",
    close: None,
    is_padded: false,
};

macro_rules! dsml {
    ($mark:literal, $block:literal) => {
        Tagged {
            open: concat!("<", $mark, $block, ">"),
            name: concat!("·<", $mark, "invoke name=\"…\">"),
            next: concat!("·<", $mark, "parameter name=\""),
            key: "…\" string=\"…\">",
            value_end: concat!("</", $mark, "parameter>"),
            end: concat!("·</", $mark, "invoke>"),
            close: Some(concat!("·</", $mark, $block, ">")),
            is_padded: false,
        }
    };
}

impl CallSyntax {
    /// The syntax of the calls in a rendered conversation.
    pub fn of(rendered: &str) -> Option<Self> {
        [
            ("<｜DSML｜ invoke", Self::Tagged(&dsml!("｜DSML｜ ", "calls"))),
            ("<｜DSML｜invoke", Self::Tagged(&dsml!("｜DSML｜", "tool_calls"))),
            ("<|tool_call>call:", Self::Gemma),
            ("<parameter=", Self::Tagged(&QWEN)),
            ("<arg_key>", Self::Tagged(&GLM)),
            ("\"arguments\"", Self::Hermes),
        ]
        .into_iter()
        .find_map(|(sign, syntax)| (rendered.contains(sign) && rendered.contains(syntax.open())).then_some(syntax))
    }

    /// The tag that begins a call.
    pub fn open(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Gemma => "<|tool_call>",
            Self::Tagged(tags) => tags.open,
        }
    }
}

/// How a text that arrives a character at a time compares with a pattern.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Match<'t> {
    No,
    /// It may yet.
    Partial,
    /// With its names, trimmed.
    Whole(Vec<&'t str>),
}

pub(crate) fn is_space(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\r' | '\n')
}

/// Compares `text` with `patterns`, one after the other. The last must end with a literal character.
pub(crate) fn compare<'t>(mut text: &'t str, patterns: &[&str]) -> Match<'t> {
    let (mut pattern, mut names) = (patterns.iter().flat_map(|pattern| pattern.chars()), Vec::new());
    while let Some(expected) = pattern.next() {
        match expected {
            _ if text.is_empty() => return Match::Partial,
            '·' => text = &text[text.chars().take(MOST_SPACES).take_while(|&c| is_space(c)).count()..],
            '…' => match pattern.clone().find(|&next| next != '·').and_then(|next| text.find(next)) {
                Some(length) => {
                    names.push(text[..length].trim());
                    text = &text[length..];
                }
                None if text.len() <= LONGEST_NAME => return Match::Partial,
                None => return Match::No,
            },
            _ => match text.strip_prefix(expected) {
                Some(rest) => text = rest,
                None => return Match::No,
            },
        }
    }
    Match::Whole(names)
}

/// The first of `choices` that `text` is, with its names. `Err(true)` if it may yet be one, and `Err(false)` if not.
pub(crate) fn choose<'t>(text: &'t str, choices: &[&[&str]]) -> Result<(usize, Vec<&'t str>), bool> {
    let mut is_possible = false;
    for (index, patterns) in choices.iter().enumerate() {
        match compare(text, patterns) {
            Match::Whole(names) => return Ok((index, names)),
            Match::Partial => is_possible = true,
            Match::No => {}
        }
    }
    Err(is_possible)
}
