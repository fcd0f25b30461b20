//! A cursor over a GGUF header that trusts no length it reads.

use std::fmt;
use std::path::Path;

use super::types::value;
use crate::error::{invalid, quoted, unsupported};
use crate::value::{Items, Texts};
use crate::{Result, Value};

/// The whole header, which bounds the memory that its strings take. A 248,320-token vocabulary needs 11 MB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
/// A key or a tensor's name.
const MAX_NAME_BYTES: u64 = 1024;
/// All lists together, which bounds the memory that numbers take once widened. That vocabulary has 750,000 items.
const MAX_LIST_ITEMS: u64 = 1 << 23;

pub(super) struct Reader<'a> {
    path: &'a Path,
    file: &'a [u8],
    position: usize,
    list_items_left: u64,
    subject: Subject<'a>,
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
            let (end, subject) = (self.file.len(), self.subject);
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

    /// A 64-bit count of `things`, which may be at most `limit`.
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

    /// The name of a key or tensor, which later errors will mention.
    pub(super) fn name(&mut self, kind: &'static str) -> Result<&'a str> {
        self.subject = Subject::NameOf(kind);
        let name = self.string(MAX_NAME_BYTES)?;
        self.subject = Subject::Named(kind, name);
        Ok(name)
    }

    /// A type id, then a value of that type.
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
                Items::Texts((0..count).map(|_| self.string(MAX_HEADER_BYTES)).collect::<Result<Texts>>()?)
            }
            value::ARRAY => unsupported!(self.path, "{} holds nested arrays, which are not supported", self.subject),
            _ => invalid!(self.path, "{} has the unknown value type {kind}", self.subject),
        })
    }

    /// Nothing is allocated until the file is known to hold all `count` numbers.
    fn numbers<const N: usize, T: Into<Wide>, Wide>(
        &mut self,
        count: usize,
        read: fn([u8; N]) -> T,
    ) -> Result<Vec<Wide>> {
        let (numbers, _) = self.take(count * N)?.as_chunks();
        Ok(numbers.iter().map(|&bytes| read(bytes).into()).collect())
    }
}
