//! The grammars that hold a reply to JSON, or to well-formed calls.

mod constraint;
mod gemma;
mod lark;
mod tagged;

pub(crate) use constraint::{Constraint, Vocabulary};
use lark::{ANY, Lark, literal, pattern};
use serde_json::{Value, json};

use crate::markup::{CallSyntax, HERMES_CLOSE, Tagged, Thought};
use crate::schema::Schema;
use crate::{Chat, ChatPrompt, Error, Result, Tokenizer, Tool, ToolChoice};

const MOST_TOOLS: usize = 1024;
/// Of one schema, as compact JSON. Compiling takes time in proportion.
const MOST_SCHEMA_BYTES: usize = 256 << 10;

/// The JSON that an answer must be.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct JsonFormat {
    /// A JSON Schema.
    pub schema: Value,
    /// Whether a keyword that cannot be enforced is an error. Otherwise it is ignored.
    pub strict: bool,
}

impl JsonFormat {
    /// Values that match a schema, strictly.
    pub fn new(schema: Value) -> Self {
        Self { schema, strict: true }
    }

    /// Any object.
    pub fn object() -> Self {
        Self::new(json!({"type": "object"}))
    }
}

/// The language that an answer must be in.
#[derive(Clone, Debug)]
pub struct Grammar(pub(crate) String);

impl Grammar {
    /// The texts that a regular expression matches from their beginning to their end.
    pub fn regex(pattern: &str) -> Result<Self> {
        Ok(Self(format!("start: /{}/", pattern.replace('/', "\\/"))))
    }

    /// Exactly one of these texts.
    pub fn choice(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let texts = Vec::from_iter(texts.into_iter().map(|text| literal(text.as_ref())));
        Ok(Self(format!("start: {}", texts.join(" | "))))
    }

    /// A context-free grammar in GBNF or Lark.
    pub fn parse(source: &str) -> Result<Self> {
        Ok(Self(source.to_owned()))
    }
}

/// How closely a tool's grammar follows its schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rigour {
    /// What cannot be enforced is an error.
    Strict,
    /// It is left out.
    Lenient,
    /// Only the syntax holds.
    SyntaxOnly,
}

/// What a grammar is wanted for.
pub(crate) struct Request<'a> {
    /// The tags of the reasoning that may come first, and whether the prompt has opened it.
    reasoning: Option<(Thought, bool)>,
    json: Option<&'a JsonFormat>,
    syntax: CallSyntax,
    tools: Vec<&'a Tool>,
    choice: &'a ToolChoice,
}

impl<'a> Request<'a> {
    pub fn json(json: &'a JsonFormat) -> Self {
        Self {
            reasoning: None,
            json: Some(json),
            syntax: CallSyntax::Hermes,
            tools: Vec::new(),
            choice: &ToolChoice::None,
        }
    }

    /// If the model is free to answer as it likes, the grammar is that of one call, after its opening tag.
    pub fn chat(chat: &'a Chat, prompt: &ChatPrompt, json: Option<&'a JsonFormat>) -> Result<Self> {
        let is_offered = |tool: &&Tool| match &chat.tool_choice {
            ToolChoice::Named(name) => tool.name() == name,
            choice => *choice != ToolChoice::None,
        };
        let tools: Vec<&Tool> = chat.tools.iter().filter(is_offered).collect();
        let why = match &chat.tool_choice {
            ToolChoice::Named(name) if tools.is_empty() => {
                format!("the tool choice names {name:?}, which is no declared tool")
            }
            ToolChoice::Required if tools.is_empty() => {
                "the tool choice requires a call, but there are no tools".into()
            }
            _ if tools.len() > MOST_TOOLS => format!("there may be {MOST_TOOLS} tools, not {}", tools.len()),
            choice => {
                let reasoning = prompt.may_reason.then_some((prompt.thought, prompt.opens_reasoning));
                return Ok(Self { reasoning, json, syntax: prompt.syntax, tools, choice });
            }
        };
        Err(Error::Invalid(why))
    }

    /// One tool's schema does not break the others' grammar: unless it is strict, it is relaxed.
    pub fn compile(&self, tokenizer: &Tokenizer) -> Result<Constraint> {
        let vocabulary = tokenizer.vocabulary()?;
        let wanted = |tool: &&Tool| if tool.is_strict() { Rigour::Strict } else { Rigour::Lenient };
        let mut rigours: Vec<Rigour> = self.tools.iter().map(wanted).collect();
        let compile = |rigours: &[Rigour]| vocabulary.compile(self.source(rigours)?);
        if let Ok(constraint) = compile(&rigours) {
            return Ok(constraint);
        }
        if let Some(json) = self.json {
            let alone = Self::json(json).source(&[]).and_then(|source| vocabulary.compile(source));
            alone.map_err(|why| Error::Grammar(format!("the JSON schema cannot be enforced: {why}")))?;
        }
        for (&tool, rigour) in self.tools.iter().zip(&mut rigours) {
            let alone = Self { reasoning: None, json: None, tools: vec![tool], choice: &ToolChoice::Auto, ..*self };
            match alone.source(&[*rigour]).and_then(|source| vocabulary.compile(source)) {
                Ok(_) => {}
                Err(why) if tool.is_strict() => {
                    return Err(Error::Grammar(format!(
                        "the schema of strict tool {} cannot be enforced: {why}",
                        tool.name()
                    )));
                }
                Err(_) => *rigour = Rigour::SyntaxOnly,
            }
        }
        let loosest = rigours.iter().map(|&rigour| if rigour == Rigour::Strict { rigour } else { Rigour::SyntaxOnly });
        let constraint = compile(&rigours).or_else(|_| compile(&Vec::from_iter(loosest)));
        constraint.map_err(|why| Error::Grammar(format!("the tools' schemas cannot be enforced together: {why}")))
    }

    fn source(&self, rigours: &[Rigour]) -> std::result::Result<String, String> {
        let mut lark = Lark::default();
        let (space, open) = (lark.terminal("/[ \\t\\r\\n]{1,8}/"), literal(self.syntax.open()));
        let mut answers = Vec::new();
        if let Some(format) = self.json.filter(|_| matches!(self.choice, ToolChoice::Auto | ToolChoice::None)) {
            check_size(&format.schema)?;
            answers.push(lark.json(Schema::new(&format.schema).standalone(), format.strict));
        }
        if !self.tools.is_empty() {
            let call = self.calls(&mut lark, rigours)?;
            answers.push(match self.choice {
                ToolChoice::Auto if self.json.is_none() => return Ok(lark.start(&format!("{call} {space}?"))),
                ToolChoice::Named(_) => format!("{open} {call} {space}?"),
                _ => format!("({open} {call} {space}?)+"),
            });
        } else if self.json.is_none() {
            // Calls are forbidden, in reasoning too.
            let text = lark.terminal(&format!("{ANY} & ~({ANY} {open} {ANY})"));
            return Ok(lark.start(&text));
        }
        let reasoning = self.reasoning.map_or_else(String::new, |(Thought { open, close, .. }, is_open)| {
            let rest = format!("{} {space}?", lark.until(&format!("{ANY} {}", literal(close))));
            if is_open { rest } else { format!("{space}? ({} {rest})?", literal(open)) }
        });
        Ok(lark.start(&format!("{reasoning} ({})", answers.join(" | "))))
    }

    /// The rule for what follows an opening tag.
    fn calls(&self, lark: &mut Lark, rigours: &[Rigour]) -> std::result::Result<String, String> {
        let (mut calls, anything) = (Vec::new(), json!({"type": "object"}));
        for (tool, &rigour) in self.tools.iter().zip(rigours) {
            let nothing = json!({"type": "object", "properties": {}});
            let parameters = match (rigour, tool.parameters()) {
                (Rigour::SyntaxOnly, _) => &anything,
                (_, Value::Null) => &nothing,
                (_, parameters) => parameters,
            };
            check_size(parameters)?;
            let (name, schema, is_strict) = (tool.name(), Schema::new(parameters), rigour == Rigour::Strict);
            calls.push(match self.syntax {
                CallSyntax::Hermes => hermes(lark, name, schema, is_strict),
                CallSyntax::Gemma => gemma::call(lark, name, schema, is_strict)?,
                CallSyntax::Tagged(tags) => tagged::call(lark, tags, name, schema, is_strict)?,
            });
        }
        let call = lark.rule(&calls.join(" | "));
        Ok(match self.syntax {
            CallSyntax::Tagged(&Tagged { close: Some(close), .. }) => {
                let more = if matches!(self.choice, ToolChoice::Named(_)) { "" } else { "+" };
                format!("{call}{more} {}", lark.terminal(&pattern(&[close], &[])))
            }
            _ => call,
        })
    }
}

fn hermes(lark: &mut Lark, name: &str, schema: Schema, is_strict: bool) -> String {
    let mut arguments = schema.standalone();
    arguments["type"] = "object".into();
    if schema.members().is_some() {
        arguments["additionalProperties"] = false.into();
    }
    let head = lark.terminal(&pattern(&["·{·\"name\"·:·\"…\"·,·\"arguments\"·:·"], &[name]));
    format!("{head} {} {}", lark.json(arguments, is_strict), lark.terminal(&pattern(&["·}", HERMES_CLOSE], &[])))
}

fn check_size(schema: &Value) -> std::result::Result<(), String> {
    match schema.to_string().len() {
        bytes if bytes > MOST_SCHEMA_BYTES => {
            Err(format!("it has {bytes} bytes, and the limit is {MOST_SCHEMA_BYTES}"))
        }
        _ => Ok(()),
    }
}

/// Refuses the first of `keywords` that a strict schema uses.
fn refuse(schema: Schema, keywords: &[&str], is_strict: bool) -> std::result::Result<(), String> {
    let used = keywords.iter().find(|&keyword| is_strict && schema.node.get(keyword).is_some());
    used.map_or(Ok(()), |keyword| Err(format!("this model's call format cannot enforce `{keyword}` there")))
}

/// Keywords that only a JSON grammar enforces.
const COMPOSITE_KEYWORDS: [&str; 11] = [
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "propertyNames",
    "pattern",
    "format",
];

/// A terminal for the raw text of a string within its schema's lengths.
fn raw_string(schema: Schema) -> String {
    let bound = |keyword: &str| schema.node[keyword].as_u64().map(|bound| bound.min(1 << 20));
    format!(
        "/(?s:.{{{},{}}})/",
        bound("minLength").unwrap_or(0),
        bound("maxLength").map(|most| most.to_string()).unwrap_or_default()
    )
}
