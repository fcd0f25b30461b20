//! From a conversation to its tokens.

use serde_json::{Map, Value, json};
use tensorweld_images::Image;

use super::history::{History, Shape};
use super::images::Gallery;
use super::mend::{close_reasoning, reopen_turns};
use super::shield::{Marks, Shield};
use super::{ChatTemplate, python};
use crate::markup::{CallSyntax, Thought};
use crate::{Chat, Effort, Error, Result, Tokenizer};

/// Templates may drop reasoning, names and ids, so a conversation may have this many contexts' worth of them.
const MAX_OPTIONAL_CONTEXTS: usize = 16;
/// It may always have this many tokens of them.
const MIN_OPTIONAL_TOKENS: usize = 1 << 20;
/// For estimates.
const USUAL_TOKEN_BYTES: usize = 4;

/// A conversation as the model reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatPrompt {
    /// The rendered conversation, up to where the model's reply begins.
    pub text: String,
    /// Its tokens.
    pub tokens: Vec<u32>,
    /// What each [image token](Tokenizer::image_token) among them stands for. A model repeats that token to fit.
    pub images: Vec<Image>,
    /// The template has opened the reasoning, so the reply begins inside it.
    pub opens_reasoning: bool,
    /// Where other prompts are likely to part from this one, in tokens: after the instructions that open it, and after
    /// its last message.
    pub boundaries: [usize; 2],
    pub(crate) may_reason: bool,
    pub(crate) thought: Thought,
    pub(crate) syntax: CallSyntax,
    /// The template asks for calls in a format of its own, for which there is no parser.
    pub(crate) has_unknown_syntax: bool,
}

/// What a template was given, and the text that it made of that, with its marks.
struct Rendering {
    variables: Map<String, Value>,
    text: String,
}

impl ChatTemplate {
    /// The prompt that asks for the next reply in `chat`.
    ///
    /// A special token comes only from the template's own text, so that nobody can forge a turn; but see
    /// [`Chat::parses_special_tokens`]. A conversation that spells none gives exactly the tokens of the rendered string.
    pub fn prompt(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<ChatPrompt> {
        self.prompt_within(chat, tokenizer, usize::MAX)
    }

    /// As [`prompt`](Self::prompt), but a conversation far beyond `limit` tokens is refused without being read to its end.
    pub fn prompt_within(&self, chat: &Chat, tokenizer: &Tokenizer, limit: usize) -> Result<ChatPrompt> {
        if let Some(template) = self.for_tools.as_ref().filter(|_| !chat.tools.is_empty()) {
            return template.prompt_within(chat, tokenizer, limit);
        }
        let habits = self.habits();
        if let Some(failure) = habits.tools.failure.as_ref().filter(|_| !chat.tools.is_empty()) {
            return Err(Error::Invalid(format!("tools cannot be used, because a trial call failed in the {failure}")));
        }
        chat.check()?;
        let marks = self.measure(chat, tokenizer, limit)?;
        let gallery = Gallery::new(chat, tokenizer, marks.frame)?;
        let Rendering { mut variables, text } = self.render_shielded(chat, tokenizer, marks, &gallery, limit)?;
        let resolve = |text: &str, is_prompted: bool| {
            let (text, images) = gallery.resolve(text)?;
            let is_gemma = self.source.contains(CallSyntax::GEMMA.first_tag());
            Ok::<_, Error>((if is_gemma { reopen_turns(&text, is_prompted) } else { text }, images))
        };
        let is_prompted = variables["add_generation_prompt"] == true;
        let is_unthinking = chat.effort == Some(Effort::None) && variables["enable_thinking"] == false;
        let (mut text, images) = resolve(&text, is_prompted)?;
        if chat.continues {
            let end = text.find(marks.cut);
            text.truncate(end.ok_or_else(|| Error::Template("it leaves out the message to continue".into()))?);
        } else if is_prompted && is_unthinking && habits.always_reasons {
            close_reasoning(&mut text, habits.thought);
        }
        let encode = |text: &str| tokenizer.encode_shielded(text, Some(marks.shield));
        let tokens = encode(&text)?;

        // A template that refuses either of these variants only loses a chance of reuse.
        variables["add_generation_prompt"] = false.into();
        let variant =
            |variables: &_| self.render(variables).and_then(|text| resolve(&text, false)).unwrap_or_default().0;
        let unprompted = variant(&variables);
        let common = text.char_indices().zip(unprompted.chars()).take_while(|((_, a), b)| a == b).last();
        let header = common.map_or("", |((at, last), _)| &text[at + last.len_utf8()..]);
        let messages_end = tokens.len().saturating_sub(encode(header)?.len());
        let instructions = Some(&variables["messages"][0]).filter(|first| first["role"] == "system").cloned();
        variables["messages"] = instructions.into_iter().chain([json!({"role": "user", "content": ""})]).collect();
        let opening = encode(&variant(&variables))?;
        let instructions_end = opening.iter().zip(&tokens).take_while(|(a, b)| a == b).count().min(messages_end);

        let ends_with = |tag| !chat.continues && text.trim_end().ends_with(tag);
        let opens_reasoning = ends_with(habits.thought.open);
        Ok(ChatPrompt {
            tokens,
            images,
            opens_reasoning,
            boundaries: [instructions_end, messages_end],
            may_reason: opens_reasoning || (habits.has_reasoning && !ends_with(habits.thought.close)),
            thought: habits.thought,
            syntax: habits.syntax.unwrap_or(CallSyntax::HERMES),
            has_unknown_syntax: habits.tools.shows_tools && habits.syntax.is_none(),
            text: text.replace(marks.shield, ""),
        })
    }

    /// Refuses a conversation that is far beyond `limit` before it is parsed and copied, which takes up to a hundred times
    /// its size. Otherwise it finds marks for it.
    fn measure(&self, chat: &Chat, tokenizer: &Tokenizer, limit: usize) -> Result<Marks> {
        let tools = chat.tools.iter().map(|tool| tool.to_json().to_string());
        let settings = Vec::from_iter(tools.chain(chat.variables.values().map(Value::to_string)));
        let calls = chat.messages.iter().flat_map(|message| &message.calls);
        let contents = chat.messages.iter().map(|message| &message.content);
        let shown = contents.chain(calls.clone().map(|call| &call.arguments)).chain(&settings).map(String::as_str);
        tokenizer.check_length(shown.clone(), limit)?;

        let optional = chat.messages.iter().flat_map(|it| [&it.name, &it.reasoning, &it.call_id]).flatten();
        let optional = optional.chain(calls.flat_map(|call| [&call.id, &call.name])).map(String::as_str);
        let tokens = optional.clone().map(str::len).sum::<usize>() / USUAL_TOKEN_BYTES;
        if tokens > limit.saturating_mul(MAX_OPTIONAL_CONTEXTS).max(MIN_OPTIONAL_TOKENS) {
            return Err(Error::TooLong { tokens });
        }
        Marks::absent_from(shown.chain(optional).chain([self.source.as_str()]))
    }

    /// A rendering in which only the template has spelled reserved texts. If the template refuses the conversation as it
    /// was sent, it gets it in a stricter shape.
    fn render_shielded(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        marks: Marks,
        gallery: &Gallery,
        limit: usize,
    ) -> Result<Rendering> {
        let variables = |shield: &Shield, shape| {
            let History { mut messages, tools } = History::new(chat, self.habits(), shield, gallery, shape);
            if let Some(Value::String(content)) = messages.last_mut().map(|last| &mut last["content"]) {
                content.extend(chat.continues.then_some(marks.cut));
            }
            let mut variables = self.settings(chat, tokenizer, shield);
            variables.insert("messages".into(), messages.into());
            variables.insert("tools".into(), tools);
            variables.insert(python::UNESCAPED.into(), String::from_iter(marks.all()).into());
            variables
        };
        let render = |variables: &_| match self.render(variables) {
            Err(Error::Template(why)) => Err(Error::Template(why.replace(marks.all(), ""))),
            outcome => outcome,
        };

        let reserved = tokenizer.reserved(&self.source);
        let shield = Shield::new(&reserved, marks.shield);
        let as_sent = variables(&shield, Shape::AsSent);
        let (shape, first) = match render(&as_sent) {
            Ok(text) => (Shape::AsSent, Rendering { variables: as_sent, text }),
            Err(refusal) => {
                let strict = variables(&shield, Shape::Strict);
                let text = (strict != as_sent).then(|| render(&strict).ok()).flatten().ok_or(refusal)?;
                (Shape::Strict, Rendering { variables: strict, text })
            }
        };
        tokenizer.check_length([first.text.as_str()], limit)?;

        let counts = reserved.count(&first.text);
        let guarded = variables(&shield.guarding(&Vec::from_iter(counts.keys().copied()), &self.source), shape);
        if guarded == first.variables {
            return Ok(first);
        }
        let text = render(&guarded)?;
        let own_counts = reserved.count(&text);
        let is_forged = counts.iter().any(|(token, count)| own_counts.get(token).is_none_or(|own| own < count));
        Ok(if is_forged { Rendering { variables: guarded, text } } else { first })
    }

    /// Every variable but the messages and the tools.
    fn settings(&self, chat: &Chat, tokenizer: &Tokenizer, shield: &Shield) -> Map<String, Value> {
        let mut variables = tokenizer.named_tokens().clone();
        variables.insert("documents".into(), Value::Null);
        if let Some(effort) = chat.effort {
            variables.insert("enable_thinking".into(), (effort != Effort::None).into());
            // Left without a level, a template that always reasons would ask for its highest.
            if effort != Effort::None || self.habits().always_reasons {
                variables.insert(
                    "reasoning_effort".into(),
                    self.habits().nearest(effort.max(Effort::Minimal)).to_string().into(),
                );
            }
        }
        for (name, value) in &chat.variables {
            variables.insert(name.clone(), if chat.parses_special_tokens { value.clone() } else { shield.json(value) });
        }
        let is_prompted = !chat.continues && variables.get("add_generation_prompt").is_none_or(|flag| flag != false);
        variables.insert("add_generation_prompt".into(), is_prompted.into());
        variables
    }
}
