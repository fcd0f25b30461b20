//! Which experts of one step stay in the expert cache.

/// The tokens after which a use of an expert counts half.
const HALF_LIFE: f32 = 32.0;
/// One in this many of a step's missed experts may be admitted at once. A link is several times slower than the CPU's
/// memory, and must be done before the CPU is.
const MISSES_PER_ADMISSION: usize = 4;

/// An expert that takes another's slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Admission {
    pub expert: usize,
    pub slot: usize,
}

/// Keeps the experts with the most recent uses. Plain LRU would replace a small cache's whole contents at every token.
pub(super) struct Policy {
    /// The expert in each slot. The cache starts full, with the first experts.
    pub occupants: Vec<usize>,
    /// Whether each expert has a slot.
    pub is_cached: Vec<bool>,
    /// Each expert's uses, weighted by how recent they are.
    scores: Vec<f32>,
}

impl Policy {
    pub fn new(slots: usize, experts: usize) -> Self {
        let is_cached = (0..experts).map(|expert| expert < slots).collect();
        Self { occupants: (0..slots).collect(), is_cached, scores: vec![0.0; experts] }
    }

    /// Counts the experts that `tokens` tokens have chosen, and returns the misses that are worth a slot. They get it
    /// from [`admit`](Self::admit).
    pub fn record(&mut self, chosen: &[u32], tokens: usize) -> Vec<Admission> {
        let decay = 0.5f32.powf(tokens as f32 / HALF_LIFE);
        self.scores.iter_mut().for_each(|score| *score *= decay);
        for &expert in chosen {
            self.scores[expert as usize] += 1.0;
        }
        let by_score = |a: &usize, b: &usize| self.scores[*a].total_cmp(&self.scores[*b]).then(a.cmp(b));
        let mut misses =
            Vec::from_iter(chosen.iter().map(|&expert| expert as usize).filter(|&expert| !self.is_cached[expert]));
        misses.sort_unstable_by(|a, b| by_score(b, a));
        misses.dedup();
        misses.truncate(misses.len().div_ceil(MISSES_PER_ADMISSION));
        if misses.is_empty() {
            return Vec::new();
        }
        let mut slots = Vec::from_iter(0..self.occupants.len());
        slots.sort_unstable_by(|a, b| by_score(&self.occupants[*a], &self.occupants[*b]));
        let pairs = misses.into_iter().zip(slots).map(|(expert, slot)| Admission { expert, slot });
        pairs.filter(|pair| self.scores[pair.expert] > self.scores[self.occupants[pair.slot]]).collect()
    }

    pub fn admit(&mut self, Admission { expert, slot }: Admission) {
        self.is_cached[std::mem::replace(&mut self.occupants[slot], expert)] = false;
        self.is_cached[expert] = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(policy: &mut Policy, chosen: &[u32]) -> usize {
        let admissions = policy.record(chosen, 1);
        admissions.iter().for_each(|&admission| policy.admit(admission));
        admissions.len()
    }

    #[test]
    fn experts_in_steady_use_outlast_those_that_pass_by_and_yield_when_the_topic_changes() {
        let mut policy = Policy::new(2, 256);
        for token in 0..100 {
            let admitted = decode(&mut policy, &[40, 41, 100 + token, 101 + token]);
            assert!(admitted <= usize::from(token < 4), "{admitted} at token {token}");
        }
        assert!(policy.is_cached[40] && policy.is_cached[41]);
        for _ in 0..40 {
            decode(&mut policy, &[41, 7]);
        }
        assert_eq!(Vec::from_iter((0..256).filter(|&expert| policy.is_cached[expert])), [7, 41]);
    }
}
