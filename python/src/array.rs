//! Hands floats to NumPy with no copy.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

/// The memory of a float32 array. `numpy.asarray` makes a view of it, which keeps it alive.
#[pyclass(module = "tensorweld._native")]
pub struct Array {
    shape: Vec<usize>,
    /// The elements, last axis fastest. Rust never touches them again, since Python may be writing to them.
    values: Vec<f32>,
}

impl Array {
    /// An array of this shape, which the values must fill.
    pub fn new(shape: Vec<usize>, values: Vec<f32>) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len(), "the values fill the shape");
        Self { shape, values }
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let is_read_only = false;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, &self.shape)?)?;
        interface.set_item("typestr", if cfg!(target_endian = "little") { "<f4" } else { ">f4" })?;
        interface.set_item("data", (self.values.as_mut_ptr().expose_provenance(), is_read_only))?;
        Ok(interface)
    }
}
