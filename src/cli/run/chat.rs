//! A conversation, typed or, with `--lines`, piped, and its commands.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tensorweld::{Chat, Error, Message, Role};

use super::input::{Entry, Input};
use super::reply::Responder;
use crate::cli::output::Files;
use crate::cli::streams;

const HINT: &str = "Ctrl-C stops a reply, /help lists the commands, and Ctrl-D or /exit leaves.";
const HELP: &str = r#"/system TEXT  Set the system message; /system shows it, and /system - removes it
/retry        Replace the last reply with another
/save FILE    Write the conversation as JSON
/clear        Start over, with the same system message
/exit         Leave, as Ctrl-D does
"""           Begin or end a message of several lines; a \ at the end of a typed line continues it too"#;

/// Chats until the input ends. The text of the first message is added to `first`, which may hold images.
pub fn converse(responder: &mut Responder, opening: Chat, first: Message) -> Result<()> {
    let mut input = if io::stdin().is_terminal() { Input::typed()? } else { Input::Piped };
    if input.is_typed() {
        streams::note(format_args!("Running on {}. {HINT}", responder.model.device()));
    }
    let mut conversation = Conversation { responder, chat: opening, first, last_seed: 0 };
    while let Some(entry) = input.next_entry()? {
        let is_command = matches!(entry, Entry::Command(..));
        let outcome = match entry {
            Entry::Command(name, _) if matches!(&*name, "exit" | "quit" | "bye") => break,
            Entry::Command(name, argument) => conversation.obey(&name, &argument),
            Entry::Message(text) => conversation.say(&text),
            Entry::Interrupt => {
                streams::note(HINT);
                Ok(())
            }
        };
        // A person can shorten a message or start over; a script has to be told.
        match outcome {
            Err(error) if input.is_typed() && matches!(error.downcast_ref(), Some(Error::ContextOverflow { .. })) => {
                streams::report(&error);
                streams::note("The message was not added. Shorten it, or start over with /clear.");
            }
            Err(error) if input.is_typed() && is_command && !error.is::<streams::Closed>() => streams::report(&error),
            outcome => outcome?,
        }
    }
    Ok(())
}

struct Conversation<'a> {
    responder: &'a mut Responder,
    chat: Chat,
    /// The beginning of the user's first message.
    first: Message,
    /// The seed of the last reply.
    last_seed: u64,
}

impl Conversation<'_> {
    fn say(&mut self, text: &str) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let is_first = self.chat.messages.iter().all(|message| message.role == Role::System);
        let mut longer = self.chat.clone();
        longer.messages.push(if is_first { self.first.clone() } else { Message::user("") }.with_text(text));
        self.answer(longer)
    }

    /// Makes `chat` and its reply the conversation, unless no reply began. A stopped reply is kept as far as it got.
    fn answer(&mut self, mut chat: Chat) -> Result<()> {
        let reply = self.responder.respond((&chat).into())?;
        if !reply.tokens.is_empty() {
            chat.messages.push(reply.message());
            self.chat = chat;
            self.last_seed = reply.seed;
        }
        Ok(())
    }

    fn obey(&mut self, command: &str, argument: &str) -> Result<()> {
        match command {
            "help" | "?" => streams::note(HELP),
            "clear" => self.chat.messages.retain(|message| message.role == Role::System),
            "system" => self.system(argument),
            "retry" => self.retry()?,
            "save" => self.save(argument)?,
            _ => streams::note(format_args!("There is no command /{command}, and nothing was sent. /help lists them.")),
        }
        Ok(())
    }

    fn system(&mut self, text: &str) {
        let messages = &mut self.chat.messages;
        if text.is_empty() {
            let system = messages.iter().find(|message| message.role == Role::System);
            return streams::note(system.map_or("There is no system message.", |message| &message.content));
        }
        messages.retain(|message| message.role != Role::System);
        if text != "-" {
            messages.insert(0, Message::system(text));
        }
    }

    fn retry(&mut self) -> Result<()> {
        let mut shorter = self.chat.clone();
        if shorter.messages.pop_if(|message| message.role == Role::Assistant).is_none() {
            bail!("there is no reply to retry");
        }
        // The seed of `--seed` would give the same reply again.
        let given_seed = self.responder.options.seed;
        self.responder.options.seed = given_seed.map(|_| self.last_seed.wrapping_add(1));
        let outcome = self.answer(shorter);
        self.responder.options.seed = given_seed;
        outcome
    }

    /// Writes the messages, without their images, as the body of a Chat Completions request.
    fn save(&self, path: &str) -> Result<()> {
        ensure!(!path.is_empty(), "/save needs the name of a file");
        let as_json = |message: &Message| {
            let role = match message.role {
                Role::System => "system",
                Role::Assistant => "assistant",
                _ => "user",
            };
            let mut fields = json!({"role": role, "content": message.content});
            if let Some(reasoning) = &message.reasoning {
                fields["reasoning_content"] = reasoning.as_str().into();
            }
            fields
        };
        let body = json!({"messages": Vec::from_iter(self.chat.messages.iter().map(as_json))});
        let mut files = Files::default().reading([self.responder.model.file().path()]);
        files.create(Path::new(path))?.finish(format!("{body:#}\n").as_bytes())?;
        streams::note(format_args!("Saved to {path}."));
        Ok(())
    }
}
