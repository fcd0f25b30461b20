//! Layers, experts and the context within a budget.

use super::*;

#[test]
fn the_context_is_the_longest_that_fits_and_the_log_says_so() {
    let roomy = load(&on("cpu"), &with_cards(&[], 100_000 * MB));
    assert_eq!((roomy.settings.context, roomy.notes().len()), (1 << 20, 0));

    let machine = with_cards(&[], 50 * MB);
    let cut = load(&on("cpu"), &machine);
    let context = cut.settings.context;
    let Memory { weights, working, page, .. } = cut.assignments[0].memory;
    let spare = 45_000_000 - (weights + working + context / 64 * page);
    assert!(spare < page, "{spare} bytes are left over");
    assert_mentions(&cut.notes()[0], &[&format!("cut from 1048576 to {context} tokens"), "50.0 MB free"]);
    assert_eq!(cut.capacity.pages, context / 64);

    // A context that was asked for is never cut.
    let asked = LoadOptions { context: Some(2 * context), ..on("cpu") };
    assert_mentions(&refusal(SPARSE, &asked, &machine), &["cpu", "too little memory", "--context"]);
}

#[test]
fn a_stated_limit_caps_a_load_and_stands_for_the_device_in_an_inspection() {
    let context = |device, limit, purpose, [card, host]: [u64; 2]| {
        let options = LoadOptions { memory_limits: Vec::from_iter(limit), ..on(device) };
        plan(SPARSE, &options, &with_cards(&[card * MB], host * MB), purpose).unwrap().settings.context
    };
    for device in ["cuda", "cpu"] {
        let [small, large] = [20, 400].map(|size| context(device, None, Purpose::Loading, [size; 2]));
        assert!(small < large);
        assert_eq!(context(device, Some(20 * MB), Purpose::Loading, [400; 2]), small);
        // The system has twice what is free.
        assert_eq!(context(device, Some(400 * MB), Purpose::Loading, [20, 10]), small);
        assert_eq!(context(device, Some(400 * MB), Purpose::Inspection, [20, 10]), large);
    }
}

#[test]
fn layers_go_by_memory_or_as_told() {
    let machine = with_cards(&[75 * MB, 25 * MB], 75 * MB);
    assert_eq!(work(&load(&on("cuda:0,cuda:1"), &machine)), ["cuda:0: layers 0 to 2", "cuda:1: layer 3 and the head"]);
    assert_eq!(work(&load(&on("cuda:1,cpu"), &machine)), ["cuda:1: layer 0", "cpu: layers 1 to 3 and the head"]);
    let told = LoadOptions { split: vec![1.0, 2.0, 1.0], cpu_experts: 1, ..on("cuda:0,cuda:1,cpu") };
    let want = ["cuda:0: layer 0", "cuda:1: layers 1 to 2", "cpu: layer 3 and the head and the experts of 1 layer"];
    assert_eq!(work(&load(&told, &machine)), want);
}

#[test]
fn a_gpu_that_is_named_twice_has_its_memory_once() {
    let machine = with_cards(&[20 * MB, 20 * MB], 100 * MB);
    let [one, twice, two] =
        ["cuda:0", "cuda:0,cuda:0", "cuda:0,cuda:1"].map(|item| load(&on(item), &machine).settings.context);
    assert!(twice <= one && one < two, "{twice}, {one}, {two}");
}

#[test]
fn a_refusal_offers_the_flags_that_make_the_model_fit() {
    let options = LoadOptions { context: Some(64), ..on("cuda:0") };
    let needs = |cpu_experts| {
        let bare = LoadOptions {
            cpu_experts,
            expert_cache: Some(0),
            stream_experts: ExpertStreaming::Never,
            ..options.clone()
        };
        let roomy = load(&bare, &with_cards(&[100 * MB], 100 * MB));
        roomy.budget.pools_of(0).next().unwrap().needed_for(64) + 10
    };
    let message = refusal(SPARSE, &options, &with_cards(&[needs(2), needs(0)], 100 * MB));
    let offers = ["--cpu-experts 2,", "--device cuda:0,cuda:1,", "--device cuda:0,cpu,", "--device cpu"];
    assert_mentions(&message, &["cuda:0 (Card", "with 64 tokens of context"]);
    assert_mentions(&message, &offers);

    let speculator = LoadOptions { no_drafts: false, ..options.clone() };
    assert_mentions(&refusal(SPARSE, &speculator, &with_cards(&[needs(0)], 1000)), &["--no-drafts"]);

    let message = refusal(SPARSE, &options, &with_cards(&[1000], 1000));
    assert!(!message.contains("--") && message.contains("smaller quantisation"), "{message}");
}

#[test]
fn sparse_attention_needs_no_buffer_that_grows_with_tokens_squared() {
    for device in ["cpu", "cuda"] {
        let memory = |batch, context| {
            let options = LoadOptions { batch: Some(batch), context: Some(context), ..on(device) };
            load(&options, &with_cards(&[1000 * MB], 1000 * MB)).assignments[0].memory
        };
        let base = memory(512, 2048);
        let deep = memory(512, 16384);
        let wide = memory(2048, 16384);
        assert_eq!(deep, base);
        assert!(wide.working <= 4 * base.working && wide.page_extra == base.page_extra, "{wide:?} beside {base:?}");
    }
}

#[test]
fn snapshots_and_a_draft_model_take_their_memory_from_the_budget() {
    let place = |options: &LoadOptions, host| plan(DENSE, options, &with_cards(&[], host), Purpose::Loading).unwrap();
    let roomy = place(&on("cpu"), 1000 * MB);
    let tight = place(&on("cpu"), 30 * MB);
    let Memory { weights, working, slot, page, .. } = tight.assignments[0].memory;
    let crate::kv_cache::Capacity { slots, pages } = tight.capacity;
    assert!(1 < slots && slots < roomy.capacity.slots && tight.settings.context == 4096, "{slots} slots");
    assert!(weights + working + slots * slot + pages * page <= 27_000_000);

    let drafter = Some(crate::runner::tests::path(DENSE));
    let doubled = place(&LoadOptions { drafter, no_drafts: false, ..on("cpu") }, 1000 * MB).assignments[0].memory;
    assert_eq!((doubled.weights, doubled.page), (2 * weights, 2 * page));
}

#[test]
fn steps_are_long_only_on_one_real_gpu_with_room() {
    let open = |devices| LoadOptions { batch: None, context: Some(4096), ..on(devices) };
    let batch = |options: &LoadOptions, machine: &Machine| load(options, machine).settings.batch;
    let roomy = with_cards(&[1000 * MB; 2], 1000 * MB);
    assert_eq!(["cuda", "auto"].map(|devices| batch(&open(devices), &roomy)), [2048; 2]);
    assert_eq!(["cpu", "cuda:0,cuda:1", "cuda,cpu"].map(|devices| batch(&open(devices), &roomy)), [512; 3]);
    assert_eq!(batch(&LoadOptions { cpu_experts: 1, ..open("cuda") }, &roomy), 4096);
    let unstreamed = LoadOptions { cpu_experts: 1, stream_experts: ExpertStreaming::Never, ..open("cuda") };
    assert_eq!(batch(&unstreamed, &roomy), 512);
    assert_eq!(batch(&LoadOptions { batch: Some(100), ..open("cuda") }, &roomy), 100);

    let unmeasured = Adapter::imaginary(Api::Wgpu, AdapterKind::Discrete, "Card");
    for adapter in [unmeasured, gpu(Api::Wgpu, AdapterKind::Software, "Software", 1000 * MB)] {
        assert_eq!(batch(&open("wgpu"), &Machine::with(Err(NO_DRIVER), Ok(vec![adapter]))), 512);
    }

    let needed = load(&open("cuda"), &roomy).budget.pools_of(0).next().unwrap().needed_for(4096);
    let on_card = |options: &LoadOptions, bytes| batch(options, &with_cards(&[bytes], 1000 * MB));
    assert_eq!([needed - 1000, needed + 1000].map(|bytes| on_card(&open("cuda"), bytes)), [512, 2048]);

    // Where the context is cut either way, long steps must cost little of it.
    let longest = LoadOptions { context: None, ..open("cuda") };
    assert_eq!([needed + 1000, 20 * needed].map(|bytes| on_card(&longest, bytes)), [512, 2048]);
}

#[test]
fn the_default_parallel_follows_the_device_and_its_memory_and_costs_no_context() {
    const GB: u64 = 1000 * MB;
    let place = |device, card, host| plan(DENSE, &on(device), &with_cards(&[card], host), Purpose::Loading).unwrap();
    assert_eq!([8, 24, 80].map(|size| place("cuda", size * GB, 64 * GB).parallel), [16, 64, 256]);
    assert_eq!([64 * GB, 30 * MB].map(|host| place("cpu", GB, host).parallel), [32, 8]);

    // Snapshots get more slots as memory allows, but none that the whole context needs.
    for (host, slots) in [(60 * MB, 2..20), (GB, 100..1000), (64 * GB, 10_000..usize::MAX)] {
        let Placement { capacity, context_note, .. } = place("cpu", GB, host);
        assert!(slots.contains(&capacity.slots) && context_note.is_none(), "{capacity:?}");
    }

    let on_card = place("cuda", 24 * GB, GB);
    let host_bytes = (on_card.cache_limits.host_slots * on_card.assignments[0].memory.slot) as u64;
    assert!(on_card.capacity.slots == 64 + 12 && (GB / 3..=GB / 2).contains(&host_bytes), "{host_bytes}");
    assert_eq!(place("cpu", GB, 64 * GB).cache_limits.host_slots, 0);

    let unmeasured =
        Machine::with(Err(NO_DRIVER), Ok(vec![Adapter::imaginary(Api::Wgpu, AdapterKind::Discrete, "Card")]));
    assert_eq!([load(&on("wgpu"), &unmeasured), on_card].map(|it| it.cache_limits.max_entries), [Some(48), None]);
}
