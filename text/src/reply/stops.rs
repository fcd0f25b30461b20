//! Stop strings: ends an answer in front of the first one that it contains.

use super::part::{Part, Parts};
use crate::{Error, Result};

const MAX_STRINGS: usize = 64;
const MAX_STRING_BYTES: usize = 1024;

/// A filter on a reply's parts. It holds back only text that may begin a stop string, and drops everything from the
/// first complete one on.
#[derive(Clone, Debug)]
pub(super) struct StopStrings {
    strings: Vec<String>,
    /// The end of the answer, which may be the beginning of a stop string.
    held: String,
    /// The index of the stop string that has been found.
    found: Option<usize>,
}

impl StopStrings {
    pub fn new(strings: &[String]) -> Result<Self> {
        if strings.len() > MAX_STRINGS || strings.iter().any(|string| string.len() > MAX_STRING_BYTES) {
            return Err(Error::Invalid(format!(
                "there may be {MAX_STRINGS} stop strings, of {MAX_STRING_BYTES} bytes each"
            )));
        }
        let strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
        Ok(Self { strings, held: String::new(), found: None })
    }

    /// Whether there are no strings to look for.
    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    /// The stop string that has ended the answer, if one has.
    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.strings[index].as_str())
    }

    /// Returns what can be sent of these parts. Only the answer is searched for stop strings.
    pub fn filter(&mut self, parts: Vec<Part>) -> Vec<Part> {
        let mut passed = Parts::default();
        for part in parts {
            match part {
                _ if self.found.is_some() => break,
                Part::Answer(text) => {
                    for character in text.chars() {
                        self.push(character, &mut passed);
                    }
                }
                other => {
                    if let Some(held) = self.finish() {
                        passed.push(held);
                    }
                    passed.push(other);
                }
            }
        }
        passed.0
    }

    /// Releases the text that was held back.
    pub fn finish(&mut self) -> Option<Part> {
        (!self.held.is_empty()).then(|| Part::Answer(std::mem::take(&mut self.held)))
    }

    fn push(&mut self, character: char, passed: &mut Parts) {
        if self.found.is_some() {
            return;
        }
        self.held.push(character);
        let Self { strings, held, found } = self;
        *found = (0..strings.len())
            .filter(|&index| held.ends_with(&strings[index]))
            .max_by_key(|&index| strings[index].len());
        let may_begin = |&index: &usize| strings.iter().any(|string| string.starts_with(&held[index..]));
        let certain = match found {
            Some(index) => held.len() - strings[*index].len(),
            None => held.char_indices().map(|(index, _)| index).find(may_begin).unwrap_or(held.len()),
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
            chunks in prop::collection::vec("[abé]{0,4}", 0..8),
            strings in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let text = chunks.concat();
            let mut stops = StopStrings::new(&strings).unwrap();
            let mut answer = String::new();
            let parts: Vec<Part> = chunks.into_iter().flat_map(|chunk| stops.filter(vec![Part::Answer(chunk)])).collect();
            for part in parts.into_iter().chain(stops.finish()) {
                let Part::Answer(chunk) = part else { panic!() };
                answer += &chunk;
            }
            let first = strings.iter().filter_map(|string| text.find(string).map(|index| (index + string.len(), index))).min();
            prop_assert_eq!(answer, &text[..first.map_or(text.len(), |(_, start)| start)]);
            prop_assert_eq!(stops.found(), first.map(|(end, start)| &text[start..end]));
        }
    }

    #[test]
    fn only_a_possible_beginning_is_withheld() {
        let mut stops = StopStrings::new(&["END".into()]).unwrap();
        assert_eq!(stops.filter(vec![Part::Answer("a EEN".into())]), [Part::Answer("a E".into())]);
    }
}
