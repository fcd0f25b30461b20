//! What the prefix cache keeps, in memory and on disk.

use std::fs;
use std::path::Path;

use super::*;
use crate::kv_cache::{CacheLimits, Capacity, Spill};

fn ask(scheduler: &mut Scheduler, id: u64, prompt: &[u32]) -> Outcome {
    scheduler.complete(request(id, prompt, Sampling::default(), 6))
}

#[test]
fn a_turn_resumes_after_the_reply_or_before_a_rewritten_one() {
    for (name, before_reply) in [(RECURRENT, 195), (SPARSE, 200), (DENSE, 200)] {
        let mut scheduler = Scheduler::plain(load(name), POLICY);
        let first = random_tokens(1, 200);
        let reply = ask(&mut scheduler, 0, &first).tokens;
        assert_eq!(ask(&mut scheduler, 1, &[&first[..], &reply, &random_tokens(2, 30)].concat()).cached, 205, "{name}");
        let rewritten = [&first[..], &[reply[0] ^ 1], &random_tokens(3, 30)].concat();
        assert_eq!(ask(&mut scheduler, 2, &rewritten).cached, before_reply, "{name}");
    }
}

#[test]
fn recurrent_state_is_kept_after_instructions_and_where_prompts_part() {
    let mut scheduler = Scheduler::plain(load(RECURRENT), POLICY);
    let opening = random_tokens(1, 200);
    let mut cached = |id, common: usize| {
        let prompt = [&opening[..common], &random_tokens(id, 60)].concat();
        scheduler
            .complete(Request { boundaries: [70, prompt.len()], ..request(id, &prompt, Sampling::default(), 2) })
            .cached
    };
    assert_eq!([cached(2, 200), cached(3, 150), cached(4, 150)], [0, 70, 150]);
}

#[test]
fn conversations_with_one_long_opening_do_not_supersede_each_other() {
    let mut scheduler = Scheduler::plain(load(DENSE), POLICY);
    // Each shares a little more with the one before it than with any other.
    let prompt = |id: u64| [&random_tokens(100, 200)[..100 + id as usize], &random_tokens(id, 40)].concat();
    (0..16).for_each(|id| _ = ask(&mut scheduler, id, &prompt(id)));
    for id in 0..16 {
        assert_eq!(ask(&mut scheduler, 16 + id, &prompt(id)).cached, prompt(id).len() - 1, "conversation {id}");
    }
}

#[test]
fn side_requests_do_not_evict_the_main_conversation() {
    for name in [RECURRENT, DENSE] {
        let mut scheduler = Scheduler::plain(load(name), POLICY);
        let mut main = random_tokens(1, 600);
        scheduler.runner.capacity = Capacity { slots: 5, pages: 18 };
        for turn in 0..4 {
            let known = main.len();
            main.extend(random_tokens(100 + turn, 20));
            let cached = ask(&mut scheduler, 100 * turn, &main).cached;
            assert!(turn == 0 || cached + 5 >= known, "{name} kept {cached} of {known} in turn {turn}");
            (1..12).for_each(|side| {
                _ = ask(&mut scheduler, 100 * turn + side, &random_tokens(1000 * turn + side + 1, 50))
            });
        }
    }
}

#[test]
fn a_conversation_that_fills_the_memory_still_resumes() {
    for name in [RECURRENT, DENSE] {
        let mut scheduler = Scheduler::plain(load(name), POLICY);
        let first = random_tokens(1, 100);
        scheduler.runner.capacity = Capacity { slots: 1, pages: 2 };
        scheduler.policy.parallel = 1;
        let next = [&first[..], &ask(&mut scheduler, 0, &first).tokens, &[1, 2, 3]].concat();
        let resumed = ask(&mut scheduler, 1, &next);
        let fresh = ask(&mut Scheduler::plain(load(name), POLICY), 1, &next);
        assert_eq!((resumed.cached, resumed.log_probabilities), (105, fresh.log_probabilities), "{name}");
    }
}

#[test]
fn the_cache_fills_the_budget_and_no_more() {
    let mut scheduler = Scheduler::plain(load(DENSE), POLICY);
    scheduler.runner.capacity.pages = 150;
    for id in 0..200 {
        _ = ask(&mut scheduler, id, &random_tokens(id, 10));
    }
    assert!((149..=150).contains(&scheduler.runner.in_use().pages));

    scheduler.prefix_cache.limits.max_entries = Some(48);
    _ = ask(&mut scheduler, 200, &random_tokens(200, 10));
    assert_eq!(scheduler.runner.in_use(), Capacity { slots: 0, pages: 48 });
}

#[test]
fn snapshots_move_to_the_host_when_slots_are_short() {
    let hits = |host_slots| {
        let mut scheduler = Scheduler::new(
            load(RECURRENT),
            Speculator::default(),
            PrefixCache::new(CacheLimits { host_slots, max_entries: None }, None),
            POLICY,
        );
        let mut fresh = Scheduler::plain(load(RECURRENT), POLICY);
        scheduler.runner.capacity.slots = 3;
        let first_turn = |id| [random_tokens(id, 40), ask(&mut scheduler, id, &random_tokens(id, 40)).tokens].concat();
        let conversations = Vec::from_iter((0..10).map(first_turn));
        let is_hit = |prompt: &&Vec<u32>| {
            let got = ask(&mut scheduler, 0, prompt);
            assert_eq!(got.log_probabilities, ask(&mut fresh, 0, prompt).log_probabilities);
            got.cached == 45
        };
        conversations.iter().filter(is_hit).count()
    };
    assert_eq!(hits(100), 10);
    assert!(hits(0) < 3);
}

#[test]
fn a_long_conversation_keeps_only_its_last_snapshots() {
    let mut scheduler = Scheduler::plain(load(RECURRENT), POLICY);
    let mut conversation = Vec::new();
    for turn in 0..20 {
        conversation.extend(random_tokens(turn, 30));
        conversation.extend(ask(&mut scheduler, turn, &conversation).tokens);
    }
    assert_eq!(scheduler.runner.in_use().slots, 2 * 2 + 8);
}

fn restarted(name: &str, folder: &Path, limit: u64) -> Scheduler {
    let spill = Spill::open(Spill::prepare(folder).unwrap(), [1; 32], limit).unwrap();
    Scheduler::new(load(name), Speculator::default(), PrefixCache::new(CacheLimits::default(), Some(spill)), POLICY)
}

fn files(folder: &Path) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(folder.join("prefixes")).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn damage_to_any_spilled_file_changes_no_reply_and_is_mended() {
    for (name, whole) in [(RECURRENT, 145), (DENSE, 149)] {
        let folder = tempfile::tempdir().unwrap();
        let prompt = random_tokens(1, 150);
        let run = || ask(&mut restarted(name, folder.path(), u64::MAX), 0, &prompt);
        let want = run().log_probabilities;
        let mut misses = 0;
        for (path, sound) in files(folder.path()) {
            let flipped = |index: usize| [&sound[..index], &[!sound[index]], &sound[index + 1..]].concat();
            for damaged in
                [flipped(sound.len() / 2), flipped(12), flipped(95), sound[..sound.len() - 1].to_vec(), Vec::new()]
            {
                fs::write(&path, damaged).unwrap();
                let got = run();
                assert_eq!(got.log_probabilities, want, "{name}");
                misses += usize::from(got.cached < whole);
                assert_eq!(run().cached, whole, "{name}");
            }
        }
        assert!(misses >= 15, "{misses} misses on {name}");
    }
}

#[test]
fn the_folder_keeps_within_its_limit_and_loses_the_ends_of_the_oldest_texts_first() {
    let folder = tempfile::tempdir().unwrap();
    let old = random_tokens(1, 250);
    let new = random_tokens(2, 250);
    ask(&mut restarted(DENSE, folder.path(), u64::MAX), 0, &old);
    let limit = 6 * files(folder.path())[0].1.len() as u64;
    ask(&mut restarted(DENSE, folder.path(), limit), 0, &new);
    assert_eq!(files(folder.path()).len(), 6);
    let mut scheduler = restarted(DENSE, folder.path(), limit);
    assert_eq!([ask(&mut scheduler, 0, &new).cached, ask(&mut scheduler, 1, &old).cached], [249, 128]);
}

#[test]
fn pages_snapshots_and_files_stay_within_their_scope() {
    for name in [RECURRENT, DENSE] {
        let folder = tempfile::tempdir().unwrap();
        let prompt = random_tokens(1, 150);
        let is_hit = |scheduler: &mut Scheduler, scope| {
            scheduler.complete(Request { scope, ..request(0, &prompt, Sampling::default(), 2) }).cached > 0
        };
        let [a, b, c] = ["a", "b", "c"].map(CacheScope::of_salt);
        let mut scheduler = restarted(name, folder.path(), u64::MAX);
        let hits = [CacheScope::Uncached, CacheScope::Uncached, a, b, a, b].map(|scope| is_hit(&mut scheduler, scope));
        assert_eq!(hits, [false, false, false, false, true, true], "{name}");

        drop(scheduler);
        let mut scheduler = restarted(name, folder.path(), u64::MAX);
        let hits = [CacheScope::Uncached, CacheScope::Unsalted, c, a, b].map(|scope| is_hit(&mut scheduler, scope));
        assert_eq!(hits, [false, false, false, true, true], "{name}");
    }
}
