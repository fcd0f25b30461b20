//! A conversation: a message from each line of input, typed or, with `--lines`, piped.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tensorweld::{Chat, Error, Message};

use super::reply::Responder;
use crate::cli::streams;

const HELP: &str = "Ctrl-C stops a reply, /clear starts over, and Ctrl-D or /exit leaves.";

/// Chats until the input ends. The text of the first message is added to `first`, which may hold images.
pub fn converse(responder: &mut Responder, opening: Chat, first: Message) -> Result<()> {
    let interactive = io::stdin().is_terminal();
    let mut lines: Box<dyn Iterator<Item = Result<String>>> = if interactive {
        streams::note(format_args!("Running on {}. {HELP}", responder.model.device()));
        Box::new(typed_lines()?)
    } else {
        Box::new(io::stdin().lines().map(|line| line.context("cannot read stdin")))
    };

    let mut chat = opening.clone();
    while let Some(line) = lines.next().transpose()? {
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/exit" => break,
            "/clear" => chat = opening.clone(),
            "/help" => streams::note(HELP),
            text => {
                let message = if chat == opening { first.clone() } else { Message::user("") };
                match take_turn(responder, message.with_text(text), &mut chat) {
                    // A person can shorten the message or start over; a script has to be told.
                    Err(error)
                        if interactive && matches!(error.downcast_ref(), Some(Error::ContextOverflow { .. })) =>
                    {
                        streams::report(&error);
                        streams::note("The message was not added. Shorten it, or start over with /clear.");
                    }
                    result => result?,
                }
            }
        }
    }
    Ok(())
}

/// Adds the message and its reply to the chat, or neither if no reply began. A stopped reply is kept as far as it got.
fn take_turn(responder: &mut Responder, message: Message, chat: &mut Chat) -> Result<()> {
    let mut longer = chat.clone();
    longer.messages.push(message);
    let reply = responder.respond((&longer).into())?;
    if !reply.tokens.is_empty() {
        longer.messages.push(reply.message());
        *chat = longer;
    }
    Ok(())
}

/// Lines from an editor with history. It draws on the terminal itself, so stdout may still go to a file.
fn typed_lines() -> Result<impl Iterator<Item = Result<String>>> {
    let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    Ok(std::iter::from_fn(move || match editor.readline("> ") {
        Err(ReadlineError::Eof) => None,
        Err(ReadlineError::Interrupted) => Some(Ok("/help".into())),
        line => Some(line.context("cannot read from the terminal")),
    }))
}
