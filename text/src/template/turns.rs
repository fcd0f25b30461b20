//! Regroups messages for templates that would lose or refuse them as they are. No text is left out.

use std::collections::{HashMap, VecDeque};

use crate::{Message, Role};

/// Moves a message's name to the front of its text.
pub(super) fn inline_name(message: &mut Message) {
    if let Some(name) = message.name.take() {
        message.content = format!("{name}: {}", message.content);
    }
}

/// Moves a message's text to the end of its reasoning, if it has both.
pub(super) fn move_text_to_reasoning(message: &mut Message) {
    if let Some(reasoning) = message.reasoning.as_mut().filter(|_| !message.content.is_empty()) {
        append(reasoning, &std::mem::take(&mut message.content));
    }
}

/// Appends `more` to a text, as a paragraph of its own.
fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() { "" } else { "\n\n" }, more]);
}

/// One message in the role of `first`, with the text and the calls of both.
pub(super) fn joined(mut first: Message, second: Message) -> Message {
    join(&mut first, second);
    first
}

/// Appends the text, the reasoning and the calls of `second` to `first`.
fn join(first: &mut Message, mut second: Message) {
    if second.name != first.name {
        inline_name(&mut second);
    }
    append(&mut first.content, &second.content);
    if let Some(reasoning) = second.reasoning {
        append(first.reasoning.get_or_insert_default(), &reasoning);
    }
    first.calls.extend(second.calls);
}

/// Folds each system message into the user's or tool's message before it, or else into the user's message after it.
pub(super) fn without_system_messages(turns: Vec<Message>) -> Vec<Message> {
    let mut folded = Vec::<Message>::new();
    let mut is_folded = false;
    for mut turn in turns {
        match (folded.last_mut(), turn.role) {
            (Some(last), Role::System) if last.role != Role::Assistant => join(last, turn),
            (Some(last), Role::User) if is_folded => {
                join(last, turn);
                is_folded = false;
            }
            (_, role) => {
                is_folded = role == Role::System;
                if is_folded {
                    inline_name(&mut turn);
                    turn.role = Role::User;
                }
                folded.push(turn);
            }
        }
    }
    folded
}

/// Folds each system message that stands between calls and a result into the front of that result.
pub(super) fn with_results_after_calls(turns: Vec<Message>) -> Vec<Message> {
    let mut folded = Vec::<Message>::new();
    for mut turn in turns {
        while let Some(system) = folded.pop_if(|last| turn.role == Role::Tool && last.role == Role::System) {
            prepend(&mut turn, system);
        }
        folded.push(turn);
    }
    folded
}

/// Puts a system message in front of the text of the user's last message, or makes it the first if there is none.
pub(super) fn prepend_to_last_user(turns: &mut Vec<Message>, system: Message) {
    match turns.iter_mut().rfind(|turn| turn.role == Role::User) {
        Some(last) => prepend(last, system),
        None => turns.insert(0, Message { role: Role::User, ..system }),
    }
}

/// Puts the name and the text of `earlier` in front of a message's text, as a paragraph of its own.
fn prepend(message: &mut Message, mut earlier: Message) {
    inline_name(&mut earlier);
    append(&mut earlier.content, &message.content);
    message.content = earlier.content;
}

/// Leaves out empty replies, joins neighbours of one role, and folds a user's message into the result before it.
pub(super) fn alternating(turns: Vec<Message>) -> Vec<Message> {
    let count = turns.len();
    let mut joined = Vec::<Message>::new();
    for (index, turn) in turns.into_iter().enumerate() {
        match (joined.last_mut(), turn.role) {
            // An empty last reply may be the one to continue.
            _ if turn == Message::assistant("") && index + 1 < count => {}
            (Some(last), Role::User) if last.role != Role::Assistant => join(last, turn),
            (Some(last), Role::Assistant) if last.role == Role::Assistant => join(last, turn),
            _ => joined.push(turn),
        }
    }
    joined
}

/// Gives each call a message of its own, followed by its result.
pub(super) fn with_single_calls(turns: Vec<Message>) -> Vec<Message> {
    let mut single = Vec::new();
    let mut turns = turns.into_iter().peekable();
    while let Some(mut turn) = turns.next() {
        if turn.calls.len() < 2 {
            single.push(turn);
            continue;
        }
        let mut results = Vec::new();
        let mut result_indices = HashMap::<String, VecDeque<usize>>::new();
        while let Some(result) = turns.next_if(|next| next.role == Role::Tool) {
            result_indices.entry(result.call_id.clone().unwrap_or_default()).or_default().push_back(results.len());
            results.push(Some(result));
        }
        for call in std::mem::take(&mut turn.calls) {
            let index = result_indices.get_mut(&call.id).and_then(VecDeque::pop_front);
            // The first message keeps the text.
            single.push(Message { calls: vec![call], ..std::mem::replace(&mut turn, Message::assistant("")) });
            single.extend(index.and_then(|index| results[index].take()));
        }
        single.extend(results.into_iter().flatten());
    }
    single
}
