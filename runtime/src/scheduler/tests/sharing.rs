//! How requests share the places of `parallel` and the pages.

use super::*;
use crate::kv_cache::{CacheLimits, Capacity, Spill};
use crate::{Image, LoadOptions};

fn finish_all(scheduler: &mut Scheduler, outcomes: &mut Outcomes) {
    while !scheduler.is_idle() {
        scheduler.iterate_into(outcomes);
    }
}

#[test]
fn a_large_group_yields_a_place_and_its_replies_do_not_change() {
    for name in [DENSE, RECURRENT] {
        let mut scheduler = Scheduler::plain(load(name), POLICY);
        let mut outcomes = Outcomes::new();
        let group = Group::default();
        let choice =
            |id| Request { group: group.clone(), ..request(id, &random_tokens(0, 20), Sampling::default(), 30) };
        for id in 0..8 {
            scheduler.submit(RequestId(id), choice(id));
        }
        for _ in 0..5 {
            scheduler.iterate_into(&mut outcomes);
        }
        assert_eq!(scheduler.running(), POLICY.parallel);

        scheduler.submit(RequestId(8), request(8, &[1, 2], Sampling::default(), 1));
        while outcomes.values().all(|outcome| outcome.finish.is_none()) {
            scheduler.iterate_into(&mut outcomes);
        }
        assert_eq!(outcomes[&RequestId(8)].finish, Some(Finish::Length), "{name}");
        finish_all(&mut scheduler, &mut outcomes);
        for id in 0..8 {
            let alone = scheduler.complete(Request { scope: CacheScope::Uncached, ..choice(id) });
            assert_eq!(outcomes[&RequestId(id)].log_probabilities, alone.log_probabilities, "{name}");
        }
    }
}

#[test]
fn requests_with_images_leave_places_to_those_without() {
    let projector = Some(path("../images/bonsai2-tied.mmproj.gguf"));
    let runner = load_with(&path(RECURRENT), &LoadOptions { projector, ..on_cpu() }).unwrap();
    let image = Image::open(path("../images/files/grey.png")).unwrap();
    let mut prompt = vec![1, 7, 2];
    let images =
        PromptImages::expand(runner.vision_config().unwrap(), 7, &[image], &mut prompt, &mut [], usize::MAX).unwrap();
    let prompt = images.with_placeholders(&prompt).unwrap();

    let mut scheduler = Scheduler::plain(runner, POLICY);
    for id in 0..4 {
        let request = Request { images: images.clone(), ..request(id, &prompt, Sampling::default(), 2) };
        scheduler.submit(RequestId(id), request);
    }
    scheduler.submit(RequestId(4), request(4, &[1, 2], Sampling::default(), 2));
    let mut outcomes = Outcomes::new();
    scheduler.iterate_into(&mut outcomes);
    assert_eq!(Vec::from_iter(outcomes.keys().map(|id| id.0)), [0, 1, 4]);
    finish_all(&mut scheduler, &mut outcomes);
    assert!(outcomes.values().all(|outcome| outcome.tokens.len() == 2));
}

/// It can resume only as far as its scores go, which is far short of the pages that its prompt needs.
#[test]
fn a_scored_prompt_that_resumes_from_the_disk_gets_all_its_pages() {
    let folder = tempfile::tempdir().unwrap();
    let spill = Spill::open(Spill::prepare(folder.path()).unwrap(), [1; 32], u64::MAX).unwrap();
    let mut scheduler = Scheduler::new(
        load(DENSE),
        Speculator::default(),
        PrefixCache::new(CacheLimits::default(), Some(spill)),
        POLICY,
    );
    let scored = || Request { scores_prompt: true, ..request(1, &random_tokens(1, 250), Sampling::default(), 2) };
    let mut outcomes = Outcomes::new();
    scheduler.submit(RequestId(1), scored());
    while outcomes.get(&RequestId(1)).is_none_or(|outcome| outcome.log_probabilities.len() < 40) {
        scheduler.iterate_into(&mut outcomes);
    }
    scheduler.save_cache();

    // Meanwhile another text fills the cache, and leaves just the page that the disk has for it.
    let preempted = std::mem::take(&mut scheduler.waiting);
    scheduler.runner.capacity = Capacity { slots: 4, pages: 6 };
    scheduler.complete(request(2, &random_tokens(2, 300), Sampling::default(), 1));
    scheduler.waiting = preempted;
    finish_all(&mut scheduler, &mut outcomes);
    assert_eq!(outcomes[&RequestId(1)].log_probabilities, scheduler.complete(scored()).log_probabilities);
}

#[test]
fn a_short_prompt_does_not_wait_for_a_whole_batch_of_a_long_one() {
    let mut scheduler = Scheduler::plain(load(DENSE), Policy { prefers_whole_batches: true, ..POLICY });
    scheduler.submit(RequestId(0), request(0, &random_tokens(0, 2000), Sampling::default(), 1));
    scheduler.submit(RequestId(1), request(1, &random_tokens(1, 5), Sampling::default(), 1));
    let mut outcomes = Outcomes::new();
    while outcomes.get(&RequestId(1)).is_none_or(|short| short.finish.is_none()) {
        scheduler.iterate_into(&mut outcomes);
    }
    assert!((1..16).contains(&scheduler.running[0].sequence.tokens().len()));
}

#[test]
fn requests_that_arrive_together_prefill_their_common_prefix_once() {
    for name in [DENSE, RECURRENT, "gemma4.gguf"] {
        for own_tokens in [0, 30] {
            let mut scheduler = Scheduler::plain(load(name), Policy { parallel: 32, ..POLICY });
            let prompt = |id| [random_tokens(100, 150), vec![id as u32; own_tokens]].concat();
            let request = |id| request(id, &prompt(id), Sampling::default(), 4);
            for id in 0..32 {
                scheduler.submit(RequestId(id), request(id));
            }
            let mut outcomes = Outcomes::new();
            finish_all(&mut scheduler, &mut outcomes);

            // Recurrent state is kept anyway five tokens before the first prompt's end, which is near enough.
            let cached = if own_tokens > 0 {
                150
            } else if name == DENSE {
                149
            } else {
                145
            };
            assert!(outcomes.values().map(|outcome| outcome.cached).eq([0].into_iter().chain([cached; 31])), "{name}");
            for id in [0, 1, 31] {
                let alone = scheduler.complete(Request { scope: CacheScope::Uncached, ..request(id) });
                assert_eq!(outcomes[&RequestId(id)].log_probabilities, alone.log_probabilities, "{name}");
            }
        }
    }
}

#[test]
fn a_request_waits_only_for_a_leader_of_its_scope_that_is_still_running() {
    for name in [DENSE, RECURRENT] {
        let mut scheduler = Scheduler::plain(load(name), POLICY);
        let long = |id| request(id, &random_tokens(0, 400), Sampling::default(), 2);
        scheduler.submit(RequestId(0), long(0));
        scheduler.submit(RequestId(1), long(1));
        scheduler.submit(RequestId(2), Request { scope: CacheScope::of_salt("other"), ..long(2) });
        let mut outcomes = Outcomes::new();
        scheduler.iterate_into(&mut outcomes);
        scheduler.iterate_into(&mut outcomes);
        assert_eq!(Vec::from_iter(outcomes.keys().map(|id| id.0)), [0, 2], "{name}");

        let computed = scheduler.running[0].computed();
        scheduler.cancel(RequestId(0));
        finish_all(&mut scheduler, &mut outcomes);
        assert!(
            computed > 0 && outcomes[&RequestId(1)].cached == computed && outcomes[&RequestId(2)].cached == 0,
            "{name}"
        );
    }
}
