//! What a grammar can do besides matching characters.

use crate::schema::{NodeId, Step};

/// Where the characters that a thread writes belong.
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
    Declared,
    /// Also any identifier, so that the client can tell the model that there is no such tool.
    Any,
}

/// Changes one thread, or ends it by failing. An action is placed in front of the markup that it stands for, so that markup
/// which the schema rules out is refused at its first character.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Channel(Channel),
    /// Writes the last character.
    Echo,
    /// While this is on, every character is written as it is. Otherwise values are written as the JSON of their steps.
    Verbatim(bool),
    /// Fails if the last character makes a run of white space too long.
    LimitSpace,
    /// Fails once the model is being steered. It opens the spellings that are accepted but never offered.
    Unsteered,

    /// The value that follows is checked against this node.
    Expect(NodeId),
    /// Takes a step in the value.
    Step(Step),
    /// Adds the last character to the open number, string, key or name.
    Feed,
    /// Fails unless an escape could add a character to it.
    BeginEscape,
    /// Adds the character that the last one stands for after a backslash.
    FeedEscape,
    /// Takes the last character as a digit of a `\u` escape, or of the second one in a surrogate pair.
    HexDigit,
    /// Adds the character that those digits spell.
    FeedHex,
    /// The value that follows has no mark of its type. If nothing checks it, it gets one that its tool declares.
    Untyped,
    /// Fails if the value that follows can only be a string.
    MayBeOtherThanString,

    /// What is fed from here on is a tool's name.
    BeginName(Names),
    /// Announces the call. Its arguments are checked if the tool is strict, or if `checks_all` is set.
    EndName {
        checks_all: bool,
    },
    /// Arguments follow whose tool has yet to be named.
    ExpectAnyTool,
    EndCall,

    /// Marks the beginning of a value that ends at a tag, for [`Control::EndValue`].
    BeginValue,
    /// The tags that end a value begin. If the schema refuses a step in them, the thread goes on as a ghost.
    BeginClosing,
}

/// Settles between the threads. A *ghost* reads closing tags that the schema has refused. It keeps no text alive, and is
/// there to stop a raw string from swallowing those tags and the rest of the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Ends all less preferred threads.
    Commit,
    /// The same, if the call names a declared tool.
    CommitIfDeclared,
    /// Ends all other threads.
    Prevail,
    /// Ends this thread and all less preferred ones.
    Refuse,
    /// The closing tags have become unmistakable. Under a strict schema, a ghost ends the other readings of its value, so
    /// that the last character is refused.
    Fence,
    /// The closing tags are complete, which ends the less preferred readings of the value. A ghost that gets here takes
    /// their place, and the rest of its call is unchecked.
    EndValue,
}
