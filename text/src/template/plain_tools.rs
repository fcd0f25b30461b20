//! The fallback for a template that would leave out tools, calls or results: they are written into messages as plain
//! text.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::python::dumps;
use super::turns;
use crate::tags::{Call, CallFormat};
use crate::{Message, Role, ToolCall};

/// The system prompt that describes tools to a model whose template has none for them. It asks for calls like
/// `example_call`, or else in the Hermes format.
pub(super) fn describe(tools: &[Value], example_call: Option<&str>) -> String {
    let hermes = "as JSON between these tags:\n<tool_call>\n\
        {\"name\": \"function name\", \"arguments\": {\"parameter name\": \"value\"}}\n</tool_call>";
    format!(
        "You can call the functions that are listed here.\n<tools>\n{}\n</tools>\n\nTo call one, write its name and \
         arguments {}",
        Vec::from_iter(tools.iter().map(dumps)).join("\n"),
        example_call.map_or_else(|| hermes.to_owned(), |call| format!("in exactly this form:\n{call}")),
    )
}

/// The trial call in a template's [round trip](super::tool_capabilities::ToolCapabilities::round_trip), as an example
/// for [`describe`]. It is `None` for the Hermes format, which needs none, and for a format that no tag ends.
pub(super) fn example_call(round_trip: &str, call_format: CallFormat) -> Option<String> {
    let last_tag = Some(call_format.last_tag()).filter(|tag| tag.contains('>') && call_format != CallFormat::HERMES)?;
    let value = round_trip.find("#value#")?;
    let start = round_trip[..value].rfind(call_format.first_tag())?;
    let end = value + round_trip[value..].find(last_tag)? + last_tag.len();
    Some(
        round_trip[start..end]
            .replace("probe", "function_name")
            .replace("key", "parameter_name")
            .replace("#value#", "value"),
    )
}

/// The call format that a template's prompt for tools asks for, if it is one that [`inline_calls`] can write. This is
/// for a template that renders no calls itself.
pub(super) fn requested_format(prompt: &str) -> Option<CallFormat> {
    let has_objects =
        |call_format: &CallFormat| matches!(call_format.call, Call::Object { .. }) && !call_format.open.is_empty();
    // Other formats have the same tag around their own kind of call.
    let is_asked = |call_format: &CallFormat| {
        prompt.contains(call_format.first_tag()) && !prompt.contains("<function=") && !prompt.contains("<arg_key>")
    };
    // LFM2's prompt names no format, and only lists the tools under this heading.
    let unnamed = prompt.contains("List of tools: ").then_some(CallFormat::LFM2);
    CallFormat::ALL.into_iter().filter(has_objects).find(is_asked).or(unnamed)
}

/// Moves a message's calls to the end of its text, written in a format that [`requested_format`] gives.
pub(super) fn inline_calls(turn: &mut Message, call_format: CallFormat) {
    if turn.calls.is_empty() {
        return;
    }
    let space = if call_format == CallFormat::HERMES { "\n" } else { "" };
    let [open, close] = [call_format.open, call_format.close].map(|pattern| pattern.replace('·', space));
    let between = call_format.between.map_or_else(|| format!("{close}\n{open}"), |pattern| pattern.replace('·', space));
    let calls = turn.calls.drain(..).map(|call| match call_format.call {
        Call::Object { name, arguments } => dumps(&json!({name: call.name, arguments: call.argument_object()})),
        Call::Headed { .. } => as_python(&call),
    });
    let calls = Vec::from_iter(calls).join(&between);
    turn.content.extend([if turn.content.is_empty() { "" } else { "\n" }, &open, &calls, &close]);
}

/// A call with keyword arguments, whose values are JSON.
fn as_python(call: &ToolCall) -> String {
    let arguments = call.argument_object();
    let arguments = arguments.as_object().into_iter().flatten().map(|(key, value)| format!("{key}={}", dumps(value)));
    format!("{}({})", call.name, Vec::from_iter(arguments).join(", "))
}

/// How a tool's result relates to the calls that it follows, from the closest to the loosest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Link {
    /// The result has the id of one of the calls.
    ById,
    /// The result has no such id, but there have been fewer results than calls.
    ByPlace,
    /// The result answers none of the calls.
    Stray,
}

/// Turns tools' results into users' messages, except those whose link to a call is at least as close as `loosest`.
pub(super) fn inline_results(turns: Vec<Message>, loosest: Option<Link>) -> Vec<Message> {
    let mut plain = Vec::<Message>::new();
    let mut call_ids = HashSet::new();
    let mut unanswered = 0;
    let mut follows_inlined = false;
    for mut turn in turns {
        let link = match &turn.call_id {
            Some(id) if call_ids.contains(id) => Link::ById,
            _ if unanswered > 0 => Link::ByPlace,
            _ => Link::Stray,
        };
        let is_inlined = turn.role == Role::Tool && loosest.is_none_or(|loosest| link > loosest);
        if turn.role == Role::Tool && !is_inlined {
            unanswered = usize::saturating_sub(unanswered, 1);
        } else {
            call_ids = turn.calls.iter().map(|call| call.id.clone()).collect();
            unanswered = turn.calls.len();
        }
        if is_inlined {
            turns::inline_name(&mut turn);
            // A template that shows other results has tags of its own for them.
            turn = Message::user(match loosest {
                Some(_) => format!("The result of a tool:\n{}", turn.content),
                None => format!("<tool_response>\n{}\n</tool_response>", turn.content),
            });
        }
        match plain.last_mut() {
            Some(last) if follows_inlined && turn.role == Role::User && turn.name.is_none() => {
                last.content.extend(["\n", &turn.content]);
            }
            _ => plain.push(turn),
        }
        follows_inlined = is_inlined;
    }
    plain
}
