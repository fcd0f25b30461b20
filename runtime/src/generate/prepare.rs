//! Checks, renders and tokenises a request on its caller's thread, so that the model's own is never held up.

use tensorweld_text::{ChatPrompt, Error as TextError, ReplyParser, ReplyRules};

use super::assembler::Assembler;
use super::worker::Caller;
use super::{GenerateOptions, Generation, Prompt, Reply};
use crate::kv_cache::CacheScope;
use crate::sampling::SamplerState;
use crate::scheduler::Request;
use crate::vision::PromptImages;
use crate::{Canceller, Error, Group, Image, Model, Result, Sampling};

/// Plain text has no messages, so its recurrent state is cached this many tokens before its end. What follows it may
/// change how its last words are tokenised.
const RAW_SNAPSHOT_MARGIN: usize = 8;
/// A thinking budget leaves the answer a quarter of the reply, up to this many tokens.
const MAX_ANSWER_RESERVE: usize = 4096;

/// What the replies to one prompt share.
#[derive(Clone)]
struct Prepared {
    tokens: Vec<u32>,
    images: PromptImages,
    sampling: Sampling,
    parser: ReplyParser,
    boundaries: [usize; 2],
    max_tokens: usize,
}

/// A prompt as tokens, with a run of the image token for each image.
struct Tokenised {
    tokens: Vec<u32>,
    images: PromptImages,
    /// What the chat template made of a conversation, less its tokens.
    rendered: Option<ChatPrompt>,
}

impl Model {
    /// Starts a reply, which is the one that this request would get alone. It returns once the request is in the queue.
    ///
    /// A prompt that leaves no room for a reply is [`Error::ContextOverflow`]; it is never cut. If too many requests
    /// are waiting, it is [`Error::QueueFull`].
    pub fn generate<'p>(&self, prompt: impl Into<Prompt<'p>>, options: &GenerateOptions) -> Result<Generation> {
        let mut generations = self.generate_batch(&[prompt.into()], 1, options)?;
        Ok(generations.pop().expect("one was asked for"))
    }

    /// Starts `choices` replies to each prompt, in that order, or none if any cannot start. Those to one prompt have
    /// consecutive seeds. Each is the reply that [`generate`](Self::generate) would give with its seed, but a prompt is
    /// rendered and a schema compiled only once.
    pub fn generate_batch(
        &self,
        prompts: &[Prompt],
        choices: usize,
        options: &GenerateOptions,
    ) -> Result<Vec<Generation>> {
        self.check_generates("generate")?;
        let group = options.group.clone().unwrap_or_default();
        // A random seed is kept small enough to type, and for every JSON reader to hold.
        let first_seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let mut plain_parser = None;
        let mut generations = Vec::new();
        for &prompt in prompts {
            let prepared = self.prepare(prompt, options, &group, &mut plain_parser)?;
            for choice in 0..choices {
                generations.push(self.submit(&prepared, first_seed.wrapping_add(choice as u64), options, &group)?);
            }
        }
        Ok(generations)
    }

    /// Tokenises and checks a prompt, and compiles its grammar.
    ///
    /// `plain_parser` keeps the parser of a prompt that is no conversation, which serves any other such prompt too.
    fn prepare(
        &self,
        prompt: Prompt,
        options: &GenerateOptions,
        group: &Group,
        plain_parser: &mut Option<ReplyParser>,
    ) -> Result<Prepared> {
        let still_wanted = || if group.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) };
        still_wanted()?;
        let tokenizer = self.file.tokenizer()?;
        let context = self.context();
        let Tokenised { tokens, images, rendered } =
            self.tokenise(prompt, &options.images).map_err(|error| match error {
                Error::Text(TextError::TooLong { tokens, .. }) => Error::ContextOverflow { needed: tokens, context },
                other => other,
            })?;
        if tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        } else if tokens.len() >= context {
            // A prompt that fills the context exactly still needs one place for the reply.
            return Err(Error::ContextOverflow { needed: tokens.len().max(context + 1), context });
        }
        if options.score_prompt {
            images.check_logits_fit(self.max_logit_rows)?;
        }
        let sampling = options.sampling.clone().map_or_else(|| self.file.sampling(), Ok)?;
        Error::check_known(
            tokens.iter().chain(sampling.logit_bias.keys()).chain(&options.stop_tokens),
            self.vocabulary(),
        )?;

        still_wanted()?;
        let config = self.file.generation_config()?;
        let max_tokens = options.max_tokens.or(config.max_new_tokens).unwrap_or(usize::MAX);
        let room = max_tokens.min(context - tokens.len());
        let thinking_budget = options.thinking_budget.map(|budget| budget.min(room - MAX_ANSWER_RESERVE.min(room / 4)));
        let rules = ReplyRules {
            stop_strings: &[&options.stop_strings, config.stop_strings()].concat(),
            json: options.json.as_ref(),
            grammar: options.grammar.as_ref(),
            thinking_budget,
        };
        let (parser, boundaries) = match (prompt, rendered) {
            (Prompt::Chat(chat), Some(rendered)) => {
                (ReplyParser::chat(tokenizer, chat, &rendered, rules)?, rendered.boundaries)
            }
            _ => {
                let parser = plain_parser.take().map_or_else(|| ReplyParser::plain(tokenizer, rules), Ok)?;
                (plain_parser.insert(parser).clone(), [0, tokens.len().saturating_sub(RAW_SNAPSHOT_MARGIN)])
            }
        };

        for (nth, image) in (1..).zip(&images.all) {
            still_wanted()?;
            image.image.digest().map_err(|why| Error::InvalidOption(format!("image {nth} of the prompt: {why}")))?;
        }
        still_wanted()?;
        let parser = parser.with_stop_tokens(&options.stop_tokens);
        Ok(Prepared { tokens, images, sampling, parser, boundaries, max_tokens })
    }

    /// Queues one reply to a prepared prompt.
    fn submit(&self, prepared: &Prepared, seed: u64, options: &GenerateOptions, group: &Group) -> Result<Generation> {
        let Prepared { tokens, images, sampling, parser, boundaries, max_tokens } = prepared.clone();
        let sampler = SamplerState::new(sampling, seed, images.with_placeholders(&tokens)?)?;
        let end_tokens = self.file.tokenizer()?.end_tokens();
        let adapter = self.adapters.choose(options.adapter.as_deref())?;
        let scope = if options.no_cache { CacheScope::Uncached } else { CacheScope::of_salt(&options.cache_salt) };
        // Unless the scheduler needs a parser's verdicts, parsing is left to whoever takes the events.
        let mut own_parser = Some(Box::new(parser));
        let request = Request {
            sampler: sampler.with_config(self.file.generation_config()?, end_tokens, self.vocabulary()),
            images,
            parser: own_parser.take_if(|parser| parser.steers()),
            boundaries,
            group: group.clone(),
            scope: adapter.digest.map_or(scope, |digest| scope.of_adapter(digest)),
            adapter: adapter.index,
            max_tokens,
            end_tokens: if options.ignore_eos { Vec::new() } else { end_tokens.to_vec() },
            wants_drafts: !options.no_drafts,
            top_logprobs: options.scores,
            scores_prompt: options.score_prompt,
        };
        let canceller = Canceller::default();
        let (sender, updates) = futures_channel::mpsc::unbounded();
        let reply = Reply { seed, prompt_tokens: tokens.len(), ..Reply::default() };
        self.worker.submit(request, Caller { updates: sender, canceller: canceller.clone(), group: group.clone() })?;
        let assembler = Assembler::new(reply, own_parser);
        Ok(Generation {
            updates: Some(updates),
            assembler,
            canceller,
            prompt: tokens,
            seed,
            _worker: self.worker.clone(),
        })
    }

    /// How many tokens a prompt has, whether or not it fits. Far beyond the context, that is an estimate.
    pub fn count_tokens<'p>(&self, prompt: impl Into<Prompt<'p>>) -> Result<usize> {
        match self.tokenise(prompt.into(), &[]) {
            Err(Error::Text(TextError::TooLong { tokens, .. }) | Error::ContextOverflow { needed: tokens, .. }) => {
                Ok(tokens)
            }
            outcome => outcome.map(|prompt| prompt.tokens.len()),
        }
    }

    fn tokenise(&self, prompt: Prompt, images: &[Image]) -> Result<Tokenised> {
        let tokenizer = self.file.tokenizer()?;
        let limit = self.context();
        let mut tokens = match prompt {
            Prompt::Raw(text) => {
                tokenizer.check_length([text], limit).and_then(|()| tokenizer.encode_with_bos(text))?
            }
            Prompt::Tokens(tokens) => tokens.to_vec(),
            Prompt::Infill(before, after) => {
                tokenizer.check_length([before, after], limit).and_then(|()| tokenizer.encode_infill(before, after))?
            }
            Prompt::Chat(_) if !images.is_empty() => {
                return Err(Error::InvalidOption("a conversation's images belong in its messages".into()));
            }
            Prompt::Chat(chat)
                if !self.sees_images() && chat.messages.iter().any(|message| !message.images.is_empty()) =>
            {
                return Err(Error::no_vision_tower());
            }
            Prompt::Chat(chat) => {
                let mut rendered = self.file.chat_template()?.prompt_within(chat, tokenizer, limit)?;
                let images = self.expand_images(&rendered.images, &mut rendered.tokens, &mut rendered.boundaries)?;
                return Ok(Tokenised {
                    tokens: std::mem::take(&mut rendered.tokens),
                    images,
                    rendered: Some(rendered),
                });
            }
        };
        let images = self.expand_images(images, &mut tokens, &mut [])?;
        Ok(Tokenised { tokens, images, rendered: None })
    }
}
