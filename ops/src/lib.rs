//! Composite ops, anchor ops and their plain references.
