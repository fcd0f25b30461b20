//! The grammar of a whole reply: its reasoning, and then its answer and its calls.

use serde_json::{Value, json};

use super::ReplyRules;
use super::calls::{Calls, Commitment};
use super::values::{Dialect, SPACE, Values, gap, verbatim};
use crate::grammar::{Action, Channel, CharSet, Context, Control, Names, Offer, Program, Rule, choice, sequence};
use crate::markup::{CallSyntax, Thought};
use crate::schema::{Kind, Kinds, NodeId, Rigour, Schemas};
use crate::{Chat, ChatPrompt, Error, Result, Tool, ToolChoice};

/// How a reply may begin to reason.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    /// It continues a text, or a message whose reasoning is over.
    Never,
    /// The template has closed the reasoning, or knows none. A free reply is still read as it is written.
    Unexpected,
    Optional,
    /// The prompt has opened the reasoning.
    Done,
}

/// All that shapes a reply.
pub(super) struct Syntax<'a> {
    rules: ReplyRules<'a>,
    thought: Thought,
    opening: Opening,
    calls: CallSyntax,
    /// Those that may be called.
    tools: Vec<&'a Tool>,
    choice: &'a ToolChoice,
    /// The prompt offers tools, but they may not be called.
    forbids_calls: bool,
}

impl<'a> Syntax<'a> {
    /// For a plain completion, in which tags mean nothing.
    pub fn plain(rules: ReplyRules<'a>) -> Self {
        Self {
            rules,
            thought: Thought::of(""),
            opening: Opening::Never,
            calls: CallSyntax::HERMES,
            tools: Vec::new(),
            choice: &ToolChoice::None,
            forbids_calls: false,
        }
    }

    /// For the reply to a conversation, which rendered as `prompt`.
    pub fn chat(chat: &'a Chat, prompt: &ChatPrompt, rules: ReplyRules<'a>) -> Result<Self> {
        let is_offered = |tool: &&Tool| match &chat.tool_choice {
            ToolChoice::Named(name) => tool.name() == name,
            choice => *choice != ToolChoice::None,
        };
        let syntax = Self {
            rules,
            thought: prompt.thought,
            opening: match (chat.continues, prompt.opens_reasoning, prompt.may_reason) {
                (true, ..) => Opening::Never,
                (_, true, _) => Opening::Done,
                (.., true) => Opening::Optional,
                _ => Opening::Unexpected,
            },
            calls: prompt.syntax,
            tools: chat.tools.iter().filter(is_offered).collect(),
            choice: &chat.tool_choice,
            forbids_calls: chat.tool_choice == ToolChoice::None && !chat.tools.is_empty(),
        };
        let tool_count = syntax.tools.len();
        Err(Error::Invalid(match &chat.tool_choice {
            ToolChoice::Named(name) if tool_count == 0 => {
                format!("the tool choice names {name:?}, which is no declared tool")
            }
            ToolChoice::Required if tool_count == 0 => "the tool choice requires a call, but there are no tools".into(),
            _ if tool_count > Tool::MAX_COUNT => format!("there may be {} tools, not {tool_count}", Tool::MAX_COUNT),
            _ if tool_count > 0 && prompt.has_unknown_syntax => {
                "tools cannot be called, because the chat template asks for calls in a format that has no parser".into()
            }
            _ if chat.continues && syntax.is_dictated() => {
                "a message cannot be continued as JSON, under a grammar or as a forced call".into()
            }
            _ => return Ok(syntax),
        }))
    }

    /// Whether any token may ever be refused.
    pub fn is_constrained(&self) -> bool {
        self.is_dictated() || self.forbids_calls || !self.tools.is_empty()
    }

    /// Whether the answer cannot be free text.
    pub fn is_dictated(&self) -> bool {
        self.rules.json.is_some() || self.rules.grammar.is_some() || self.is_call_forced()
    }

    fn is_call_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether a call must name a declared tool.
    fn holds_names(&self) -> bool {
        self.is_call_forced() || self.tools.iter().all(|tool| tool.is_strict())
    }

    pub fn compile(&self) -> Result<Context> {
        if self.rules.json.is_some() && self.rules.grammar.is_some() {
            return Err(Error::Invalid("an answer cannot be held to both a JSON format and a grammar".into()));
        }
        let mut schemas = Schemas::new();
        let any_object = add_any_object(&mut schemas);
        let json = self.rules.json.map(|format| {
            let rigour = if format.strict { Rigour::Strict } else { Rigour::Lenient };
            let node = schemas.add(&format.schema, Kinds::ALL, rigour);
            node.map_err(|why| Error::Grammar(format!("the JSON schema cannot be enforced: {why}")))
        });
        let json = json.transpose()?;
        let offers = self.offers(&mut schemas, any_object)?;

        let mut rules = self.rules.grammar.map_or_else(Vec::new, |grammar| grammar.rules.to_vec());
        let first_rule = rules.len();
        if json.is_some() || !self.tools.is_empty() {
            rules.extend(Dialect::rules(first_rule));
        }
        let reply = if self.is_dictated() { self.dictated(json, first_rule) } else { self.free(first_rule) };
        let program = Program::compile(&reply, &rules).map_err(Error::Grammar)?;
        Ok(Context::new(program, schemas, offers, (!self.holds_names()).then_some(any_object)))
    }

    /// One tool's schema does not break the others': unless it is strict, it gives way to that of any object.
    fn offers(&self, schemas: &mut Schemas, any_object: NodeId) -> Result<Vec<Offer>> {
        let mut tools = self.tools.clone();
        // The work of compiling is bounded, and the strict ones have the first claim on it.
        tools.sort_by_key(|tool| !tool.is_strict());
        let no_parameters = json!({"properties": {}, "additionalProperties": false});
        let offer = |tool: &Tool| {
            let name = tool.name().to_owned();
            let parameters =
                Some(tool.parameters()).filter(|parameters| !parameters.is_null()).unwrap_or(&no_parameters);
            let rigour = match (tool.is_strict(), self.is_call_forced()) {
                (true, _) => Rigour::Strict,
                (false, true) => Rigour::Forgiving,
                (false, false) => Rigour::Open,
            };
            let arguments = match schemas.add(parameters, Kind::Object.into(), rigour) {
                Err(why) if tool.is_strict() => {
                    return Err(Error::Grammar(format!("the schema of strict tool {name} cannot be enforced: {why}")));
                }
                node => node.unwrap_or(any_object),
            };
            Ok(Offer { name, arguments, is_strict: tool.is_strict() })
        };
        tools.into_iter().map(offer).collect()
    }

    /// The calls that begin with a whole opening in the answer.
    fn calls(&self, first_rule: usize) -> Calls {
        let (names, commitment) = match self.holds_names() {
            true => (Names::Declared, Commitment::BeforeName),
            false => (Names::Any, Commitment::AtName),
        };
        let is_single = matches!(self.choice, ToolChoice::Named(_));
        Calls { syntax: self.calls, names, commitment, is_single, first_rule }
    }

    /// Reasoning, and then either the answer in its format or calls, with nothing around them.
    fn dictated(&self, json: Option<NodeId>, first_rule: usize) -> Rule {
        let Thought { open, close, .. } = self.thought;
        let skip = || sequence![gap(), Rule::not_before(SPACE)];
        // White space around JSON is no part of it, so it is accepted but never offered.
        let margin = || sequence![Action::Unsteered, Rule::one_of(SPACE), Action::LimitSpace, Action::Echo].many();
        let mut answers = Vec::new();
        if !self.tools.is_empty() {
            let mut calls = self.calls(first_rule);
            if calls.is_bare() {
                // Any other name is the answer's.
                calls.names = Names::Declared;
            }
            let block = sequence![gap(), calls.whole(), Action::Channel(Channel::Answer)];
            answers.push(sequence![block.repeat(1, calls.is_single.then_some(1)), gap()]);
        }
        if let Some(node) = json.filter(|_| !self.is_call_forced()) {
            let value = verbatim(Values { dialect: Dialect::Json, first_rule }.any());
            answers.push(sequence![margin(), Action::Expect(node), value, margin()]);
        } else if self.rules.grammar.is_some() && !self.is_call_forced() {
            answers.push(verbatim(Rule::Call(0)));
        }
        let reasoning = reasoning(Rule::Choice(Vec::new()), sequence![close, Control::Prevail]);
        let opening = match self.opening {
            Opening::Never | Opening::Unexpected => Rule::EMPTY,
            Opening::Optional => {
                sequence![gap(), Action::Unsteered, open, Control::Commit, reasoning, skip()].optional()
            }
            Opening::Done => sequence![reasoning, skip()],
        };
        sequence![opening, Rule::Choice(answers)]
    }

    /// Any text, in which reasoning and calls are told apart. Only a call that has begun is held to anything.
    fn free(&self, first_rule: usize) -> Rule {
        let Thought { open, close, marks } = self.thought;
        let mut calls_in_reasoning = Vec::new();
        let mut markup = Vec::new();
        let mut first_calls = Rule::EMPTY;
        if !self.tools.is_empty() {
            let calls = self.calls(first_rule);
            let tentative = Calls { names: Names::Declared, commitment: Commitment::AtEnd, ..calls };
            let around = |call: Rule, channel| sequence![blank(), call, Action::Channel(channel), blank()];
            if calls.is_bare() {
                let further = sequence![Rule::one_of(";,").optional(), around(calls.whole(), Channel::Answer)];
                first_calls = sequence![around(calls.whole(), Channel::Answer), further.many()].optional();
            } else {
                calls_in_reasoning.push(around(tentative.whole(), Channel::Reasoning));
                markup.push(around(calls.whole(), Channel::Answer));
            }
            markup.extend(tentative.without_opening().map(|call| around(call, Channel::Answer)));
        } else if self.forbids_calls && self.calls.first_tag().starts_with(['<', '[']) {
            // This is where a call would begin. Inside a sentence, the tag is only mentioned.
            markup.push(sequence![Rule::After(CharSet::of("\n>.:!")), self.calls.first_tag(), Control::Refuse]);
        }
        let closing = choice![sequence![close, Control::Prevail], Rule::end()];
        let reasoning = sequence![reasoning(Rule::Choice(calls_in_reasoning), closing), blank()];
        let opened = sequence![open, Control::Commit, reasoning.clone()];
        let opening = match self.opening {
            Opening::Never => Rule::EMPTY,
            Opening::Unexpected | Opening::Optional => sequence![blank(), opened.clone()].optional(),
            Opening::Done => reasoning,
        };
        markup.extend((!marks.is_empty()).then_some(opened));
        markup.extend(marks.iter().map(|&mark| sequence![mark, Control::Commit]));
        markup.push(text());
        sequence![opening, first_calls, Rule::Choice(markup).many()]
    }
}

fn add_any_object(schemas: &mut Schemas) -> NodeId {
    schemas.add(&Value::Bool(true), Kind::Object.into(), Rigour::Strict).expect("it is the first, and asks for nothing")
}

/// The grammar of one block of calls in `syntax`, whatever it names and holds, and then of any text.
pub(super) fn any_call(syntax: CallSyntax) -> Context {
    let calls = Calls { syntax, names: Names::Any, commitment: Commitment::AtEnd, is_single: false, first_rule: 0 };
    let start = sequence![blank(), calls.whole(), Rule::Char(CharSet::any()).many()];
    let program = Program::compile(&start, &Dialect::rules(0)).expect("it is small");
    let mut schemas = Schemas::new();
    let any_object = add_any_object(&mut schemas);
    Context::new(program, schemas, Vec::new(), Some(any_object))
}

/// One character of prose.
fn text() -> Rule {
    sequence![CharSet::any(), Action::Echo]
}

/// All the white space that comes here, which is dropped.
fn blank() -> Rule {
    sequence![Rule::one_of(SPACE).many(), Rule::not_before(SPACE)]
}

/// What follows the tag that opens reasoning. The white space at both of its ends is dropped.
fn reasoning(call: Rule, closing: Rule) -> Rule {
    let body = choice![call, text()].lazily();
    sequence![Action::Channel(Channel::Reasoning), blank(), body, blank(), closing, Action::Channel(Channel::Answer)]
}
