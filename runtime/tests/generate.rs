//! The embedding API: events, cancellation, and resuming from the previous call.

use std::collections::HashMap;
use std::fs;
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::{Path, PathBuf};

use tensorweld_runtime::{
    Chat, Device, Error, Event, Finish, GenerateOptions, LoadOptions, Message, Model, ModelFile, Reply, Sampling,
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
    ModelFile::open(fixture(name)).unwrap().load(&options).unwrap()
}

fn options() -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(6);
    options.seed = Some(1);
    options.ignore_eos = true;
    options
}

fn generate_until(model: &mut Model, prompt: &str, mut stop: impl FnMut(Event) -> bool) -> Reply {
    model.generate(prompt, &options(), |event| if stop(event) { Break(()) } else { Continue(()) }).unwrap()
}

fn generate(model: &mut Model, prompt: &str) -> Reply {
    generate_until(model, prompt, |_| false)
}

#[test]
fn events_add_up_to_the_reply() {
    let (mut chunks, mut tokens, mut answer) = (Vec::new(), Vec::new(), String::new());
    let reply = generate_until(&mut load(ATTENTION), PROMPT, |event| {
        match event {
            Event::Prefill { done, total } => chunks.push((done, total)),
            Event::Token(token) => tokens.push(token),
            Event::Answer(text) => answer += text,
            other => panic!("unexpected {other:?}"),
        }
        false
    });
    assert_eq!(chunks, [(0, 10), (4, 10), (8, 10)]);
    assert_eq!((&tokens, &answer, &answer), (&reply.tokens, &reply.answer, &reply.text));
}

#[test]
fn each_token_follows_from_the_logits_of_the_text_before_it() {
    let mut model = load(RECURRENT);
    let (mut options, mut greedy) = (options(), Sampling::default());
    greedy.temperature = 0.0;
    options.sampling = Some(greedy);
    let reply = model.generate(PROMPT, &options, |_| Continue(())).unwrap();

    let text = [model.file().tokenizer().unwrap().encode(PROMPT).unwrap(), reply.tokens.clone()].concat();
    let (vocabulary, mut best) = (model.vocabulary(), Vec::new());
    let mut rows = model.logits(&text).unwrap();
    while let Some(batch) = rows.next_batch().unwrap() {
        let argmax = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
        best.extend(batch.chunks(vocabulary).map(argmax));
    }
    assert_eq!(reply.tokens, best[9..15]);
}

#[test]
fn a_cancelled_prefill_is_resumed_where_it_stopped() {
    for name in [ATTENTION, RECURRENT] {
        let mut model = load(name);
        let cancelled = generate_until(&mut model, PROMPT, |event| event == Event::Prefill { done: 8, total: 10 });
        assert_eq!((cancelled.finish, cancelled.tokens.len()), (Finish::Cancelled, 0));
        let resumed = generate(&mut model, PROMPT);
        assert_eq!((resumed.cached_tokens, resumed.tokens), (8, generate(&mut load(name), PROMPT).tokens), "{name}");
    }
}

#[test]
fn a_cancelled_reply_is_the_start_of_the_whole_one() {
    let (mut model, mut count) = (load(ATTENTION), 0);
    let cancelled = generate_until(&mut model, PROMPT, |event| {
        count += usize::from(matches!(event, Event::Token(_)));
        count == 2
    });
    assert_eq!(
        (cancelled.finish, &cancelled.tokens[..]),
        (Finish::Cancelled, &generate(&mut model, PROMPT).tokens[..2])
    );
}

#[test]
fn an_earlier_prompt_leaves_no_trace_in_the_next_reply() {
    for (name, kept) in [(ATTENTION, 5), (RECURRENT, 0)] {
        let mut model = load(name);
        generate(&mut model, "0123400");
        let reply = generate(&mut model, PROMPT);
        assert_eq!((reply.cached_tokens, reply.tokens), (kept, generate(&mut load(name), PROMPT).tokens), "{name}");
    }
}

#[test]
fn a_prompt_that_does_not_fit_is_a_typed_error_before_any_work() {
    let result =
        load(ATTENTION).generate(&*PROMPT.repeat(7), &options(), |_| -> ControlFlow<()> { panic!("no events") });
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
fn a_model_can_move_to_another_thread() {
    let mut model = load(ATTENTION);
    let here = generate(&mut model, PROMPT).tokens;
    assert_eq!(std::thread::spawn(move || generate(&mut model, PROMPT).tokens).join().unwrap(), here);
}

#[test]
fn requests_that_share_steps_get_the_replies_that_they_get_alone() {
    let (mut model, prompts) = (load(RECURRENT), [PROMPT, "777", "0123400"]);
    let ids = prompts.map(|prompt| model.submit(prompt, &options()).unwrap());
    let cancelled = model.submit("5", &options()).unwrap();
    model.cancel(cancelled);
    // A call of `generate` meanwhile keeps the others' events for later.
    assert_eq!(generate(&mut model, "42").tokens, generate(&mut load(RECURRENT), "42").tokens);

    let (mut heard, mut replies) = (HashMap::<_, Vec<u32>>::new(), HashMap::new());
    while model.pending() > 0 {
        replies.extend(model.step(|id, event| {
            if let Event::Token(token) = event {
                heard.entry(id).or_default().push(token);
            }
            Continue(())
        }));
    }
    assert_eq!(replies[&cancelled].as_ref().unwrap().finish, Finish::Cancelled);
    for (id, prompt) in ids.iter().zip(prompts) {
        let want = generate(&mut load(RECURRENT), prompt).tokens;
        assert_eq!((&replies[id].as_ref().unwrap().tokens, &heard[id]), (&want, &want));
    }
}

#[test]
fn log_probabilities_are_those_of_the_logits() {
    let (mut model, mut options) = (load(ATTENTION), options());
    options.log_probabilities = true;
    let reply = model.generate("012", &options, |_| Continue(())).unwrap();
    let prompt = model.file().tokenizer().unwrap().encode("012").unwrap();
    let (vocabulary, mut rows) = (model.vocabulary(), model.logits(&prompt).unwrap());
    let odds: Vec<f64> =
        rows.next_batch().unwrap().unwrap()[2 * vocabulary..].iter().map(|&x| f64::from(x).exp()).collect();
    let want = (odds[reply.tokens[0] as usize] / odds.iter().sum::<f64>()).ln();
    assert!(reply.log_probabilities.len() == 6 && (f64::from(reply.log_probabilities[0]) - want).abs() < 1e-5);
}

#[test]
fn a_turn_with_a_rewritten_reply_reads_again_only_the_header_of_the_last() {
    let mut load_options = LoadOptions::default();
    load_options.devices = vec![Device::Cpu];
    for name in [ATTENTION, RECURRENT] {
        let mut model = ModelFile::open(fixture(name)).unwrap().load(&load_options).unwrap();
        let mut chat = Chat::new([Message::system(PROMPT.repeat(9)), Message::user(PROMPT.repeat(5))]);
        let mut turn = |chat: &Chat| model.generate(chat, &options(), |_| Continue(())).unwrap();
        let first = turn(&chat).prompt_tokens;
        chat.messages.extend([Message::assistant("Something else"), Message::user("And?")]);
        assert!(turn(&chat).cached_tokens + 12 >= first, "{name}");

        chat.messages.splice(1.., [Message::user("Another conversation")]);
        assert!(turn(&chat).cached_tokens > 90, "{name} reads its instructions again");
    }
}
