//! Tells this build of the engine from every other.
//!
//! The bits and the layout of state depend on the kernels, on the families and ops that a program registers, and on the
//! compiler. The file that holds the machine code covers all of that, with no revision number to maintain.

use std::fs::{self, File};
use std::path::PathBuf;
use std::{env, io};

use super::spill_format::Digest;

/// The hash of the program or shared library that holds the engine. If that cannot be read, it is one that no other
/// process has.
///
/// Only Linux tells which library that is. Elsewhere, the version parts the releases that one interpreter loads.
pub(crate) fn digest() -> Digest {
    let mut hasher = blake3::Hasher::new();
    hasher.update(env!("CARGO_PKG_VERSION").as_bytes());
    let mut hash = || Ok::<_, io::Error>(hasher.update_reader(File::open(code_file()?)?)?.finalize());
    hash().map(Digest::from).unwrap_or_else(|why| {
        tracing::warn!("spilled prefixes will not outlast this process, since its program cannot be read: {why}");
        std::array::from_fn(|_| fastrand::u8(..))
    })
}

fn code_file() -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    let Ok(maps) = fs::read_to_string("/proc/self/maps") else { return Ok(program) };
    let library = mapped_at(&maps, code_file as fn() -> _ as usize).filter(|file| *file != program);
    // This link leads to the program that runs, even after an upgrade has replaced its file.
    Ok(library.unwrap_or_else(|| "/proc/self/exe".into()))
}

/// The file that Linux's table of mappings has at an address.
fn mapped_at(maps: &str, address: usize) -> Option<PathBuf> {
    maps.lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then_some(line[line.find('/')?..].into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_engine_is_found_in_a_shared_library() {
        let maps = "55d0a000-55d0b000 r-xp 00001000 08:01 131 /usr/bin/python3\n\
                    7f10a000-7f10c000 rw-p 00000000 00:00 0 \n\
                    7f10c000-7f10f000 r-xp 00002000 08:01 977     /opt/my env/runner.so\n";
        assert_eq!(mapped_at(maps, 0x7f10c000), Some("/opt/my env/runner.so".into()));
        assert_eq!(mapped_at(maps, 0x7f10b000), None);
    }
}
