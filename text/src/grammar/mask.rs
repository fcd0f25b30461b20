//! Finds the tokens that may continue a text.

use std::ops::RangeInclusive;

use super::{Context, Machine};
use crate::{Detokenizer, Tokenizer};

/// The work of one search, in a machine's instructions.
const MAX_WORK: usize = 200_000;
/// Where so many tokens are allowed that trying them all would take longer, only this many of the likeliest are tried.
const LIKELIEST: usize = 2048;
/// A longer token is never offered, so that the search's recursion is bounded.
const MAX_TOKEN_BYTES: usize = 512;

/// A copy of a reply's state, on which tokens are tried.
#[derive(Clone)]
pub(crate) struct Probe<'a> {
    pub context: &'a Context,
    pub machine: Machine,
    pub decoder: Detokenizer,
    pub is_steered: bool,
}

impl Probe<'_> {
    /// Reads some bytes, and adds the work to `work`. After `false` the probe is of no further use.
    pub fn read(&mut self, bytes: &[u8], work: &mut usize) -> bool {
        let Self { context, machine, decoder, is_steered } = self;
        let try_read = |character| {
            let is_read = machine.try_read(context, character, *is_steered);
            *work += machine.cost;
            is_read
        };
        if !decoder.push_bytes(bytes).chars().all(try_read) {
            return false;
        } else if decoder.pending().is_empty() {
            return true;
        }
        // Half a character is allowed if some way to complete it is.
        let limit = *work + MAX_WORK;
        for character in context.samples(completions(decoder.pending())) {
            let mut trial = machine.clone();
            let is_read = trial.try_read(context, character, *is_steered);
            *work += trial.cost;
            if is_read || *work > limit {
                return is_read;
            }
        }
        false
    }

    pub fn may_end(&self) -> bool {
        let mut machine = self.machine.clone();
        self.decoder.clone().finish().chars().all(|it| machine.try_read(self.context, it, self.is_steered))
            && machine.may_end(self.context, self.is_steered)
    }

    fn after(&self, bytes: &[u8], work: &mut usize) -> Option<Self> {
        let first = char::from(bytes[0]);
        let is_plain = first.is_ascii() && first != ' ' && self.decoder.pending().is_empty();
        if is_plain && !self.machine.may_read(self.context, first) {
            return None;
        }
        let mut probe = self.clone();
        probe.read(bytes, work).then_some(probe)
    }
}

/// The code points whose UTF-8 begins with these bytes, which are a character's valid but incomplete beginning.
fn completions(bytes: &[u8]) -> RangeInclusive<u32> {
    let length = bytes[0].leading_ones();
    let lead = u32::from(bytes[0]) & (0x7f >> length);
    let known = bytes[1..].iter().fold(lead, |code, &byte| code << 6 | u32::from(byte & 0x3f));
    let missing_bits = 6 * (length - bytes.len() as u32);
    let least = [0x80, 0x800, 0x1_0000][length as usize - 2];
    (known << missing_bits).max(least)..=((known + 1) << missing_bits) - 1
}

/// The tokens of a model that add text to a reply.
pub(crate) struct Vocabulary {
    /// Each token's bytes and id, sorted, so that those with a common beginning are together.
    tokens: Vec<(Box<[u8]>, u32)>,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let tokens = (0..tokenizer.id_limit()).map(|id| (tokenizer.bytes(id).into_boxed_slice(), id));
        let mut tokens = Vec::from_iter(tokens.filter(|(bytes, _)| (1..=MAX_TOKEN_BYTES).contains(&bytes.len())));
        tokens.sort_unstable();
        Self { tokens }
    }

    /// The tokens that may follow `probe`. If very many may, these are only the likeliest of them by `logits`.
    pub fn allowed(&self, probe: &Probe, logits: &[f32]) -> Vec<u32> {
        let mut found = Vec::new();
        let mut work = 0;
        search(&self.tokens, 0, probe, &mut found, &mut work);
        if work <= MAX_WORK {
            return found;
        }
        let mut ranked =
            Vec::from_iter(self.tokens.iter().filter_map(|token| Some((*logits.get(token.1 as usize)?, token))));
        let likelier = |first: &(f32, &(_, u32)), second: &(f32, &(_, u32))| {
            second.0.total_cmp(&first.0).then(first.1.1.cmp(&second.1.1))
        };
        if ranked.len() > LIKELIEST {
            ranked.select_nth_unstable_by(LIKELIEST, likelier);
            ranked.truncate(LIKELIEST);
        }
        ranked.sort_unstable_by(likelier);
        let mut likeliest = Vec::new();
        for (_, (bytes, id)) in ranked {
            likeliest.extend(probe.after(bytes, &mut work).map(|_| *id));
            if work > 2 * MAX_WORK {
                break;
            }
        }
        if likeliest.is_empty() { found } else { likeliest }
    }
}

/// Adds the allowed ones among `tokens` to `found`. They share their first `depth` bytes, which `probe` has read.
fn search(tokens: &[(Box<[u8]>, u32)], depth: usize, probe: &Probe, found: &mut Vec<u32>, work: &mut usize) {
    let (whole, mut longer) = tokens.split_at(tokens.partition_point(|(bytes, _)| bytes.len() == depth));
    found.extend(whole.iter().map(|&(_, id)| id));
    while let Some((first, _)) = longer.first().filter(|_| *work <= MAX_WORK) {
        let group;
        (group, longer) = longer.split_at(longer.partition_point(|(bytes, _)| bytes[depth] == first[depth]));
        if let Some(next) = probe.after(&first[depth..=depth], work) {
            search(group, depth + 1, &next, found, work);
        }
    }
}
