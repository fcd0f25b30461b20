//! Whole models on every adapter at hand: limits on buffers, growth of the KV cache, failures, and what a forward pass
//! asks of the driver.

use std::sync::{Arc, Mutex};

use tensorweld_codegen::sampling::SamplingParams;
use tensorweld_codegen::{Bucket, Executor, KvCacheType, Rounding, fuse};
use tensorweld_driver::{
    Adapter, Api, Binding, BufferId, Dispatch, Driver, Error, KernelId, Language, MatrixUnit, ReadId, RecordingId,
    Result, RowWork, Source, Target, testing,
};
use tensorweld_formats::Format;
use tensorweld_gpu::{Compiled, Gpu, Precision, Settings};
use tensorweld_graph::{Anchor, Batch, Call, Scope, Type, Value};
use tensorweld_ops::{HeadOrder, Layers, append, attend, causal_conv, l2_norm, scan, select_rows};
use tensorweld_reference::testing::{Case, RESULT, Tensors, rows, run_sequences};

/// The size of the vocabulary.
const IDS: usize = 600;

/// A model with every kind of state, between an embedding table and an LM head that is tied to it.
fn model(head_input: for<'g> fn(Value<'g>) -> Value<'g>) -> Case {
    fn layers(s: Scope<'_>) -> Value<'_> {
        let x = l2_norm(rows(s, "table"), 1e-6);
        let [q, k, v] = ["q", "k", "v"].map(|name| l2_norm(s.linear(name, x, 128).reshape(&[2, 64]), 1e-6));
        let gate = x.slice(0..2).sigmoid();
        let scanned = scan(s, [q, k, v], gate, Some(gate), HeadOrder::Tiled);
        let filtered = causal_conv(v.flatten(), s.weight("taps"));
        attend(q * 30.0, append(s, k, v)).flatten().concat(scanned.flatten()).concat(filtered)
    }
    let tensors = Tensors::new(1).random("table", &[IDS, 384], Format::Q8_0).random("taps", &[128, 3], Format::F32);
    let tensors = ["q", "k", "v"].into_iter().fold(tensors, |all, name| all.random(name, &[128, 384], Format::Q4_0));
    tensors.build(|s| s.linear("table", head_input(layers(s)), IDS))
}

fn compile(case: &Case, target: Target, context: usize) -> tensorweld_codegen::Result<Compiled> {
    Compiled::new(
        fuse(case.lowered(Rounding::Int8)),
        Settings { target, batch: 128, context, sequences: 3, cache: KvCacheType::F16, precision: Precision::Half },
    )
}

fn random_ids(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..IDS as u32)).collect()
}

/// What a [`Spy`] has seen, and how it is to fail.
#[derive(Default)]
struct SpyState {
    calls: Vec<String>,
    /// How many more allocations succeed before one fails.
    allocations: Option<usize>,
    /// Whether kernels that use simdgroup matrices fail to compile.
    refuses_matrices: bool,
    /// The work of each launch of each recording.
    work: Vec<Vec<RowWork>>,
    context: usize,
}

/// A real driver that notes what it is asked, and fails on cue.
struct Spy {
    driver: Box<dyn Driver>,
    state: Arc<Mutex<SpyState>>,
}

impl Spy {
    fn note(&mut self, call: impl Into<String>) -> &mut dyn Driver {
        self.state.lock().unwrap().calls.push(call.into());
        &mut *self.driver
    }

    fn count_allocation(&mut self, bytes: usize, purpose: &str) -> Result<()> {
        let remaining = self.state.lock().unwrap().allocations.take();
        if remaining == Some(0) {
            return Err(Error::OutOfMemory { purpose: purpose.to_owned(), bytes });
        }
        self.state.lock().unwrap().allocations = remaining.map(|remaining| remaining - 1);
        Ok(())
    }
}

impl Driver for Spy {
    fn target(&self) -> Target {
        self.driver.target()
    }
    fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<BufferId> {
        self.allocate_growable(bytes, bytes, purpose)
    }
    fn allocate_growable(&mut self, bytes: usize, max_bytes: usize, purpose: &str) -> Result<BufferId> {
        self.count_allocation(bytes, purpose)?;
        self.note("allocate").allocate_growable(bytes, max_bytes, purpose)
    }
    fn grow_in_place(&mut self, buffer: BufferId, bytes: usize, purpose: &str) -> Result<bool> {
        self.count_allocation(bytes, purpose)?;
        self.note("grow").grow_in_place(buffer, bytes, purpose)
    }
    fn free(&mut self, buffer: BufferId) {
        self.note("free").free(buffer)
    }
    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        self.note("write").write(buffer, offset, bytes)
    }
    fn copy(&mut self, from: &Binding, to: BufferId, offset: usize) -> Result<()> {
        self.note("copy").copy(from, to, offset)
    }
    fn read(&mut self, from: &Binding, out: &mut [u8]) -> Result<()> {
        self.note(format!("read {}", out.len())).read(from, out)
    }
    fn start_read(&mut self, from: &Binding) -> Result<ReadId> {
        self.note(format!("start read {}", from.bytes.len())).start_read(from)
    }
    fn finish_read(&mut self, read: ReadId, out: &mut [u8]) -> Result<()> {
        self.note("finish read").finish_read(read, out)
    }
    fn compile(&mut self, sources: &[&Source], progress: &(dyn Fn(usize) + Sync)) -> Result<Vec<KernelId>> {
        let uses_matrices = |source: &&&Source| source.language == Language::Msl || source.text.contains("wmma");
        match sources.iter().find(uses_matrices).filter(|_| self.state.lock().unwrap().refuses_matrices) {
            Some(source) => {
                self.note("refuse");
                Err(Error::Compilation { kernel: source.name.clone(), log: "no such type".to_owned() })
            }
            None => self.note("compile").compile(sources, progress),
        }
    }
    fn record(&mut self, dispatches: Vec<Dispatch>, replay: Option<[u32; 2]>) -> Result<RecordingId> {
        self.state.lock().unwrap().work.push(dispatches.iter().map(|dispatch| dispatch.work).collect());
        self.note("record").record(dispatches, replay)
    }
    fn forget(&mut self, recording: RecordingId) {
        self.note("forget").forget(recording)
    }
    fn set_context(&mut self, tokens: usize) {
        self.state.lock().unwrap().context = tokens;
    }
    fn run(&mut self, recording: RecordingId, rows: [u32; 2]) -> Result<()> {
        self.note("run").run(recording, rows)
    }
    fn finish(&mut self) -> Result<()> {
        self.note("finish").finish()
    }
}

fn load(adapter: &Adapter, case: &Case, compiled: Compiled, spy: SpyState) -> (Gpu, Arc<Mutex<SpyState>>) {
    let spy = Arc::new(Mutex::new(spy));
    let driver = Box::new(Spy { driver: adapter.open().unwrap(), state: spy.clone() });
    (compiled.load(driver, &case.checkpoint, tensorweld_codegen::LoadSettings::DEFAULT).unwrap(), spy)
}

#[test]
fn small_buffers_split_weights_state_and_launches_and_change_no_bit() {
    let case = model(|x| x);
    let sequences = [random_ids(1, 200), random_ids(2, 131), random_ids(3, 9)];
    let want = run_sequences(&mut case.reference(Rounding::Int8, KvCacheType::F16), &sequences, &[200]).concat();
    let largest = want.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
    for adapter in testing::adapters() {
        let small = Target { buffer_bytes: 128 << 10, bindings: 12, ..adapter.target };
        let [whole, split] = [adapter.target, small].map(|target| compile(&case, target, 256).unwrap());
        let launches = |compiled: &Compiled| compiled.launches(Bucket::DECODE).concat().len();
        assert_eq!(launches(&split), launches(&whole) + 5, "the table and the head in three, and Q, K and V in two");

        let [(whole_limit, whole), (split_limit, split)] = [whole, split].map(|compiled| {
            let (mut gpu, spy) = load(&adapter, &case, compiled, SpyState::default());
            spy.lock().unwrap().calls.clear();
            let results = run_sequences(&mut gpu, &sequences, &[1, 2, 10, 10]).concat();
            assert!(gpu.max_pages() > 4, "it should have banks for more than one sequence's pages");
            assert!(gpu.reserve(1, gpu.max_pages() + 1).unwrap_err().to_string().contains("buffers can hold"));
            assert!(!spy.lock().unwrap().calls.contains(&"compile".to_owned()));
            (gpu.limit().unwrap().tokens, results)
        });
        assert_eq!([whole_limit, split_limit], [128, (128 << 10) / (4 * IDS)]);
        assert!(whole == split);
        // Activations are rounded twice, and may go either way.
        assert!(split.len() == want.len() && want.iter().zip(&split).all(|(a, b)| (a - b).abs() < 0.01 * largest));
    }
}

#[test]
fn a_sequence_goes_on_after_its_state_grows_or_fails_to() {
    let case = model(select_rows);
    let sequence = random_ids(1, 70);
    for adapter in testing::adapters() {
        let (mut gpu, spy) = load(&adapter, &case, compile(&case, adapter.target, 8192).unwrap(), SpyState::default());
        let forward = |gpu: &mut Gpu, range: std::ops::Range<usize>| {
            let mut batch = Batch::default();
            batch.push(0, range.start, &sequence[range], &[7, 3], 1);
            gpu.run(&batch).unwrap();
            gpu.output(RESULT).unwrap().to_vec()
        };
        let want = forward(&mut gpu, 0..70);
        forward(&mut gpu, 0..66);
        spy.lock().unwrap().allocations = Some(1);
        let message = gpu.reserve(3, 100).unwrap_err().to_string();
        assert!(message.contains("out of memory") && message.contains("--context"), "{message}");
        forward(&mut gpu, 66..68);
        spy.lock().unwrap().calls.clear();
        gpu.reserve(3, 100).unwrap();
        let calls = std::mem::take(&mut spy.lock().unwrap().calls);
        assert_eq!(calls.iter().all(|call| call == "grow"), adapter.api == Api::Cuda, "{calls:?}");
        assert!(forward(&mut gpu, 68..70) == want);
    }
}

#[test]
fn decoding_a_token_allocates_and_compiles_nothing_and_reads_only_token_ids() {
    let case = model(select_rows);
    for adapter in testing::adapters() {
        let (mut gpu, spy) = load(&adapter, &case, compile(&case, adapter.target, 256).unwrap(), SpyState::default());
        for position in 0..3 {
            spy.lock().unwrap().calls.clear();
            let mut batch = Batch::default();
            let mut samples = [Default::default()];
            batch.push(0, position, &[position as u32], &[0], 1);
            gpu.reserve(1, 1).unwrap();
            gpu.run(&batch).unwrap();
            gpu.sample(RESULT, &[SamplingParams::GREEDY], &mut samples).unwrap();
            assert_eq!(spy.lock().unwrap().calls, ["write", "run", "write", "run", "start read 4", "finish read"]);
            let logits = gpu.output(RESULT).unwrap();
            assert!(logits.iter().all(|&logit| logit <= logits[samples[0].token.unwrap() as usize]));
        }
    }
}

#[test]
fn a_batch_outside_the_reserved_state_is_refused() {
    let case = model(select_rows);
    for adapter in testing::adapters() {
        let (mut gpu, _) = load(&adapter, &case, compile(&case, adapter.target, 256).unwrap(), SpyState::default());
        for (slot, page) in [(1, 0), (0, 4)] {
            let mut batch = Batch::default();
            batch.push(slot, 0, &[1], &[page], 1);
            assert!(gpu.run(&batch).unwrap_err().to_string().contains("reserved"));
        }
    }
}

#[test]
fn dot_products_take_over_when_the_matrix_kernel_does_not_compile() {
    let case = model(|x| x);
    let sequences = [random_ids(1, 20)];
    for adapter in testing::adapters() {
        let [plain, fallen_back] = [None, Some(MatrixUnit::Simdgroup)].map(|matrix| {
            let compiled =
                compile(&case, Target { matrix, gemm: None, attention: None, ..adapter.target }, 256).unwrap();
            let (mut gpu, spy) =
                load(&adapter, &case, compiled, SpyState { refuses_matrices: true, ..SpyState::default() });
            assert_eq!(spy.lock().unwrap().calls[0] == "refuse", matrix.is_some());
            run_sequences(&mut gpu, &sequences, &[20])
        });
        assert!(plain == fallen_back);
    }
}

#[derive(Debug)]
struct Copied;

impl Anchor for Copied {
    fn name(&self) -> &'static str {
        "copied"
    }

    fn infer(&self, inputs: &[Type]) -> tensorweld_graph::Result<Type> {
        Ok(inputs[0])
    }

    fn reference(&self, call: Call<'_, '_>) {
        call.output.copy_from_slice(call.floats(0));
    }
}

#[test]
fn an_op_without_a_kernel_is_refused_by_name() {
    let case = model(|x| x.scope().anchor(Copied, &[x]));
    let message = compile(&case, Target::typical(Language::Cuda), 256).err().unwrap().to_string();
    assert!(message.contains("op copied") && message.contains("--device cpu"), "{message}");
}

#[test]
fn the_driver_is_told_the_work_of_matmuls_and_of_attention_at_its_depth() {
    let case = model(|x| x);
    for adapter in testing::adapters_with("wgpu", |adapter| adapter.api == tensorweld_driver::Api::Wgpu) {
        let (mut gpu, spy) = load(&adapter, &case, compile(&case, adapter.target, 256).unwrap(), SpyState::default());
        run_sequences(&mut gpu, &[random_ids(1, 128)], &[128]);
        let spy = spy.lock().unwrap();
        let macs = |context| spy.work[0].iter().map(|work| work.at(context)).sum::<u64>();
        assert_eq!(spy.context, 128);
        // Two heads multiply 64 values of each key and 64 of each value.
        assert_eq!(macs(200) - macs(100), 100 * 2 * 128);
        assert!(macs(0) >= (3 * 128 + IDS as u64) * 384);
    }
}
