//! A real model file in which each token has one successor, so that the last character of a prompt picks the reply.

use tensorweld_formats::Format;
use tensorweld_formats::testing::Gguf;

const HIDDEN_SIZE: usize = 96;
const SPECIALS: [&str; 5] = ["<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
/// The id of `<|im_end|>`, which ends a reply.
const END: usize = 257;

/// Each cue, which is the last character of a prompt, and its reply, token by token. No token appears twice. Any other
/// text takes a token for each byte.
const SCRIPTS: [(u8, &[&str]); 8] = [
    (b'H', &["Hel", "lo, ", "<0xE7>", "<0x9B>", "<0x86>", "! ST", "OP then", " more."]),
    (b'T', &["<think>\n", "Let me", " see", " now.", "\n</think>\n\n", "Four", "!."]),
    (
        b'C',
        &[
            "<think>Look it up.</th",
            "ink>On it.\n\n<tool_",
            "call>\n<function=wea",
            "ther>\n<parameter=days>\n3\n</parameter>\n<parameter=city>\nOs",
            "lo\n</parameter>\n</function>\n</tool_call>",
            "\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        ],
    ),
    (b'R', &["It is", " sunny."]),
    (
        b'P',
        &[
            "<tool_call>\n<function=apply_patch>\n<parameter=input>\n*** a\n",
            "\"b\"\n</parameter>\n</function>\n</tool_call>",
        ],
    ),
    (b'N', &["<tool_call>\n<function=mcp__files__list>\n</function>\n</tool_call>"]),
    (b'J', &["{\"sum\": ", "4}"]),
    // It never ends, since its last token is its cue.
    (b'L', &["la ", "<0x4C>"]),
];

pub fn model() -> Gguf {
    let mut tokens = base_tokens();
    // With this token, a space is one too. A thinking budget puts in `>` last.
    let mut links = vec![(id(&mut tokens, " "), END), (usize::from(b'>'), id(&mut tokens, "Four"))];
    for (cue, reply) in SCRIPTS {
        let ids =
            Vec::from_iter([usize::from(cue)].into_iter().chain(reply.iter().map(|token| id(&mut tokens, token))));
        links.extend(ids.windows(2).map(|pair| (pair[0], pair[1])));
    }
    linked(&tokens, &links, END)
}

/// A model that gives this reply, as one token, to any prompt.
pub fn saying(reply: &str) -> Gguf {
    let mut tokens = base_tokens();
    tokens.push(byte_level_symbols(reply.bytes()));
    for (byte, token) in (0..=255).zip(&mut tokens) {
        *token = byte_level_symbols([byte]);
    }
    let reply = tokens.len() - 1;
    // SentencePiece would decode the `▁` in DeepSeek's tags as a space.
    linked(&tokens, &[(reply, END)], reply)
        .set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.merges", Vec::<&str>::new())
        .set("tokenizer.ggml.eos_token_id", END as u32)
}

/// A model that has one more special token, and says nothing.
pub fn with_special(token: &str) -> Gguf {
    let mut tokens = base_tokens();
    tokens.push(token.to_owned());
    let kinds: Vec<i32> = [vec![6; 256], vec![3; SPECIALS.len() + 1]].concat();
    linked(&tokens, &[], END).set("tokenizer.ggml.token_type", kinds)
}

/// These bytes in GPT-2's alphabet: printable Latin-1 stands for itself, and the other bytes follow from U+0100.
fn byte_level_symbols(bytes: impl IntoIterator<Item = u8>) -> String {
    let is_printable = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    let symbol = |byte: u8| match is_printable(&byte) {
        true => char::from(byte),
        false => ('\u{100}'..).nth((0..byte).filter(|earlier| !is_printable(earlier)).count()).unwrap(),
    };
    bytes.into_iter().map(symbol).collect()
}

/// A token for each byte, and then the special ones.
fn base_tokens() -> Vec<String> {
    (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(SPECIALS.map(String::from)).collect()
}

/// A model in which each of `links` gives a token's successor, and all other tokens are followed by `otherwise`.
fn linked(tokens: &[String], links: &[(usize, usize)], otherwise: usize) -> Gguf {
    let mut kinds: Vec<i32> = [vec![6; 256], vec![3; SPECIALS.len()]].concat();
    kinds.resize(tokens.len(), 1);

    // Each linked token has a dimension of its own. All others share the first.
    let mut embedding = vec![[0f32; HIDDEN_SIZE]; tokens.len()];
    let mut head = vec![[0f32; HIDDEN_SIZE]; tokens.len()];
    for (token, row) in embedding.iter_mut().enumerate() {
        let link = links.iter().position(|&(from, _)| from == token);
        let dimension = link.map_or(0, |at| at + 1);
        let successor = link.map_or(otherwise, |at| links[at].1);
        row[dimension] = 1.0;
        head[successor][dimension] = 2.0;
    }
    let bytes =
        |rows: &[[f32; HIDDEN_SIZE]]| Vec::from_iter(rows.as_flattened().iter().flat_map(|value| value.to_le_bytes()));
    let mut file = Gguf::new("llama")
        .tensor("token_embd.weight", &[tokens.len(), HIDDEN_SIZE], Format::F32, &bytes(&embedding))
        .tensor("output.weight", &[tokens.len(), HIDDEN_SIZE], Format::F32, &bytes(&head))
        .set("llama.attention.layer_norm_rms_epsilon", 1e-6f32)
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)))
        .set("tokenizer.ggml.token_type", kinds)
        .set("tokenizer.ggml.add_space_prefix", false)
        .set("tokenizer.chat_template", include_str!("template.jinja"));
    let sizes = [
        ("block_count", 1),
        ("context_length", 1 << 20),
        ("embedding_length", HIDDEN_SIZE),
        ("feed_forward_length", HIDDEN_SIZE),
    ];
    for (key, size) in sizes.into_iter().chain([("attention.head_count", 3)]) {
        file = file.set(&format!("llama.{key}"), size as u32);
    }
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
        file = file.tensor(&format!("{name}.weight"), &[HIDDEN_SIZE], Format::F32, &bytes(&[[1.0; HIDDEN_SIZE]]));
    }
    let matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    matrices
        .iter()
        .fold(file, |file, name| file.zeros(&format!("blk.0.{name}.weight"), &[HIDDEN_SIZE, HIDDEN_SIZE], Format::F32))
}

/// The id of the token with this text, which is added to the vocabulary if need be.
fn id(tokens: &mut Vec<String>, text: &str) -> usize {
    let spelled = text.replace(' ', "▁");
    tokens.iter().position(|token| *token == spelled).unwrap_or_else(|| {
        tokens.push(spelled);
        tokens.len() - 1
    })
}
