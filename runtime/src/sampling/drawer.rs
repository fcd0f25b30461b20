//! Turns settings and a growing text into the draw for each next token.

use std::sync::Arc;

use tensorweld_codegen::sampling::{Noise, Penalty, SamplingParams};

use super::{Rules, Sampling};
use crate::Result;
use crate::pictures::is_stand_in;

/// The draws of one reply. A new token changes at most two penalties, so its cost does not grow with the text.
pub(crate) struct Drawer {
    settings: Sampling,
    seed: u64,
    text: Vec<u32>,
    prompt_length: usize,
    /// In ascending order of id. If the settings penalise nothing, it holds only the biases.
    penalties: Vec<Penalty>,
    /// One for each penalty.
    counts: Vec<Counts>,
    /// If the model's files have rules that bias tokens.
    ruled: Option<Ruled>,
}

/// A model's rules, and what they make of the text so far.
struct Ruled {
    rules: Arc<Rules>,
    /// The tokens that end a reply.
    ends: Vec<u32>,
    vocabulary: usize,
    /// The drawer's own penalties, with the rules' biases on top.
    penalties: Vec<Penalty>,
}

/// A draw that outlasts changes to its text.
pub(crate) struct OwnedDraw {
    penalties: Vec<Penalty>,
    rest: SamplingParams<'static>,
}

impl From<SamplingParams<'_>> for OwnedDraw {
    fn from(SamplingParams { penalties, temperature, top_k, top_p, min_p, noise }: SamplingParams<'_>) -> Self {
        Self {
            penalties: penalties.to_vec(),
            rest: SamplingParams { penalties: &[], temperature, top_k, top_p, min_p, noise },
        }
    }
}

impl OwnedDraw {
    pub fn draw(&self) -> SamplingParams<'_> {
        SamplingParams { penalties: &self.penalties, ..self.rest }
    }
}

/// How often a token occurs.
#[derive(Clone, Copy, Default)]
struct Counts {
    in_window: u32,
    in_reply: u32,
}

impl Drawer {
    pub fn new(settings: Sampling, seed: u64, prompt: Vec<u32>) -> Result<Self> {
        settings.validate()?;
        let mut window = prompt[prompt.len().saturating_sub(settings.repeat_window)..].to_vec();
        window.sort_unstable();
        let biased: Vec<u32> = settings.logit_bias.keys().copied().collect();
        let mut drawer = Self {
            settings,
            seed,
            prompt_length: prompt.len(),
            text: prompt,
            penalties: Vec::new(),
            counts: Vec::new(),
            ruled: None,
        };
        biased.into_iter().for_each(|id| drawer.count(id, |_| {}));
        window.into_iter().for_each(|id| drawer.count(id, |counts| counts.in_window += 1));
        Ok(drawer)
    }

    /// One that also keeps a model's rules. `ends` are the tokens that end a reply.
    pub fn under(mut self, rules: &Arc<Rules>, ends: &[u32], vocabulary: usize) -> Self {
        let ruled = || Ruled { rules: rules.clone(), ends: ends.to_vec(), vocabulary, penalties: Vec::new() };
        self.ruled = rules.have_biases().then(ruled);
        self.apply_rules();
        self
    }

    fn apply_rules(&mut self) {
        let reply_length = self.reply_length();
        let Some(Ruled { rules, ends, vocabulary, penalties }) = &mut self.ruled else { return };
        penalties.clone_from(&self.penalties);
        for (id, bias) in rules.biases(&self.text, reply_length, ends) {
            match self.penalties.binary_search_by_key(&id, |penalty| penalty.id) {
                Ok(at) => penalties[at].offset -= bias,
                Err(_) if (id as usize) < *vocabulary => penalties.push(Penalty { id, factor: 1.0, offset: -bias }),
                Err(_) => {}
            }
        }
        penalties.sort_by_key(|penalty| penalty.id);
    }

    /// The prompt and the reply so far.
    pub fn text(&self) -> &[u32] {
        &self.text
    }

    pub fn reply_length(&self) -> usize {
        self.text.len() - self.prompt_length
    }

    /// The draw for the token that follows the text.
    pub fn draw(&self) -> SamplingParams<'_> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let noise = Noise::new(self.seed, self.text.len());
        let penalties = self.ruled.as_ref().map_or(&self.penalties, |ruled| &ruled.penalties);
        SamplingParams { penalties, temperature, top_k, top_p, min_p, noise }
    }

    /// Adds a token to the reply.
    pub fn push(&mut self, token: u32) {
        self.text.push(token);
        self.count(token, |counts| *counts = Counts { in_window: counts.in_window + 1, in_reply: counts.in_reply + 1 });
        if let Some(left) = (self.text.len() - 1).checked_sub(self.settings.repeat_window) {
            self.count(self.text[left], |counts| counts.in_window -= 1);
        }
        self.apply_rules();
    }

    /// Undoes the last [`push`](Self::push).
    pub fn pop(&mut self) {
        if let Some(left) = (self.text.len() - 1).checked_sub(self.settings.repeat_window) {
            self.count(self.text[left], |counts| counts.in_window += 1);
        }
        let token = self.text.pop().expect("a token was pushed");
        self.count(token, |counts| *counts = Counts { in_window: counts.in_window - 1, in_reply: counts.in_reply - 1 });
        self.apply_rules();
    }

    fn count(&mut self, id: u32, change: impl FnOnce(&mut Counts)) {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let bias = self.settings.logit_bias.get(&id).copied();
        let is_plain = repeat_penalty == 1.0 && presence_penalty == 0.0 && frequency_penalty == 0.0 && bias.is_none();
        if is_plain || is_stand_in(id) {
            return;
        }
        let at = self.penalties.binary_search_by_key(&id, |penalty| penalty.id).unwrap_or_else(|at| {
            self.penalties.insert(at, Penalty { id, factor: 1.0, offset: 0.0 });
            self.counts.insert(at, Counts::default());
            at
        });
        change(&mut self.counts[at]);
        let Counts { in_window, in_reply } = self.counts[at];
        self.penalties[at].factor = if in_window > 0 { repeat_penalty } else { 1.0 };
        let penalty = if in_reply > 0 { presence_penalty + frequency_penalty * in_reply as f32 } else { 0.0 };
        self.penalties[at].offset = penalty - bias.unwrap_or(0.0);
        if in_window == 0 && in_reply == 0 && bias.is_none() {
            self.penalties.remove(at);
            self.counts.remove(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn penalised(repeat_window: usize) -> [f32; 6] {
        let (repeat_penalty, presence_penalty, frequency_penalty) = (2.0, 0.5, 0.25);
        let settings =
            Sampling { repeat_penalty, repeat_window, presence_penalty, frequency_penalty, ..Sampling::default() };
        // Tokens 0 to 2 are in the prompt, 3 is twice in the reply, and 5 is nowhere.
        let mut drawer = Drawer::new(settings, 0, vec![0, 2, 1]).unwrap();
        [3, 4, 3].into_iter().for_each(|token| drawer.push(token));
        // Drafts that were taken back leave no trace.
        [5, 0, 3].into_iter().for_each(|token| drawer.push(token));
        (0..3).for_each(|_| drawer.pop());
        let (mut logits, penalties) = ([4.0, 4.0, -4.0, 4.0, 4.0, 4.0], drawer.draw().penalties);
        assert!(penalties.is_sorted_by(|a, b| a.id < b.id));
        penalties.iter().for_each(|penalty| logits[penalty.id as usize] = penalty.apply(logits[penalty.id as usize]));
        logits
    }

    #[test]
    fn penalties_follow_their_definitions_as_the_window_moves() {
        assert_eq!(penalised(usize::MAX), [2.0, 2.0, -8.0, 1.0, 1.25, 4.0]);
        assert_eq!(penalised(5), [4.0, 2.0, -8.0, 1.0, 1.25, 4.0]);
        assert_eq!(penalised(1), [4.0, 4.0, -4.0, 1.0, 3.25, 4.0]);
        assert_eq!(penalised(0), [4.0, 4.0, -4.0, 3.0, 3.25, 4.0]);
    }
}
