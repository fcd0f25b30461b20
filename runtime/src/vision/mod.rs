//! Images in a prompt: their placeholder tokens, and the encoder that turns them into embeddings beside the model.

mod chunks;
mod encoder;
mod prompt_images;
mod thread;

pub(crate) use encoder::VisionEncoder;
pub(crate) use prompt_images::{PromptImages, VisionConfig, is_placeholder};
