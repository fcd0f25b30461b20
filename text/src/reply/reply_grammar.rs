//! Builds the grammar of a whole reply: its reasoning, and then its answer and its tool calls.

use serde_json::{Value, json};

use super::ReplyRules;
use super::calls::{Calls, Commitment};
use super::harmony;
use super::prose::{Opening, blank, closed_reasoning, free_reasoning, text};
use super::values::{Dialect, SPACE, Values, gap, verbatim};
use crate::grammar::{
    Action, CallableTool, Channel, CharSet, CompiledGrammar, Control, Names, Program, Rule, choice, sequence,
};
use crate::schema::{Kind, Kinds, NodeId, Schemas, Strictness};
use crate::tags::harmony::FINAL;
use crate::tags::{CallFormat, ReasoningTags};
use crate::{Chat, ChatPrompt, Error, Result, Tool, ToolChoice};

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
                _ if prompt.reasoning_tags.is_harmony() && prompt.text.ends_with(FINAL) => Opening::Never,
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

    /// The texts that close the reasoning once its budget is spent: the first time, and if the model reasons again.
    pub fn forced_closings(&self) -> [String; 2] {
        if !self.reasoning_tags.is_harmony() {
            return [(); 2].map(|()| format!("\n{}", self.reasoning_tags.close));
        }
        let last = harmony::final_closing(self.is_call_forced());
        let has_choice = !self.tools.is_empty() && !self.is_call_forced();
        [if has_choice { harmony::open_closing() } else { last.clone() }, last]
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
        let calls = (!self.tools.is_empty()).then(|| self.calls(first_rule));
        let answer = self.constrained_answer(json, first_rule);
        let reply = match (self.reasoning_tags.is_harmony(), self.is_structured()) {
            (true, true) => harmony::structured(self.opening, calls, answer),
            (true, false) => harmony::free(self.opening, calls, self.forbids_calls),
            (false, true) => self.structured(calls, answer),
            (false, false) => self.free(calls),
        };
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

    /// The grammar of the answer, if it has a JSON format or a grammar and no call is forced in its place.
    fn constrained_answer(&self, json: Option<NodeId>, first_rule: usize) -> Option<Rule> {
        if self.is_call_forced() {
            return None;
        }
        let Some(node) = json else { return self.rules.grammar.map(|_| verbatim(Rule::Call(0))) };
        // White space around JSON is no part of it, so it is accepted but is not canonical.
        let margin = || sequence![Action::NonCanonical, Rule::one_of(SPACE), Action::LimitSpace, Action::Echo].many();
        let value = verbatim(Values { dialect: Dialect::Json, first_rule }.any());
        Some(sequence![margin(), Action::Expect(node), value, margin()])
    }

    /// The grammar of a structured reply: reasoning, and then either the answer in its format or tool calls, with
    /// nothing around them.
    fn structured(&self, calls: Option<Calls>, answer: Option<Rule>) -> Rule {
        let ReasoningTags { open, close, answer: answer_tags, .. } = self.reasoning_tags;
        let skip = || sequence![gap(), Rule::not_before(SPACE)];
        let mut answers = Vec::new();
        if let Some(mut calls) = calls {
            if calls.is_bare() {
                // Any other name is the answer's.
                calls.names = Names::Declared;
            }
            let block = sequence![gap(), calls.whole(), Action::Channel(Channel::Answer)];
            answers.push(sequence![block.repeat(1, calls.is_single.then_some(1)), gap()]);
        }
        if let (Some([before, after]), Some(answer)) = (answer_tags, answer.clone()) {
            answers.push(sequence![Action::NonCanonical, before, skip(), answer, gap(), after, gap()]);
        }
        answers.extend(answer);
        let reasoning = closed_reasoning(close);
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
    fn free(&self, calls: Option<Calls>) -> Rule {
        let ReasoningTags { open, close, marks, answer: answer_tags } = self.reasoning_tags;
        let mut calls_in_reasoning = Vec::new();
        let mut alternatives = Vec::new();
        let mut first_calls = Rule::EMPTY;
        if let Some(calls) = calls {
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
        let reasoning = sequence![free_reasoning(calls_in_reasoning, close), blank()];
        let opened = sequence![open, Control::Commit, reasoning.clone()];
        alternatives.extend((!marks.is_empty()).then(|| opened.clone()));
        alternatives.extend(marks.iter().map(|&mark| sequence![mark, Control::Commit]));
        alternatives.push(text());
        let item = Rule::Choice(alternatives);
        let answer = sequence![first_calls, item.clone().many()];
        match (self.opening, answer_tags) {
            (Opening::Never, _) => answer,
            (Opening::Done, _) => sequence![reasoning, answer],
            (_, None) => sequence![sequence![blank(), opened].optional(), answer],
            (_, Some([before, after])) => {
                let closing = sequence![blank(), after, blank(), Rule::end()];
                let enclosed = sequence![before, Control::Commit, blank(), choice![closing, item].many()];
                choice![sequence![blank(), opened, choice![enclosed, answer.clone()]], answer]
            }
        }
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
