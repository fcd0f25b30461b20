use std::ops::Range;

use super::*;
use crate::prefix::{PrefixCache, Scope};
use crate::scheduler::Scheduler;
use crate::scheduler::tests::*;
use crate::{LoadOptions, Sampling};

const ID: RequestId = RequestId(0);

/// What a drafter guesses after `text`, which the engine reads in chunks of 7.
fn guesses(drafter: &mut dyn Drafter, engine: &mut Engine, text: &[u32], count: usize) -> Vec<u32> {
    let (mut sequence, mut drawer) = (Sequence::default(), Drawer::new(Sampling::default(), 1, text.to_vec()).unwrap());
    engine.reserve(&mut sequence, text.len() + count).unwrap();
    text[..text.len() - 1].chunks(7).for_each(|chunk| _ = engine.extend(&mut sequence, chunk, None).unwrap());
    drafter.forecast(ID, text);
    drafter
        .draft(engine, &mut [Job { id: ID, sequence: &sequence, drawer: &mut drawer, end: text.len() + count }])
        .unwrap();
    drafter.forget(ID);
    engine.close(sequence);
    drawer.text()[text.len()..].to_vec()
}

#[test]
fn a_copy_follows_the_longest_match_and_may_run_into_itself() {
    let mut engine = load(DENSE);
    let mut copy = |text: &[u32]| guesses(&mut Copies::default(), &mut engine, text, 4);
    assert_eq!(copy(&[1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 1, 2, 3]), [10, 11, 12, 13]);
    assert_eq!(copy(&[2, 3, 10, 2, 3, 20, 21, 22, 23, 2, 3]), [20, 21, 22, 23]);
    assert_eq!(copy(&[5, 6, 7, 5, 6]), [7, 5, 6, 7]);
    assert!(copy(&[1, 2, 3, 1]).is_empty() && copy(&[1]).is_empty());
}

/// The lengths that are chosen while a text grows, if each drafted row adds `row_cost` to a step.
fn lengths(text: &[u32], seen: Range<usize>, row_cost: f64) -> Vec<usize> {
    let mut drafting = Drafting::default();
    drafting.add(Copies::default(), 0.0);
    let step = |end| {
        let length = drafting.choose(ID, &text[..end], 1, MAX_DRAFT_TOKENS).map_or(0, |(_, length)| length);
        drafting.costs(1).measure(length as f64, 1.0 + row_cost * length as f64);
        length
    };
    seen.map(step).collect()
}

#[test]
fn drafts_are_long_where_they_are_right_and_cheap_and_stop_where_they_are_not() {
    let repeated = text(1, 100).repeat(2);
    let last = |row_cost| *lengths(&repeated, 100..160, row_cost).last().unwrap();
    assert!(last(0.05) == MAX_DRAFT_TOKENS && last(0.9) < MAX_DRAFT_TOKENS / 2 + 2, "{} and {}", last(0.05), last(0.9));

    // Every pair has been seen before, and what follows is chance.
    let noise: Vec<u32> = text(1, 2000).iter().map(|token| token % 10).collect();
    assert!(lengths(&noise, 1000..2000, 0.3).iter().sum::<usize>() < 60);
}

/// Always promises that its inner drafter will be right three times.
struct Eager<D>(D);

impl<D: Drafter> Drafter for Eager<D> {
    fn forecast(&mut self, _: RequestId, _: &[u32]) -> Forecast {
        std::array::from_fn(|nth| if nth < 3 { 1e3 } else { 0.0 })
    }

    fn draft(&mut self, engine: &mut Engine, jobs: &mut [Job<'_>]) -> Result<()> {
        self.0.draft(engine, jobs)
    }
}

fn drafted_by(drafter: impl Drafter + 'static, name: &str) -> Outcome {
    drafted_in(load(name), drafter, name)
}

/// `engine` is the model of that name, with whatever the drafter needs.
fn drafted_in(engine: Engine, drafter: impl Drafter + 'static, name: &str) -> Outcome {
    let sampling = Sampling { temperature: 1.2, repeat_penalty: 1.5, frequency_penalty: 0.4, ..Sampling::default() };
    let run = |engine, drafting| {
        let mut scheduler = Scheduler::new(engine, drafting, PrefixCache::default(), POLICY);
        scheduler.complete(request(0, &text(1, 50), sampling.clone(), 90))
    };
    let mut drafting = Drafting::default();
    drafting.add(Eager(drafter), 0.0);
    let (got, want) = (run(engine, drafting), run(load(name), Drafting::default()));
    assert_eq!((&got.tokens, &got.log_probabilities), (&want.tokens, &want.log_probabilities), "{name}");
    assert!(got.drafted > 50, "{got:?}");
    got
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_at_any_temperature() {
    for name in [RECURRENT, DENSE] {
        let outcome = drafted_by(DraftModel::new(load(name)), name);
        assert_eq!(outcome.accepted, outcome.drafted, "{name}");
    }
}

#[test]
fn wrong_drafts_from_another_model_or_a_draft_block_change_nothing() {
    drafted_by(DraftModel::new(load(DENSE)), RECURRENT);
    drafted_by(DraftModel::new(load(RECURRENT)), DENSE);
    drafted_by(DraftBlock::default(), SPARSE);
    drafted_by(DraftBlock::default(), "qwen35-fused.gguf");
}

#[test]
fn a_draft_block_guesses_alike_however_its_prompt_was_read() {
    for name in [SPARSE, "qwen35-fused.gguf"] {
        let prompt = text(1, 62);
        let in_chunks = guesses(&mut DraftBlock::default(), &mut load(name), &prompt, 5);

        let options = LoadOptions { devices: vec![crate::Device::Cpu; 2], ..on_cpu() };
        let (mut engine, mut sequence) = (load_with(&path(name), &options).unwrap(), Sequence::default());
        let mut drawer = Drawer::new(Sampling::default(), 1, prompt.clone()).unwrap();
        engine.reserve(&mut sequence, 67).unwrap();
        // Each token is preceded by wrong guesses, which the trunk must overwrite.
        for (position, &token) in prompt[..61].iter().enumerate() {
            (position..position + 3).for_each(|position| {
                engine
                    .guess([crate::engine::Guess { sequence: &sequence, position, tokens: &[9] }].into_iter())
                    .unwrap();
            });
            engine.extend(&mut sequence, &[token], None).unwrap();
        }
        DraftBlock::default()
            .draft(&mut engine, &mut [Job { id: ID, sequence: &sequence, drawer: &mut drawer, end: 67 }])
            .unwrap();
        assert_eq!(drawer.text()[62..], in_chunks, "{name}");
    }
}

fn dflash(name: &str) -> (Engine, Dflash) {
    let engine = load_with(&path(name), &with_dflash(name)).unwrap();
    let drafter = Dflash::new(engine.dflash.clone().unwrap());
    (engine, drafter)
}

#[test]
fn dflash_changes_nothing_and_leaves_prefixes_as_easy_to_cut() {
    for name in [RECURRENT, DENSE] {
        let (engine, drafter) = dflash(name);
        assert_eq!(engine.can_truncate, name == DENSE);
        drafted_in(engine, drafter, name);
    }
}

#[test]
fn dflash_guesses_alike_from_a_cached_prefix_and_beside_another_reply() {
    for name in [RECURRENT, DENSE] {
        let ((mut engine, mut drafter), texts) = (dflash(name), [text(1, 70), text(2, 30)]);
        let alone = texts.each_ref().map(|text| guesses(&mut drafter, &mut engine, text, 15));
        assert!(alone[0].len() >= 7 && alone[0] != alone[1]);

        let forks = texts.each_ref().map(|text| {
            let mut sequence = Sequence::default();
            engine.extend(&mut sequence, &text[..text.len() - 1], None).unwrap();
            engine.fork(&sequence, text.len() - 1, text.len() + 15).unwrap()
        });
        let mut drawers = texts.clone().map(|text| Drawer::new(Sampling::default(), 1, text).unwrap());
        let jobs = forks.iter().zip(&mut drawers);
        let jobs = jobs.map(|(sequence, drawer)| Job { id: ID, sequence, end: drawer.text().len() + 15, drawer });
        drafter.draft(&mut engine, &mut Vec::from_iter(jobs)).unwrap();
        assert_eq!([0, 1].map(|nth| drawers[nth].text()[texts[nth].len()..].to_vec()), alone, "{name}");
    }
}

fn in_scope(salt: &str) -> Sequence {
    let mut sequence = Sequence::default();
    sequence.scope = Scope::of_salt(salt);
    sequence
}

#[test]
fn a_draft_block_sees_nothing_that_another_scope_left_in_its_slot() {
    let logits_after = |salt: &str, other_text: &[u32]| {
        let mut engine = load(SPARSE);
        let mut cached = in_scope("own");
        engine.extend(&mut cached, &text(1, 20), None).unwrap();
        engine.retire(&mut cached);
        let mut other = in_scope(salt);
        engine.extend(&mut other, other_text, None).unwrap();
        engine.close(other);

        let mut resumed = engine.fork(&cached, 20, 22).unwrap();
        engine.extend(&mut resumed, &[5], None).unwrap();
        engine.guess([crate::engine::Guess { sequence: &resumed, position: 21, tokens: &[6] }].into_iter()).unwrap();
        engine.logits().unwrap().to_vec()
    };
    assert_ne!(logits_after("own", &text(2, 20)), logits_after("own", &text(3, 20)));
    assert_eq!(logits_after("other", &text(2, 20)), logits_after("other", &text(3, 20)));
}

#[test]
fn a_draft_model_reads_again_what_another_scope_sent() {
    let mut engine = load(DENSE);
    let mut small = load(DENSE);
    small.limit_batch(16);
    let mut drafter = DraftModel::new(small);
    let mut steps_without_drafts = |salt: &str| {
        let sequence = in_scope(salt);
        let mut drawer = Drawer::new(Sampling::default(), 1, text(1, 40)).unwrap();
        let steps = (0..).find(|_| {
            let job = Job { id: ID, sequence: &sequence, drawer: &mut drawer, end: 41 };
            drafter.draft(&mut engine, &mut [job]).unwrap();
            drawer.reply_length() > 0
        });
        drafter.forget(ID);
        steps.unwrap()
    };
    assert_eq!(["a", "a", "b"].map(&mut steps_without_drafts), [2, 0, 2]);
}
