//! The sampler state of one request: its tokens, and the penalties that follow from them.

use std::sync::Arc;

use tensorweld_codegen::sampling::{Noise, Penalty, SamplingParams};

use super::{GenerationConfig, Sampling};
use crate::Result;
use crate::vision::is_placeholder;

/// Gives the sampling parameters for each next token of one reply. A new token changes at most two penalties, so its
/// cost does not grow with the sequence.
pub(crate) struct SamplerState {
    settings: Sampling,
    seed: u64,
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The penalties, in ascending order of id. If the settings penalise nothing, it holds only the biases.
    penalties: Vec<Penalty>,
    /// The counts of each penalty's token.
    counts: Vec<Counts>,
    /// The biases of the model's generation config, if it has any.
    config_biases: Option<ConfigBiases>,
}

/// A model's generation config, and what it makes of the tokens so far.
struct ConfigBiases {
    config: Arc<GenerationConfig>,
    /// The tokens that end a reply.
    end_tokens: Vec<u32>,
    vocabulary: usize,
    /// The request's own penalties, with the config's biases on top.
    penalties: Vec<Penalty>,
}

/// How often a token occurs.
#[derive(Clone, Copy, Default)]
struct Counts {
    in_window: u32,
    in_reply: u32,
}

impl SamplerState {
    /// The state after a prompt. It is an error if the settings are out of range.
    pub fn new(settings: Sampling, seed: u64, prompt: Vec<u32>) -> Result<Self> {
        settings.validate()?;
        let mut window = prompt[prompt.len().saturating_sub(settings.repeat_window)..].to_vec();
        window.sort_unstable();
        let biased: Vec<u32> = settings.logit_bias.keys().copied().collect();
        let mut sampler = Self {
            settings,
            seed,
            prompt_len: prompt.len(),
            tokens: prompt,
            penalties: Vec::new(),
            counts: Vec::new(),
            config_biases: None,
        };
        for id in biased {
            sampler.update_counts(id, |_| {});
        }
        for id in window {
            sampler.update_counts(id, |counts| counts.in_window += 1);
        }
        Ok(sampler)
    }

    /// Applies a model's generation config too. `end_tokens` are the tokens that end a reply.
    pub fn with_config(mut self, config: &Arc<GenerationConfig>, end_tokens: &[u32], vocabulary: usize) -> Self {
        let config_biases = || ConfigBiases {
            config: config.clone(),
            end_tokens: end_tokens.to_vec(),
            vocabulary,
            penalties: Vec::new(),
        };
        self.config_biases = config.have_biases().then(config_biases);
        self.update_config_biases();
        self
    }

    fn update_config_biases(&mut self) {
        let reply_len = self.reply_len();
        let Some(ConfigBiases { config, end_tokens, vocabulary, penalties }) = &mut self.config_biases else { return };
        penalties.clone_from(&self.penalties);
        for (id, bias) in config.biases(&self.tokens, reply_len, end_tokens) {
            match self.penalties.binary_search_by_key(&id, |penalty| penalty.id) {
                Ok(index) => penalties[index].offset -= bias,
                Err(_) if (id as usize) < *vocabulary => penalties.push(Penalty { id, factor: 1.0, offset: -bias }),
                Err(_) => {}
            }
        }
        penalties.sort_by_key(|penalty| penalty.id);
    }

    /// The prompt and the reply so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn reply_len(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// The parameters for sampling the next token.
    pub fn params(&self) -> SamplingParams<'_> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;

        let penalties = self.config_biases.as_ref().map_or(&self.penalties, |config_biases| &config_biases.penalties);
        SamplingParams { penalties, temperature, top_k, top_p, min_p, noise: self.noise(0), scoring: None }
    }

    /// The noise for the token that comes `ahead` places after the next.
    pub fn noise(&self, ahead: usize) -> Noise {
        Noise::new(self.seed, self.tokens.len() + ahead)
    }

    /// Adds a token to the reply.
    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.update_counts(token, |counts| {
            *counts = Counts { in_window: counts.in_window + 1, in_reply: counts.in_reply + 1 }
        });
        if let Some(leaving) = (self.tokens.len() - 1).checked_sub(self.settings.repeat_window) {
            self.update_counts(self.tokens[leaving], |counts| counts.in_window -= 1);
        }
        self.update_config_biases();
    }

    /// Undoes the last [`push`](Self::push).
    pub fn pop(&mut self) {
        if let Some(leaving) = (self.tokens.len() - 1).checked_sub(self.settings.repeat_window) {
            self.update_counts(self.tokens[leaving], |counts| counts.in_window += 1);
        }
        let token = self.tokens.pop().expect("a token was pushed");
        self.update_counts(token, |counts| {
            *counts = Counts { in_window: counts.in_window - 1, in_reply: counts.in_reply - 1 }
        });
        self.update_config_biases();
    }

    /// Changes a token's counts, and its penalty with them. A token that no setting affects is not tracked.
    fn update_counts(&mut self, id: u32, change: impl FnOnce(&mut Counts)) {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let bias = self.settings.logit_bias.get(&id).copied();
        let is_plain = repeat_penalty == 1.0 && presence_penalty == 0.0 && frequency_penalty == 0.0 && bias.is_none();
        if is_plain || is_placeholder(id) {
            return;
        }
        let index = self.penalties.binary_search_by_key(&id, |penalty| penalty.id).unwrap_or_else(|index| {
            self.penalties.insert(index, Penalty { id, factor: 1.0, offset: 0.0 });
            self.counts.insert(index, Counts::default());
            index
        });
        change(&mut self.counts[index]);
        let Counts { in_window, in_reply } = self.counts[index];
        self.penalties[index].factor = if in_window > 0 { repeat_penalty } else { 1.0 };
        let penalty = if in_reply > 0 { presence_penalty + frequency_penalty * in_reply as f32 } else { 0.0 };
        self.penalties[index].offset = penalty - bias.unwrap_or(0.0);
        if in_window == 0 && in_reply == 0 && bias.is_none() {
            self.penalties.remove(index);
            self.counts.remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn penalised(repeat_window: usize) -> [f32; 6] {
        let repeat_penalty = 2.0;
        let presence_penalty = 0.5;
        let frequency_penalty = 0.25;
        let settings =
            Sampling { repeat_penalty, repeat_window, presence_penalty, frequency_penalty, ..Sampling::default() };
        // Tokens 0 to 2 are in the prompt, 3 is twice in the reply, and 5 is nowhere.
        let mut sampler = SamplerState::new(settings, 0, vec![0, 2, 1]).unwrap();
        for token in [3, 4, 3] {
            sampler.push(token);
        }
        // Drafts that were taken back leave no trace.
        for token in [5, 0, 3] {
            sampler.push(token);
        }
        for _ in 0..3 {
            sampler.pop();
        }
        let mut logits = [4.0, 4.0, -4.0, 4.0, 4.0, 4.0];
        let penalties = sampler.params().penalties;
        assert!(penalties.is_sorted_by(|a, b| a.id < b.id));
        for penalty in penalties {
            logits[penalty.id as usize] = penalty.apply(logits[penalty.id as usize]);
        }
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
