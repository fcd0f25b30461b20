//! The static op graph of a model, and its builder.
