use std::ops::Range;

use tensorweld_graph::MAX_DRAFT_TOKENS;

use super::draft_model::DraftModel;
use super::mtp::MtpDrafter;
use super::prompt_lookup::PromptLookup;
use super::*;
use crate::kv_cache::Sequence;
use crate::kv_cache::{CacheScope, PrefixCache};
use crate::request::RequestId;
use crate::runner::ModelRunner;
use crate::sampling::SamplerState;
use crate::scheduler::Scheduler;
use crate::scheduler::tests::*;
use crate::{LoadOptions, Result, Sampling};

const ID: RequestId = RequestId(0);

/// What a drafter drafts after some tokens, which the model prefills in chunks of 7.
fn drafts(drafter: &mut dyn Drafter, runner: &mut ModelRunner, ids: &[u32], count: usize) -> Vec<u32> {
    let mut sequence = Sequence::default();
    let mut sampler = SamplerState::new(Sampling::default(), 1, ids.to_vec()).unwrap();
    runner.reserve(&mut sequence, ids.len() + count).unwrap();
    for chunk in ids[..ids.len() - 1].chunks(7) {
        runner.extend(&mut sequence, chunk, None).unwrap();
    }
    drafter.predict_acceptance(ID, ids);
    drafter
        .draft(
            runner,
            &mut [DraftJob { id: ID, sequence: &sequence, sampler: &mut sampler, max_len: ids.len() + count }],
        )
        .unwrap();
    drafter.forget(ID);
    runner.free(sequence);
    sampler.tokens()[ids.len()..].to_vec()
}

#[test]
fn prompt_lookup_follows_the_longest_match_and_may_run_into_itself() {
    let mut runner = load(DENSE);
    let mut copy = |ids: &[u32]| drafts(&mut PromptLookup::default(), &mut runner, ids, 4);
    assert_eq!(copy(&[1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 1, 2, 3]), [10, 11, 12, 13]);
    assert_eq!(copy(&[2, 3, 10, 2, 3, 20, 21, 22, 23, 2, 3]), [20, 21, 22, 23]);
    assert_eq!(copy(&[5, 6, 7, 5, 6]), [7, 5, 6, 7]);
    assert!(copy(&[1, 2, 3, 1]).is_empty() && copy(&[1]).is_empty());
}

/// The lengths that are chosen while a sequence grows, if each draft token adds `row_cost` to a forward pass.
fn lengths(ids: &[u32], events: Range<usize>, row_cost: f64) -> Vec<usize> {
    let mut speculator = Speculator::default();
    speculator.add(PromptLookup::default(), 0.0);
    let step = |end| {
        let length = speculator
            .choose(ID, &ids[..end], Load { sequences: 1, min_row_seconds: 0.0 }, MAX_DRAFT_TOKENS)
            .map_or(0, |choice| choice.length);
        speculator.measure_decode(1, length, 1.0 + row_cost * length as f64);
        length
    };
    events.map(step).collect()
}

#[test]
fn drafts_are_long_where_they_are_right_and_cheap_and_stop_where_they_are_not() {
    let repeated = random_tokens(1, 100).repeat(2);
    let last = |row_cost| *lengths(&repeated, 100..160, row_cost).last().unwrap();
    assert!(last(0.05) == MAX_DRAFT_TOKENS && last(0.9) < MAX_DRAFT_TOKENS / 2 + 2, "{} and {}", last(0.05), last(0.9));

    // Every pair has been seen before, and what follows is chance.
    let noise: Vec<u32> = random_tokens(1, 2000).iter().map(|token| token % 10).collect();
    assert!(lengths(&noise, 1000..2000, 0.3).iter().sum::<usize>() < 60);
}

/// Always promises that its inner drafter will be right three times.
struct Eager<D>(D);

impl<D: Drafter> Drafter for Eager<D> {
    fn predict_acceptance(&mut self, _: RequestId, _: &[u32]) -> AcceptanceRates {
        std::array::from_fn(|nth| if nth < 3 { 1e3 } else { 0.0 })
    }

    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()> {
        self.0.draft(runner, jobs)
    }
}

fn drafted_by(drafter: impl Drafter + 'static, name: &str) -> Outcome {
    drafted_in(load(name), drafter, name)
}

/// `runner` is the model of that name, with whatever the drafter needs.
fn drafted_in(runner: ModelRunner, drafter: impl Drafter + 'static, name: &str) -> Outcome {
    let sampling = Sampling { temperature: 1.2, repeat_penalty: 1.5, frequency_penalty: 0.4, ..Sampling::default() };
    let run = |runner, speculator| {
        let mut scheduler = Scheduler::new(runner, speculator, PrefixCache::default(), POLICY);
        scheduler.complete(request(0, &random_tokens(1, 50), sampling.clone(), 90))
    };
    let mut speculator = Speculator::default();
    speculator.add(Eager(drafter), 0.0);
    let got = run(runner, speculator);
    let want = run(load(name), Speculator::default());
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
fn wrong_drafts_from_another_model_or_an_mtp_head_change_nothing() {
    drafted_by(DraftModel::new(load(DENSE)), RECURRENT);
    drafted_by(DraftModel::new(load(RECURRENT)), DENSE);
    drafted_by(MtpDrafter::default(), SPARSE);
    drafted_by(MtpDrafter::default(), "qwen35-fused.gguf");
}

#[test]
fn an_mtp_head_guesses_alike_however_its_prompt_was_read() {
    for name in [SPARSE, "qwen35-fused.gguf"] {
        let prompt = random_tokens(1, 62);
        let in_chunks = drafts(&mut MtpDrafter::default(), &mut load(name), &prompt, 5);

        let options = LoadOptions { devices: vec![crate::Device::Cpu; 2], ..on_cpu() };
        let mut runner = load_with(&path(name), &options).unwrap();
        let mut sequence = Sequence::default();
        let mut sampler = SamplerState::new(Sampling::default(), 1, prompt.clone()).unwrap();
        runner.reserve(&mut sequence, 67).unwrap();
        // Each token is preceded by wrong drafts, which the model must overwrite.
        for (position, &token) in prompt[..61].iter().enumerate() {
            (position..position + 3).for_each(|position| {
                runner
                    .forward_drafter(
                        [crate::runner::DraftInput { sequence: &sequence, position, tokens: &[9] }].into_iter(),
                    )
                    .unwrap();
            });
            runner.extend(&mut sequence, &[token], None).unwrap();
        }
        MtpDrafter::default()
            .draft(&mut runner, &mut [DraftJob { id: ID, sequence: &sequence, sampler: &mut sampler, max_len: 67 }])
            .unwrap();
        assert_eq!(sampler.tokens()[62..], in_chunks, "{name}");
    }
}

#[test]
fn an_mtp_chain_that_stays_on_the_device_drafts_the_same_tokens() {
    let prompts = [random_tokens(1, 62), random_tokens(2, 9)];
    let lengths = [2, 5];
    let want = [0, 1].map(|nth| drafts(&mut MtpDrafter::default(), &mut load(SPARSE), &prompts[nth], lengths[nth]));

    let (mut runner, _) = with_queue(load(SPARSE));
    let sequences = prompts.each_ref().map(|ids| {
        let mut sequence = Sequence::default();
        runner.reserve(&mut sequence, ids.len() + 5).unwrap();
        runner.extend(&mut sequence, &ids[..ids.len() - 1], None).unwrap();
        sequence
    });
    let mut samplers = prompts.clone().map(|ids| SamplerState::new(Sampling::default(), 1, ids).unwrap());
    let jobs = sequences.iter().zip(&mut samplers).zip(lengths).map(|((sequence, sampler), length)| DraftJob {
        id: ID,
        sequence,
        max_len: sampler.tokens().len() + length,
        sampler,
    });
    MtpDrafter::default().draft(&mut runner, &mut Vec::from_iter(jobs)).unwrap();
    assert_eq!([0, 1].map(|nth| samplers[nth].tokens()[prompts[nth].len()..].to_vec()), want);
}

fn dflash(name: &str) -> (ModelRunner, DFlashDrafter) {
    let runner = load_with(&path(name), &with_dflash(name)).unwrap();
    let drafter = DFlashDrafter::new(runner.dflash.clone().unwrap());
    (runner, drafter)
}

#[test]
fn dflash_changes_nothing_and_leaves_prefixes_as_easy_to_cut() {
    for name in [RECURRENT, DENSE] {
        let (runner, drafter) = dflash(name);
        assert_eq!(runner.can_truncate, name == DENSE);
        drafted_in(runner, drafter, name);
    }
}

#[test]
fn dflash_guesses_alike_from_a_cached_prefix_and_beside_another_reply() {
    for name in [RECURRENT, DENSE] {
        let (mut runner, mut drafter) = dflash(name);
        let prompts = [random_tokens(1, 70), random_tokens(2, 30)];
        let alone = prompts.each_ref().map(|ids| drafts(&mut drafter, &mut runner, ids, 15));
        assert!(alone[0].len() >= 7 && alone[0] != alone[1]);

        let forks = prompts.each_ref().map(|ids| {
            let mut sequence = Sequence::default();
            runner.extend(&mut sequence, &ids[..ids.len() - 1], None).unwrap();
            runner.fork(&sequence, ids.len() - 1, ids.len() + 15).unwrap()
        });
        let mut samplers = prompts.clone().map(|ids| SamplerState::new(Sampling::default(), 1, ids).unwrap());
        let jobs = forks.iter().zip(&mut samplers);
        let jobs = jobs.map(|(sequence, sampler)| DraftJob {
            id: ID,
            sequence,
            max_len: sampler.tokens().len() + 15,
            sampler,
        });
        drafter.draft(&mut runner, &mut Vec::from_iter(jobs)).unwrap();
        assert_eq!([0, 1].map(|nth| samplers[nth].tokens()[prompts[nth].len()..].to_vec()), alone, "{name}");
    }
}

fn in_scope(salt: &str) -> Sequence {
    let mut sequence = Sequence::default();
    sequence.scope = CacheScope::of_salt(salt);
    sequence
}

#[test]
fn an_mtp_head_sees_nothing_that_another_scope_left_in_its_slot() {
    let logits_after = |salt: &str, other_text: &[u32]| {
        let mut runner = load(SPARSE);
        let mut cached = in_scope("own");
        runner.extend(&mut cached, &random_tokens(1, 20), None).unwrap();
        runner.retire(&mut cached);
        let mut other = in_scope(salt);
        runner.extend(&mut other, other_text, None).unwrap();
        runner.free(other);

        let mut resumed = runner.fork(&cached, 20, 22).unwrap();
        runner.extend(&mut resumed, &[5], None).unwrap();
        runner
            .forward_drafter([crate::runner::DraftInput { sequence: &resumed, position: 21, tokens: &[6] }].into_iter())
            .unwrap();
        runner.logits().unwrap().to_vec()
    };
    assert_ne!(logits_after("own", &random_tokens(2, 20)), logits_after("own", &random_tokens(3, 20)));
    assert_eq!(logits_after("other", &random_tokens(2, 20)), logits_after("other", &random_tokens(3, 20)));
}

#[test]
fn a_draft_model_reads_again_what_another_scope_sent() {
    let mut runner = load(DENSE);
    let mut small = load(DENSE);
    small.limit_batch(16);
    let mut drafter = DraftModel::new(small);
    let mut steps_without_drafts = |salt: &str| {
        let sequence = in_scope(salt);
        let mut sampler = SamplerState::new(Sampling::default(), 1, random_tokens(1, 40)).unwrap();
        let steps = (0..).find(|_| {
            let job = DraftJob { id: ID, sequence: &sequence, sampler: &mut sampler, max_len: 41 };
            drafter.draft(&mut runner, &mut [job]).unwrap();
            sampler.reply_len() > 0
        });
        drafter.forget(ID);
        steps.unwrap()
    };
    assert_eq!(["a", "a", "b"].map(&mut steps_without_drafts), [2, 0, 2]);
}
