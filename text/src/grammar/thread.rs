//! A thread of the matcher: one path through a grammar, and what its actions do.

use std::hash::{BuildHasher, Hash};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use serde_json::Value;

use super::environment::Environment;
use super::json_escapes::{HexEscape, unescaped};
use super::output::{Entry, OutputEvent};
use super::{Action, CallableTool, Channel, CompiledGrammar, Names};
use crate::schema::{Cursor, JsonEvent, Kind, Kinds, MAX_DEPTH, with_prefix};
use crate::tool::MAX_NAME_BYTES;

/// The maximum depth of a thread's stack of rules.
const MAX_STACK: usize = 1000;
/// The number of bytes that are kept of an unchecked key, which is also the maximum length of an unchecked number.
const MAX_WORD_BYTES: usize = 512;

/// A frame of a thread's call stack. Threads that have forked share their frames.
struct Frame {
    return_to: usize,
    below: Option<Arc<Frame>>,
    depth: usize,
    /// A hash of the return addresses of this frame and of all below it.
    hash: u64,
}

/// One path through a grammar: where it is in the program, what it has written, and where it is in a schema.
#[derive(Clone, Default)]
pub(super) struct Thread {
    /// The address of the thread's next instruction.
    pub pc: usize,
    stack: Option<Arc<Frame>>,
    /// A hash of the tool that is being called, and of the events that the cursor has taken.
    history: u64,

    pub channel: Channel,
    /// The last event that the thread has written.
    pub output: Entry,
    is_verbatim: bool,
    /// Whether the array or object that is being written has an item or a member yet.
    needs_comma: bool,

    /// The thread's place in the schema. It is `None` while nothing is being checked.
    cursor: Option<Cursor>,
    /// The kinds that the next value may have, for one that is [untyped](Action::Untyped).
    expected_kinds: Option<Kinds>,
    hex: HexEscape,

    /// While a name is being read, the tools that it may name.
    names: Option<Names>,
    /// The name that is being read, or else the last key or number of unchecked arguments.
    word: String,
    /// The event that began the unchecked key or number in `word`, until that ends.
    open_word: Option<JsonEvent>,
    /// The number of arrays and objects that are open.
    depth: usize,
    /// The index of the declared tool that is being called.
    pub tool: Option<usize>,
    /// Whether the call's arguments came before its tool's name.
    has_early_arguments: bool,

    /// Identifies the value that is being read, if it is one that ends at a tag. All threads in that value share this.
    pub value: u64,
    /// Whether the thread is inside the tags that end that value.
    pub is_closing: bool,
    /// Whether the schema has ruled this thread out, so that it only reads those tags. See [`Control`](super::Control).
    pub is_rejected: bool,
    /// Whether it was ruled out at the end of its string, and not at the tag that follows.
    pub is_string_refused: bool,
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl Thread {
    /// A hash of all that decides the thread's future. Of two threads with the same identity, the less preferred is
    /// dropped.
    pub fn identity(&self) -> u64 {
        let name = self.names.map(|_| &self.word);
        hash((self.pc, self.stack.as_ref().map(|frame| frame.hash), self.history, self.is_rejected, name))
    }

    /// Whether the arguments that are being read must match their schema exactly.
    pub fn is_strict(&self, grammar: &CompiledGrammar) -> bool {
        self.tool.map_or(self.has_early_arguments, |tool| grammar.tools[tool].is_strict)
    }

    /// Enters the rule at `entry`, and returns false if the stack is too deep.
    pub fn call(&mut self, entry: usize) -> bool {
        let below = self.stack.take();
        let depth = below.as_ref().map_or(1, |frame| frame.depth + 1);
        let hash = hash((self.pc, below.as_ref().map(|frame| frame.hash)));
        self.stack = Some(Arc::new(Frame { return_to: self.pc, below, depth, hash }));
        self.pc = entry;
        depth <= MAX_STACK
    }

    pub fn leave_rule(&mut self) {
        let frame = self.stack.take().expect("only a rule that was called returns");
        self.pc = frame.return_to;
        self.stack = frame.below.clone();
    }

    /// Writes a character that was just read, if the thread is copying its input verbatim.
    pub fn read(&mut self, character: char, env: &mut Environment) {
        if self.is_verbatim {
            self.write(OutputEvent::Char(self.channel, character), env);
        }
    }

    /// Performs an action, and returns whether the thread goes on.
    pub fn act(&mut self, action: Action, env: &mut Environment) -> bool {
        let grammar = env.grammar;
        let last = env.position.last.unwrap_or_default();
        match action {
            Action::Channel(channel) => self.channel = channel,
            Action::BeginMessage => self.write(OutputEvent::BeginMessage, env),
            Action::Echo => self.write(OutputEvent::Char(self.channel, last), env),
            Action::Verbatim(is_on) => self.is_verbatim = is_on,
            Action::LimitSpace => return env.position.is_space_run_allowed(env.canonical_only),
            Action::NonCanonical => return !env.canonical_only,
            Action::Expect(node) => self.cursor = Some(Cursor::new([node])),
            Action::Json(event) => return self.take_event(event, env),
            Action::Feed => return self.feed(last, env),
            Action::BeginEscape => return self.may_escape(env),
            Action::FeedEscape => return self.feed(unescaped(last), env),
            Action::HexDigit => {
                self.hex.push(last);
                return self.hex.possible_codes().into_iter().any(|codes| self.may_feed(codes, env));
            }
            Action::FeedHex => {
                return std::mem::take(&mut self.hex).character().is_some_and(|character| self.feed(character, env));
            }
            Action::Untyped => {
                let tool = self.tool.filter(|_| self.cursor.is_none());
                self.expected_kinds =
                    tool.map(|tool| grammar.schemas.member_kinds(grammar.tools[tool].arguments, &self.word));
            }
            Action::MayBeOtherThanString => {
                let kinds = [Kind::Null, Kind::True, Kind::False, Kind::Number, Kind::Array, Kind::Object];
                return kinds.into_iter().any(|kind| self.clone().take_event(JsonEvent::Begin(kind), &mut env.trial()));
            }
            Action::BeginName(names) => {
                self.names = Some(names);
                self.word.clear();
            }
            Action::EndName { checks_all } => return self.end_name(checks_all, env),
            Action::ExpectAnyTool => {
                let checked = grammar.tools.iter().filter(|tool| grammar.checks_early_arguments(tool));
                self.cursor = Some(Cursor::new(checked.map(|tool| tool.arguments).chain(grammar.unchecked_arguments)));
                self.has_early_arguments = true;
            }
            Action::EndCall => {
                self.write(OutputEvent::EndCall, env);
                *self = Self {
                    stack: self.stack.take(),
                    pc: self.pc,
                    channel: self.channel,
                    output: self.output,
                    ..Self::default()
                };
            }
            Action::BeginValue => self.value = hash((env.position.count, self.identity())),
            Action::BeginClosing => self.is_closing = true,
        }
        true
    }

    fn write(&mut self, event: OutputEvent, env: &mut Environment) {
        if let Some(log) = &mut env.log {
            self.output = log.append(self.output, event);
        }
    }

    /// Checks an event of a JSON value against the schema and writes it out. It returns whether the thread goes on.
    fn take_event(&mut self, event: JsonEvent, env: &mut Environment) -> bool {
        // A raw string can spell anything, so it is only the last resort for a value of another declared type.
        if let (JsonEvent::Begin(kind), Some(expected)) = (event, self.expected_kinds.take())
            && expected.has(Kind::String)
            && !expected.has(kind)
        {
            return false;
        }
        if let Some(cursor) = &mut self.cursor {
            if !env.spend(cursor.cost(&env.grammar.schemas)) {
                return false;
            }
            self.history = hash((self.history, event));
            if !cursor.take(&env.grammar.schemas, event, env.canonical_only) {
                self.cursor = None;
                self.is_rejected = true;
                self.is_string_refused = event == JsonEvent::End(Kind::String);
            }
            if self.is_rejected && !self.is_closing {
                return false;
            }
        } else if !self.follow_unchecked(event) {
            return false;
        }
        match event {
            JsonEvent::Begin(Kind::Array | Kind::Object) => self.depth += 1,
            JsonEvent::End(Kind::Array | Kind::Object) => self.depth -= 1,
            _ => {}
        }
        if !self.is_verbatim && env.log.is_some() {
            self.transcribe(event, env);
        }
        true
    }

    /// Keeps the text of a key or a number that no schema checks. It returns false if a client's JSON parser could not
    /// read the value.
    fn follow_unchecked(&mut self, event: JsonEvent) -> bool {
        match (event, self.open_word) {
            (JsonEvent::Key | JsonEvent::Begin(Kind::Number), _) => {
                self.open_word = Some(event);
                self.word.clear();
            }
            (JsonEvent::Character(character), Some(opening)) if self.word.len() < MAX_WORD_BYTES => {
                self.word.push(character);
                return opening == JsonEvent::Key || !self.word.parse().is_ok_and(f64::is_infinite);
            }
            (JsonEvent::Character(_), opening) => return opening != Some(JsonEvent::Begin(Kind::Number)),
            (JsonEvent::Begin(Kind::Array | Kind::Object), _) => return self.depth < MAX_DEPTH,
            _ => self.open_word = None,
        }
        true
    }

    /// Writes an event as JSON text.
    fn transcribe(&mut self, event: JsonEvent, env: &mut Environment) {
        let quoted;
        let json = match event {
            JsonEvent::Begin(Kind::Null) => "null",
            JsonEvent::Begin(Kind::True) => "true",
            JsonEvent::Begin(Kind::False) => "false",
            JsonEvent::Begin(Kind::String) | JsonEvent::End(Kind::String) => "\"",
            JsonEvent::Begin(Kind::Array) => "[",
            JsonEvent::End(Kind::Array) => "]",
            JsonEvent::Begin(Kind::Object) => "{",
            JsonEvent::End(Kind::Object) => "}",
            JsonEvent::Begin(_) | JsonEvent::End(_) => "",
            JsonEvent::Item if self.needs_comma => ",",
            JsonEvent::Item => "",
            JsonEvent::Key if self.needs_comma => ",\"",
            JsonEvent::Key => "\"",
            JsonEvent::EndKey => "\":",
            JsonEvent::Character(character) => {
                quoted = Value::from(character.to_string()).to_string();
                &quoted[1..quoted.len() - 1]
            }
        };
        for character in json.chars() {
            self.write(OutputEvent::Char(self.channel, character), env);
        }
        self.needs_comma = !matches!(event, JsonEvent::Begin(Kind::Array | Kind::Object));
    }

    /// Adds a character to the open name or value, and returns whether that can still become valid.
    fn feed(&mut self, character: char, env: &mut Environment) -> bool {
        let Some(names) = self.names else { return self.take_event(JsonEvent::Character(character), env) };
        self.word.push(character);
        let mut declared = with_prefix(&env.grammar.tools, &self.word, |tool| &tool.name);
        (names == Names::Any && is_identifier(&self.word)) || declared.any(|tool| self.may_call(tool, env.grammar))
    }

    /// Whether some character among these code points could be fed.
    fn may_feed(&self, codes: RangeInclusive<u32>, env: &Environment) -> bool {
        env.grammar.samples(codes).any(|character| self.clone().feed(character, &mut env.trial()))
    }

    /// Whether an escape may begin here. In a name, a key or an `enum`, an escape is canonical only where JSON requires
    /// one.
    fn may_escape(&self, env: &Environment) -> bool {
        let is_spelled_out = self.names.is_some()
            || self.cursor.as_ref().is_some_and(|cursor| cursor.is_spelled_out(&env.grammar.schemas));
        let codes: &[RangeInclusive<u32>] = match env.canonical_only && is_spelled_out {
            true => &[0..=0x1f, 0x22..=0x22, 0x5c..=0x5c],
            false => &[0x20..=0x10_ffff, 0..=0x1f],
        };
        codes.iter().any(|codes| self.may_feed(codes.clone(), env))
    }

    /// Whether the call may name this tool. It may not if its arguments came first and break this tool's schema.
    fn may_call(&self, tool: &CallableTool, grammar: &CompiledGrammar) -> bool {
        let is_checked = self.has_early_arguments && grammar.checks_early_arguments(tool);
        !is_checked || self.cursor.as_ref().is_some_and(|cursor| cursor.has_met(tool.arguments))
    }

    /// Announces the call whose name has been read, and returns whether that name is allowed.
    fn end_name(&mut self, checks_all: bool, env: &mut Environment) -> bool {
        let tools = &env.grammar.tools;
        self.tool = tools.binary_search_by(|tool| tool.name.cmp(&self.word)).ok();
        let tool = self.tool.map(|index| &tools[index]);
        let is_known = match tool {
            Some(tool) => self.may_call(tool, env.grammar),
            None => self.names == Some(Names::Any) && is_identifier(&self.word),
        };
        self.names = None;
        self.history = hash(self.tool);
        self.cursor = tool.filter(|tool| checks_all || tool.is_strict).map(|tool| Cursor::new([tool.arguments]));
        let name = std::mem::take(&mut self.word);
        self.write(OutputEvent::Name(name.into()), env);
        is_known
    }
}

/// Whether a text can be the name of a tool that was not declared.
fn is_identifier(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "_-.:/".contains(character))
}
