//! Stand-ins for a model: one that replays a given text, and one that samples its tokens at random.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Map, Value, json};
use tensorweld_text::{Chat, Part, ReplyParser, ReplyRules, Result, Tokenizer};

use crate::formats::{FORMATS, Format, Style};
use crate::support::from_folder;

/// A reply as a client receives it.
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
        let parsed = |json: &str| serde_json::from_str::<Value>(json).unwrap_or_else(|cause| panic!("{cause}: {json}"));
        self.calls.iter().map(|(name, arguments)| json!([name, parsed(arguments)])).collect()
    }
}

/// A tokenizer whose vocabulary is every byte, then some longer tokens, and then an end token.
pub struct Model {
    pub tokenizer: Tokenizer,
    /// The bytes of each token but the end token, by id.
    chunks: Vec<Vec<u8>>,
}

/// The model of most tests. Its longer tokens end strings and calls in every format, so that random sampling comes to
/// an end.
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
    pub fn new(chunks: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let longer = BTreeSet::from_iter(chunks.into_iter().filter(|chunk| chunk.len() > 1));
        let chunks = Vec::from_iter((0..=255).map(|byte| vec![byte]).chain(longer));
        // GPT-2's alphabet: printable Latin-1 stands for itself, and the other bytes follow from U+0100.
        let mut unprintable = '\u{100}'..;
        let symbols = Vec::from_iter((0..=255).map(|byte| match byte {
            0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
            _ => unprintable.next().unwrap(),
        }));
        let spelled = |chunk: &Vec<u8>| String::from_iter(chunk.iter().map(|&byte| symbols[usize::from(byte)]));
        let vocabulary = Map::from_iter(chunks.iter().map(spelled).zip((0..).map(Value::from)));
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let end = json!({"id": chunks.len(), "content": "<END>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
        let file = json!({"added_tokens": [end], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model});
        let files = [("tokenizer.json", file), ("tokenizer_config.json", json!({"eos_token": "<END>"}))];
        Self { tokenizer: from_folder(&files, Tokenizer::open).unwrap(), chunks }
    }

    pub fn end(&self) -> u32 {
        self.chunks.len() as u32
    }

    pub fn token(&self, chunk: &[u8]) -> u32 {
        match chunk {
            [byte] => u32::from(*byte),
            _ => 256 + self.chunks[256..].binary_search(&chunk.to_vec()).unwrap() as u32,
        }
    }

    pub fn parser(&self, format: Format, chat: &Chat, rules: ReplyRules) -> Result<ReplyParser> {
        ReplyParser::chat(&self.tokenizer, chat, &format.template().prompt(chat, &self.tokenizer)?, rules)
    }

    /// Feeds the chunks as tokens, and then the end token. The result is `None` if the parser rejects any of them.
    pub fn replay<'p>(&self, mut parser: ReplyParser, chunks: impl IntoIterator<Item = &'p [u8]>) -> Option<Reply> {
        let mut parts = Vec::new();
        for token in chunks.into_iter().map(|chunk| self.token(chunk)).chain([self.end()]) {
            parser.allows(token).unwrap().then(|| parts.extend(parser.push(token).unwrap()))?;
        }
        Some(Reply::of(parts.into_iter().chain(parser.finish())))
    }

    /// Samples tokens at random until the reply ends, or gives `None` after `limit` of them.
    ///
    /// With `uses_token_mask`, a rejected token is followed by the token mask, as in the engine. Otherwise the next
    /// best token is tried, which can reach everything that the parser accepts.
    pub fn sample_randomly(
        &self,
        mut parser: ReplyParser,
        uses_token_mask: bool,
        limit: usize,
        random: &mut Rng,
    ) -> Option<Reply> {
        let mut parts = Vec::new();
        let is_closing = |chunk: &Vec<u8>| chunk.len() > 3 || b"\"'}]),>:=".contains(&chunk[0]);
        for length in 0..limit {
            let closing_bias = (length as f32 / 400.0).min(0.5);
            let bias = |chunk: &Vec<u8>| {
                if is_closing(chunk) {
                    closing_bias
                } else if chunk.is_ascii() {
                    0.0
                } else {
                    -0.1
                }
            };
            let mut logits = Vec::from_iter(self.chunks.iter().map(bias).chain([0.6]).map(|bias| bias + random.f32()));
            let ranked = |logits: &[f32]| {
                let mut tokens = Vec::from_iter(0..=self.end());
                tokens.sort_by(|&first, &second| logits[second as usize].total_cmp(&logits[first as usize]));
                tokens
            };
            let tokens = ranked(&logits);
            let token = match parser.forced_token().unwrap() {
                Some(forced) => Some(forced),
                None if uses_token_mask && !parser.allows(tokens[0]).unwrap() => {
                    parser.mask_logits(&mut logits).ok().map(|()| ranked(&logits)[0])
                }
                None => tokens.into_iter().find(|&token| parser.allows(token).unwrap()),
            };
            let token = token.unwrap_or_else(|| panic!("a dead end after {:?}", parser.text));
            parts.extend(parser.push(token).unwrap());
            if token == self.end() {
                return Some(Reply::of(parts.into_iter().chain(parser.finish())));
            }
        }
        None
    }
}

/// Replays a reply one byte at a time.
pub fn read(format: Format, chat: &Chat, rules: ReplyRules, reply: &str) -> Option<Reply> {
    MODEL.replay(MODEL.parser(format, chat, rules).unwrap(), reply.as_bytes().chunks(1))
}

/// Whether a plain completion under `rules` may be this text.
pub fn admits(rules: ReplyRules, text: &str) -> bool {
    let reply = MODEL.replay(ReplyParser::plain(&MODEL.tokenizer, rules).unwrap(), text.as_bytes().chunks(1));
    reply.inspect(|reply| assert_eq!(reply.answer, text)).is_some()
}
