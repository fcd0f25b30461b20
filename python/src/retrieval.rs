//! Embeddings and reranking.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorweld::{EmbedOptions, Model, RerankOptions};

use crate::array::Array;
use crate::errors::exception;
use crate::keywords;
use crate::request::Plain;
use crate::waiting::{in_background, wait};

/// The vectors of some inputs, as `[inputs, dimensions]`.
pub fn embed(py: Python<'_>, model: Model, inputs: Vec<Plain>, arguments: &Bound<'_, PyDict>) -> PyResult<Array> {
    let mut options = EmbedOptions::default();
    keywords::for_each(arguments, |name, value| {
        match name {
            "dimensions" => options.dimensions = value.extract()?,
            "normalize" => options.normalize = value.extract()?,
            "truncate" => options.truncate = value.extract()?,
            "max_tokens" => options.max_tokens = value.extract()?,
            "adapter" => options.adapter = value.extract()?,
            "prompt_name" => options.prompt_name = value.extract()?,
            _ => return Err(keywords::unknown()),
        }
        Ok(())
    })?;
    let shape = vec![inputs.len(), options.dimensions.or(model.embedding_size()).unwrap_or(0)];
    let pending = in_background(py, move |_| model.embed(inputs.iter().map(Plain::prompt), &options))?;
    let embeddings = wait(py, pending.result())?.map_err(exception)?;
    Ok(Array::new(shape, embeddings.vectors.concat()))
}

/// The score of each document.
pub fn rerank(
    py: Python<'_>,
    model: Model,
    query: String,
    documents: Vec<String>,
    arguments: &Bound<'_, PyDict>,
) -> PyResult<Array> {
    let mut options = RerankOptions::default();
    keywords::for_each(arguments, |name, value| {
        match name {
            "sigmoid" => options.sigmoid = value.extract()?,
            "truncate" => options.truncate = value.extract()?,
            "max_tokens" => options.max_tokens = value.extract()?,
            "adapter" => options.adapter = value.extract()?,
            "instruction" => options.instruction = value.extract()?,
            _ => return Err(keywords::unknown()),
        }
        Ok(())
    })?;
    let pending = in_background(py, move |_| model.rerank(&query, &documents, &options))?;
    let ranking = wait(py, pending.result())?.map_err(exception)?;
    Ok(Array::new(vec![ranking.scores.len()], ranking.scores))
}
