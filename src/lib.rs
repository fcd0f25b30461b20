//! An LLM inference engine.
