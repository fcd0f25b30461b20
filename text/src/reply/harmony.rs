//! Builds the grammar of a reply in gpt-oss's harmony format, which is a series of messages.
//!
//! A message's header says what its text is. One with a recipient, `to=functions.NAME`, is a call. Otherwise the channel
//! `analysis` is reasoning, and `commentary` and `final` are for the user. The prompt has the first message's
//! [`ASSISTANT`], and an end token takes the place of the last one's [`END`].

use super::calls::Calls;
use super::prose::{Opening, blank, closed_reasoning, free_reasoning, text};
use super::values::{Dialect, gap, verbatim};
use crate::grammar::{Action, Channel, CharSet, Control, Rule, choice, sequence};
use crate::tags::harmony::{ASSISTANT, CHANNEL, CONSTRAIN, END, FINAL, MESSAGE, START};

/// What comes between the role or the channel and a message's recipient.
const TO: &str = " to=";
/// The namespace of the conversation's tools.
const FUNCTIONS: &str = "functions.";
/// The maximum length of a content type, such as `json`.
const MAX_TYPE_CHARACTERS: u32 = 16;

/// The grammar of an unstructured reply, which accepts any text. Only a call that has begun is constrained, or refused
/// with `forbids_calls`.
pub(super) fn free(opening: Opening, calls: Option<Calls>, forbids_calls: bool) -> Rule {
    // Without calls, commentary has no use but to pass off a call's arguments as the answer.
    let call_opening = choice![" ", sequence![CHANNEL, choice!["c", "analysis "]]];
    let call = match calls {
        Some(calls) => sequence![call(calls), blank()],
        None if forbids_calls => sequence![call_opening, Control::Refuse],
        None => Rule::Choice(Vec::new()),
    };

    // Any other header is read loosely, since the model sometimes repeats a channel or addresses a tool that it lacks.
    let fields = || choice![CharSet::except("<\n"), CHANNEL, CONSTRAIN].many();
    let header_end = || sequence![fields(), MESSAGE, Control::Commit, Action::BeginMessage];
    let reasoning = free_reasoning(Vec::new(), END);
    let prose = choice![sequence![fields(), CHANNEL, "analysis", header_end(), reasoning.clone()], header_end()];
    let cut_off = sequence![fields(), Rule::end()];

    let first = match opening {
        Opening::Never => Rule::EMPTY,
        Opening::Done => reasoning,
        Opening::Optional | Opening::Unexpected => {
            // A reply that begins with no header is the answer, and is not held back to see whether one follows.
            let at_header = Rule::Before { next: CharSet::of(" <"), or_end: false };
            let only_header = sequence![choice![CHANNEL, TO], cut_off.clone()];
            choice![call.clone(), sequence![at_header, prose.clone()], only_header, Rule::EMPTY]
        }
    };
    let message = choice![sequence![ASSISTANT, call], sequence![START, choice![prose, cut_off]]];
    let further = sequence![Rule::from(END).optional(), message];
    sequence![first, choice![further, sequence![END, Rule::end()], text()].many()]
}

/// The grammar of a structured reply: any messages of reasoning, and then either one call or a final message whose text
/// is `answer`.
pub(super) fn structured(opening: Opening, calls: Option<Calls>, answer: Option<Rule>) -> Rule {
    let reasoning = sequence![closed_reasoning(END), ASSISTANT];
    let first = match opening {
        Opening::Never => return Rule::Choice(Vec::from_iter(answer)),
        Opening::Done => reasoning.clone(),
        Opening::Optional | Opening::Unexpected => sequence![Action::NonCanonical, ASSISTANT].optional(),
    };
    let analysis = sequence![CHANNEL, Action::NonCanonical, "analysis", MESSAGE, Action::BeginMessage, reasoning];
    let answer = answer.map(|answer| sequence![CHANNEL, "final", content_type(), MESSAGE, answer]);
    let call = calls.map(|calls| sequence![call(calls), gap()]);
    sequence![first, analysis.many(), Rule::Choice(call.into_iter().chain(answer).collect())]
}

/// The text that ends the reasoning by force, and leaves the model nothing but to answer or, with `is_call_forced`, to
/// name a tool.
pub(super) fn final_closing(is_call_forced: bool) -> String {
    match is_call_forced {
        true => [END, ASSISTANT, CHANNEL, "commentary", TO, FUNCTIONS].concat(),
        false => [END, ASSISTANT, FINAL].concat(),
    }
}

/// The text that ends the reasoning by force, and leaves the next header to the model.
pub(super) fn open_closing() -> String {
    [END, ASSISTANT].concat()
}

/// A message with a recipient, from the end of its role. The recipient may follow either the role or the channel.
fn call(calls: Calls) -> Rule {
    let channel = || sequence![CHANNEL, choice!["commentary", sequence![Action::NonCanonical, "analysis"]]];
    let namespace = choice![FUNCTIONS, Action::NonCanonical];
    let recipient = sequence![TO, calls.commit_before_name(), namespace, calls.bare_name()];
    let address = choice![
        sequence![channel(), recipient.clone(), sequence![Action::NonCanonical, channel()].optional()],
        sequence![recipient, channel()],
    ];
    let header = sequence![address, content_type(), MESSAGE, calls.commit_at_name()];
    let arguments = sequence![gap(), verbatim(calls.values(Dialect::Json).object()), Action::EndCall, Control::Commit];
    sequence![Action::Channel(Channel::Arguments), header, arguments, Action::Channel(Channel::Answer)]
}

/// The content type that may end a header. It is dropped.
fn content_type() -> Rule {
    let usual = sequence![" ", Rule::from(CONSTRAIN).optional(), "json"];
    let lead = choice![" ", sequence![Rule::from(" ").optional(), CONSTRAIN, Rule::from(" ").optional()]];
    let word = Rule::Char(CharSet::new([('A', 'Z'), ('a', 'z')], false)).repeat(0, Some(MAX_TYPE_CHARACTERS));
    choice![usual, sequence![Action::NonCanonical, lead, word], Rule::EMPTY]
}
