//! Cuts an answer off at a stop string.

use super::{Part, Parts};
use crate::{Error, Result};

const MAX_STRINGS: usize = 64;
const LONGEST_STRING: usize = 1024;

/// Withholds only what may begin a stop string, and drops everything from the first whole one on.
#[derive(Clone, Debug)]
pub(super) struct Stops {
    strings: Vec<String>,
    held: String,
    found: Option<usize>,
}

impl Stops {
    pub fn new(strings: &[String]) -> Result<Self> {
        if strings.len() > MAX_STRINGS || strings.iter().any(|string| string.len() > LONGEST_STRING) {
            return Err(Error::Invalid(format!(
                "there may be {MAX_STRINGS} stop strings, of {LONGEST_STRING} bytes each"
            )));
        }
        let strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
        Ok(Self { strings, held: String::new(), found: None })
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.strings[index].as_str())
    }

    pub fn filter(&mut self, parts: Vec<Part>) -> Vec<Part> {
        let mut passed = Parts::default();
        for part in parts {
            match part {
                _ if self.found.is_some() => break,
                Part::Answer(text) => text.chars().for_each(|character| self.push(character, &mut passed)),
                other => self.finish().into_iter().chain([other]).for_each(|part| passed.push(part)),
            }
        }
        passed.0
    }

    pub fn finish(&mut self) -> Option<Part> {
        (!self.held.is_empty()).then(|| Part::Answer(std::mem::take(&mut self.held)))
    }

    fn push(&mut self, character: char, passed: &mut Parts) {
        if self.found.is_some() {
            return;
        }
        self.held.push(character);
        let Self { strings, held, found } = self;
        *found = (0..strings.len()).filter(|&at| held.ends_with(&strings[at])).max_by_key(|&at| strings[at].len());
        let may_begin = |&at: &usize| strings.iter().any(|string| string.starts_with(&held[at..]));
        let certain = match found {
            Some(index) => held.len() - strings[*index].len(),
            None => held.char_indices().map(|(at, _)| at).find(may_begin).unwrap_or(held.len()),
        };
        passed.push(Part::Answer(held.drain(..certain).collect()));
        if found.is_some() {
            held.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn the_answer_ends_at_the_string_that_is_complete_first(
            pieces in prop::collection::vec("[abé]{0,4}", 0..8),
            strings in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let (text, mut stops, mut answer) = (pieces.concat(), Stops::new(&strings).unwrap(), String::new());
            let parts: Vec<Part> = pieces.into_iter().flat_map(|piece| stops.filter(vec![Part::Answer(piece)])).collect();
            for part in parts.into_iter().chain(stops.finish()) {
                let Part::Answer(piece) = part else { panic!() };
                answer += &piece;
            }
            let first = strings.iter().filter_map(|string| text.find(string).map(|at| (at + string.len(), at))).min();
            prop_assert_eq!(answer, &text[..first.map_or(text.len(), |(_, start)| start)]);
            prop_assert_eq!(stops.found(), first.map(|(end, start)| &text[start..end]));
        }
    }

    #[test]
    fn only_a_possible_beginning_is_withheld() {
        let mut stops = Stops::new(&["END".into()]).unwrap();
        assert_eq!(stops.filter(vec![Part::Answer("a EEN".into())]), [Part::Answer("a E".into())]);
    }
}
