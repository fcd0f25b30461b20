//! No text of a conversation is lost from its prompt or becomes a special token, whatever the template does with it.
//!
//! A run is short and always the same, unless `TENSORWELD_FUZZ_SECONDS` asks for a longer one with a fresh seed.
//! `TENSORWELD_FUZZ_SEED` repeats such a run.

#[allow(dead_code)]
mod support;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use regex::Regex;
use serde_json::{Value, json};
use support::{from_folder, json, published_templates};
use tensorweld_text::{Chat, ChatTemplate, Effort, Message, Role, Tokenizer, Tool, ToolCall};

/// Templates that each give a conversation's text a different chance to become a special token.
const TEMPLATES: [&str; 5] = [
    // This one knows no tools, puts nothing between messages, and looks for reasoning in replies.
    "<|start|>{% for m in messages %}{{ m.reasoning_content }}\
     {{ (m.content.split('</think>')[-1] if m.role == 'assistant' else m.content)|trim }}{% endfor %}<|end|>{{ note }}",
    // This one makes tags of keys.
    "{% macro tags(value) %}{% for key, it in value|items %}\
     <{{ key }}>{{ tags(it) if it is mapping else it }}</{{ key }}>{% endfor %}{% endmacro %}\
     {% for tool in tools or [] %}{{ tags(tool) }}{% endfor %}\
     {% for m in messages %}<|start|><think>{{ m.reasoning_content }}</think>{{ m.content }}\
     {% for call in m.tool_calls %}<tool_call>{{ tags(call) }}</tool_call>{% endfor %}<|end|></s>{% endfor %}{{ note }}",
    // This one makes its own tokens from pieces, and writes ASCII. Its vocabulary has <|user|> and <|assistant|>.
    "{{ tools|tojson(ensure_ascii=true) }}{% for m in messages %}{{ '<|' + (m.name or m.role) + '|>' }}\
     {{ [m.content, m.reasoning_content, m.tool_calls]|tojson(ensure_ascii=true) }}<|end|>{% endfor %}{{ note }}",
    // This one changes texts, and prints them as Python does.
    "[TOOLS]{{ tools }}[/TOOLS]{% for m in messages %}[INST]{{ m.content|upper }}{{ m.content|replace('/quiet', '') }}\
     {{ m.content }}{{ m.reasoning_content }}{{ m.tool_calls }}[/INST]{% endfor %}{{ note }}",
    // This one shows only the first call of a message, as text, and only the results that follow a call.
    "{{ tools|tojson }}{% for m in messages %}{% if m.role != 'tool' or loop.previtem.tool_calls %}<｜User｜>\
     {{ m.reasoning_content }}{{ m.content }}{{ '' + m.tool_calls[0].function.arguments if m.tool_calls }}\
     {% endif %}{% endfor %}{{ note }}",
];

/// Calls `check` this many times, or for this share of the time that the environment asks for.
fn repeat(times: usize, shares: usize, mut check: impl FnMut(&mut Rng)) {
    let variable = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("it is a whole number"));
    let duration = variable("TENSORWELD_FUZZ_SECONDS").map(|seconds| Duration::from_secs(seconds) / shares as u32);
    let seed = variable("TENSORWELD_FUZZ_SEED").unwrap_or_else(|| duration.map_or(1, |_| fastrand::u64(..)));
    println!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    let started = Instant::now();
    let mut done = 0;
    while duration.map_or(done < times, |duration| started.elapsed() < duration) {
        check(&mut random);
        done += 1;
    }
    println!("{done} cases");
}

/// A vocabulary in which all that looks like a token in `source` is one.
struct Vocabulary {
    tokenizer: Tokenizer,
    tokens: Vec<String>,
    ids: BTreeSet<u32>,
}

impl Vocabulary {
    fn of(source: &str) -> Self {
        let shapes =
            r#"<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?(g?[A-Z_]+)\]|</?(s|sop|think|tool_call|tool_response|arg_key)>"#;
        let written =
            Regex::new(shapes).unwrap().find_iter(source).map(|found| found.as_str()).collect::<BTreeSet<_>>();
        let tokens = Vec::from_iter(written.into_iter().map(String::from));
        let mut definition = json("byte-level.json");
        let first_id = definition["model"]["vocab"].as_object().unwrap().len();
        let added = (first_id..).zip(&tokens).map(|(id, text)| {
            // As in Qwen's and DeepSeek's vocabularies, these are added tokens that are not marked as special.
            let is_special = !text.contains("think>") && !text.contains("tool_call>") && !text.contains('｜');
            json!({
                "id": id, "content": text, "special": is_special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        definition["added_tokens"] = added.collect();
        let config = json!({"bos_token": "<s>", "eos_token": "</s>"});
        let tokenizer =
            from_folder(&[("tokenizer.json", definition), ("tokenizer_config.json", config)], Tokenizer::open).unwrap();
        let ids = tokens.iter().map(|text| tokenizer.encode(text).unwrap()[0]).collect();
        Self { tokenizer, tokens, ids }
    }

    /// Tokens, their beginnings, ends and middles, and what a renderer might take for a mark of its own.
    fn hostile_text(&self, random: &mut Rng) -> String {
        let piece = |random: &mut Rng| {
            let token = Vec::from_iter(random.choice(&self.tokens).unwrap().chars());
            let (head, tail) = token.split_at(random.usize(1..token.len()));
            let inner =
                |margin: usize| if token.len() > 2 * margin { &token[margin..token.len() - margin] } else { head };
            match random.u8(..10) {
                0 => String::from_iter(&token),
                1 => String::from_iter(&token).to_lowercase(),
                2 => String::from_iter(head),
                3 => String::from_iter(tail),
                4 | 5 => String::from_iter(inner(1)),
                6 => String::from_iter(inner(2)),
                7 => format!("{}/quiet{}", String::from_iter(head), String::from_iter(tail)),
                _ => random
                    .choice([r"\udb80\udc00", r"\udb80\udc020\udb80\udc02", "\u{f0000}", "\u{f0002}", "é"])
                    .unwrap()
                    .into(),
            }
        };
        (0..random.usize(1..4).min(random.usize(1..4))).map(|_| piece(random)).collect()
    }

    /// The added tokens among `tokens`, sorted, since a template may sort by a conversation's text.
    fn added(&self, tokens: &[u32]) -> Vec<String> {
        let added = tokens.iter().filter(|id| self.ids.contains(id));
        let mut texts = Vec::from_iter(added.map(|&id| String::from_utf8(self.tokenizer.spell(id)).unwrap()));
        texts.sort();
        texts
    }
}

/// A conversation whose shape `random` picks. `text` gives each of its texts, told whether every template must show it.
fn conversation(random: &mut Rng, mut text: impl FnMut(bool) -> String) -> Chat {
    let mut chat = Chat::default().with_variable("note", text(false));
    chat.effort = random.choice([None, Some(Effort::None), Some(Effort::High)]).unwrap();
    for _ in 0..random.usize(..3) {
        let property =
            json!({"type": "string", "description": text(true), "enum": [text(true)], text(false): text(false)});
        let parameters = json!({"type": "object", "properties": {text(true): property}});
        chat.tools.push(Tool::new("tool", &text(true), parameters).unwrap());
    }
    let mut calls = 0;
    for _ in 0..random.usize(1..8) {
        let role = random.choice([Role::System, Role::User, Role::User, Role::Assistant, Role::Assistant, Role::Tool]);
        let mut message = Message::new(role.unwrap(), text(true));
        message.name = (random.u8(..4) == 0).then(|| text(true));
        if message.role == Role::Assistant {
            // A block of reasoning that opens a reply keeps its tags, on purpose.
            message.content.insert(0, '.');
            // Templates choose which turns' reasoning to show.
            message.reasoning = random.bool().then(|| text(false));
            for _ in 0..random.usize(..3) {
                calls += 1;
                let arguments = json!({text(true): text(true), "list": [text(true)]}).to_string();
                message.calls.push(ToolCall::new(format!("{calls} {}", text(false)), "tool", arguments));
            }
        }
        let results = Vec::from_iter(message.calls.iter().map(|call| Message::tool(&call.id, text(true))));
        chat.messages.push(message);
        chat.messages.extend((random.u8(..8) == 0).then(|| Message::system(text(true))));
        chat.messages.extend(results);
    }
    chat
}

/// Whether `prompt` has `text` as it is, in JSON, or as Python prints it in a list.
fn shows(prompt: &str, text: &str) -> bool {
    let quoted = Value::from(text).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    let ascii = String::from_iter(json.encode_utf16().map(escape));
    [text, json, &ascii, &text.replace('\\', r"\\")].iter().any(|spelling| prompt.contains(spelling))
}

/// Whether the template, by its design, shows the calls of an earlier turn without the text that came with them.
fn leaves_out_text_beside_calls(template: &ChatTemplate) -> bool {
    let call =
        json!({"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"key": "#call#"}}});
    let messages = json!([
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "#text#", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": "."},
        {"role": "assistant", "content": "!"},
    ]);
    let variables = json!({"messages": messages, "bos_token": "", "eos_token": ""});
    template
        .render(variables.as_object().unwrap())
        .is_ok_and(|text| text.contains("#call#") && !text.contains("#text#"))
}

/// Compares the prompts of random conversations with those of the same conversations in harmless words.
fn check_template(name: &str, source: &str, times: usize, shares: usize) {
    let template = ChatTemplate::new(source).unwrap();
    let vocabulary = Vocabulary::of(&format!("{source}<|user|><|assistant|><s></s>"));
    let leaves_out_text = leaves_out_text_beside_calls(&template);
    repeat(times, shares, |random| {
        let shape = random.u64(..);
        let mut words = Vec::new();
        let harmless = conversation(&mut Rng::with_seed(shape), |must_show| {
            words.push((format!("word{}.", words.len()), must_show));
            words[words.len() - 1].0.clone()
        });
        let mut texts = Vec::new();
        let hostile = conversation(&mut Rng::with_seed(shape), |_| {
            // Equal keys would replace each other.
            let text = std::iter::repeat_with(|| vocabulary.hostile_text(random)).find(|text| !texts.contains(text));
            texts.extend(text);
            texts[texts.len() - 1].clone()
        });
        let prompt =
            |chat| template.prompt(chat, &vocabulary.tokenizer).unwrap_or_else(|why| panic!("{name}: {why}: {chat:?}"));
        let [expected, prompt] = [&harmless, &hostile].map(prompt);
        let context = format!("under {name}:\n{}\n\nin harmless words:\n{}", prompt.text, expected.text);

        assert_eq!(vocabulary.added(&prompt.tokens), vocabulary.added(&expected.tokens), "{context}");
        let spelled = Vec::from_iter(prompt.tokens.iter().flat_map(|&id| vocabulary.tokenizer.spell(id)));
        assert!(spelled == prompt.text.as_bytes(), "the tokens spell another text {context}");
        let replies = harmless.messages.chunk_by(|first, second| first.role == second.role);
        let calling = replies.filter(|run| leaves_out_text && run.iter().any(|message| !message.calls.is_empty()));
        let left_out = String::from_iter(calling.flatten().map(|it| format!("{:?} {}", it.name, it.content)));
        for ((word, must_show), text) in words.iter().zip(&texts) {
            let is_expected = (*must_show && !left_out.contains(word)) || expected.text.contains(word);
            assert!(
                !is_expected || (expected.text.contains(word) && shows(&prompt.text, text)),
                "{word} {text} is lost {context}"
            );
        }
    });
}

#[test]
fn no_text_is_lost_or_becomes_a_special_token() {
    for (index, source) in TEMPLATES.iter().enumerate() {
        check_template(&format!("template {index}"), source, 60, TEMPLATES.len());
    }
}

#[test]
#[ignore = "needs a folder of publishers' templates, in TENSORWELD_TEMPLATES"]
fn no_text_is_lost_or_becomes_a_special_token_under_published_templates() {
    let paths = published_templates();
    for path in &paths {
        check_template(&path.display().to_string(), &std::fs::read_to_string(path).unwrap(), 60, paths.len());
    }
}

#[test]
fn a_mutated_template_gives_a_prompt_or_an_error() {
    let pieces = Regex::new(r"(?s)\{%.*?%\}|\{\{.*?\}\}|[^{]+|.").unwrap();
    let templates = TEMPLATES.map(|source| Vec::from_iter(pieces.find_iter(source).map(|found| found.as_str())));
    let odd = [
        "{{ messages[-1].content[1:] }}",
        "{{ messages|reverse|list }}",
        "{{ m.content|fromjson }}",
        "{{ m.content[::-1] }}",
        "{{ tools|tojson(indent=2, sort_keys=true) }}",
        "{{ strftime_now(m.content) }}",
        "{{ raise_exception(m.content) }}",
        "{% set messages = messages[1:] %}",
        "{% set ns = namespace(found=false) %}",
        "{% break %}",
        "<turn|>\n",
        "{#",
        "é",
        "{% for i in range(3) %}{% if not ns.found %}{% set ns.found = true %}{% endif %}{% endfor %}",
        "<|tool_call>call:",
    ];
    let vocabulary = Vocabulary::of(&TEMPLATES.concat());
    let mut prompts = 0;
    repeat(100, 1, |random| {
        let mut source = random.choice(&templates).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..source.len());
            match random.u8(..4) {
                0 => _ = source.remove(at),
                1 => source.insert(at, random.choice(templates.concat()).unwrap()),
                _ => source.insert(at, random.choice(odd).unwrap()),
            }
        }
        let mut chat = conversation(&mut random.fork(), |_| vocabulary.hostile_text(random));
        chat.continues = random.u8(..4) == 0;
        let prompt =
            ChatTemplate::new(&source.concat()).and_then(|template| template.prompt(&chat, &vocabulary.tokenizer));
        if let Ok(prompt) = prompt {
            assert!(
                prompt.boundaries.is_sorted() && prompt.boundaries[1] <= prompt.tokens.len(),
                "{}",
                source.concat()
            );
            prompts += 1;
        }
    });
    assert!(prompts > 0, "no mutation left a template that renders");
}
