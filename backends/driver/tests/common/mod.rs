//! A small kernel in each language, and helpers that run it.

use tensorweld_driver::{Access, Binding, BufferId, Dispatch, Driver, Grid, KernelId, Language, Source};

/// The words of a row, which one cube covers.
pub const WIDTH: usize = 256;

const WGSL: &str = "
@group(0) @binding(0) var<storage, read> addend: array<u32>;
@group(0) @binding(1) var<storage, read_write> input: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<u32>;
var<workgroup> tile: array<u32, 256>;
@compute @workgroup_size(256)
fn mirror(@builtin(local_invocation_index) unit: u32, @builtin(workgroup_id) cube: vec3<u32>) {
    tile[unit] = input[cube.x * 256 + unit];
    workgroupBarrier();
    output[cube.x * 256 + unit] = tile[255 - unit] + addend[0];
}";

const CUDA: &str = r#"
extern "C" __global__ void mirror(const unsigned* addend, const unsigned* input, unsigned* output) {
  extern __shared__ __align__(16) unsigned char dynamic_shared_mem[];
  unsigned* tile = reinterpret_cast<unsigned*>(dynamic_shared_mem);
  tile[threadIdx.x] = input[blockIdx.x * 256 + threadIdx.x];
  __syncthreads();
  output[blockIdx.x * 256 + threadIdx.x] = tile[255 - threadIdx.x] + addend[0];
}"#;

/// The test kernel, which reverses each row through shared memory and adds a constant.
pub fn mirror(language: Language) -> Source {
    Source {
        name: "mirror".into(),
        language,
        text: if language == Language::Cuda { CUDA } else { WGSL }.into(),
        buffers: vec![Access::Constant, Access::Read, Access::Write],
        units: WIDTH as u32,
        shared_bytes: 4 * WIDTH,
        starts_early: false,
    }
}

/// A launch with a cube for each row of the first row count.
pub fn dispatch(kernel: KernelId, bindings: &[&Binding]) -> Dispatch {
    let bindings = bindings.iter().copied().cloned().collect();
    Dispatch {
        kernel,
        bindings,
        grid: Grid { row_count_index: 0, rows_per_cube: 1, y: 1, z: 1 },
        work: Default::default(),
    }
}

/// Allocates a buffer that holds these words.
pub fn upload(driver: &mut dyn Driver, words: &[u32]) -> Binding {
    let buffer = driver.allocate(4 * words.len(), "a test").unwrap();
    driver.write(buffer, 0, bytemuck::cast_slice(words)).unwrap();
    first_words(buffer, words.len())
}

pub fn first_words(buffer: BufferId, words: usize) -> Binding {
    Binding { buffer, bytes: 0..4 * words }
}

pub fn download(driver: &mut dyn Driver, from: &Binding) -> Vec<u32> {
    let mut words = vec![u32::MAX; from.bytes.len() / 4];
    driver.read(from, bytemuck::cast_slice_mut(&mut words)).unwrap();
    words
}
