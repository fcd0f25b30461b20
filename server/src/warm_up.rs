//! Prepares a model that has just been loaded.

use tensorweld_runtime::{BenchOptions, Chat, GenerateOptions, JsonFormat, Message, Model, Tool};

/// Does what would otherwise stall the first request. A template that fails still leaves plain completions to serve.
pub fn warm_up(model: Model) -> Result<Model, String> {
    let mut bench = BenchOptions::default();
    bench.prompt_tokens = 0;
    bench.new_tokens = 1;
    bench.repeats = 1;
    model.bench(&bench).map_err(|error| error.to_string())?;
    if !model.generates() {
        model.file().tokenizer().map_err(|error| error.to_string())?;
        return Ok(model);
    }

    let mut options = GenerateOptions::default();
    options.max_tokens = Some(0);
    options.json = Some(JsonFormat::object());
    options.no_cache = true;
    model.generate(&[0][..], &options).and_then(|generation| generation.wait()).map_err(|error| error.to_string())?;
    let chat = Chat::new([Message::user("Hello")]);
    let tool = Tool::new("probe", "", serde_json::json!({"type": "object"})).expect("it is valid");
    if let Err(why) = model.count_tokens(&chat) {
        tracing::warn!("conversations are likely to be refused: {why}");
    } else if let Err(why) = model.count_tokens(&chat.with_tool(tool)) {
        tracing::warn!("{why}");
    } else if model.file().chat_template().is_ok_and(|template| !template.shows_tools()) {
        tracing::info!("the template has no prompt for tools, so the system message will describe them");
    } else if model.file().chat_template().is_ok_and(|template| !template.knows_tools()) {
        tracing::warn!("the template has no known format for calls, so requests that allow them will be refused");
    }
    Ok(model)
}
