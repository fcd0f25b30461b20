//! `/v1/embeddings`, as OpenAI has it, and `/v1/rerank`, as Jina, Cohere, llama.cpp and vLLM have it.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde_json::{Value, json};
use tensorweld_runtime::{EmbedOptions, Embeddings, Error, Pending, Prompt, Ranking, RerankOptions};

use crate::api_error::{ApiError, Result};
use crate::budget::Account;
use crate::field::Field;
use crate::target::Target;

/// The most inputs in a request, as at OpenAI.
const MAX_INPUTS: usize = 2048;
/// The memory that one value of a vector takes, as a float and as text.
const VALUE_BYTES: usize = 20;
/// The memory that one token takes while it waits.
const TOKEN_BYTES: usize = 4;

/// Writes the body of a reply.
pub type WriteReply = Box<dyn FnOnce() -> String + Send>;

/// A request that is in the model's queue. Dropping it cancels it.
pub struct Retrieval {
    pub tokens: usize,
    /// The field that the inputs came in.
    pub field: &'static str,
    pub reply: BoxFuture<'static, tensorweld_runtime::Result<WriteReply>>,
}

impl Retrieval {
    fn start<T: Send + 'static>(
        pending: tensorweld_runtime::Result<Pending<T>>,
        field: &'static str,
        write: impl FnOnce(T) -> String + Send + 'static,
    ) -> Result<Self> {
        let pending = pending.map_err(|error| api_error(&error, field))?;
        let tokens = pending.tokens();
        let reply = pending.result().map(|outcome| outcome.map(|result| Box::new(|| write(result)) as WriteReply));
        Ok(Self { tokens, field, reply: reply.boxed() })
    }
}

/// Converts an error of the model, and names the input that it is about.
pub fn api_error(error: &Error, field: &str) -> ApiError {
    let Error::Input { index, cause, .. } = error else { return ApiError::from_model(error, field) };
    let param = format!("{field}[{index}]");
    let mut api_error = ApiError::from_model(cause, &param).with_param(&param);
    let remedy = if let Error::ContextOverflow { .. } = **cause { "; shorten it, or set truncate to true" } else { "" };
    api_error.message = format!("{param}: {}{remedy}", api_error.message);
    api_error
}

/// Starts the embeddings of `input`: a text or a list of token ids, or a list of either.
pub fn embeddings(body: &Field, target: &Target, account: &Account) -> Result<Retrieval> {
    let model = target.model();
    let mut options = EmbedOptions::default();
    options.adapter = target.adapter.clone();
    (options.truncate, options.max_tokens) = truncation(body)?;
    options.dimensions = body.get("dimensions").count(1, model.embedding_size().unwrap_or(usize::MAX))?;
    options.normalize = body.get("normalize").or(body.get("use_activation")).flag()?;
    options.prompt_name = body.get("prompt_name").text()?.map(String::from);
    body.get("add_special_tokens").refuse_unless(&[true], "the model needs its special tokens")?;
    body.get("embed_dtype").refuse_unless(&["float32"], "only float32 is supported")?;
    body.get("embd_normalize").refuse_unless(&[2], "use normalize, which is true or false")?;
    let format = body.get("encoding_format");
    format.refuse_unless(&["float", "base64"], "expected float or base64")?;
    let is_base64 = format.value == "base64";

    let field = body.get("input").required()?;
    let is_list = field.value.as_array().is_some_and(|items| !items.first().is_some_and(Value::is_number));
    let inputs = if is_list { listed(&field)? } else { vec![field] };
    let ids = inputs.iter().map(token_ids).collect::<Result<Vec<_>>>()?;
    let prompts =
        inputs.iter().zip(&ids).map(|(input, ids)| input.value.as_str().map_or(Prompt::Tokens(ids), Prompt::Raw));
    let text_bytes: usize = inputs.iter().filter_map(|input| input.value.as_str()).map(str::len).sum();
    let values = inputs.len() * options.dimensions.or(model.embedding_size()).unwrap_or(0);
    account.take(VALUE_BYTES * values + TOKEN_BYTES * text_bytes, "its embeddings")?;

    let name = target.name.clone();
    Retrieval::start(model.embed(prompts, &options), "input", move |embeddings| {
        write_embeddings(&embeddings, &name, is_base64)
    })
}

/// Starts the scores of `documents`, each a text or an object with `text`, for `query`.
pub fn rerank(body: &Field, target: &Target, account: &Account) -> Result<Retrieval> {
    let mut options = RerankOptions::default();
    options.adapter = target.adapter.clone();
    (options.truncate, options.max_tokens) = truncation(body)?;
    options.sigmoid = body.get("use_activation").flag()?.or(body.get("raw_scores").flag()?.map(|is_raw| !is_raw));
    options.instruction = body.get("instruction").text()?.map(String::from);
    for name in ["max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"] {
        body.get(name)
            .refuse("this is not supported; truncate_prompt_tokens limits a query and a document together")?;
    }
    let top_n = body.get("top_n").count(0, usize::MAX)?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let returns_documents = body.get("return_documents").is_set()?;

    let query = body.get("query").required_text()?;
    let text_of = |document: &Field<'_>| {
        let text = if document.value.is_object() { document.get("text") } else { document.clone() };
        text.required_text().map(String::from)
    };
    let documents = listed(&body.get("documents").required()?)?.iter().map(text_of).collect::<Result<Vec<_>>>()?;
    let max_tokens = |document: &String| (query.len() + document.len()).min(target.model().context());
    account.take(TOKEN_BYTES * documents.iter().map(max_tokens).sum::<usize>(), "its tokens")?;

    let name = target.name.clone();
    Retrieval::start(target.model().rerank(query, &documents, &options), "documents", move |ranking: Ranking| {
        let result = |index: usize| {
            let mut result = json!({"index": index, "relevance_score": ranking.scores[index]});
            if returns_documents {
                result["document"] = json!({"text": documents[index]});
            }
            result
        };
        let results = Vec::from_iter(ranking.order().into_iter().take(top_n).map(result));
        json!({"object": "list", "model": name, "results": results, "usage": usage(ranking.tokens)}).to_string()
    })
}

/// Whether inputs that are too long are cut, and any length that all are cut to. vLLM's -1 is the model's own limit.
fn truncation(body: &Field) -> Result<(bool, Option<usize>)> {
    body.get("truncation_side").refuse_unless(&["right"], "only the end of a text can be cut")?;
    let length = body.get("truncate_prompt_tokens");
    if length.integer()? == Some(-1) {
        return Ok((true, None));
    }
    Ok((body.get("truncate").or(body.get("truncation")).is_set()?, length.count(1, usize::MAX)?))
}

/// The entries of a list of inputs.
fn listed<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>> {
    let items = Vec::from_iter(field.items()?);
    if !(1..=MAX_INPUTS).contains(&items.len()) {
        return Err(field.invalid(format!("expected 1 to {MAX_INPUTS} entries, not {}", items.len())));
    }
    Ok(items)
}

/// The token ids of an input, of which a text has none.
fn token_ids(input: &Field) -> Result<Vec<u32>> {
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    let ids = if input.value.is_string() {
        Some(Vec::new())
    } else {
        input.value.as_array().and_then(|ids| ids.iter().map(id).collect())
    };
    ids.ok_or_else(|| input.invalid("expected a string, or a list of token ids"))
}

fn usage(tokens: usize) -> Value {
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}

/// The vectors are written straight from their floats, which so get the fewest digits that tell them apart.
fn write_embeddings(embeddings: &Embeddings, model: &str, is_base64: bool) -> String {
    #[derive(Serialize)]
    struct List<'a> {
        object: &'static str,
        data: Vec<Entry<'a>>,
        model: &'a str,
        usage: Value,
    }
    #[derive(Serialize)]
    struct Entry<'a> {
        object: &'static str,
        index: usize,
        embedding: Vector<'a>,
    }
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Vector<'a> {
        Floats(&'a [f32]),
        Base64(String),
    }

    let mut data = Vec::new();
    for (index, vector) in embeddings.vectors.iter().enumerate() {
        let embedding = match is_base64 {
            true => Vector::Base64(BASE64_STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes())))),
            false => Vector::Floats(vector),
        };
        data.push(Entry { object: "embedding", index, embedding });
    }
    let list = List { object: "list", data, model, usage: usage(embeddings.tokens) };
    serde_json::to_string(&list).expect("it has only numbers and text")
}
