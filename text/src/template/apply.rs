//! Applies a chat template: from a conversation to the text and the tokens of its prompt.

use serde_json::{Map, Value, json};
use tensorweld_images::Image;

use super::escape::{Escaper, Marks};
use super::fixups::{close_reasoning, reopen_turns};
use super::history::{History, Reshaping};
use super::images::ImagePlaceholders;
use super::{ChatTemplate, python};
use crate::tags::CallFormat;
use crate::{Chat, ChatPrompt, Effort, Error, Result, Tokenizer};

/// Templates may drop reasoning, names and ids, so a conversation may have this many context lengths of them.
const MAX_OPTIONAL_CONTEXTS: usize = 16;
/// However short the context is, a conversation may have this many tokens of reasoning, names and ids.
const MIN_OPTIONAL_TOKENS: usize = 1 << 20;
/// The size of a token, for estimating a text's length without tokenizing it.
const TYPICAL_TOKEN_BYTES: usize = 4;

/// The variables that a template was given, and the text that it rendered, which still has the escaper's marks.
struct Rendering {
    variables: Map<String, Value>,
    text: String,
}

impl ChatTemplate {
    /// The prompt that asks for the next reply in `chat`.
    ///
    /// A special token comes only from the template's own text, so that nobody can forge a turn, unless
    /// [`Chat::parses_special_tokens`] is set. A conversation that contains no special token's text gives exactly the
    /// tokens of the rendered string.
    pub fn prompt(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<ChatPrompt> {
        self.prompt_within(chat, tokenizer, usize::MAX)
    }

    /// Like [`prompt`](Self::prompt), but a conversation that is far beyond `limit` tokens is refused without being
    /// tokenized to its end.
    pub fn prompt_within(&self, chat: &Chat, tokenizer: &Tokenizer, limit: usize) -> Result<ChatPrompt> {
        if let Some(template) = self.for_tools.as_ref().filter(|_| !chat.tools.is_empty()) {
            return template.prompt_within(chat, tokenizer, limit);
        }
        let capabilities = self.capabilities();
        let reasoning_tags = capabilities.reasoning_tags;
        if let Some(failure) = capabilities.tools.failure.as_ref().filter(|_| !chat.tools.is_empty()) {
            return Err(Error::Invalid(format!("tools cannot be used, because a trial call failed in the {failure}")));
        }
        chat.check()?;
        let marks = self.check_size_and_choose_marks(chat, tokenizer, limit)?;
        let placeholders = ImagePlaceholders::new(chat, tokenizer, marks.frame)?;
        let Rendering { variables, text } = self.render_escaped(chat, tokenizer, marks, &placeholders, limit)?;

        let add_generation_prompt = variables["add_generation_prompt"] == true;
        let is_thinking_off = chat.effort == Some(Effort::None) && variables["enable_thinking"] == false;
        let (mut text, images) = self.post_process(&text, &placeholders, add_generation_prompt)?;
        if chat.continues {
            let end = text.find(marks.cut);
            text.truncate(end.ok_or_else(|| Error::Template("it leaves out the message to continue".into()))?);
        } else if add_generation_prompt && is_thinking_off && capabilities.always_reasons {
            close_reasoning(&mut text, reasoning_tags);
        }
        let encode = |text: &str| tokenizer.encode_escaped(text, Some(marks.breaker));
        let tokens = encode(&text)?;
        let boundaries = self.find_boundaries(variables, &placeholders, &text, &tokens, encode)?;

        let ends_with = |tag| !chat.continues && text.trim_end().ends_with(tag);
        let opens_reasoning = ends_with(reasoning_tags.open);
        Ok(ChatPrompt {
            tokens,
            images,
            opens_reasoning,
            boundaries,
            may_reason: opens_reasoning || (capabilities.has_reasoning && !ends_with(reasoning_tags.close)),
            reasoning_tags,
            call_format: capabilities.call_format.unwrap_or(CallFormat::HERMES),
            has_unknown_call_format: capabilities.call_format.is_none()
                && (capabilities.tools.shows_tools || reasoning_tags.is_harmony()),
            text: text.replace(marks.breaker, ""),
        })
    }

    /// Puts the image tokens into a rendered text and corrects Gemma's turns. It also returns the images, in order.
    fn post_process(
        &self,
        rendered: &str,
        placeholders: &ImagePlaceholders,
        add_generation_prompt: bool,
    ) -> Result<(String, Vec<Image>)> {
        let (mut text, images) = placeholders.resolve(rendered)?;
        if self.source.contains(CallFormat::GEMMA.first_tag()) {
            text = reopen_turns(&text, add_generation_prompt);
        }
        Ok((text, images))
    }

    /// The [boundaries](ChatPrompt::boundaries) of the prompt that has this `text` and these `tokens`.
    ///
    /// They are found by rendering two variants of its `variables`. If the template refuses one, that loses only a
    /// chance to reuse a prefix.
    fn find_boundaries(
        &self,
        mut variables: Map<String, Value>,
        placeholders: &ImagePlaceholders,
        text: &str,
        tokens: &[u32],
        encode: impl Fn(&str) -> Result<Vec<u32>>,
    ) -> Result<[usize; 2]> {
        let render = |variables: &_| {
            let processed = self.render(variables).and_then(|text| self.post_process(&text, placeholders, false));
            processed.map(|(text, _)| text).unwrap_or_default()
        };

        variables["add_generation_prompt"] = false.into();
        let messages_text = render(&variables);
        let common_prefix = text.char_indices().zip(messages_text.chars()).take_while(|((_, a), b)| a == b);
        let generation_prompt =
            common_prefix.last().map_or("", |((offset, last), _)| &text[offset + last.len_utf8()..]);
        let messages_end = tokens.len().saturating_sub(encode(generation_prompt)?.len());

        let system_message = Some(&variables["messages"][0]).filter(|first| first["role"] == "system").cloned();
        variables["messages"] = system_message.into_iter().chain([json!({"role": "user", "content": ""})]).collect();
        let opening_tokens = encode(&render(&variables))?;
        let system_end = opening_tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        Ok([system_end.min(messages_end), messages_end])
    }

    /// Refuses a conversation that is far beyond `limit` before it is parsed and copied, which takes up to a hundred
    /// times its size. Otherwise it chooses marks that do not occur in the conversation.
    fn check_size_and_choose_marks(&self, chat: &Chat, tokenizer: &Tokenizer, limit: usize) -> Result<Marks> {
        let tools = chat.tools.iter().map(|tool| tool.to_json().to_string());
        let json_texts = Vec::from_iter(tools.chain(chat.variables.values().map(Value::to_string)));
        let calls = chat.messages.iter().flat_map(|message| &message.calls);
        let contents = chat.messages.iter().map(|message| &message.content);
        let shown = contents.chain(calls.clone().map(|call| &call.arguments)).chain(&json_texts).map(String::as_str);
        tokenizer.check_length(shown.clone(), limit)?;

        let optional =
            chat.messages.iter().flat_map(|message| [&message.name, &message.reasoning, &message.call_id]).flatten();
        let optional = optional.chain(calls.flat_map(|call| [&call.id, &call.name])).map(String::as_str);
        let tokens = optional.clone().map(str::len).sum::<usize>() / TYPICAL_TOKEN_BYTES;
        if tokens > limit.saturating_mul(MAX_OPTIONAL_CONTEXTS).max(MIN_OPTIONAL_TOKENS) {
            return Err(Error::TooLong { tokens });
        }
        Marks::absent_from(shown.chain(optional).chain([self.source.as_str()]))
    }

    /// Renders the conversation so that every reserved text in the result comes from the template. If the template
    /// refuses the conversation as it was sent, it is tried again in the strict form.
    fn render_escaped(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        marks: Marks,
        placeholders: &ImagePlaceholders,
        limit: usize,
    ) -> Result<Rendering> {
        let variables = |escaper: &Escaper, reshaping| {
            let History { mut messages, tools } =
                History::new(chat, self.capabilities(), escaper, placeholders, reshaping);
            if let Some(Value::String(content)) = messages.last_mut().map(|last| &mut last["content"]) {
                content.extend(chat.continues.then_some(marks.cut));
            }
            let mut variables = self.other_variables(chat, tokenizer, escaper);
            variables.insert("messages".into(), messages.into());
            variables.insert("tools".into(), tools);
            variables.insert(python::UNESCAPED.into(), String::from_iter(marks.all()).into());
            variables
        };
        let render = |variables: &_| match self.render(variables) {
            Err(Error::Template(cause)) => Err(Error::Template(cause.replace(marks.all(), ""))),
            outcome => outcome,
        };

        let reserved = tokenizer.reserved(&self.source);
        let escaper = Escaper::new(&reserved, marks.breaker);
        let as_sent = variables(&escaper, Reshaping::AsSent);
        let (reshaping, first) = match render(&as_sent) {
            Ok(text) => (Reshaping::AsSent, Rendering { variables: as_sent, text }),
            Err(refusal) => {
                let strict = variables(&escaper, Reshaping::Strict);
                let text = (strict != as_sent).then(|| render(&strict).ok()).flatten().ok_or(refusal)?;
                (Reshaping::Strict, Rendering { variables: strict, text })
            }
        };
        tokenizer.check_length([first.text.as_str()], limit)?;

        let counts = reserved.count(&first.text);
        let guarded = variables(&escaper.guarding(&Vec::from_iter(counts.keys().copied()), &self.source), reshaping);
        if guarded == first.variables {
            return Ok(first);
        }
        let text = render(&guarded)?;
        let guarded_counts = reserved.count(&text);
        let is_forged = counts
            .iter()
            .any(|(token, count)| guarded_counts.get(token).is_none_or(|guarded_count| guarded_count < count));
        Ok(if is_forged { Rendering { variables: guarded, text } } else { first })
    }

    /// Every template variable except the messages and the tools.
    fn other_variables(&self, chat: &Chat, tokenizer: &Tokenizer, escaper: &Escaper) -> Map<String, Value> {
        let mut variables = tokenizer.named_tokens().clone();
        variables.insert("documents".into(), Value::Null);
        if let Some(effort) = chat.effort {
            variables.insert("enable_thinking".into(), (effort != Effort::None).into());
            // Left without a level, a template that always reasons would ask for its highest.
            if effort != Effort::None || self.capabilities().always_reasons {
                variables.insert(
                    "reasoning_effort".into(),
                    self.capabilities().nearest(effort.max(Effort::Minimal)).to_string().into(),
                );
            }
        }
        for (name, value) in &chat.variables {
            variables
                .insert(name.clone(), if chat.parses_special_tokens { value.clone() } else { escaper.json(value) });
        }
        if let Some(flag) =
            variables.get("enable_thinking").filter(|_| self.capabilities().has_thinking_switch).cloned()
        {
            variables.entry("thinking").or_insert(flag);
        }
        let add_generation_prompt =
            !chat.continues && variables.get("add_generation_prompt").is_none_or(|flag| flag != false);
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        variables
    }
}
