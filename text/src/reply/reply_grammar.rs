//! Builds the grammar of a whole reply: its reasoning, and then its answer and its tool calls.

use serde_json::{Value, json};

use super::ReplyRules;
use super::calls::{Calls, Commitment};
use super::values::{Dialect, SPACE, Values, gap, verbatim};
use crate::grammar::{
    Action, CallableTool, Channel, CharSet, CompiledGrammar, Control, Names, Program, Rule, choice, sequence,
};
use crate::schema::{Kind, Kinds, NodeId, Schemas, Strictness};
use crate::tags::{CallFormat, ReasoningTags};
use crate::{Chat, ChatPrompt, Error, Result, Tool, ToolChoice};

/// Whether and how a reply may open its reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    /// The reply continues a plain text, or a message whose reasoning is over.
    Never,
    /// The template has closed the reasoning, or knows of none. In an unstructured reply, reasoning is still recognised
    /// if the model writes it.
    Unexpected,
    /// The model may open the reasoning at the start of the reply.
    Optional,
    /// The prompt has opened the reasoning.
    Done,
}

/// Everything that determines the grammar of a reply.
pub(super) struct ReplyGrammar<'a> {
    rules: ReplyRules<'a>,
    reasoning_tags: ReasoningTags,
    opening: Opening,
    calls: CallFormat,
    /// The tools that may be called.
    tools: Vec<&'a Tool>,
    choice: &'a ToolChoice,
    /// Whether the prompt describes tools although none may be called.
    forbids_calls: bool,
}

impl<'a> ReplyGrammar<'a> {
    /// The grammar of a plain completion, in which tags mean nothing.
    pub fn plain(rules: ReplyRules<'a>) -> Self {
        Self {
            rules,
            reasoning_tags: ReasoningTags::of(""),
            opening: Opening::Never,
            calls: CallFormat::HERMES,
            tools: Vec::new(),
            choice: &ToolChoice::None,
            forbids_calls: false,
        }
    }

    /// The grammar of the reply to a conversation, which was rendered as `prompt`.
    pub fn chat(chat: &'a Chat, prompt: &ChatPrompt, rules: ReplyRules<'a>) -> Result<Self> {
        let is_callable = |tool: &&Tool| match &chat.tool_choice {
            ToolChoice::Named(name) => tool.name() == name,
            choice => *choice != ToolChoice::None,
        };
        let grammar = Self {
            rules,
            reasoning_tags: prompt.reasoning_tags,
            opening: match (chat.continues, prompt.opens_reasoning, prompt.may_reason) {
                (true, ..) => Opening::Never,
                (_, true, _) => Opening::Done,
                (.., true) => Opening::Optional,
                _ => Opening::Unexpected,
            },
            calls: prompt.call_format,
            tools: chat.tools.iter().filter(is_callable).collect(),
            choice: &chat.tool_choice,
            forbids_calls: chat.tool_choice == ToolChoice::None && !chat.tools.is_empty(),
        };
        let tool_count = grammar.tools.len();
        Err(Error::Invalid(match &chat.tool_choice {
            ToolChoice::Named(name) if tool_count == 0 => {
                format!("the tool choice names {name:?}, which is no declared tool")
            }
            ToolChoice::Required if tool_count == 0 => "the tool choice requires a call, but there are no tools".into(),
            _ if tool_count > Tool::MAX_COUNT => format!("there may be {} tools, not {tool_count}", Tool::MAX_COUNT),
            _ if tool_count > 0 && prompt.has_unknown_call_format => {
                "tools cannot be called, because the chat template asks for calls in a format that has no parser".into()
            }
            _ if chat.continues && grammar.is_structured() => {
                "a message cannot be continued as JSON, under a grammar or as a forced call".into()
            }
            _ => return Ok(grammar),
        }))
    }

    /// Whether any token may ever be rejected.
    pub fn is_constrained(&self) -> bool {
        self.is_structured() || self.forbids_calls || !self.tools.is_empty()
    }

    /// Whether the answer must be JSON, a tool call or text in a grammar, and so cannot be free text.
    pub fn is_structured(&self) -> bool {
        self.rules.json.is_some() || self.rules.grammar.is_some() || self.is_call_forced()
    }

    fn is_call_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether a call must name a declared tool.
    fn requires_declared_names(&self) -> bool {
        self.is_call_forced() || self.tools.iter().all(|tool| tool.is_strict())
    }

    /// Compiles the grammar, together with the schemas of the answer and of the tools.
    pub fn compile(&self) -> Result<CompiledGrammar> {
        if self.rules.json.is_some() && self.rules.grammar.is_some() {
            return Err(Error::Invalid("an answer cannot be held to both a JSON format and a grammar".into()));
        }
        let mut schemas = Schemas::new();
        let any_object = add_any_object(&mut schemas);
        let json = self.rules.json.map(|format| {
            let strictness = if format.strict { Strictness::Strict } else { Strictness::Lenient };
            let node = schemas.add(&format.schema, Kinds::ALL, strictness);
            node.map_err(|cause| Error::Grammar(format!("the JSON schema cannot be enforced: {cause}")))
        });
        let json = json.transpose()?;
        let callable_tools = self.callable_tools(&mut schemas, any_object)?;

        let mut rules = self.rules.grammar.map_or_else(Vec::new, |grammar| grammar.rules.to_vec());
        let first_rule = rules.len();
        if json.is_some() || !self.tools.is_empty() {
            rules.extend(Dialect::rules(first_rule));
        }
        let reply = if self.is_structured() { self.structured(json, first_rule) } else { self.free(first_rule) };
        let program = Program::compile(&reply, &rules).map_err(Error::Grammar)?;
        Ok(CompiledGrammar::new(
            program,
            schemas,
            callable_tools,
            (!self.requires_declared_names()).then_some(any_object),
        ))
    }

    /// Compiles the tools' schemas. One that cannot be compiled is replaced by that of any object, unless its tool is
    /// strict.
    fn callable_tools(&self, schemas: &mut Schemas, any_object: NodeId) -> Result<Vec<CallableTool>> {
        let mut tools = self.tools.clone();
        // The work of compiling is bounded, and the strict ones have the first claim on it.
        tools.sort_by_key(|tool| !tool.is_strict());
        let no_parameters = json!({"properties": {}, "additionalProperties": false});
        let callable = |tool: &Tool| {
            let name = tool.name().to_owned();
            let parameters =
                Some(tool.parameters()).filter(|parameters| !parameters.is_null()).unwrap_or(&no_parameters);
            let strictness = match (tool.is_strict(), self.is_call_forced()) {
                (true, _) => Strictness::Strict,
                (false, true) => Strictness::Forgiving,
                (false, false) => Strictness::Open,
            };
            let arguments = match schemas.add(parameters, Kind::Object.into(), strictness) {
                Err(cause) if tool.is_strict() => {
                    return Err(Error::Grammar(format!(
                        "the schema of strict tool {name} cannot be enforced: {cause}"
                    )));
                }
                node => node.unwrap_or(any_object),
            };
            Ok(CallableTool { name, arguments, is_strict: tool.is_strict() })
        };
        tools.into_iter().map(callable).collect()
    }

    /// The builder for calls that are written in the answer with their opening tags.
    fn calls(&self, first_rule: usize) -> Calls {
        let (names, commitment) = match self.requires_declared_names() {
            true => (Names::Declared, Commitment::BeforeName),
            false => (Names::Any, Commitment::AtName),
        };
        let is_single = matches!(self.choice, ToolChoice::Named(_));
        Calls { call_format: self.calls, names, commitment, is_single, first_rule }
    }

    /// The grammar of a structured reply: reasoning, and then either the answer in its format or tool calls, with
    /// nothing around them.
    fn structured(&self, json: Option<NodeId>, first_rule: usize) -> Rule {
        let ReasoningTags { open, close, .. } = self.reasoning_tags;
        let skip = || sequence![gap(), Rule::not_before(SPACE)];
        // White space around JSON is no part of it, so it is accepted but is not canonical.
        let margin = || sequence![Action::NonCanonical, Rule::one_of(SPACE), Action::LimitSpace, Action::Echo].many();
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
        let reasoning = reasoning(Rule::Choice(Vec::new()), sequence![close, Control::CommitExclusively]);
        let opening = match self.opening {
            Opening::Never | Opening::Unexpected => Rule::EMPTY,
            Opening::Optional => {
                sequence![gap(), Action::NonCanonical, open, Control::Commit, reasoning, skip()].optional()
            }
            Opening::Done => sequence![reasoning, skip()],
        };
        sequence![opening, Rule::Choice(answers)]
    }

    /// The grammar of an unstructured reply: any text, in which reasoning and tool calls are recognised. Only a call
    /// that has begun is constrained.
    fn free(&self, first_rule: usize) -> Rule {
        let ReasoningTags { open, close, marks } = self.reasoning_tags;
        let mut calls_in_reasoning = Vec::new();
        let mut alternatives = Vec::new();
        let mut first_calls = Rule::EMPTY;
        if !self.tools.is_empty() {
            let calls = self.calls(first_rule);
            let unconfirmed = Calls { names: Names::Declared, commitment: Commitment::AtEnd, ..calls };
            let around = |call: Rule, channel| sequence![blank(), call, Action::Channel(channel), blank()];
            if calls.is_bare() {
                let further = sequence![Rule::one_of(";,").optional(), around(calls.whole(), Channel::Answer)];
                first_calls = sequence![around(calls.whole(), Channel::Answer), further.many()].optional();
            } else {
                calls_in_reasoning.push(around(unconfirmed.whole(), Channel::Reasoning));
                alternatives.push(around(calls.whole(), Channel::Answer));
            }
            alternatives.extend(unconfirmed.without_opening().map(|call| around(call, Channel::Answer)));
        } else if self.forbids_calls && self.calls.first_tag().starts_with(['<', '[']) {
            // This is where a call would begin. Inside a sentence, the tag is only mentioned.
            alternatives.push(sequence![Rule::After(CharSet::of("\n>.:!")), self.calls.first_tag(), Control::Refuse]);
        }
        let closing = choice![sequence![close, Control::CommitExclusively], Rule::end()];
        let reasoning = sequence![reasoning(Rule::Choice(calls_in_reasoning), closing), blank()];
        let opened = sequence![open, Control::Commit, reasoning.clone()];
        let opening = match self.opening {
            Opening::Never => Rule::EMPTY,
            Opening::Unexpected | Opening::Optional => sequence![blank(), opened.clone()].optional(),
            Opening::Done => reasoning,
        };
        alternatives.extend((!marks.is_empty()).then_some(opened));
        alternatives.extend(marks.iter().map(|&mark| sequence![mark, Control::Commit]));
        alternatives.push(text());
        sequence![opening, first_calls, Rule::Choice(alternatives).many()]
    }
}

/// Adds the schema that admits every object, to schemas that are still empty.
fn add_any_object(schemas: &mut Schemas) -> NodeId {
    schemas
        .add(&Value::Bool(true), Kind::Object.into(), Strictness::Strict)
        .expect("it is the first, and asks for nothing")
}

/// The grammar of one block of calls in `call_format`, with any names and arguments, followed by any text.
pub(super) fn any_call(call_format: CallFormat) -> CompiledGrammar {
    let calls =
        Calls { call_format, names: Names::Any, commitment: Commitment::AtEnd, is_single: false, first_rule: 0 };
    let start = sequence![blank(), calls.whole(), Rule::Char(CharSet::any()).many()];
    let program = Program::compile(&start, &Dialect::rules(0)).expect("it is small");
    let mut schemas = Schemas::new();
    let any_object = add_any_object(&mut schemas);
    CompiledGrammar::new(program, schemas, Vec::new(), Some(any_object))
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
