//! One path through a grammar, and what its actions do.

use std::hash::{BuildHasher, Hash};
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use serde_json::Value;

use super::escapes::{HexEscape, unescaped};
use super::output::{Entry, Event};
use super::scene::Scene;
use super::{Action, Channel, Context, Names, Offer};
use crate::schema::{Cursor, Kind, Kinds, MAX_DEPTH, Step, with_prefix};
use crate::tool::MAX_NAME_BYTES;

/// The most rules that are open at once.
const MAX_STACK: usize = 1000;
/// What is kept of an unchecked key, and the longest unchecked number.
const MAX_WORD_BYTES: usize = 512;

/// A rule that waits for another.
struct Frame {
    return_to: usize,
    below: Option<Arc<Frame>>,
    depth: usize,
    hash: u64,
}

#[derive(Clone, Default)]
pub(super) struct Thread {
    /// The index of its next instruction.
    pub place: usize,
    stack: Option<Arc<Frame>>,
    /// A hash of what the cursor has been given, and of the tool.
    history: u64,

    pub channel: Channel,
    pub output: Entry,
    is_verbatim: bool,
    /// Whether the array or object that is being written has an item or a member yet.
    needs_comma: bool,

    /// `None` while nothing is checked.
    cursor: Option<Cursor>,
    /// The kinds that the next value may have, for one that is [untyped](Action::Untyped).
    expected_kinds: Option<Kinds>,
    hex: HexEscape,

    /// While a name is being read, the tools that it may name.
    names: Option<Names>,
    /// The name that is being read, or else the last key or number of unchecked arguments.
    word: String,
    /// The step that began that key or number, until it ends.
    open_word: Option<Step>,
    /// The arrays and objects that are open.
    depth: usize,
    /// The index of the declared tool that is being called.
    pub tool: Option<usize>,
    has_early_arguments: bool,

    /// Shared by the readings of one value that ends at a tag.
    pub value: u64,
    pub is_closing: bool,
    pub is_ghost: bool,
    /// Whether it became a ghost at the end of its string, and not at the tag that follows.
    pub is_string_refused: bool,
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl Thread {
    /// Two threads with one identity have the same future, so the less preferred is dropped.
    pub fn identity(&self) -> u64 {
        let name = self.names.map(|_| &self.word);
        hash((self.place, self.stack.as_ref().map(|frame| frame.hash), self.history, self.is_ghost, name))
    }

    pub fn is_strict(&self, context: &Context) -> bool {
        self.tool.map_or(self.has_early_arguments, |tool| context.tools[tool].is_strict)
    }

    /// Enters the rule at `entry`, unless too many are open.
    pub fn call(&mut self, entry: usize) -> bool {
        let below = self.stack.take();
        let depth = below.as_ref().map_or(1, |frame| frame.depth + 1);
        let hash = hash((self.place, below.as_ref().map(|frame| frame.hash)));
        self.stack = Some(Arc::new(Frame { return_to: self.place, below, depth, hash }));
        self.place = entry;
        depth <= MAX_STACK
    }

    pub fn leave_rule(&mut self) {
        let frame = self.stack.take().expect("only a rule that was called returns");
        self.place = frame.return_to;
        self.stack = frame.below.clone();
    }

    /// Takes note that it has read a character.
    pub fn read(&mut self, character: char, scene: &mut Scene) {
        if self.is_verbatim {
            self.write(Event::Char(self.channel, character), scene);
        }
    }

    /// Performs an action. After `false`, the thread has failed.
    pub fn act(&mut self, action: Action, scene: &mut Scene) -> bool {
        let context = scene.context;
        let last = scene.position.last.unwrap_or_default();
        match action {
            Action::Channel(channel) => self.channel = channel,
            Action::Echo => self.write(Event::Char(self.channel, last), scene),
            Action::Verbatim(is_on) => self.is_verbatim = is_on,
            Action::LimitSpace => return scene.position.has_room_for_space(scene.is_steered),
            Action::Unsteered => return !scene.is_steered,
            Action::Expect(node) => self.cursor = Some(Cursor::new([node])),
            Action::Step(step) => return self.step(step, scene),
            Action::Feed => return self.feed(last, scene),
            Action::BeginEscape => return self.may_escape(scene),
            Action::FeedEscape => return self.feed(unescaped(last), scene),
            Action::HexDigit => {
                self.hex.push(last);
                return self.hex.possible_codes().into_iter().any(|codes| self.may_feed(codes, scene));
            }
            Action::FeedHex => {
                return std::mem::take(&mut self.hex).character().is_some_and(|character| self.feed(character, scene));
            }
            Action::Untyped => {
                let tool = self.tool.filter(|_| self.cursor.is_none());
                self.expected_kinds =
                    tool.map(|tool| context.schemas.member_kinds(context.tools[tool].arguments, &self.word));
            }
            Action::MayBeOtherThanString => {
                let kinds = [Kind::Null, Kind::True, Kind::False, Kind::Number, Kind::Array, Kind::Object];
                return kinds.into_iter().any(|kind| self.clone().step(Step::Begin(kind), &mut scene.trial()));
            }
            Action::BeginName(names) => {
                self.names = Some(names);
                self.word.clear();
            }
            Action::EndName { checks_all } => return self.end_name(checks_all, scene),
            Action::ExpectAnyTool => {
                let checked = context.tools.iter().filter(|tool| context.checks_early_arguments(tool));
                self.cursor = Some(Cursor::new(checked.map(|tool| tool.arguments).chain(context.unchecked_arguments)));
                self.has_early_arguments = true;
            }
            Action::EndCall => {
                self.write(Event::EndCall, scene);
                *self = Self {
                    stack: self.stack.take(),
                    place: self.place,
                    channel: self.channel,
                    output: self.output,
                    ..Self::default()
                };
            }
            Action::BeginValue => self.value = hash((scene.position.count, self.identity())),
            Action::BeginClosing => self.is_closing = true,
        }
        true
    }

    fn write(&mut self, event: Event, scene: &mut Scene) {
        if let Some(log) = &mut scene.log {
            self.output = log.append(self.output, event);
        }
    }

    fn step(&mut self, step: Step, scene: &mut Scene) -> bool {
        // A raw string can spell anything, so it is only the last resort for a value of another declared type.
        if let (Step::Begin(kind), Some(expected)) = (step, self.expected_kinds.take())
            && expected.has(Kind::String)
            && !expected.has(kind)
        {
            return false;
        }
        if let Some(cursor) = &mut self.cursor {
            if !scene.spend(cursor.cost(&scene.context.schemas)) {
                return false;
            }
            self.history = hash((self.history, step));
            if !cursor.take(&scene.context.schemas, step, scene.is_steered) {
                self.cursor = None;
                self.is_ghost = true;
                self.is_string_refused = step == Step::End(Kind::String);
            }
            if self.is_ghost && !self.is_closing {
                return false;
            }
        } else if !self.follow_unchecked(step) {
            return false;
        }
        match step {
            Step::Begin(Kind::Array | Kind::Object) => self.depth += 1,
            Step::End(Kind::Array | Kind::Object) => self.depth -= 1,
            _ => {}
        }
        if !self.is_verbatim && scene.log.is_some() {
            self.transcribe(step, scene);
        }
        true
    }

    /// Keeps the text of a key or a number that no cursor sees. After `false`, a client could not read the value.
    fn follow_unchecked(&mut self, step: Step) -> bool {
        match (step, self.open_word) {
            (Step::Key | Step::Begin(Kind::Number), _) => {
                self.open_word = Some(step);
                self.word.clear();
            }
            (Step::Character(character), Some(opening)) if self.word.len() < MAX_WORD_BYTES => {
                self.word.push(character);
                return opening == Step::Key || !self.word.parse().is_ok_and(f64::is_infinite);
            }
            (Step::Character(_), opening) => return opening != Some(Step::Begin(Kind::Number)),
            (Step::Begin(Kind::Array | Kind::Object), _) => return self.depth < MAX_DEPTH,
            _ => self.open_word = None,
        }
        true
    }

    /// Writes the JSON of a step.
    fn transcribe(&mut self, step: Step, scene: &mut Scene) {
        let quoted;
        let json = match step {
            Step::Begin(Kind::Null) => "null",
            Step::Begin(Kind::True) => "true",
            Step::Begin(Kind::False) => "false",
            Step::Begin(Kind::String) | Step::End(Kind::String) => "\"",
            Step::Begin(Kind::Array) => "[",
            Step::End(Kind::Array) => "]",
            Step::Begin(Kind::Object) => "{",
            Step::End(Kind::Object) => "}",
            Step::Begin(_) | Step::End(_) => "",
            Step::Item if self.needs_comma => ",",
            Step::Item => "",
            Step::Key if self.needs_comma => ",\"",
            Step::Key => "\"",
            Step::EndKey => "\":",
            Step::Character(character) => {
                quoted = Value::from(character.to_string()).to_string();
                &quoted[1..quoted.len() - 1]
            }
        };
        json.chars().for_each(|character| self.write(Event::Char(self.channel, character), scene));
        self.needs_comma = !matches!(step, Step::Begin(Kind::Array | Kind::Object));
    }

    fn feed(&mut self, character: char, scene: &mut Scene) -> bool {
        let Some(names) = self.names else { return self.step(Step::Character(character), scene) };
        self.word.push(character);
        let mut declared = with_prefix(&scene.context.tools, &self.word, |tool| &tool.name);
        (names == Names::Any && is_identifier(&self.word)) || declared.any(|tool| self.may_call(tool, scene.context))
    }

    fn may_feed(&self, codes: RangeInclusive<u32>, scene: &Scene) -> bool {
        scene.context.samples(codes).any(|character| self.clone().feed(character, &mut scene.trial()))
    }

    /// A steered model escapes a character of a name, a key or an `enum` only if JSON leaves it no choice.
    fn may_escape(&self, scene: &Scene) -> bool {
        let is_spelled_out = self.names.is_some()
            || self.cursor.as_ref().is_some_and(|cursor| cursor.is_spelled_out(&scene.context.schemas));
        let codes: &[RangeInclusive<u32>] = match scene.is_steered && is_spelled_out {
            true => &[0..=0x1f, 0x22..=0x22, 0x5c..=0x5c],
            false => &[0x20..=0x10_ffff, 0..=0x1f],
        };
        codes.iter().any(|codes| self.may_feed(codes.clone(), scene))
    }

    /// False if arguments came before the name, and this tool insists on others.
    fn may_call(&self, tool: &Offer, context: &Context) -> bool {
        let is_checked = self.has_early_arguments && context.checks_early_arguments(tool);
        !is_checked || self.cursor.as_ref().is_some_and(|cursor| cursor.has_met(tool.arguments))
    }

    fn end_name(&mut self, checks_all: bool, scene: &mut Scene) -> bool {
        let tools = &scene.context.tools;
        self.tool = tools.binary_search_by(|tool| tool.name.cmp(&self.word)).ok();
        let tool = self.tool.map(|index| &tools[index]);
        let is_known = match tool {
            Some(tool) => self.may_call(tool, scene.context),
            None => self.names == Some(Names::Any) && is_identifier(&self.word),
        };
        self.names = None;
        self.history = hash(self.tool);
        self.cursor = tool.filter(|tool| checks_all || tool.is_strict).map(|tool| Cursor::new([tool.arguments]));
        let name = std::mem::take(&mut self.word);
        self.write(Event::Name(name.into()), scene);
        is_known
    }
}

fn is_identifier(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "_-.:/".contains(character))
}
