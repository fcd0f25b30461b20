//! Streams the answer to one question: `cargo run --release --example chat`.
use tensorweld::{Chat, Event, GenerateOptions, LoadOptions, Message, ModelFile, hub};

fn main() -> tensorweld::Result<()> {
    let path = hub::resolve("HuggingFaceTB/SmolLM2-135M-Instruct", |_| {})?;
    let model = ModelFile::open(path)?.load(&LoadOptions::default())?;
    let chat = Chat::new([Message::user("Why is the sky blue?")]);
    for event in model.generate(&chat, &GenerateOptions::default())? {
        if let Event::Answer(text) = event? {
            print!("{text}");
            std::io::Write::flush(&mut std::io::stdout()).ok();
        }
    }
    Ok(())
}
