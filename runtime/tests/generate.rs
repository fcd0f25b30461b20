//! The embedding API: events, cancellation, and resuming from the previous call.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::{fs, thread};

use futures_core::Stream;
use serde_json::{Value, json};
use tensorweld_runtime::{
    Chat, Device, Error, Event, Finish, GenerateOptions, JsonFormat, LoadOptions, Message, Model, ModelFile, Reply,
    Sampling,
};

const ATTENTION: &str = "llama-f16.gguf";
const RECURRENT: &str = "qwen35-fused.gguf";
/// Every digit is a token of its own in the fixtures' vocabularies.
const PROMPT: &str = "0123456789";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(name)
}

fn load(name: &str) -> Model {
    let mut options = LoadOptions::default();
    options.devices = vec![Device::Cpu];
    options.batch = Some(4);
    options.context = Some(64);
    options.parallel = Some(3);
    options.queue = Some(5);
    ModelFile::open(fixture(name)).unwrap().load(&options).unwrap()
}

fn options() -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(6);
    options.seed = Some(1);
    options.ignore_eos = true;
    options
}

fn generate(model: &Model, prompt: &str) -> Reply {
    model.generate(prompt, &options()).unwrap().wait().unwrap()
}

#[test]
fn events_add_up_to_the_reply() {
    let mut chunks = Vec::new();
    let mut tokens = Vec::new();
    let mut answer = String::new();
    let mut replies = Vec::new();
    // The generation alone keeps the model loaded.
    let generation = load(ATTENTION).generate(PROMPT, &options()).unwrap();
    for event in generation {
        match event.unwrap() {
            Event::Prefill { done, total } => chunks.push((done, total)),
            Event::Token(token) => tokens.push(token),
            Event::Answer(text) => answer += &text,
            Event::Finished(reply) => replies.push(reply),
            other => panic!("unexpected {other:?}"),
        }
    }
    assert_eq!((chunks, replies.len()), (vec![(0, 10), (4, 10), (8, 10)], 1));
    assert_eq!((&tokens, &answer, &answer), (&replies[0].tokens, &replies[0].answer, &replies[0].text));
}

#[test]
fn a_stream_has_the_events_of_the_iterator() {
    let tokens =
        |event: Result<Event, Error>| if let Event::Token(token) = event.unwrap() { Some(token) } else { None };
    let model = load(ATTENTION);
    let mut stream = model.generate(PROMPT, &options()).unwrap().into_stream();
    let polled =
        std::iter::from_fn(|| pollster::block_on(std::future::poll_fn(|task| Pin::new(&mut stream).poll_next(task))));
    assert_eq!(Vec::from_iter(polled.filter_map(tokens)), generate(&model, PROMPT).tokens);
}

#[test]
fn each_token_follows_from_the_logits_of_the_text_before_it() {
    let model = load(RECURRENT);
    let mut options = options();
    let mut greedy = Sampling::default();
    greedy.temperature = 0.0;
    options.sampling = Some(greedy);
    let reply = model.generate(PROMPT, &options).unwrap().wait().unwrap();

    let text = [model.file().tokenizer().unwrap().encode(PROMPT).unwrap(), reply.tokens.clone()].concat();
    let vocabulary = model.vocabulary();
    let mut best = Vec::new();
    let mut rows = model.logits(&text).unwrap();
    while let Some(batch) = rows.next_batch().unwrap() {
        let argmax = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
        best.extend(batch.chunks(vocabulary).map(argmax));
    }
    assert_eq!(reply.tokens, best[9..15]);
}

#[test]
fn a_cancelled_request_is_the_start_of_the_whole_one_and_is_resumed_where_it_stopped() {
    for name in [ATTENTION, RECURRENT] {
        let model = load(name);
        let prompt = PROMPT.repeat(6);
        let mut generation = model.generate(&*prompt, &options()).unwrap();
        generation.find(|event| matches!(event, Ok(Event::Prefill { done: 8, .. }))).unwrap().unwrap();
        generation.canceller().cancel();
        let cancelled = generation.wait().unwrap();
        let resumed = generate(&model, &prompt);
        assert!(resumed.cached_tokens >= 8 && resumed.tokens.starts_with(&cancelled.tokens), "{name}");
        assert_eq!(resumed.tokens, generate(&load(name), &prompt).tokens, "{name}");
    }
}

#[test]
fn the_queue_is_bounded_and_whoever_leaves_it_costs_no_work() {
    let model = load(ATTENTION);
    let hold = model.logits(&[1]).unwrap();
    let mut generations = Vec::from_iter((0..8).map(|_| model.generate(PROMPT, &options()).unwrap()));
    assert!(matches!(model.generate(PROMPT, &options()), Err(Error::QueueFull { limit: 5, .. })));
    generations.truncate(2);
    generations[0].canceller().cancel();
    drop(hold);
    let finishes = generations.into_iter().map(|generation| generation.wait().unwrap().finish);
    assert_eq!(Vec::from_iter(finishes), [Finish::Cancelled, Finish::Length]);
    let status = model.status();
    assert_eq!((status.running, status.waiting, status.prompt_tokens, status.generated_tokens), (0, 0, 10, 6));
}

#[test]
fn an_earlier_prompt_leaves_no_trace_in_the_next_reply() {
    for (name, kept) in [(ATTENTION, 5), (RECURRENT, 0)] {
        let model = load(name);
        generate(&model, "0123400");
        let reply = generate(&model, PROMPT);
        assert_eq!((reply.cached_tokens, reply.tokens), (kept, generate(&load(name), PROMPT).tokens), "{name}");
    }
}

#[test]
fn a_prompt_that_does_not_fit_is_a_typed_error_before_any_work() {
    let result = load(ATTENTION).generate(&*PROMPT.repeat(7), &options());
    assert!(matches!(result, Err(Error::ContextOverflow { needed: 70, context: 64, .. })));
}

#[test]
fn generation_config_sets_the_sampling() {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture("qwen3-sharded")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let sampling = |config: &str| {
        fs::write(folder.path().join("generation_config.json"), config).unwrap();
        ModelFile::open(folder.path()).unwrap().sampling().unwrap()
    };
    assert_eq!(sampling(r#"{"eos_token_id": 2, "top_k": null}"#), Sampling::default());
    assert_eq!(sampling(r#"{"do_sample": false, "temperature": 0.6}"#).temperature, 0.0);
    let stated =
        sampling(r#"{"do_sample": true, "temperature": 1, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}"#);
    assert_eq!((stated.temperature, stated.top_k, stated.top_p), (1.0, 20, 0.9));
    assert_eq!((stated.repeat_penalty, stated.repeat_window), (1.1, usize::MAX));
}

#[test]
fn threads_that_share_a_model_get_the_replies_that_they_get_alone() {
    let model = load(RECURRENT);
    let prompts = [PROMPT, "777", "0123400", "42", "5"];
    let threads = prompts.map(|prompt| {
        let model = model.clone();
        thread::spawn(move || generate(&model, prompt).tokens)
    });
    for (thread, prompt) in threads.into_iter().zip(prompts) {
        assert_eq!(thread.join().unwrap(), generate(&load(RECURRENT), prompt).tokens);
    }
}

#[test]
fn scores_are_those_of_the_logits_even_if_the_prompt_is_cached() {
    let model = load(ATTENTION);
    let mut options = options();
    options.scores = Some(3);
    options.score_prompt = true;
    generate(&model, PROMPT);
    let reply = model.generate(PROMPT, &options).unwrap().wait().unwrap();
    let text = [model.file().tokenizer().unwrap().encode(PROMPT).unwrap(), reply.tokens].concat();
    let mut rows = model.logits(&text).unwrap();
    let mut logits = Vec::new();
    while let Some(batch) = rows.next_batch().unwrap() {
        logits.extend(batch.iter().map(|&logit| f64::from(logit)));
    }
    let scores = [reply.prompt_scores, reply.scores].concat();
    assert_eq!(Vec::from_iter(scores.iter().map(|score| score.token)), text[1..]);
    for (score, row) in scores.iter().zip(logits.chunks(model.vocabulary())) {
        let want = |id: u32| row[id as usize] - row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        let mut order = Vec::from_iter(0..row.len() as u32);
        order.sort_by(|&a, &b| want(b).total_cmp(&want(a)));
        assert_eq!(Vec::from_iter(score.likeliest.iter().map(|&(id, _)| id)), order[..3]);
        let mut all = score.likeliest.iter().copied().chain([(score.token, score.log_probability)]);
        assert!(all.all(|(id, got)| (f64::from(got) - want(id)).abs() < 1e-5));
    }
}

#[test]
fn a_random_model_is_held_to_a_schema() {
    let model = load(RECURRENT);
    let mut options = GenerateOptions::default();
    let properties = json!({"n": {"type": "integer", "minimum": 3, "maximum": 9}, "s": {"enum": ["é", "no"]}});
    let schema =
        json!({"properties": properties, "required": ["n", "s"], "type": "object", "additionalProperties": false});
    options.json = Some(JsonFormat::new(schema));
    for seed in 0..8 {
        options.seed = Some(seed);
        let reply = model.generate("1", &options).unwrap().wait().unwrap();
        let value: Value = serde_json::from_str(&reply.answer).unwrap();
        assert!((3..=9).contains(&value["n"].as_u64().unwrap()) && ["é", "no"].contains(&value["s"].as_str().unwrap()));
        assert_eq!(reply.finish, Finish::Stop);
    }
}

#[test]
fn a_bias_can_force_a_token() {
    let mut options = options();
    let mut sampling = Sampling::default();
    sampling.logit_bias.insert(17, 100.0);
    options.sampling = Some(sampling);
    assert_eq!(load(ATTENTION).generate(PROMPT, &options).unwrap().wait().unwrap().tokens, [17; 6]);
}

#[test]
fn a_turn_with_a_rewritten_reply_reads_again_only_the_header_of_the_last() {
    let mut load_options = LoadOptions::default();
    load_options.devices = vec![Device::Cpu];
    for name in [ATTENTION, RECURRENT] {
        let model = ModelFile::open(fixture(name)).unwrap().load(&load_options).unwrap();
        let mut chat = Chat::new([Message::system(PROMPT.repeat(9)), Message::user(PROMPT.repeat(5))]);
        let turn = |chat: &Chat| model.generate(chat, &options()).unwrap().wait().unwrap();
        let first = turn(&chat).prompt_tokens;
        chat.messages.extend([Message::assistant("Something else"), Message::user("And?")]);
        assert!(turn(&chat).cached_tokens + 12 >= first, "{name}");

        chat.messages.splice(1.., [Message::user("Another conversation")]);
        assert!(turn(&chat).cached_tokens > 90, "{name} reads its instructions again");
    }
}

#[test]
fn with_default_options_500_conversations_all_hit_on_their_second_turn() {
    for name in [ATTENTION, RECURRENT, "gemma4.gguf"] {
        let mut load = LoadOptions::default();
        load.devices = vec![Device::Cpu];
        let model = ModelFile::open(fixture(name)).unwrap().load(&load).unwrap();
        let mut options = options();
        options.max_tokens = Some(2);
        let take_turn = |conversations: &[Vec<u32>]| {
            let start = |tokens: &Vec<u32>| model.generate(&tokens[..], &options).unwrap();
            let in_waves = conversations.chunks(250).flat_map(|wave| Vec::from_iter(wave.iter().map(start)));
            Vec::from_iter(in_waves.map(|generation| generation.wait().unwrap()))
        };
        let mut conversations = Vec::from_iter((0..500).map(|id| vec![1, id / 100, id % 100, 2, 3]));
        let replies = take_turn(&conversations);
        for (conversation, reply) in conversations.iter_mut().zip(replies) {
            conversation.extend(reply.tokens.into_iter().chain([4, 5]));
        }
        let misses = take_turn(&conversations).iter().filter(|reply| reply.cached_tokens < 6).count();
        assert_eq!(misses, 0, "{name}");
    }
}
