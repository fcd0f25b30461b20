//! Stand-ins for a model: one that recites a text, and one that draws its tokens at random.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Map, Value, json};
use tensorweld_text::{Chat, Part, ReplyParser, ReplyRules, Result, Tokenizer};

use crate::formats::{FORMATS, Format, Style};
use crate::support::from_folder;

/// What a client gets of a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub answer: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, String)>,
}

impl Reply {
    pub fn of(parts: impl IntoIterator<Item = Part>) -> Self {
        let mut reply = Self::default();
        for part in parts {
            match part {
                Part::Reasoning(text) => reply.reasoning += &text,
                Part::Answer(text) => reply.answer += &text,
                Part::Call(call) => reply.calls.push((call.name, call.arguments)),
                Part::Arguments(json) => reply.calls.last_mut().unwrap().1 += &json,
            }
        }
        reply
    }

    /// A list of each call's name and parsed arguments.
    pub fn parsed_calls(&self) -> Value {
        let parsed = |json: &str| serde_json::from_str::<Value>(json).unwrap_or_else(|why| panic!("{why}: {json}"));
        self.calls.iter().map(|(name, arguments)| json!([name, parsed(arguments)])).collect()
    }
}

/// A vocabulary of every byte, of some longer pieces, and of an end token, in that order.
pub struct Model {
    pub tokenizer: Tokenizer,
    pieces: Vec<Vec<u8>>,
}

/// Its longer pieces end strings and calls in every format, so that a random walk comes to an end.
pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let endings = FORMATS.iter().filter_map(|format| match format.style {
        Style::Tags(tags) => {
            Some([tags.split_once("VALUE")?.1, tags.split_once("KEY")?.0, format.call.split_once("ARGUMENTS")?.1])
        }
        _ => None,
    });
    let endings = endings.flat_map(|[value_end, next, end]| [[value_end, next].concat(), [value_end, end].concat()]);
    let others = [
        "<|\"|>",
        "<|\"|>,",
        "<|\"|>}",
        "<|\"|>]",
        "<|\"|>:",
        "</arg_key>",
        "\" string=\"",
        "\">",
        "\",",
        "é",
        "盆",
        "\\u",
        "00",
    ];
    Model::new(endings.chain(others.map(String::from)).map(String::into_bytes))
});

impl Model {
    pub fn new(pieces: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let longer = BTreeSet::from_iter(pieces.into_iter().filter(|piece| piece.len() > 1));
        let pieces = Vec::from_iter((0..=255).map(|byte| vec![byte]).chain(longer));
        // GPT-2's alphabet: printable Latin-1 stands for itself, and the other bytes follow from U+0100.
        let mut unprintable = '\u{100}'..;
        let symbols = Vec::from_iter((0..=255).map(|byte| match byte {
            0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
            _ => unprintable.next().unwrap(),
        }));
        let spelled = |piece: &Vec<u8>| String::from_iter(piece.iter().map(|&byte| symbols[usize::from(byte)]));
        let vocabulary = Map::from_iter(pieces.iter().map(spelled).zip((0..).map(Value::from)));
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let end = json!({"id": pieces.len(), "content": "<END>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        let file = json!({"added_tokens": [end], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model});
        let files = [("tokenizer.json", file), ("tokenizer_config.json", json!({"eos_token": "<END>"}))];
        Self { tokenizer: from_folder(&files, Tokenizer::open).unwrap(), pieces }
    }

    pub fn end(&self) -> u32 {
        self.pieces.len() as u32
    }

    pub fn token(&self, piece: &[u8]) -> u32 {
        match piece {
            [byte] => u32::from(*byte),
            _ => 256 + self.pieces[256..].binary_search(&piece.to_vec()).unwrap() as u32,
        }
    }

    pub fn reader(&self, format: Format, chat: &Chat, rules: ReplyRules) -> Result<ReplyParser> {
        ReplyParser::chat(&self.tokenizer, chat, &format.template().prompt(chat, &self.tokenizer)?, rules)
    }

    /// Writes the pieces and then the end. `None` if the reader refuses any of them.
    pub fn recite<'p>(&self, mut reader: ReplyParser, pieces: impl IntoIterator<Item = &'p [u8]>) -> Option<Reply> {
        let mut parts = Vec::new();
        for token in pieces.into_iter().map(|piece| self.token(piece)).chain([self.end()]) {
            reader.allows(token).unwrap().then(|| parts.extend(reader.push(token).unwrap()))?;
        }
        Some(Reply::of(parts.into_iter().chain(reader.finish())))
    }

    /// Draws tokens at random until the reply ends, or gives `None` after `limit` of them. With `is_steered`, a refused
    /// token is met as the engine meets it. Otherwise another is tried, which reaches all that the reader accepts.
    pub fn wander(&self, mut reader: ReplyParser, is_steered: bool, limit: usize, random: &mut Rng) -> Option<Reply> {
        let mut parts = Vec::new();
        let is_closing = |piece: &Vec<u8>| piece.len() > 3 || b"\"'}]),>:=".contains(&piece[0]);
        for length in 0..limit {
            let haste = (length as f32 / 400.0).min(0.5);
            let bias = |piece: &Vec<u8>| {
                if is_closing(piece) {
                    haste
                } else if piece.is_ascii() {
                    0.0
                } else {
                    -0.1
                }
            };
            let mut logits = Vec::from_iter(self.pieces.iter().map(bias).chain([0.6]).map(|bias| bias + random.f32()));
            let ranked = |logits: &[f32]| {
                let mut tokens = Vec::from_iter(0..=self.end());
                tokens.sort_by(|&first, &second| logits[second as usize].total_cmp(&logits[first as usize]));
                tokens
            };
            let tokens = ranked(&logits);
            let token = match reader.forced().unwrap() {
                Some(forced) => Some(forced),
                None if is_steered && !reader.allows(tokens[0]).unwrap() => {
                    reader.steer(&mut logits).ok().map(|()| ranked(&logits)[0])
                }
                None => tokens.into_iter().find(|&token| reader.allows(token).unwrap()),
            };
            let token = token.unwrap_or_else(|| panic!("a dead end after {:?}", reader.text));
            parts.extend(reader.push(token).unwrap());
            if token == self.end() {
                return Some(Reply::of(parts.into_iter().chain(reader.finish())));
            }
        }
        None
    }
}

/// Recites a reply one byte at a time.
pub fn read(format: Format, chat: &Chat, rules: ReplyRules, reply: &str) -> Option<Reply> {
    MODEL.recite(MODEL.reader(format, chat, rules).unwrap(), reply.as_bytes().chunks(1))
}

/// Whether a plain completion under `rules` may be this text.
pub fn admits(rules: ReplyRules, text: &str) -> bool {
    let reply = MODEL.recite(ReplyParser::plain(&MODEL.tokenizer, rules).unwrap(), text.as_bytes().chunks(1));
    reply.inspect(|reply| assert_eq!(reply.answer, text)).is_some()
}
