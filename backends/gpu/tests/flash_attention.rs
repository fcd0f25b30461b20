//! Flash attention by `wgmma` and by `mma.sync`, against the reference and against its own bits in other batch sizes.
//! The portable kernels are tested in `gpu_kernels.rs`, but for what only a long context shows.

use std::ops::Range;

use half::f16;
use tensorweld_codegen::{Bucket, Executor, KvCacheType, LoadSettings, Rounding, StateItem, fuse};
use tensorweld_driver::{Adapter, Card, Language, Target, testing};
use tensorweld_gpu::{Compiled, Gpu, Precision, Settings};
use tensorweld_graph::{Batch, Extent, PAGE_TOKENS};
use tensorweld_ops::{Attend, append, append_keys, append_latents, choose_keys};
use tensorweld_reference::testing::{Case, Check, RESULT, Tensors, VOCABULARY, random_tokens, rows, suite};

/// The standard deviation of the scores, which no case here exceeds.
const SCORE_SPREAD: f32 = 4.0;
/// The tokens of each sequence in each forward pass. They reach every bucket, and cross pages at many offsets.
const SCHEDULE: &[usize] = &[1, 8, 3, 64, 1, 16, 29, 2, 100];

/// The error allowed, relative to the largest value.
///
/// Rounding to a half errs by at most `u` = 2⁻¹¹ relatively, with a deviation below `u / √3`. So rounding a query moves
/// a score, and so its weight relatively, by `SCORE_SPREAD · u / √3` in deviation, of which four are allowed. Rounding
/// the weights adds `u`. A quantised cache's keys and values are rounded too, which adds as much again.
fn tolerance(cache: KvCacheType) -> f32 {
    let roundings: f32 = if cache.is_quantised() { 2.0 } else { 1.0 };
    (4.0 * SCORE_SPREAD * (roundings / 3.0).sqrt() + roundings) / 2048.0
}

fn compile(case: &Case, cache: KvCacheType, target: Target, context: usize) -> Compiled {
    let settings = Settings { target, batch: 512, context, sequences: 1, cache, precision: Precision::Half };
    Compiled::new(fuse(case.lowered(Rounding::None)), settings).unwrap()
}

fn launches(compiled: &Compiled, tokens: usize) -> Vec<String> {
    compiled.launches(Bucket::prefill(tokens)).concat()
}

fn uses_flash(compiled: &Compiled) -> bool {
    [1, 16, 64, 512]
        .into_iter()
        .all(|tokens| launches(compiled, tokens).iter().any(|launch| launch.starts_with("flash")))
}

/// The adapters that can run flash attention.
fn adapters() -> Vec<Adapter> {
    testing::adapters_with("tensor cores", |adapter| adapter.target.card.is_some())
}

/// Calls `test` with the case loaded on each such adapter: with the card's own pipeline, and with that of an sm_89
/// card. Few multiprocessors make each cube take several work items.
fn on_every_pipeline(
    check: &Check,
    context: usize,
    buffer_bytes: usize,
    mut test: impl FnMut(&mut Gpu) -> Result<(), String>,
) {
    for adapter in adapters() {
        let own_card = adapter.target.card.unwrap();
        let other = Card::typical(89).filter(|card| card.pipeline() != own_card.pipeline());
        for card in [own_card].into_iter().chain(other) {
            let card = Card { multiprocessors: 3, ..card };
            let target = Target { buffer_bytes, card: Some(card), attention: Some(card.pipeline()), ..adapter.target };
            let compiled = compile(&check.case, check.cache, target, context);
            assert!(uses_flash(&compiled), "{} would test the portable kernels", check.name);
            let mut gpu =
                compiled.load(adapter.open().unwrap(), &check.case.checkpoint, LoadSettings::DEFAULT).unwrap();
            test(&mut gpu).unwrap_or_else(|fault| panic!("{fault} on {} as sm_{}", adapter.name, card.capability));
        }
    }
}

/// Fills a slot and some pages with NaNs, as an earlier sequence or a draft might have left them.
fn poison(gpu: &mut Gpu, pages: usize) {
    gpu.reserve(1, pages).unwrap();
    for item in (0..pages).map(StateItem::Page).chain([StateItem::Slot(0)]) {
        let mut bytes = Vec::new();
        gpu.read_state(item, &mut bytes).unwrap();
        bytes.fill(0xff);
        gpu.write_state(item, &mut &bytes[..]).unwrap();
    }
}

/// Asserts that each check is accurate over poisoned pages, and that its bits depend on neither the batch size, the
/// other sequences nor draft tokens.
fn assert_pass(checks: impl IntoIterator<Item = Check>) {
    if adapters().is_empty() {
        return;
    }
    for check in checks {
        let check = Check { tolerance: tolerance(check.cache), ..check };
        let expected = check.expected();
        on_every_pipeline(&check, 640, Target::LARGEST_BUFFER, |gpu| {
            poison(gpu, check.tokens.div_ceil(PAGE_TOKENS));
            let got = check.results(gpu);
            check.accuracy(&got, &expected)?;
            check.exactness(gpu, SCHEDULE, &got)?;
            check.rollback(gpu, &got)
        });
    }
}

/// The cases of a suite that have these names.
fn named(mut checks: Vec<Check>, names: &[&str]) -> Vec<Check> {
    checks.retain(|check| names.contains(&check.name.as_str()));
    assert_eq!(checks.len(), names.len(), "the suite lacks one of {names:?}");
    checks
}

/// Grouped-query attention. The queries are `gain` times larger than usual, and the keys as many times smaller.
fn grouped([heads, kv_heads, width]: [usize; 3], gain: f32, attend: Attend) -> Case {
    let tensors = Tensors::new(21).rows("q", heads * width).rows("k", kv_heads * width).rows("v", kv_heads * width);
    tensors.build(|s| {
        let [keys, values] = ["k", "v"].map(|name| rows(s, name).reshape(&[kv_heads, width]));
        // The product of two elements has a standard deviation of a third.
        let queries = rows(s, "q").reshape(&[heads, width]) * (3.0 * SCORE_SPREAD * gain);
        Attend { scale: Attend::for_width(width).scale, ..attend }.over(queries, append(s, keys / gain, values), None)
    })
}

/// Sparse MLA: heads on one latent for each token, of which the indexer chooses `k` runs.
fn chosen_latents([heads, width, key_width, value_width]: [usize; 4], k: usize, run: usize) -> Case {
    let tensors = Tensors::new(22).rows("q", heads * key_width).rows("latent", width);
    tensors.whole_rows("probe", 2 * 16).whole_rows("weights", 2).whole_rows("key", 16).build(|s| {
        let keys = append_keys(s, if run > 1 { Extent::Blocks(run) } else { Extent::Whole }, rows(s, "key"));
        let chosen = choose_keys(rows(s, "probe").reshape(&[2, 16]), rows(s, "weights"), keys, k);
        let queries = rows(s, "q").reshape(&[heads, key_width]) * (3.0 * SCORE_SPREAD);
        let attend = Attend { value_width: Some(value_width), run: Some(run), ..Attend::for_width(key_width) };
        attend.over(queries, append_latents(s, Extent::Whole, rows(s, "latent")), Some(chosen))
    })
}

fn with_f16_cache(name: &str, case: Case, tokens: usize) -> Check {
    Check { cache: KvCacheType::F16, ..Check::new(name.to_owned(), case, tokens, 0.0) }
}

#[test]
fn grouped_heads_match_at_any_width_in_every_cache() {
    let halves = ["6 heads of 256, F16", "5 heads of 32, F16", "3 heads of 6, F16"];
    assert_pass(named(suite::attention(), &[&halves[..], &["6 heads of 64, Int8", "2 heads of 20, Int4"]].concat()));
}

#[test]
fn latents_match_for_more_heads_than_a_warpgroup_takes() {
    assert_pass(named(suite::sparse_attention(), &["66 heads on latents of 72, top None"]));
}

#[test]
fn windows_with_sinks_match_round_their_rings() {
    assert_pass(named(suite::windows(), &["a window of 65 keys, F16", "a window of 130 latents, Int4"]));
}

#[test]
fn attention_to_whole_batches_matches() {
    assert_pass(suite::whole_batches().into_iter().filter(|check| check.depends_on_batches));
}

#[test]
fn blocks_match_from_before_the_first_is_whole() {
    assert_pass(named(suite::blocks(), &["top Some(5) blocks of 4, as rows, F16"]));
}

#[test]
#[ignore = "takes minutes on the emulator"]
fn every_case_of_the_suites_matches() {
    let suites = [suite::attention, suite::sparse_attention, suite::windows, suite::whole_batches, suite::blocks];
    assert_pass(suites.into_iter().flat_map(|suite| suite()).filter(|check| check.cache != KvCacheType::F32));
}

#[test]
fn values_too_wide_for_one_warp_match() {
    assert_pass([
        with_f16_cache("heads of 512", grouped([2, 1, 512], 1.0, Attend::default()), 70),
        with_f16_cache("latents of 576", chosen_latents([20, 576, 576, 512], 8, 1), 12),
    ]);
}

#[test]
fn a_list_of_several_chunks_matches_with_a_key_anywhere_in_its_latent() {
    // The chosen runs fill the first chunk, so only a token with an unfinished run sees the second.
    assert_pass([with_f16_cache("a key of 10 in a latent of 37", chosen_latents([2, 37, 10, 21], 64, 4), 290)]);
}

#[test]
fn queries_beyond_the_range_of_halves_match() {
    assert_pass([with_f16_cache("huge queries", grouped([2, 1, 16], 2e5, Attend::default()), 20)]);
}

/// One narrow head over a sequence whose first pages repeat, so that its context is long at little cost.
struct DeepSequence {
    check: Check,
    window: Option<usize>,
    /// The tokens of the pages that repeat.
    repeated: Vec<u32>,
    /// Which of those pages each page of its history is.
    history: Vec<usize>,
    /// The tokens that follow the history.
    new_tokens: Vec<u32>,
}

impl DeepSequence {
    const WIDTH: usize = 16;
    const REPEATED_PAGES: usize = 3;
    const TOKENS: usize = 200;

    fn new(history_pages: usize, window: Option<usize>, tolerance: f32) -> Self {
        let case = grouped([1, 1, Self::WIDTH], 1.0, Attend { reach: window, ..Attend::default() });
        let name = format!("{history_pages} pages within {window:?}");
        Self {
            check: Check { tolerance, ..with_f16_cache(&name, case, Self::TOKENS) },
            window,
            repeated: random_tokens(2, Self::REPEATED_PAGES * PAGE_TOKENS),
            history: (0..history_pages).map(|page| page * page / 7 % Self::REPEATED_PAGES).collect(),
            new_tokens: random_tokens(1, Self::TOKENS),
        }
    }

    fn depth(&self) -> usize {
        self.history.len() * PAGE_TOKENS
    }

    fn context(&self) -> usize {
        self.depth() + Self::TOKENS
    }

    /// A page table that uses every third physical page, which spreads the pages over small buffers.
    fn page_table(pages: impl Iterator<Item = usize>) -> Vec<u32> {
        pages.map(|page| 3 * page as u32).collect()
    }

    /// The results of the new tokens, computed in double precision. The reference's sums of so many floats would err
    /// more than the kernels' do.
    fn expected(&self) -> Vec<f32> {
        let checkpoint = &self.check.case.checkpoint;
        let [queries, keys, values] = ["q", "k", "v"].map(|name| {
            let bytes = checkpoint.bytes(checkpoint.tensor(&format!("{name}.weight")).unwrap());
            let floats = bytes.chunks(4).map(bytemuck::pod_read_unaligned::<f32>);
            Vec::from_iter(floats.map(|x| if name == "q" { f64::from(x) } else { f16::from_f32(x).to_f64() }))
        });
        let scale = f64::from(3.0 * SCORE_SPREAD) / (Self::WIDTH as f64).sqrt();
        let history = self.history.iter().flat_map(|page| &self.repeated[page * PAGE_TOKENS..][..PAGE_TOKENS]);
        let tokens = Vec::from_iter(history.chain(&self.new_tokens).map(|&token| token as usize));

        let mut results = Vec::new();
        for end in self.depth() + 1..=self.context() {
            let mut counts = [0.0; VOCABULARY];
            for &token in &tokens[self.window.map_or(0, |window| end - window)..end] {
                counts[token] += 1.0;
            }
            let query = &queries[tokens[end - 1] * Self::WIDTH..][..Self::WIDTH];
            let score = |key: &[f64]| scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
            let weights =
                Vec::from_iter(keys.chunks(Self::WIDTH).zip(counts).map(|(key, count)| count * score(key).exp()));
            for column in 0..Self::WIDTH {
                let sum: f64 =
                    values.chunks(Self::WIDTH).zip(&weights).map(|(value, weight)| value[column] * weight).sum();
                results.push((sum / weights.iter().sum::<f64>()) as f32);
            }
        }
        results
    }

    fn fill_history(&self, gpu: &mut Gpu, slots: usize) {
        gpu.reserve(slots, self.context().div_ceil(PAGE_TOKENS)).unwrap();
        let mut batch = Batch::default();
        batch.push(0, 0, &self.repeated, &Self::page_table(0..Self::REPEATED_PAGES), 1);
        gpu.run(&batch).unwrap();
    }

    /// Runs one batch with a segment for each range of the new tokens. The segments share the sequence's pages.
    fn run(&self, gpu: &mut Gpu, segments: &[Range<usize>]) -> Vec<f32> {
        let own_pages = (Self::REPEATED_PAGES..).take(Self::TOKENS.div_ceil(PAGE_TOKENS));
        let pages = Self::page_table(self.history.iter().copied().chain(own_pages));
        let mut batch = Batch::default();
        for (slot, range) in segments.iter().enumerate() {
            batch.push(slot, self.depth() + range.start, &self.new_tokens[range.clone()], &pages, range.len());
        }
        gpu.run(&batch).unwrap();
        gpu.output(RESULT).unwrap().to_vec()
    }

    /// Checks that the new tokens are accurate in one batch, and have those bits again in batches of every kind, with
    /// and without split-KV.
    fn verify(&self, gpu: &mut Gpu) -> Result<(), String> {
        self.fill_history(gpu, 36);
        let got = self.run(gpu, std::slice::from_ref(&(0..Self::TOKENS)));
        self.check.accuracy(&got, &self.expected())?;

        let decoding = |count: usize| (0..count).map(|nth| 3 * nth..3 * nth + 1);
        let batches: [Vec<Range<usize>>; 5] = [
            decoding(1).collect(),
            vec![60..68, 199..200],
            vec![30..80, 128..131],
            decoding(2).chain([10..150, 150..170]).collect(),
            decoding(35).chain(Some(110..200)).collect(),
        ];
        let width = Self::WIDTH;
        for segments in batches {
            let first = segments.iter().flat_map(|range| &got[range.start * width..range.end * width]);
            if !self.run(gpu, &segments).iter().map(|x| x.to_bits()).eq(first.map(|x| x.to_bits())) {
                return Err(format!("{}: bits differ in a batch of {segments:?}", self.check.name));
            }
        }
        Ok(())
    }
}

fn assert_passes_at_depth(history_pages: usize, window: Option<usize>, buffer_bytes: usize) {
    let sequence = DeepSequence::new(history_pages, window, tolerance(KvCacheType::F16));
    on_every_pipeline(&sequence.check, sequence.context(), buffer_bytes, |gpu| sequence.verify(gpu));
}

#[test]
fn bits_are_the_same_across_chunks_of_every_early_length() {
    // The new tokens cross the boundary at 8,192.
    assert_passes_at_depth(127, None, Target::LARGEST_BUFFER);
}

#[test]
#[ignore = "takes minutes on the emulator"]
fn bits_are_the_same_in_a_very_long_context() {
    // The new tokens cross the boundary at 163,840.
    assert_passes_at_depth(2559, None, Target::LARGEST_BUFFER);
}

#[test]
fn bits_are_the_same_where_buffers_hold_neither_the_cache_nor_every_partial_result() {
    assert_passes_at_depth(31, None, 64 << 10);
}

#[test]
fn bits_are_the_same_as_a_window_leaves_a_chunk() {
    assert_passes_at_depth(23, Some(550), Target::LARGEST_BUFFER);
}

#[test]
fn the_portable_kernels_keep_their_bits_where_chunks_have_several_pages() {
    let sequence = DeepSequence::new(129, None, 1e-5);
    let Check { case, cache, .. } = &sequence.check;
    for adapter in testing::adapters() {
        let compiled = compile(case, *cache, Target { attention: None, ..adapter.target }, sequence.context());
        let mut gpu = compiled.load(adapter.open().unwrap(), &case.checkpoint, LoadSettings::DEFAULT).unwrap();
        sequence.verify(&mut gpu).unwrap_or_else(|fault| panic!("{fault} on {}", adapter.name));
    }
}

/// The widest shapes of published models.
fn published_shapes() -> [Case; 3] {
    [
        grouped([24, 4, 256], 1.0, Attend::default()),
        grouped([16, 2, 512], 1.0, Attend::default()),
        chosen_latents([64, 576, 576, 512], 2048, 1),
    ]
}

#[test]
fn published_shapes_fit_every_card() {
    for case in published_shapes() {
        for card in [80, 86, 90, 120].map(Card::typical) {
            let compiled = compile(&case, KvCacheType::F16, Target::cuda(card), 8192);
            assert!(uses_flash(&compiled), "{card:?}");
            let largest = compiled.sources(None).unwrap().iter().map(|source| source.shared_bytes).max();
            assert!(largest <= card.map(|card| card.shared_bytes), "{card:?}");
        }
    }
}

#[test]
fn kernels_do_not_depend_on_the_context() {
    for case in published_shapes() {
        for language in [Language::Cuda, Language::Wgsl] {
            let [short, long] =
                [8192, 262_144].map(|context| compile(&case, KvCacheType::F16, Target::typical(language), context));
            assert!(short.sources(None).unwrap() == long.sources(None).unwrap(), "{language:?}");
            for tokens in [1, 16, 64, 512] {
                assert_eq!(launches(&short, tokens), launches(&long, tokens));
            }
            assert!(launches(&long, 16).iter().any(|launch| launch.contains("_split")), "{language:?}");
        }
    }
}
