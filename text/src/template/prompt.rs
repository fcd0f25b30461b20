//! From a conversation to its tokens.

use std::collections::HashSet;

use serde_json::{Map, Value, json};
use tensorweld_images::Image;

use super::ChatTemplate;
use super::history::{History, Shield};
use super::images::Gallery;
use super::mend::{close_reasoning, reopen_turns};
use crate::markup::{CallSyntax, Thought};
use crate::{Chat, Effort, Error, Result, Role, Tokenizer};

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
}

impl ChatTemplate {
    /// The prompt that asks for the next reply in `chat`.
    ///
    /// The text of a special token stays text everywhere but in the opening system messages, so that nobody can forge a
    /// turn. A conversation without such text gives exactly the tokens of the rendered string.
    pub fn prompt(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<ChatPrompt> {
        self.prompt_within(chat, tokenizer, usize::MAX)
    }

    /// As [`prompt`](Self::prompt), but a conversation far beyond `limit` tokens is refused without being read to its end.
    pub fn prompt_within(&self, chat: &Chat, tokenizer: &Tokenizer, limit: usize) -> Result<ChatPrompt> {
        let habits = self.habits();
        if let Some(failure) = habits.tool_failure.as_ref().filter(|_| !chat.tools.is_empty()) {
            return Err(Error::Invalid(format!("tools cannot be used, because a trial call failed in the {failure}")));
        }
        let lengths = chat.messages.iter().map(|message| message.content.as_str());
        tokenizer.check_length(lengths, limit)?;

        let mut variables = self.variables(chat, tokenizer);
        let is_unthinking = chat.effort == Some(Effort::None) && variables["enable_thinking"] == false;
        let plain = History::new(chat, habits, &Shield { tokenizer, mark: None, gallery: None });
        let [mark, cut, frame] = absent_characters(&json!([plain.messages, plain.tools, variables]).to_string())?;
        let gallery = Gallery::new(chat, tokenizer, frame)?;
        let shield = Shield { tokenizer, mark: Some(mark), gallery: Some(&gallery) };
        let History { mut messages, tools } = History::new(chat, habits, &shield);
        if chat.continues {
            let is_text =
                chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
            let Some(Value::String(content)) = messages.last_mut().filter(|_| is_text).map(|last| &mut last["content"])
            else {
                return Err(Error::Invalid(
                    "only a last message from the model, without calls, can be continued".into(),
                ));
            };
            content.push(cut);
        }
        variables.insert("tools".into(), tools);
        let mut render = |messages: &[Value], is_prompted: bool| {
            variables.insert("messages".into(), messages.into());
            variables.insert("add_generation_prompt".into(), is_prompted.into());
            let (text, images) =
                gallery.resolve(&[mark, frame].into_iter().fold(self.render(&variables)?, unescape))?;
            let is_gemma = habits.syntax == Some(CallSyntax::Gemma);
            Ok::<_, Error>((if is_gemma { reopen_turns(&text, is_prompted) } else { text }, images))
        };
        let is_prompted =
            !chat.continues && chat.variables.get("add_generation_prompt").is_none_or(|flag| flag != false);
        let (mut text, images) = render(&messages, is_prompted)?;
        if chat.continues {
            text.truncate(
                text.find(cut).ok_or_else(|| Error::Template("it leaves out the message to continue".into()))?,
            );
        } else if is_prompted && is_unthinking && habits.always_reasons {
            close_reasoning(&mut text, habits.thought);
        }
        tokenizer.check_length([text.as_str()], limit)?;
        let tokens = tokenizer.encode_shielded(&text, Some(mark))?;

        // A template that refuses either of these variants only loses a chance of reuse.
        let (unprompted, _) = render(&messages, false).unwrap_or_default();
        let common = text.char_indices().zip(unprompted.chars()).take_while(|((_, a), b)| a == b).last();
        let header = common.map_or("", |((at, last), _)| &text[at + last.len_utf8()..]);
        let messages_end = tokens.len().saturating_sub(tokenizer.encode_shielded(header, Some(mark))?.len());
        messages.truncate(usize::from(messages.first().is_some_and(|first| first["role"] == "system")));
        messages.push(json!({"role": "user", "content": ""}));
        let opening = tokenizer.encode_shielded(&render(&messages, false).unwrap_or_default().0, Some(mark))?;
        let instructions_end = opening.iter().zip(&tokens).take_while(|(a, b)| a == b).count().min(messages_end);

        let ends_with = |tag| !chat.continues && text.trim_end().ends_with(tag);
        let (thought, opens_reasoning) = (habits.thought, ends_with(habits.thought.open));
        Ok(ChatPrompt {
            tokens,
            images,
            opens_reasoning,
            boundaries: [instructions_end, messages_end],
            may_reason: opens_reasoning || (habits.has_reasoning && !ends_with(thought.close)),
            thought,
            syntax: habits.syntax.unwrap_or(CallSyntax::Hermes),
            text: text.replace(mark, ""),
        })
    }

    fn variables(&self, chat: &Chat, tokenizer: &Tokenizer) -> Map<String, Value> {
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
        variables.extend(chat.variables.clone());
        variables
    }
}

/// `tojson` may have escaped a mark.
fn unescape(text: String, mark: char) -> String {
    let escaped: String = mark.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    text.replace(&escaped, &mark.to_string())
}

/// Private-use characters that `text` does not contain. Normalisers and templates pass those through untouched.
fn absent_characters(text: &str) -> Result<[char; 3]> {
    let private = '\u{F0000}'..='\u{10FFFD}';
    let used: HashSet<char> = text.chars().filter(|character| private.contains(character)).collect();
    let absent: Vec<char> = private.filter(|character| !used.contains(character)).take(3).collect();
    absent.try_into().map_err(|_| Error::Template("the conversation holds every private-use character".into()))
}
