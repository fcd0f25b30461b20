//! Streams the answer to one question: `cargo run --release --example chat`.

use std::io::{Write, stdout};
use std::ops::ControlFlow::{Break, Continue};

use tensorweld::{Chat, Event, GenerateOptions, LoadOptions, Message, ModelFile, hub};

fn main() -> tensorweld::Result<()> {
    let path = hub::resolve("HuggingFaceTB/SmolLM2-135M-Instruct", |_| {})?;
    let mut model = ModelFile::open(path)?.load(&LoadOptions::default())?;
    let chat = Chat::new([Message::user("Why is the sky blue?")]);
    model.generate(&chat, &GenerateOptions::default(), |event| match event {
        Event::Answer(text) if write!(stdout(), "{text}").and_then(|()| stdout().flush()).is_err() => Break(()),
        _ => Continue(()),
    })?;
    Ok(())
}
