//! A loaded model.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorweld::Error;

use crate::array::Array;
use crate::generation::Generation;
use crate::keywords::one_or_more;
use crate::owned::Owned;
use crate::request::{self, Plain, Request};
use crate::retrieval;
use crate::waiting::in_background;

/// A loaded model. Each call takes a handle of its own, so closing it lets the calls that are under way finish.
#[pyclass(frozen, module = "tensorweld._native")]
pub struct Model(Owned<tensorweld::Model>);

impl Model {
    pub fn new(model: tensorweld::Model) -> Self {
        Self(Owned::new(model))
    }

    fn handle(&self) -> PyResult<tensorweld::Model> {
        Ok(self.0.get("model")?.clone())
    }
}

#[pymethods]
impl Model {
    #[getter]
    fn device(&self) -> PyResult<String> {
        Ok(self.handle()?.device().to_owned())
    }

    #[getter]
    fn context(&self) -> PyResult<usize> {
        Ok(self.handle()?.context())
    }

    #[getter]
    fn vocabulary(&self) -> PyResult<usize> {
        Ok(self.handle()?.vocabulary())
    }

    #[getter]
    fn embedding_size(&self) -> PyResult<Option<usize>> {
        Ok(self.handle()?.embedding_size())
    }

    /// Starts a reply to `plain`, or else to `turns`.
    fn generate(
        &self,
        py: Python<'_>,
        plain: Option<Plain>,
        turns: &Bound<'_, PyAny>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Generation> {
        let model = self.handle()?;
        let request = Request::new(&model, plain, turns, options)?;
        in_background(py, move |_| request.start(&model)).map(Generation::new)
    }

    fn embed(&self, py: Python<'_>, inputs: Vec<Plain>, options: &Bound<'_, PyDict>) -> PyResult<Array> {
        retrieval::embed(py, self.handle()?, inputs, options)
    }

    fn rerank(
        &self,
        py: Python<'_>,
        query: String,
        documents: Vec<String>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Array> {
        retrieval::rerank(py, self.handle()?, query, documents, options)
    }

    fn logits(&self, py: Python<'_>, tokens: Vec<u32>, images: &Bound<'_, PyAny>) -> PyResult<Array> {
        let model = self.handle()?;
        let images = one_or_more(images, request::image)?;
        in_background(py, move |caller| {
            let mut rows = model.logits_with_images(&tokens, &images)?;
            let shape = rows.shape();
            let mut values = Vec::new();
            let too_large = |_| Error::Resources(format!("there is no memory for logits of the shape {shape:?}"));
            values.try_reserve_exact(shape.iter().product()).map_err(too_large)?;
            while let Some(batch) = rows.next_batch()? {
                values.extend_from_slice(batch);
                caller.check()?;
            }
            Ok(Array::new(shape, values))
        })
    }

    fn tokenize(&self, py: Python<'_>, text: String, adds_bos: bool) -> PyResult<Vec<u32>> {
        let file = self.handle()?.file().clone();
        in_background(py, move |_| {
            let tokenizer = file.tokenizer()?;
            Ok(if adds_bos { tokenizer.encode_with_bos(&text) } else { tokenizer.encode(&text) }?)
        })
    }

    fn detokenize(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        let model = self.handle()?;
        in_background(py, move |_| {
            let vocabulary = model.vocabulary();
            match tokens.iter().find(|&&token| token as usize >= vocabulary) {
                Some(token) => Err(Error::InvalidOption(format!("token id {token} is not below {vocabulary}"))),
                None => Ok(model.file().tokenizer()?.decode(&tokens)),
            }
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}
