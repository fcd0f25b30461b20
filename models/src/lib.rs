//! Model families, written as op graphs.
