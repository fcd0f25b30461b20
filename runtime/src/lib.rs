//! Loading, state and generation behind the embedding API.
