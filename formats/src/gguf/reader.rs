//! A cursor over a GGUF header that trusts no length it reads.

use std::fmt;
use std::path::Path;

use super::types::value;
use crate::error::{invalid, quoted, unsupported};
use crate::value::{Items, Strings};
use crate::{Result, Value};

/// The limit on a whole header, which bounds the memory that its strings take. A 248,320-token vocabulary needs 11 MB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The limit on the name of a key or a tensor.
const MAX_NAME_BYTES: u64 = 1024;
/// The limit on the items of all lists together, which bounds the memory that numbers take once widened. A
/// 248,320-token vocabulary has 750,000 items.
const MAX_LIST_ITEMS: u64 = 1 << 23;

pub(super) struct Reader<'a> {
    path: &'a Path,
    file: &'a [u8],
    position: usize,
    list_items_left: u64,
    subject: Subject<'a>,
    /// Whether a read went past the end of the file.
    pub has_run_out: bool,
}

/// What is being read, for error messages.
#[derive(Clone, Copy)]
enum Subject<'a> {
    Header,
    NameOf(&'static str),
    Named(&'static str, &'a str),
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header => write!(f, "the header"),
            Self::NameOf(kind) => write!(f, "the name of a {kind}"),
            Self::Named(kind, name) => write!(f, "the {kind} {}", quoted(name)),
        }
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(path: &'a Path, file: &'a [u8]) -> Self {
        Self { path, file, position: 0, list_items_left: MAX_LIST_ITEMS, subject: Subject::Header, has_run_out: false }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let Some(bytes) = self.file[self.position..].get(..length) else {
            self.has_run_out = true;
            let end = self.file.len();
            let subject = self.subject;
            invalid!(self.path, "the file is cut off: it ends at byte {end}, inside {subject}; download it again");
        };
        self.position += length;
        Ok(bytes)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads a 64-bit count of `things`, which may be at most `limit`.
    pub(super) fn count(&mut self, things: &str, limit: u64) -> Result<usize> {
        let count = self.u64()?;
        if count > limit {
            invalid!(self.path, "{} claims {count} {things}; the limit is {limit}", self.subject);
        }
        Ok(count as usize)
    }

    fn string(&mut self, limit: u64) -> Result<&'a str> {
        let length = self.count("bytes", limit.min(MAX_HEADER_BYTES.saturating_sub(self.position as u64)))?;
        match str::from_utf8(self.take(length)?) {
            Ok(text) => Ok(text),
            Err(_) => invalid!(self.path, "{} has text that is not UTF-8, before byte {}", self.subject, self.position),
        }
    }

    /// Reads the name of a key or a tensor, which later errors will mention.
    pub(super) fn name(&mut self, kind: &'static str) -> Result<&'a str> {
        self.subject = Subject::NameOf(kind);
        let name = self.string(MAX_NAME_BYTES)?;
        self.subject = Subject::Named(kind, name);
        Ok(name)
    }

    /// Reads a type id, and then a value of that type.
    pub(super) fn value(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        if kind != value::ARRAY {
            return Ok(Value { items: self.items(kind, 1)?, is_list: false });
        }
        let kind = self.u32()?;
        let count = self.count("items", self.list_items_left)?;
        self.list_items_left -= count as u64;
        Ok(Value { items: self.items(kind, count)?, is_list: true })
    }

    fn items(&mut self, kind: u32, count: usize) -> Result<Items> {
        Ok(match kind {
            value::U8 => Items::Integers(self.numbers(count, u8::from_le_bytes)?),
            value::I8 => Items::Integers(self.numbers(count, i8::from_le_bytes)?),
            value::U16 => Items::Integers(self.numbers(count, u16::from_le_bytes)?),
            value::I16 => Items::Integers(self.numbers(count, i16::from_le_bytes)?),
            value::U32 => Items::Integers(self.numbers(count, u32::from_le_bytes)?),
            value::I32 => Items::Integers(self.numbers(count, i32::from_le_bytes)?),
            value::U64 => Items::Integers(self.numbers(count, u64::from_le_bytes)?),
            value::I64 => Items::Integers(self.numbers(count, i64::from_le_bytes)?),
            value::F32 => Items::Floats(self.numbers(count, f32::from_le_bytes)?),
            value::F64 => Items::Floats(self.numbers(count, f64::from_le_bytes)?),
            value::BOOL => Items::Bools(self.numbers(count, |[byte]| byte != 0)?),
            value::STRING => {
                Items::Strings((0..count).map(|_| self.string(MAX_HEADER_BYTES)).collect::<Result<Strings>>()?)
            }
            value::ARRAY => unsupported!(self.path, "{} holds nested arrays, which are not supported", self.subject),
            _ => invalid!(self.path, "{} has the unknown value type {kind}", self.subject),
        })
    }

    /// Reads `count` numbers and widens them. Nothing is allocated until the file is known to hold them all.
    fn numbers<const N: usize, T: Into<Wide>, Wide>(
        &mut self,
        count: usize,
        read: fn([u8; N]) -> T,
    ) -> Result<Vec<Wide>> {
        let (numbers, _) = self.take(count * N)?.as_chunks();
        Ok(numbers.iter().map(|&bytes| read(bytes).into()).collect())
    }
}
