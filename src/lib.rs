//! An LLM inference engine that compiles static op graphs into fused plans.
//!
//! [`ModelFile`] opens a model's headers and loads it as a [`Model`], which generates. The library prints nothing.
//!
//! ```no_run
//! use tensorweld::{Chat, GenerateOptions, LoadOptions, Message, ModelFile};
//!
//! let model = ModelFile::open("model.gguf")?.load(&LoadOptions::default())?;
//! let chat = Chat::new([Message::user("Why is the sky blue?")]);
//! let reply = model.generate(&chat, &GenerateOptions::default())?.wait()?;
//! println!("{}", reply.answer);
//! # Ok::<(), tensorweld::Error>(())
//! ```

#[cfg(feature = "cli")]
pub mod cli;

// The command line names the API as any other program would.
#[cfg(feature = "cli")]
extern crate self as tensorweld;

#[cfg(feature = "hub")]
#[doc(inline)]
pub use tensorweld_hub as hub;
pub use tensorweld_runtime::*;

/// Compiles the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/retrieval.md")]
#[doc = include_str!("../docs/adding-an-op.md")]
#[doc = include_str!("../docs/adding-a-model.md")]
struct Manual;
