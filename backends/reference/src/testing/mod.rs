//! Random weights, a driver of forward passes and a suite of cases, for tests and benchmarks of kernels. All of it
//! panics on misuse.

mod check;
pub mod suite;

pub use check::{Check, SCHEDULES};
use fastrand::Rng;
use half::{bf16, f16};
use tempfile::TempDir;
use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Format, Rotation};
use tensorweld_graph::{Batch, Builder, Error, Graph, Input, PAGE_TOKENS, Scope, Shape, Value, Weight, Weights};
use tensorweld_ops::{Routing, embed, silu};

use crate::Reference;
use tensorweld_codegen::{Executor, KvCacheType, Rounding, lower};

/// The rows of a table made by [`Tensors::rows`].
pub const VOCABULARY: usize = 97;

/// The most tokens in a batch of a case.
pub const BATCH: usize = 512;

/// A matrix of this name counts as rotated, by the identity, so its activations take the format's own groups.
pub const ROTATED: &str = "rotated";

/// The name of the one output of a [`Case`].
pub const RESULT: &str = "result";

/// Tensors for a test's file. Each is named `name.weight`.
pub struct Tensors {
    file: Gguf,
    /// Those whose format GGUF lacks.
    others: Vec<(String, Vec<usize>, Format, Vec<u8>)>,
    random: Rng,
}

impl Tensors {
    /// An empty file, whose random values follow this seed.
    pub fn new(seed: u64) -> Self {
        Self { file: Gguf::new("llama"), others: Vec::new(), random: Rng::with_seed(seed) }
    }

    /// Adds a tensor with these bytes.
    pub fn raw(mut self, name: &str, shape: &[usize], format: Format, bytes: &[u8]) -> Self {
        let name = format!("{name}.weight");
        if format == Format::I32 || Format::GGUF.contains(&format) {
            return Self { file: self.file.tensor(&name, shape, format, bytes), ..self };
        }
        self.others.push((name, shape.to_vec(), format, bytes.to_vec()));
        self
    }

    /// Adds a tensor of floats between −1 and 1, or of blocks with random bytes and scales of either sign.
    pub fn random(mut self, name: &str, shape: &[usize], format: Format) -> Self {
        let bytes = random_blocks(&mut self.random, format, shape.iter().product(), 1.0);
        self.raw(name, shape, format, &bytes)
    }

    /// Adds a table from which [`rows`] gives each token `width` random floats.
    pub fn rows(self, name: &str, width: usize) -> Self {
        self.random(name, &[VOCABULARY, width], Format::F32)
    }

    /// Adds such a table of small whole numbers.
    pub fn whole_rows(mut self, name: &str, width: usize) -> Self {
        let values: Vec<f32> = (0..VOCABULARY * width).map(|_| self.random.i8(-3..=3).into()).collect();
        self.raw(name, &[VOCABULARY, width], Format::F32, bytemuck::cast_slice(&values))
    }

    /// Adds such a table, whose values lie well away from where int8 rounding could go either way.
    pub fn rows_off_ties(mut self, name: &str, width: usize) -> Self {
        let mut values = Vec::new();
        for span in (0..VOCABULARY * width).filter(|at| (at % width).is_multiple_of(128)) {
            // Every group of a span has the same peak, whatever its size.
            let step = (0.5 + self.random.f32()) / 190.0;
            let code = |at| if at % 32 == 5 { 127.0 } else { f32::from(self.random.i8(-126..127)) + 0.3 };
            values.extend((0..128.min(width - span % width)).map(code).map(|code| code * step));
        }
        self.raw(name, &[VOCABULARY, width], Format::F32, bytemuck::cast_slice(&values))
    }

    /// Writes the file, and builds a graph over it with one output.
    pub fn build(self, model: impl for<'g> FnOnce(Scope<'g>) -> Value<'g>) -> Case {
        self.try_build(model).expect("a valid graph")
    }

    /// Writes the file and builds the graph, which may break a rule.
    pub fn try_build(self, model: impl for<'g> FnOnce(Scope<'g>) -> Value<'g>) -> tensorweld_graph::Result<Case> {
        let folder = TempDir::new().expect("a temporary folder");
        let path = folder.path().join("case.gguf");
        self.file.write(&path);
        let mut file = File(Checkpoint::open(&path).expect("a valid file"));
        for (name, shape, format, bytes) in self.others {
            file.0.add(&name, &shape, format, bytes).expect("a new name");
        }
        let builder = Builder::new(&file);
        let graph = builder.finish(&[(RESULT, model(builder.root()))])?;
        drop(builder);
        Ok(Case { graph, checkpoint: file.0, _folder: folder })
    }
}

/// `count` weights: floats within `±size`, or blocks with random codes and scales, whose weights are some times larger.
pub fn random_blocks(random: &mut Rng, format: Format, count: usize, size: f32) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(count)];
    random.fill(&mut bytes);
    for block in bytes.chunks_mut(format.block_bytes()) {
        set_scales(format, block, &mut || (2.0 * random.f32() - 1.0) * size);
    }
    bytes
}

/// Overwrites the floats in a block, which random bytes could make infinite, each with about the next of `values`.
/// Where they multiply large integers, they are made smaller to match.
fn set_scales(format: Format, block: &mut [u8], values: &mut dyn FnMut() -> f32) {
    use tensorweld_formats::unpack::ScaleCoding;

    let float_bits = |floats: Format, value: f32| match floats {
        Format::F16 => f16::from_f32(value).to_bits().into(),
        Format::BF16 => bf16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    };
    let Some(layout) = format.block_layout() else {
        if format.is_float() {
            block.copy_from_slice(&u32::to_le_bytes(float_bits(format, values()))[..format.block_bytes()]);
        }
        return;
    };
    let divisor = match format {
        Format::Q2_K | Format::IQ1_S | Format::IQ1_M | Format::IQ4_NL => 8.0,
        Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S => 8.0,
        Format::Q3_K => 16.0,
        Format::IQ3_XXS | Format::IQ3_S => 32.0,
        Format::Q4_K | Format::Q5_K => 64.0,
        Format::Q6_K | Format::IQ4_XS => 256.0,
        _ => 1.0,
    };
    for field in [layout.d, layout.m].iter().filter(|field| field.count() > 0) {
        field.write(block, 0, float_bits(layout.floats, values() / divisor));
    }
    for sub_block in 0..layout.scales.count() {
        let scale = match layout.scale_coding {
            ScaleCoding::E8M0 => values().to_bits() >> 23,
            ScaleCoding::E4M3 => (values().abs().min(2.0) * 56.0) as u32,
            _ => return,
        };
        layout.scales.write(block, sub_block, scale);
    }
}

/// Each token's row of a table.
pub fn rows<'g>(s: Scope<'g>, table: &str) -> Value<'g> {
    embed(s.input(Input::Tokens), s.weight(table))
}

/// A mixture of SwiGLU experts over the tensors `ffn_gate_exps`, `ffn_up_exps` and `ffn_down_exps`.
pub fn swiglu_experts<'g>(s: Scope<'g>, routing: Routing<'g>, x: Value<'g>, intermediate_size: usize) -> Value<'g> {
    let project = |name| routing.linear(s, name, x, intermediate_size);
    let activated = silu(project("ffn_gate_exps")) * project("ffn_up_exps");
    routing.combine(routing.linear(s, "ffn_down_exps", activated, x.shape().last()))
}

struct File(Checkpoint);

impl Weights for File {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        let tensor = self.0.tensor(name).ok_or_else(|| Error(format!("tensor {name} is missing")))?;
        let shape = Shape::new(&tensor.shape)?;
        let rotation = name.starts_with(ROTATED).then_some(Rotation { block: 1, signed: false, regroup: None });
        Ok(Weight { tensor: name.to_owned(), first_row: 0, shape, format: tensor.format, rotation, shard: None })
    }
}

/// A graph and its weights.
pub struct Case {
    /// The graph as it was built.
    pub graph: Graph,
    /// The file that has its weights.
    pub checkpoint: Checkpoint,
    _folder: TempDir,
}

impl Case {
    /// The graph after the passes.
    pub fn lowered(&self, rounding: Rounding) -> Graph {
        lower(&self.graph, None, rounding).expect("a valid graph")
    }

    /// The reference backend. It rounds activations exactly where the CPU does.
    pub fn reference(&self, rounding: Rounding, cache: KvCacheType) -> Reference {
        Reference::load(self.lowered(rounding), &self.checkpoint, cache, BATCH).expect("a loadable graph")
    }
}

/// The positions that [`run_sequences`] marks as images, as far as each batch reaches. They cross pages.
const IMAGES: [std::ops::Range<usize>; 3] = [3..12, 12..14, 50..135];

/// Runs whole sequences side by side, and returns each one's rows of a graph whose output has a row per token. Each
/// forward pass takes up to the next of `chunks` tokens from every sequence. The sequences' pages are interleaved.
/// A sequence's LoRA adapter is its length modulo four.
pub fn run_sequences(executor: &mut dyn Executor, sequences: &[Vec<u32>], chunks: &[usize]) -> Vec<Vec<f32>> {
    let longest = sequences.iter().map(Vec::len).max().unwrap_or(0);
    let pages = longest.div_ceil(PAGE_TOKENS);
    executor.reserve(sequences.len(), sequences.len() * pages).expect("memory for the state");
    let mut results = vec![Vec::new(); sequences.len()];
    let mut batch = Batch::default();
    let mut position = 0;
    for chunk in chunks.iter().cycle() {
        if position >= longest {
            break;
        }
        batch.clear();
        for (slot, sequence) in sequences.iter().enumerate().filter(|(_, sequence)| position < sequence.len()) {
            let tokens = &sequence[position..sequence.len().min(position + chunk)];
            let table: Vec<u32> = (0..pages).rev().map(|page| (page * sequences.len() + slot) as u32).collect();
            batch.push(slot, position, tokens, &table, tokens.len());
            batch.set_adapter(sequence.len() % 4);
            let end = position + tokens.len();
            for image in IMAGES.into_iter().filter(|image| image.start < end && position < image.end) {
                batch.mark_image(image.start..image.end.min(end));
            }
        }
        executor.run(&batch).expect("a step within bounds");
        let output = executor.output(RESULT).expect("a working device");
        let segments = batch.segments();
        let width = output.len() / segments[segments.len() - 1].tokens.end;
        for segment in segments {
            results[segment.slot].extend(&output[segment.tokens.start * width..segment.tokens.end * width]);
        }
        position += chunk;
    }
    results
}

/// Random ids below [`VOCABULARY`].
pub fn random_tokens(seed: u64, length: usize) -> Vec<u32> {
    let mut random = Rng::with_seed(seed);
    (0..length).map(|_| random.u32(..VOCABULARY as u32)).collect()
}
