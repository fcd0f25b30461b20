//! The file format of spilled state. A *block* is one page of a sequence, and names the block before it by its digest.
//!
//! A file is a [`Header`], the page, a slot if the header says so, and the BLAKE3 hash of all that. Numbers are
//! little-endian. The page and the slot are in the layout of the devices that wrote them, which the key covers.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use tensorweld_graph::{MAX_DRAFT_TOKENS, PAGE_TOKENS};

/// A BLAKE3 hash.
pub(crate) type Digest = [u8; 32];

pub(super) const EXTENSION: &str = "prefix";
/// The extension of a file until it is whole.
pub(super) const PARTIAL_EXTENSION: &str = "partial";
const MAGIC: [u8; 8] = *b"twprefix";
const VERSION: u32 = 1;

/// The start of a spill file, byte for byte.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 8],
    version: u32,
    /// The number of tokens, from 1 to a whole page.
    count: u32,
    /// 1 if the recurrent state after its last token follows the page.
    has_slot: u32,
    /// How many of the last tokens that state has only logged.
    pub replay: u32,
    /// The fingerprint of the model and its arithmetic.
    key: Digest,
    /// The digest of the whole page before it, without a slot. For the first, the root of its scope.
    pub parent: Digest,
    /// The page's token ids, which are zero past `count`.
    tokens: [u32; PAGE_TOKENS],
}

fn damaged(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

impl Header {
    /// The header of a block of the tokens `own`. It has a slot if `replay` is given.
    pub fn new(key: Digest, parent: Digest, own: &[u32], replay: Option<usize>) -> Self {
        let count = own.len() as u32;
        let has_slot = replay.is_some().into();
        let mut tokens = [0; PAGE_TOKENS];
        tokens[..own.len()].copy_from_slice(own);
        Self {
            magic: MAGIC,
            version: VERSION,
            count,
            has_slot,
            replay: replay.unwrap_or(0) as u32,
            key,
            parent,
            tokens,
        }
    }

    /// Reads a file's header. It gives `None` for a sound file of another version or key.
    pub fn of_file(path: &Path, key: Digest) -> io::Result<Option<Self>> {
        let mut header = Self::zeroed();
        File::open(path)?.read_exact(bytemuck::bytes_of_mut(&mut header))?;
        if header.magic != MAGIC {
            return Err(damaged("it is no spill file"));
        } else if header.version != VERSION {
            return Ok(None);
        }
        let is_possible =
            (1..=PAGE_TOKENS).contains(&(header.count as usize)) && header.replay as usize <= MAX_DRAFT_TOKENS;
        if !is_possible || !path.ends_with(header.file_name()) {
            return Err(damaged("its header does not match its name"));
        }
        Ok((header.key == key).then_some(header))
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens[..self.count as usize]
    }

    pub fn has_slot(&self) -> bool {
        self.has_slot != 0
    }

    /// A hash that is the same for all blocks that stand for the same state.
    pub fn digest(&self) -> Digest {
        blake3::hash(bytemuck::bytes_of(&Self { replay: 0, ..*self })).into()
    }

    pub fn file_name(&self) -> String {
        format!("{:.32}.{EXTENSION}", blake3::Hash::from(self.digest()).to_hex().as_str())
    }

    /// The size of the file that holds this state.
    pub fn file_bytes(state: &[u8]) -> u64 {
        (size_of::<Self>() + state.len() + size_of::<Digest>()) as u64
    }

    /// Writes the block's file. It appears whole or not at all, and only its owner can read it. A crash may still leave
    /// it with the wrong contents, which the checksum finds.
    pub fn write(&self, folder: &Path, state: &[u8]) -> io::Result<()> {
        let header = bytemuck::bytes_of(self);
        let mut file = tempfile::Builder::new().suffix(&format!(".{PARTIAL_EXTENSION}")).tempfile_in(folder)?;
        let checksum = blake3::Hasher::new().update(header).update(state).finalize();
        for part in [header, state, checksum.as_bytes()] {
            file.write_all(part)?;
        }
        file.persist(folder.join(self.file_name()))?;
        Ok(())
    }

    /// Reads the state from the block's file, and checks it.
    pub fn read(&self, folder: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = fs::read(folder.join(self.file_name()))?;
        let (body, checksum) = bytes.split_last_chunk::<32>().ok_or_else(|| damaged("it is too short"))?;
        if blake3::hash(body) != *checksum || !body.starts_with(bytemuck::bytes_of(self)) {
            return Err(damaged("its checksum is wrong"));
        }
        bytes.truncate(body.len());
        bytes.drain(..size_of::<Self>());
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What users have stored must go on opening, so this spells the format out.
    #[test]
    fn a_file_of_version_1_opens() {
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
        let header = |replay| {
            [&b"twprefix"[..], &words(&[1, 3, 1, replay]), &[7; 32], &[9; 32], &words(&[4, 5, 6]), &[0; 244]].concat()
        };
        let body = [&header(2)[..], b"state"].concat();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(format!("{}.prefix", &blake3::hash(&header(0)).to_hex()[..32]));
        fs::write(&path, [&body[..], blake3::hash(&body).as_bytes()].concat()).unwrap();

        let found = Header::of_file(&path, [7; 32]).unwrap().unwrap();
        assert!(found == Header::new([7; 32], [9; 32], &[4, 5, 6], Some(2)));
        assert_eq!(found.read(folder.path()).unwrap(), b"state");
        assert!(Header::of_file(&path, [8; 32]).unwrap().is_none());
    }
}
