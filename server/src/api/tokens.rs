//! `/tokenize`, `/detokenize` and `/tokenizer_info`. A reply has the fields of both llama.cpp and vLLM.

use serde_json::{Value, json};
use tensorweld_runtime::Tokenizer;

use super::chat;
use crate::api_error::Result;
use crate::budget::Account;
use crate::field::Field;
use crate::target::Target;

/// The memory that tokenising takes for each byte of text.
const TOKENIZING_BYTES: usize = 128;
/// The memory of a token that a reply spells out.
const SPELLED_TOKEN_BYTES: usize = 512;

/// Answers with the tokens of llama.cpp's `content`, or of vLLM's `prompt` or `messages`.
pub fn tokenize(body: &Field, target: &Target, account: &Account) -> Result<Value> {
    body.get("parse_special").refuse_unless(&[true], "the text of a special token always becomes that token")?;
    let tokenizer = target.tokenizer()?;
    let tokens = if body.get("messages").is_absent() {
        encode(body, &tokenizer, account)?
    } else {
        chat::prompt(body, target)?.tokens
    };
    let mut reply = json!({"tokens": tokens, "count": tokens.len(), "max_model_len": target.model().context()});

    let wants_pieces = body.get("with_pieces").is_set()?;
    let wants_strings = body.get("return_token_strs").is_set()?;
    if wants_pieces || wants_strings {
        account.take(SPELLED_TOKEN_BYTES * tokens.len(), "the texts of its tokens")?;
    }
    if wants_pieces {
        // A part of a character is given as its bytes.
        let piece = |id| String::from_utf8(tokenizer.spell(id)).map_or_else(|why| json!(why.as_bytes()), Value::from);
        reply["tokens"] = tokens.iter().map(|&id| json!({"id": id, "piece": piece(id)})).collect();
    }
    if wants_strings {
        reply["token_strs"] = tokens.iter().map(|&id| spell(&tokenizer, &[id])).collect();
    }
    Ok(reply)
}

fn encode(body: &Field, tokenizer: &Tokenizer, account: &Account) -> Result<Vec<u32>> {
    let field = body.get("content").or(body.get("prompt"));
    let text = field.required_text()?;
    account.take(TOKENIZING_BYTES.saturating_mul(text.len()), "its tokens")?;
    // vLLM adds BOS unless it is told not to, and llama.cpp only if it is told to.
    let adds_bos = body.get("add_special").or(body.get("add_special_tokens")).flag()?;
    let adds_bos = adds_bos.unwrap_or(field.path() == "prompt");
    let tokens = if adds_bos { tokenizer.encode_with_bos(text) } else { tokenizer.encode(text) };
    tokens.map_err(|why| field.invalid(why))
}

/// Answers with the text of `tokens`, special ones included.
pub fn detokenize(body: &Field, target: &Target, _: &Account) -> Result<Value> {
    let field = body.get("tokens").required()?;
    let vocabulary = target.model().vocabulary();
    let id = |id: &Value| id.as_u64().filter(|&id| id < vocabulary as u64).map(|id| id as u32);
    let tokens: Option<Vec<u32>> = field.value.as_array().and_then(|ids| ids.iter().map(id).collect());
    let tokens = tokens.ok_or_else(|| field.invalid(format!("expected a list of token ids below {vocabulary}")))?;

    let text = target.tokenizer()?.decode(&tokens);
    Ok(json!({"content": text, "prompt": text}))
}

/// The tokens that begin and end a text, which evaluation suites ask for before they tokenise remotely.
pub fn info(tokenizer: &Tokenizer) -> Value {
    let bos = tokenizer.encode_with_bos("").unwrap_or_default();
    let first = |tokens: &[u32]| tokens.get(..1).map(|token| spell(tokenizer, token));
    json!({"bos_token": first(&bos), "eos_token": first(tokenizer.end_tokens())})
}

/// The text of these tokens, with special ones spelled out.
pub fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    String::from_utf8_lossy(&Vec::from_iter(tokens.iter().flat_map(|&id| tokenizer.spell(id)))).into_owned()
}
