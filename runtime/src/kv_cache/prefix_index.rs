//! Finds the cached sequences that a prompt begins with, by the hashes of its pages.
//!
//! Each hash covers all pages up to one, so it stands for a whole prefix, as vLLM's block hashes do. A lookup goes by
//! hash to the last whole page that is cached. Only for the page after that does it compare tokens, and only with its
//! two neighbours in sorted order.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};

use tensorweld_graph::PAGE_TOKENS;

use super::spill_format::Digest;
use super::{CacheScope, common_prefix_len};

/// Identifies an entry of the prefix cache. Later entries have higher ids.
pub(super) type EntryId = u64;

/// The hashes of a token sequence's prefixes: first that of its scope alone, and then one after each whole page.
pub(super) struct PageHashes(Vec<Digest>);

impl PageHashes {
    /// Hashes `tokens`, unless their scope shares nothing.
    pub fn new(scope: CacheScope, tokens: &[u32]) -> Option<Self> {
        let mut hashes = vec![scope.root(Digest::default())?];
        for page in tokens.chunks_exact(PAGE_TOKENS) {
            hashes.push(blake3::keyed_hash(&hashes[hashes.len() - 1], bytemuck::cast_slice(page)).into());
        }
        Some(Self(hashes))
    }
}

/// The entries that have one run of tokens in one page.
#[derive(Default)]
struct Holders {
    all: BTreeSet<EntryId>,
    /// The entry that ends with these tokens, if one does.
    ending: Option<EntryId>,
}

/// The whole or partial pages that follow one prefix, by their tokens.
type NextPages = BTreeMap<Box<[u32]>, Holders>;

/// The pages of all entries. No two entries have the same scope and tokens.
#[derive(Default)]
pub(super) struct PrefixIndex {
    next_pages: HashMap<Digest, NextPages>,
}

/// The tokens of a sequence's page of this index, which may be few or none.
fn page(tokens: &[u32], index: usize) -> &[u32] {
    &tokens[index * PAGE_TOKENS..tokens.len().min((index + 1) * PAGE_TOKENS)]
}

impl PrefixIndex {
    pub fn insert(&mut self, id: EntryId, hashes: &PageHashes, tokens: &[u32]) {
        let last = (tokens.len() - 1) / PAGE_TOKENS;
        for (index, &hash) in hashes.0[..=last].iter().enumerate() {
            let holders = self.next_pages.entry(hash).or_default().entry(page(tokens, index).into()).or_default();
            holders.all.insert(id);
            if index == last {
                holders.ending = Some(id);
            }
        }
    }

    pub fn remove(&mut self, id: EntryId, hashes: &PageHashes, tokens: &[u32]) {
        for index in 0..tokens.len().div_ceil(PAGE_TOKENS) {
            self.remove_page(id, hashes.0[index], page(tokens, index));
        }
    }

    /// Takes an entry's last page out of the index, if the rest of it is a prefix of no other entry. Returns whether it
    /// did.
    pub fn shorten(&mut self, id: EntryId, hashes: &PageHashes, tokens: &[u32]) -> bool {
        let last = (tokens.len() - 1) / PAGE_TOKENS;
        let previous = last.checked_sub(1).and_then(|previous| {
            self.next_pages.get_mut(&hashes.0[previous]).and_then(|pages| pages.get_mut(page(tokens, previous)))
        });
        let Some(holders) = previous.filter(|holders| holders.all.len() == 1) else { return false };
        holders.ending = Some(id);
        self.remove_page(id, hashes.0[last], page(tokens, last));
        true
    }

    fn remove_page(&mut self, id: EntryId, prefix: Digest, tokens: &[u32]) {
        let pages = self.next_pages.get_mut(&prefix).expect("an entry's prefixes are indexed");
        let holders = pages.get_mut(tokens).expect("an entry's pages are indexed");
        holders.all.remove(&id);
        holders.ending.take_if(|ending| *ending == id);
        if holders.all.is_empty() {
            pages.remove(tokens);
        }
        if pages.is_empty() {
            self.next_pages.remove(&prefix);
        }
    }

    /// The number of leading hashes after which some entry goes on.
    fn depth(&self, hashes: &PageHashes) -> usize {
        hashes.0.partition_point(|hash| self.next_pages.contains_key(hash))
    }

    /// The most leading tokens that any entry has in common with `tokens`, and such an entry.
    pub fn longest_common_prefix(&self, hashes: &PageHashes, tokens: &[u32]) -> Option<(usize, EntryId)> {
        let index = self.depth(hashes).checked_sub(1)?;
        let pages = &self.next_pages[&hashes.0[index]];
        let wanted = page(tokens, index);
        let before = pages.range::<[u32], _>((Unbounded, Included(wanted))).next_back();
        let after = pages.range::<[u32], _>((Excluded(wanted), Unbounded)).next();
        let neighbours = before.into_iter().chain(after).filter_map(|(other, holders)| {
            Some((index * PAGE_TOKENS + common_prefix_len(other, wanted), *holders.all.last()?))
        });
        neighbours.max().filter(|&(length, _)| length > 0)
    }

    /// The entries that are prefixes of `tokens`, each with its length, longest first.
    pub fn prefixes(&self, hashes: &PageHashes, tokens: &[u32]) -> impl Iterator<Item = (usize, EntryId)> {
        (0..self.depth(hashes)).rev().flat_map(move |index| {
            let found = entries_ending_within(&self.next_pages[&hashes.0[index]], page(tokens, index));
            found.map(move |(length, id)| (index * PAGE_TOKENS + length, id))
        })
    }
}

/// The entries whose last page is a prefix of `wanted`, each with the length of that page, longest first.
fn entries_ending_within(pages: &NextPages, mut wanted: &[u32]) -> impl Iterator<Item = (usize, EntryId)> {
    std::iter::from_fn(move || {
        loop {
            // No prefix of `wanted` sorts between it and its neighbour, so none is longer than what those two share.
            let (neighbour, holders) = pages.range::<[u32], _>((Unbounded, Included(wanted))).next_back()?;
            let common = common_prefix_len(neighbour, wanted);
            let is_prefix = common == neighbour.len();
            wanted = &wanted[..common - usize::from(is_prefix)];
            if let Some(id) = holders.ending.filter(|_| is_prefix) {
                return Some((common, id));
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn hashes(tokens: &[u32]) -> PageHashes {
        PageHashes::new(CacheScope::Unsalted, tokens).unwrap()
    }

    /// Some of an earlier sequence, often up to the end of a page, and then a few tokens of very few kinds.
    fn relative_of(entries: &BTreeMap<EntryId, Vec<u32>>, random: &mut Rng) -> Vec<u32> {
        let mut tokens = random.choice(entries.values()).cloned().unwrap_or_default();
        let cut = random.usize(..=tokens.len());
        tokens.truncate(random.choice([cut, cut / PAGE_TOKENS * PAGE_TOKENS, tokens.len()]).unwrap());
        let added = random.choice([0, 1, 2, 30, PAGE_TOKENS]).unwrap();
        tokens.extend((0..added).map(|_| random.u32(..2)));
        tokens
    }

    #[test]
    fn lookups_agree_with_a_scan_of_all_entries() {
        let mut random = Rng::with_seed(1);
        let mut index = PrefixIndex::default();
        let mut entries = BTreeMap::<EntryId, Vec<u32>>::new();
        let mut shortened = 0;
        for id in 0..1500 {
            let tokens = relative_of(&entries, &mut random);
            let longest = entries.values().map(|other| common_prefix_len(other, &tokens)).max().unwrap_or(0);
            let found = index.longest_common_prefix(&hashes(&tokens), &tokens);
            assert_eq!(found.map_or(0, |(length, _)| length), longest);
            assert!(found.is_none_or(|(length, id)| entries[&id].starts_with(&tokens[..length])));

            let prefixes = entries.iter().filter(|(_, other)| tokens.starts_with(other));
            let prefixes = BTreeSet::from_iter(prefixes.map(|(&id, other)| (other.len(), id)));
            assert!(index.prefixes(&hashes(&tokens), &tokens).eq(prefixes.into_iter().rev()));

            if !tokens.is_empty() && !entries.values().any(|other| *other == tokens) {
                index.insert(id, &hashes(&tokens), &tokens);
                entries.insert(id, tokens);
            }
            if entries.len() > 40 {
                let id = *random.choice(entries.keys()).unwrap();
                let mut tokens = entries.remove(&id).unwrap();
                if index.shorten(id, &hashes(&tokens), &tokens) {
                    tokens.truncate((tokens.len() - 1) / PAGE_TOKENS * PAGE_TOKENS);
                    entries.insert(id, tokens);
                    shortened += 1;
                } else {
                    index.remove(id, &hashes(&tokens), &tokens);
                }
            }
        }
        for (id, tokens) in entries {
            index.remove(id, &hashes(&tokens), &tokens);
        }
        assert!(shortened > 20 && index.next_pages.is_empty(), "{shortened}");
    }
}
