//! The memory of offloaded experts, and what `auto` does with a model that fits no one GPU.

use super::*;

/// Three layers have six experts. Each has two matrices of 64 inputs and one of 32, whose outputs are padded to 64. Two
/// layers are F16, and one is Q4_0 and Q8_0.
const EXPERT_BYTES: usize = 6 * 64 * (2 * (2 * 128 + 64) + 2 * 36 + 34);

fn offloading() -> LoadOptions {
    LoadOptions { cpu_experts: usize::MAX, context: Some(64), ..on("cuda") }
}

/// The bytes of the first device's expert cache, and of its buffers for streaming.
fn gpu_bytes(placement: &Placement) -> [usize; 2] {
    let offload = placement.assignments[0].offload.as_ref().unwrap();
    [offload.cache_bytes, offload.stream_bytes]
}

/// The memory with which a card just holds the model, with nothing for experts.
fn bare_card(options: &LoadOptions) -> u64 {
    let bare = LoadOptions { expert_cache: Some(0), stream_experts: ExpertStreaming::Never, ..options.clone() };
    load(&bare, &with_cards(&[100 * MB], 100 * MB)).budget.pools_of(0).next().unwrap().needed_for(64) + 10
}

#[test]
fn experts_move_to_the_cpu_and_as_many_as_do_not_fit_there_stay_in_the_file() {
    let moved = load(&offloading(), &with_cards(&[100 * MB], 100 * MB));
    assert_eq!(work(&moved), ["cuda:0: layers 0 to 3 and the head", "cpu: the experts of 3 layers"]);
    let whole = load(&LoadOptions { cpu_experts: 0, ..offloading() }, &with_cards(&[100 * MB], 100 * MB));
    assert!(whole.assignments[0].memory.weights - moved.assignments[0].memory.weights >= EXPERT_BYTES / 2);
    let host = moved.expert_host.unwrap();
    assert_eq!((host.memory.weights, host.mapped_bytes, host.memory.page), (EXPERT_BYTES, 0, 0));

    let stated = LoadOptions { memory_limits: vec![50 * MB, 20 * MB], ..offloading() };
    let budget = load(&stated, &with_cards(&[100 * MB], 100 * MB)).budget;
    assert_eq!([budget.limit(0), budget.limit(1)], [Some(50 * MB), Some(20 * MB)]);

    for options in [offloading(), LoadOptions { context: Some(64), ..on("cpu") }] {
        let roomy = load(&options, &with_cards(&[100 * MB], 100 * MB));
        let needed = roomy.budget.pools().last().unwrap().needed_for(64);
        let short = load(&options, &with_cards(&[100 * MB], needed - EXPERT_BYTES as u64 / 4));
        let [all, host] = [&roomy, &short].map(|placement| placement.devices().last().unwrap());
        assert!(
            (EXPERT_BYTES / 4..EXPERT_BYTES * 3 / 4).contains(&(host.mapped_bytes as usize)),
            "{}",
            host.mapped_bytes
        );
        assert_eq!(host.memory.weights + host.mapped_bytes as usize, all.memory.weights);
        assert_mentions(&short.notes().join("\n"), &["read from the file"]);
    }
}

#[test]
fn the_expert_cache_takes_what_is_free_or_what_is_stated() {
    let on_card = |options: &LoadOptions, bytes| load(options, &with_cards(&[bytes], 100 * MB));
    let bare = bare_card(&offloading());
    assert_eq!(gpu_bytes(&on_card(&offloading(), 100 * MB))[0], EXPERT_BYTES);
    let tight = on_card(&offloading(), bare + EXPERT_BYTES as u64 / 2);
    let [cache, stream] = gpu_bytes(&tight);
    assert!(cache > 0 && stream > 0 && cache + stream <= EXPERT_BYTES / 2, "{cache} and {stream}");
    assert_mentions(&tight.notes().join("\n"), &["cuda:0 has an expert cache of"]);

    let stated = |bytes| LoadOptions { expert_cache: Some(bytes), ..offloading() };
    assert_eq!([0, 50_000].map(|bytes| gpu_bytes(&on_card(&stated(bytes), 100 * MB))[0]), [0, 50_000]);
    assert_eq!(gpu_bytes(&on_card(&stated(u64::MAX), 100 * MB)), [EXPERT_BYTES, 0]);
    assert_mentions(&refusal(SPARSE, &stated(50_000), &with_cards(&[bare], 100 * MB)), &["no --expert-cache"]);
}

#[test]
fn auto_takes_several_cards_and_then_offloads_experts_as_the_model_needs() {
    let options = LoadOptions { context: Some(64), ..on("auto") };
    let whole = bare_card(&LoadOptions { cpu_experts: 0, ..offloading() });
    let several = load(&options, &with_cards(&[1000, whole * 4 / 5, whole * 9 / 10, whole / 2], 100 * MB));
    assert_eq!(Vec::from_iter(several.devices().map(|it| it.device)), [Device::Cuda(2), Device::Cuda(1)]);
    assert_mentions(&several.notes()[0], &["running on cuda:2", "needs 2 GPUs", "has too little memory"]);

    let offloaded = load(&options, &with_cards(&[whole - 1000], 100 * MB));
    assert_eq!(work(&offloaded), ["cuda:0: layers 0 to 3 and the head", "cpu: the experts of 3 layers"]);
    assert_mentions(&offloaded.notes()[0], &["needs --cpu-experts all", "has too little memory"]);

    let too_small = load(&options, &with_cards(&[bare_card(&offloading()) - 1000], 100 * MB));
    assert_eq!(work(&too_small), ["cpu: layers 0 to 3 and the head"]);
}
