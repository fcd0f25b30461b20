//! Writes PEFT's folders: those that `oracle/make_adapters.py` has listed, and others.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};
use tensorweld_formats::testing::{Safetensors, StoredTensor};

use crate::fixture::folder;

const PREFIX: &str = "base_model.model.";

/// An adapter that PEFT made for a fixture model, and the first logits of the last token after merging it.
#[derive(Clone, Deserialize)]
pub struct Expected {
    pub base: String,
    config: Value,
    modules: Vec<Modules>,
    pub logits: Vec<f32>,
}

/// The name of `A` with `#` for a layer's number, the shapes of `A` and `B`, and the layers that have them.
#[derive(Clone, Deserialize)]
struct Modules(String, [usize; 2], [usize; 2], Vec<usize>);

/// An adapter in memory.
#[derive(Clone)]
pub struct Peft {
    pub config: Value,
    /// Each tensor's shape and values, by its name without [`PREFIX`].
    pub tensors: BTreeMap<String, ([usize; 2], Vec<f32>)>,
}

impl Expected {
    pub fn all() -> Vec<Self> {
        let lines = fs::read_to_string(folder("adapters/cases.jsonl")).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn of(base: &str) -> Self {
        Self::all().into_iter().find(|expected| expected.base == base).unwrap()
    }

    pub fn adapter(&self) -> Peft {
        let mut adapter = Peft { config: self.config.clone(), ..Peft::new() };
        for Modules(pattern, a_shape, b_shape, layers) in &self.modules {
            for name in layers.iter().map(|layer| pattern.replace('#', &layer.to_string())) {
                adapter = adapter.with_tensor(&name, *a_shape).with_tensor(&name.replace("_A", "_B"), *b_shape);
            }
        }
        adapter
    }
}

impl Peft {
    pub fn new() -> Self {
        Self { config: json!({"peft_type": "LORA", "r": 2, "lora_alpha": 16}), tensors: BTreeMap::new() }
    }

    pub fn with(mut self, option: &str, value: impl Into<Value>) -> Self {
        self.config[option] = value.into();
        self
    }

    /// Adds a tensor with the values that the oracle gives to one of this name.
    pub fn with_tensor(mut self, name: &str, shape: [usize; 2]) -> Self {
        let seed =
            PREFIX.bytes().chain(name.bytes()).fold(0u32, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
        let value = |index: usize| {
            let hash = seed.wrapping_add(index as u32).wrapping_mul(2_654_435_761);
            (((hash ^ hash >> 15).wrapping_mul(2_246_822_519) >> 24) as f32 - 128.0) / 1024.0
        };
        self.tensors.insert(name.to_owned(), (shape, (0..shape[0] * shape[1]).map(value).collect()));
        self
    }

    /// Adds both matrices of a linear layer, with a rank of two.
    pub fn with_module(self, module: &str, outputs: usize, inputs: usize) -> Self {
        self.with_tensor(&format!("{module}.lora_A.weight"), [2, inputs])
            .with_tensor(&format!("{module}.lora_B.weight"), [outputs, 2])
    }

    /// The same adapter with a module for each projection of each expert.
    pub fn unstacked(mut self) -> Self {
        let rank = self.config["r"].as_u64().unwrap() as usize;
        let stacks = Vec::from_iter(self.tensors.extract_if(.., |name, _| name.contains(".experts.")));
        for (name, ([rows, columns], values)) in stacks {
            let (layer, rest) = name.split_once(".experts.").unwrap();
            let (parts, factor) = match rest.strip_prefix("base_layer.") {
                Some(factor) => (&["gate_proj", "up_proj"][..], factor),
                None => (&["down_proj"][..], rest),
            };
            let is_a = factor.contains("_A");
            let experts = if is_a { rows } else { columns } / rank;
            for (expert, (nth, part)) in
                (0..experts).flat_map(|expert| parts.iter().enumerate().map(move |part| (expert, part)))
            {
                let outputs = rows / parts.len();
                let tensor = if is_a {
                    ([rank, columns], values[expert * rank * columns..][..rank * columns].to_vec())
                } else {
                    let own_rows = &values[nth * outputs * columns..][..outputs * columns];
                    ([outputs, rank], own_rows.iter().skip(expert).step_by(experts).copied().collect())
                };
                self.tensors.insert(format!("{layer}.experts.{expert}.{part}.{factor}"), tensor);
            }
        }
        self.with("target_parameters", Value::Null)
    }

    /// Writes the folder `name` in `parent`.
    pub fn write(&self, parent: &Path, name: &str) -> PathBuf {
        let stored = |(name, (shape, values)): (&String, &([usize; 2], Vec<f32>))| StoredTensor {
            name: format!("{PREFIX}{name}"),
            dtype: "F32".to_owned(),
            shape: shape.map(|axis| axis as u64).into(),
            data: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        };
        let file = Safetensors { tensors: self.tensors.iter().map(stored).collect() };
        let folder = parent.join(name);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("adapter_model.safetensors"), file.to_bytes()).unwrap();
        fs::write(folder.join("adapter_config.json"), self.config.to_string()).unwrap();
        folder
    }
}
