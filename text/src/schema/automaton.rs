//! A deterministic finite automaton (DFA) that reads a text one character at a time, for several patterns at once.
//!
//! regex-automata works on bytes. Here each ASCII character is its own byte, and the others are grouped by how the
//! patterns treat them, with one byte for each group. A transition is then a whole character, so the automaton stays
//! small and its paths can be measured against a string's `minLength` and `maxLength`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use regex_syntax::hir::{Class, ClassBytes, ClassBytesRange, Dot, Hir, HirKind, Look, Repetition};
use rustc_hash::FxHashMap;

use super::Refusal;
use super::budget::Budget;
use super::pattern::Pattern;

/// The maximum number of parts in all patterns together. A state has one bit for each.
const MAX_PARTS: usize = 64;
const MAX_NFA_BYTES: usize = 2 << 20;
const MAX_DFA_BYTES: usize = 32 << 20;

/// The index of a state. State 0 is the start.
pub(super) type State = usize;

/// A DFA over characters, as a dense table. Characters that it treats alike share a column.
pub(super) struct Automaton {
    /// The first character of each run of characters in one column, in ascending order, with that column.
    runs: Vec<(char, usize)>,
    columns: usize,
    /// The next state, as a table of `[states, columns]`.
    transitions: Vec<u32>,
    /// For each state, a bit for each pattern that a text which ends there matches.
    pub matches: Vec<u64>,
}

impl Automaton {
    /// Builds the automaton that matches all of these patterns at once.
    pub fn new(patterns: &[Rc<Pattern>], budget: &mut Budget) -> Result<Self, Refusal> {
        let regexes = Vec::from_iter(patterns.iter().flat_map(|pattern| &pattern.parts).map(|part| &part.regex));
        if regexes.is_empty() {
            return Ok(Self { runs: vec![('\0', 0)], columns: 1, transitions: vec![0], matches: vec![0] });
        } else if regexes.len() > MAX_PARTS {
            return Err(format!("more than {MAX_PARTS} patterns apply to one text").into());
        }
        let alphabet = Alphabet::new(&regexes, budget)?;
        let dfa = lazy_dfa(&Vec::from_iter(regexes.iter().map(|regex| alphabet.anywhere(regex))), budget)?;

        let mut column_bytes = Vec::new();
        let mut columns = BTreeMap::new();
        let runs = alphabet.bytes.iter().map(|(&first, &byte)| {
            let column = columns.entry(dfa.byte_classes().get(byte)).or_insert_with(|| {
                column_bytes.push(byte);
                column_bytes.len() - 1
            });
            (first, *column)
        });
        let runs = runs.collect();
        let mut automaton = Self { runs, columns: column_bytes.len(), transitions: Vec::new(), matches: Vec::new() };
        automaton.explore(&dfa, &column_bytes, patterns, budget)?;
        Ok(automaton)
    }

    /// Visits every state of the lazy DFA, and copies it into the tables.
    fn explore(
        &mut self,
        dfa: &DFA,
        bytes: &[u8],
        patterns: &[Rc<Pattern>],
        budget: &mut Budget,
    ) -> Result<(), Refusal> {
        let mut cache = dfa.create_cache();
        let first = dfa.start_state(&mut cache, &start::Config::new().anchored(Anchored::Yes)).map_err(too_complex)?;
        let mut states = vec![first];
        let mut indices = FxHashMap::from_iter([(first, 0)]);
        let row_bytes = size_of::<u32>() << dfa.byte_classes().stride2();
        while let Some(&state) = states.get(self.matches.len()) {
            for &byte in bytes {
                let memory_before = cache.memory_usage();
                let next = dfa.next_state(&mut cache, state, byte).map_err(too_complex)?;
                // Beyond its row, a new state takes about a byte for each NFA state, and each column will visit them
                // all.
                let nfa_states = (cache.memory_usage().saturating_sub(memory_before)).saturating_sub(row_bytes + 64);
                budget.spend(2 + nfa_states * bytes.len() / 4)?;
                self.transitions.push(*indices.entry(next).or_insert_with(|| {
                    states.push(next);
                    states.len() as u32 - 1
                }));
            }
            let end = dfa.next_eoi_state(&mut cache, state).map_err(too_complex)?;
            let count = if end.is_match() { dfa.match_len(&cache, end) } else { 0 };
            let parts = (0..count).fold(0, |bits, nth| bits | 1 << dfa.match_pattern(&cache, end, nth).as_usize());
            self.matches.push(matching_patterns(patterns, parts));
        }
        Ok(())
    }

    pub fn state_count(&self) -> usize {
        self.matches.len()
    }

    /// The number of transitions.
    pub fn size(&self) -> usize {
        self.transitions.len()
    }

    /// The characters that are treated differently from the one before them.
    pub fn boundaries(&self) -> impl Iterator<Item = char> {
        self.runs.iter().map(|&(first, _)| first)
    }

    pub fn next(&self, state: State, character: char) -> State {
        let (_, column) = self.runs[self.runs.partition_point(|&(first, _)| first <= character) - 1];
        self.transitions[state * self.columns + column] as State
    }

    /// The state after a whole text.
    pub fn run(&self, text: &str) -> State {
        text.chars().fold(0, |state, character| self.next(state, character))
    }

    pub fn successors(&self, state: State) -> impl Iterator<Item = State> {
        self.transitions[state * self.columns..][..self.columns].iter().map(|&next| next as State)
    }

    /// For each state, the fewest characters that lead to a goal state, if any do.
    pub fn distances(&self, is_goal: impl Fn(State) -> bool) -> Vec<Option<usize>> {
        let states = 0..self.state_count();
        let mut predecessors = vec![Vec::new(); states.len()];
        for state in states.clone() {
            for next in self.successors(state) {
                predecessors[next].push(state);
            }
        }
        let mut distances = vec![None; states.len()];
        let mut queue = VecDeque::from_iter(states.filter(|&state| is_goal(state)).map(|state| (state, 0)));
        while let Some((state, distance)) = queue.pop_front() {
            if distances[state].is_none() {
                distances[state] = Some(distance);
                queue.extend(predecessors[state].iter().map(|&earlier| (earlier, distance + 1)));
            }
        }
        distances
    }
}

fn too_complex<E>(_: E) -> Refusal {
    Refusal::too_complex()
}

/// Turns a bit for each part that matches into a bit for each pattern that does.
fn matching_patterns(patterns: &[Rc<Pattern>], parts: u64) -> u64 {
    let mut part_matches = (0..MAX_PARTS).map(|bit| parts >> bit & 1 == 1);
    let mut bits = 0;
    for (bit, pattern) in patterns.iter().enumerate() {
        let wrong = pattern.parts.iter().filter(|part| part_matches.next() != Some(part.is_wanted)).count();
        bits |= u64::from(wrong == 0) << bit;
    }
    bits
}

/// A lazy DFA that reports every one of `regexes` that matches.
fn lazy_dfa(regexes: &[Hir], budget: &mut Budget) -> Result<DFA, Refusal> {
    let config =
        thompson::Config::new().utf8(false).which_captures(WhichCaptures::None).nfa_size_limit(Some(MAX_NFA_BYTES));
    let nfa = thompson::Compiler::new().configure(config).build_many_from_hir(regexes);
    budget.spend(500 + nfa.as_ref().map_or(MAX_NFA_BYTES, |nfa| nfa.memory_usage()) / 16)?;
    // States keep their ids only while the cache is never cleared.
    let config = DFA::config().match_kind(MatchKind::All).cache_capacity(MAX_DFA_BYTES);
    let config = config.minimum_cache_clear_count(Some(0));
    DFA::builder().configure(config).build_from_nfa(nfa.map_err(too_complex)?).map_err(too_complex)
}

/// A map from each character to the byte that stands for it.
struct Alphabet {
    /// The byte of each run of characters that share one, by the run's first character.
    bytes: BTreeMap<char, u8>,
}

impl Alphabet {
    fn new(regexes: &[&Hir], budget: &mut Budget) -> Result<Self, Refusal> {
        let mut sets = BTreeSet::new();
        let mut uses = 0;
        let mut pending = regexes.to_vec();
        while let Some(regex) = pending.pop() {
            pending.extend(regex.kind().subs());
            let its_sets = character_sets(regex);
            uses += its_sets.len();
            sets.extend(its_sets);
        }
        let edges = sets.iter().flatten().flat_map(|&(first, last)| [Some(first), (last..=char::MAX).nth(1)]);
        let edges = BTreeSet::from_iter(edges.flatten().chain(['\u{80}']).filter(|edge| !edge.is_ascii()));
        budget.spend((edges.len() + 128) * (sets.len() + uses) / 8)?;

        let mut bytes = BTreeMap::from_iter((0..0x80).map(|byte| (char::from(byte), byte)));
        let mut groups = BTreeMap::new();
        for edge in edges {
            let is_in = |set: &Vec<(char, char)>| {
                set.get(set.partition_point(|&(_, last)| last < edge)).is_some_and(|&(first, _)| first <= edge)
            };
            let group_count = groups.len();
            let group = *groups.entry(Vec::from_iter(sets.iter().map(is_in))).or_insert(group_count);
            bytes.insert(edge, u8::try_from(0x80 + group).map_err(too_complex)?);
        }
        Ok(Self { bytes })
    }

    /// An expression over bytes, for the texts in which `regex` matches somewhere.
    fn anywhere(&self, regex: &Hir) -> Hir {
        let anything =
            Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub: Hir::dot(Dot::AnyByte).into() });
        Hir::concat(vec![anything.clone(), self.rewrite(regex), anything])
    }

    /// The same expression over this alphabet's bytes.
    fn rewrite(&self, regex: &Hir) -> Hir {
        let rewrite_all = |regexes: &[Hir]| regexes.iter().map(|regex| self.rewrite(regex)).collect();
        match regex.kind() {
            HirKind::Literal(_) | HirKind::Class(_) => {
                Hir::concat(character_sets(regex).iter().map(|set| self.class(set)).collect())
            }
            // JavaScript's words are ASCII.
            HirKind::Look(Look::WordUnicode) => Hir::look(Look::WordAscii),
            HirKind::Look(Look::WordUnicodeNegate) => Hir::look(Look::WordAsciiNegate),
            HirKind::Empty | HirKind::Look(_) => regex.clone(),
            HirKind::Repetition(repetition) => Hir::repetition(repetition.with(self.rewrite(&repetition.sub))),
            HirKind::Capture(capture) => self.rewrite(&capture.sub),
            HirKind::Concat(regexes) => Hir::concat(rewrite_all(regexes)),
            HirKind::Alternation(regexes) => Hir::alternation(rewrite_all(regexes)),
        }
    }

    fn class(&self, set: &[(char, char)]) -> Hir {
        let bytes = set.iter().flat_map(|&(first, last)| self.bytes.range(first..=last));
        Hir::class(Class::Bytes(ClassBytes::new(bytes.map(|(_, &byte)| ClassBytesRange::new(byte, byte)))))
    }
}

/// The sorted character ranges of a class, or of each character in a literal. Any other expression gives none.
pub(crate) fn character_sets(regex: &Hir) -> Vec<Vec<(char, char)>> {
    match regex.kind() {
        HirKind::Literal(literal) => {
            String::from_utf8_lossy(&literal.0).chars().map(|character| vec![(character, character)]).collect()
        }
        HirKind::Class(Class::Unicode(class)) => vec![class.iter().map(|range| (range.start(), range.end())).collect()],
        HirKind::Class(Class::Bytes(class)) => {
            vec![class.iter().map(|range| (range.start().into(), range.end().into())).collect()]
        }
        _ => Vec::new(),
    }
}
