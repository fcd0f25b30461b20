//! Writers and editors of GGUF and safetensors, with which tests make unusual and broken files. They panic on misuse.
//!
//! ```no_run
//! use tensorweld_formats::testing::Gguf;
//!
//! Gguf::load("good.gguf").set("llama.attention.head_count", 0).remove_tensor("output_norm.weight").write("bad.gguf");
//! ```

mod safetensors;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

pub use self::safetensors::{Safetensors, StoredTensor};
use crate::gguf::types::{self, value};
use crate::gguf::{DEFAULT_ALIGNMENT, MAGIC};
use crate::value::{Item, Items};
use crate::{Checkpoint, Format, Value};

/// A GGUF file in memory. Nothing about it is checked.
#[derive(Clone, Debug, Default)]
pub struct Gguf {
    /// Each key's name, and its type id and value as the file holds them.
    pub keys: Vec<(String, Vec<u8>)>,
    /// The tensors, in file order.
    pub tensors: Vec<Tensor>,
}

/// A tensor of a [`Gguf`]. The fields need not agree with each other.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The name.
    pub name: String,
    /// The axes, outermost first.
    pub shape: Vec<u64>,
    /// The ggml type id.
    pub type_id: u32,
    /// The offset to claim, in place of the one at which `data` is written.
    pub offset: Option<u64>,
    /// The packed weights.
    pub data: Vec<u8>,
    /// How often `data` is written, so that a large file needs little memory.
    pub repeats: usize,
}

impl Gguf {
    /// A file with no tensors, and no key but its architecture.
    pub fn new(architecture: &str) -> Self {
        Self::default().set("general.architecture", architecture)
    }

    /// Copies a valid file. Numbers will be written back in 32 bits where they fit, whatever their width was.
    pub fn load(path: impl AsRef<Path>) -> Self {
        let checkpoint = Checkpoint::open(path.as_ref()).unwrap_or_else(|error| panic!("{error}"));
        let keys = checkpoint.metadata().entries().map(|(key, value)| (key.to_owned(), encode(value))).collect();
        let empty = Self { keys, tensors: Vec::new() }.remove("general.alignment");
        checkpoint.tensors().fold(empty, |file, tensor| {
            file.tensor(&tensor.name, &tensor.shape, tensor.format, &checkpoint.bytes(tensor))
        })
    }

    /// Adds or replaces a key. The value is a number, a flag or a string, or a `Vec` of one of them.
    pub fn set(self, key: &str, value: impl Into<Value>) -> Self {
        self.set_encoded(key, &encode(&value.into()))
    }

    /// Adds or replaces a key, given the bytes of its type id and value.
    pub fn set_encoded(mut self, key: &str, encoded: &[u8]) -> Self {
        self = self.remove(key);
        self.keys.push((key.to_owned(), encoded.to_vec()));
        self
    }

    /// Removes a key, if it is present.
    pub fn remove(mut self, key: &str) -> Self {
        self.keys.retain(|(name, _)| name != key);
        self
    }

    /// Appends a tensor.
    pub fn tensor(mut self, name: &str, shape: &[usize], format: Format, data: &[u8]) -> Self {
        let shape = shape.iter().map(|&axis| axis as u64).collect();
        let type_id = types::id(format).expect("GGUF has the format");
        self.tensors.push(Tensor {
            name: name.to_owned(),
            shape,
            type_id,
            offset: None,
            data: data.to_vec(),
            repeats: 1,
        });
        self
    }

    /// Appends a tensor whose bytes are all zero.
    pub fn zeros(self, name: &str, shape: &[usize], format: Format) -> Self {
        self.tensor(name, shape, format, &vec![0; format.row_bytes(shape.iter().product())])
    }

    /// Changes a tensor's fields.
    pub fn edit_tensor(mut self, name: &str, edit: impl FnOnce(&mut Tensor)) -> Self {
        let index = self.index_of(name);
        edit(&mut self.tensors[index]);
        self
    }

    /// Removes a tensor.
    pub fn remove_tensor(mut self, name: &str) -> Self {
        self.tensors.remove(self.index_of(name));
        self
    }

    /// Gives a tensor another shape, cutting its data or padding it with zeros in proportion.
    pub fn reshape(self, name: &str, shape: &[usize]) -> Self {
        self.edit_tensor(name, |tensor| {
            let before = tensor.shape.iter().product::<u64>() as usize;
            tensor.data.resize(tensor.data.len() * shape.iter().product::<usize>() / before, 0);
            tensor.shape = shape.iter().map(|&axis| axis as u64).collect();
        })
    }

    /// Gives a tensor another ggml type id, and leaves its data alone.
    pub fn retype(self, name: &str, type_id: u32) -> Self {
        self.edit_tensor(name, |tensor| tensor.type_id = type_id)
    }

    /// Splits the file into parts with these numbers of tensors. Only the first part has the keys.
    pub fn split(mut self, sizes: &[usize]) -> Vec<Self> {
        let total = self.tensors.len();
        let part = |(index, &size): (usize, &usize)| {
            let part = Self { keys: std::mem::take(&mut self.keys), tensors: self.tensors.drain(..size).collect() };
            part.set("split.no", index).set("split.count", sizes.len()).set("split.tensors.count", total)
        };
        sizes.iter().enumerate().map(part).collect()
    }

    fn index_of(&self, name: &str) -> usize {
        self.tensors.iter().position(|tensor| tensor.name == name).unwrap_or_else(|| panic!("no tensor {name}"))
    }

    /// The file's bytes, as GGUF version 3 with the default alignment.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.stream(&mut bytes).expect("memory takes any write");
        bytes
    }

    fn stream(&self, out: &mut impl Write) -> io::Result<()> {
        let padding = |length: usize| vec![0; length.next_multiple_of(DEFAULT_ALIGNMENT) - length];
        let mut file = [*MAGIC, 3u32.to_le_bytes()].concat();
        file.extend([self.tensors.len(), self.keys.len()].into_iter().flat_map(length));
        for (key, encoded) in &self.keys {
            file.extend(string(key));
            file.extend(encoded);
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            file.extend(string(&tensor.name));
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|axis| axis.to_le_bytes()));
            file.extend(tensor.type_id.to_le_bytes());
            file.extend(tensor.offset.unwrap_or(offset as u64).to_le_bytes());
            offset += (tensor.data.len() * tensor.repeats).next_multiple_of(DEFAULT_ALIGNMENT);
        }
        file.extend(padding(file.len()));
        out.write_all(&file)?;
        for Tensor { data, repeats, .. } in &self.tensors {
            (0..*repeats).try_for_each(|_| out.write_all(data))?;
            out.write_all(&padding(data.len() * repeats))?;
        }
        out.flush()
    }

    /// Writes the file.
    pub fn write(&self, path: impl AsRef<Path>) {
        let written = File::create(&path).and_then(|file| self.stream(&mut BufWriter::new(file)));
        written.unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()));
    }
}

fn length(length: usize) -> [u8; 8] {
    (length as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&length(text.len()), text.as_bytes()].concat()
}

/// A value's type id and bytes.
fn encode(value: &Value) -> Vec<u8> {
    let (kind, integer_bytes) = match &value.items {
        Items::Integers(all) if all.iter().all(|&n| u32::try_from(n).is_ok()) => (value::U32, 4),
        Items::Integers(all) if all.iter().all(|&n| i32::try_from(n).is_ok()) => (value::I32, 4),
        Items::Integers(all) if all.iter().all(|&n| n >= 0) => (value::U64, 8),
        Items::Integers(_) => (value::I64, 8),
        Items::Floats(_) => (value::F32, 0),
        Items::Bools(_) => (value::BOOL, 0),
        Items::Strings(_) => (value::STRING, 0),
    };
    let mut bytes = kind.to_le_bytes().to_vec();
    if value.is_list {
        bytes = [&value::ARRAY.to_le_bytes()[..], &bytes, &length(value.iter().len())].concat();
    }
    for item in value.iter() {
        match item {
            Item::Integer(number) => bytes.extend(&number.to_le_bytes()[..integer_bytes]),
            Item::Float(number) => bytes.extend((number as f32).to_le_bytes()),
            Item::Bool(flag) => bytes.push(flag.into()),
            Item::Text(text) => bytes.extend(string(text)),
        }
    }
    bytes
}

/// Converts each of these types, and a `Vec` of it, to a [`Value`] with one kind of [`Items`].
macro_rules! into_value {
    ($kind:ident: $($type:ty => $convert:expr),+) => {$(
        impl From<Vec<$type>> for Value {
            fn from(list: Vec<$type>) -> Self {
                Self { items: Items::$kind(list.into_iter().map($convert).collect()), is_list: true }
            }
        }

        impl From<$type> for Value {
            fn from(item: $type) -> Self {
                Self { is_list: false, ..vec![item].into() }
            }
        }
    )+};
}

into_value!(Integers: i32 => i128::from, u32 => i128::from, i64 => i128::from, u64 => i128::from);
into_value!(Integers: usize => |number| number as i128);
into_value!(Floats: f32 => f64::from, f64 => f64::from);
into_value!(Bools: bool => bool::from);
into_value!(Strings: &str => std::convert::identity);
