//! A safetensors writer and editor. It panics on misuse.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value as Json, json};

/// A safetensors file in memory. Nothing about it is checked.
#[derive(Clone, Debug, Default)]
pub struct Safetensors {
    /// The tensors, in file order.
    pub tensors: Vec<StoredTensor>,
}

/// A tensor of a [`Safetensors`]. The fields need not agree with each other.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// The name.
    pub name: String,
    /// The element type as the header spells it, such as `BF16`.
    pub dtype: String,
    /// The axes, outermost first.
    pub shape: Vec<u64>,
    /// The elements.
    pub data: Vec<u8>,
}

impl Safetensors {
    /// Copies a valid file, with its tensors in the order of their names.
    pub fn load(path: impl AsRef<Path>) -> Self {
        let bytes = fs::read(path).expect("the file can be read");
        let mut stored = ::safetensors::SafeTensors::deserialize(&bytes).expect("the file is valid").tensors();
        stored.sort_by(|a, b| a.0.cmp(&b.0));
        let tensors = stored.into_iter().map(|(name, view)| StoredTensor {
            name,
            dtype: format!("{:?}", view.dtype()),
            shape: view.shape().iter().map(|&axis| axis as u64).collect(),
            data: view.data().to_vec(),
        });
        Self { tensors: tensors.collect() }
    }

    /// The file's bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut header = Map::new();
        let mut all = Vec::<u8>::new();
        for StoredTensor { name, dtype, shape, data } in &self.tensors {
            let offsets = [all.len(), all.len() + data.len()];
            header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
            all.extend(data);
        }
        let header = Json::Object(header).to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &all].concat()
    }
}
