//! What a grammar can do besides matching characters: write output, check values against schemas, and choose among its
//! paths.

use crate::schema::{JsonEvent, NodeId};

/// The part of the reply that a thread's characters are written to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Channel {
    Reasoning,
    #[default]
    Answer,
    /// The JSON object of a call's arguments.
    Arguments,
}

/// The tools that a call may name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Names {
    /// Only the tools that the conversation declares.
    Declared,
    /// Any identifier, so that the client can tell the model that there is no such tool.
    Any,
}

/// An instruction that changes one thread, or ends it by failing. An action is placed in front of the syntax that it
/// stands for, so that syntax which the schema rules out is rejected at its first character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Directs the thread's output to this channel.
    Channel(Channel),
    /// Says that another message of the reply begins, whose text must not run into that of an earlier one.
    BeginMessage,
    /// Writes the character that was just read.
    Echo,
    /// While this is on, every character is written as it is read. Otherwise a value is written as the JSON of its
    /// events.
    Verbatim(bool),
    /// Fails if the last character makes a run of white space too long.
    LimitSpace,
    /// Marks a spelling that is valid but not canonical. It fails once a token has been rejected: see
    /// [`ReplyParser::mask_logits`](crate::ReplyParser::mask_logits).
    NonCanonical,

    /// Checks the value that follows against this node of a schema.
    Expect(NodeId),
    /// Reports an event in the value, and fails if the schema rules it out.
    Json(JsonEvent),
    /// Adds the last character to the open number, string, key or name.
    Feed,
    /// Fails unless some escape could continue the open string, key or name.
    BeginEscape,
    /// Adds the character that the last one stands for after a backslash, to the open string, key or name.
    FeedEscape,
    /// Takes the last character as a digit of a `\u` escape, or of the second one in a surrogate pair.
    HexDigit,
    /// Adds the character that the digits of a `\u` escape stand for, to the open string, key or name.
    FeedHex,
    /// Says that the syntax does not show the type of the value that follows. If the value is not being checked, it
    /// still gets a type that its tool declares.
    Untyped,
    /// Fails if the value that follows can only be a string.
    MayBeOtherThanString,

    /// Begins a tool's name, to which the following characters are fed.
    BeginName(Names),
    /// Ends a tool's name and announces the call. Its arguments are checked if the tool is strict, or if `checks_all`
    /// is set.
    EndName { checks_all: bool },
    /// Says that arguments follow whose tool has yet to be named.
    ExpectAnyTool,
    /// Ends a tool call, and resets all that the thread knows about it.
    EndCall,

    /// Marks the beginning of a value that ends at a tag, for [`Control::EndValue`].
    BeginValue,
    /// Marks the beginning of the tags that end a value. If the schema rules out an event in them, the thread goes on
    /// as a rejected thread: see [`Control`].
    BeginClosing,
}

/// An instruction that chooses among the threads.
///
/// A *rejected thread* goes on reading closing tags that the schema has ruled out. It cannot make a text valid. It
/// exists to stop another thread, which is still inside a raw string, from swallowing those tags and the rest of the
/// reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Ends all less preferred threads.
    Commit,
    /// Ends all less preferred threads, if the call names a declared tool.
    CommitIfDeclared,
    /// Ends all other threads.
    CommitExclusively,
    /// Ends this thread and all less preferred ones.
    Refuse,
    /// Says that the closing tags can no longer be mistaken for text. Under a strict schema, a rejected thread then
    /// ends the other threads in its value, so that the last character is rejected.
    ClosingIsCertain,
    /// Says that the closing tags are complete, which ends the less preferred threads in the same value. A rejected
    /// thread that gets here takes their place, and the rest of its call goes unchecked.
    EndValue,
}
