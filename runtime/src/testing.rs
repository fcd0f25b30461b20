//! Tests an op on every backend of this machine, for accuracy and for batch invariance.

use std::fmt;

use tensorweld_codegen::{LoadSettings, Rounding};
use tensorweld_cpu::Isa;
use tensorweld_formats::Format;
use tensorweld_graph::{Scope, Value};
use tensorweld_models::Model;
use tensorweld_reference::testing::{Check, SCHEDULES, Tensors, VOCABULARY, rows};

use crate::device::Machine;
use crate::kv_cache::Capacity;
use crate::load::{ModelSpec, Placement, load_executor};
use crate::{Activations, Device, Error, InstructionSet, KvDtype, LoadOptions, Result, devices};

/// The length of a test's sequence: enough to cross a page of the KV cache, and to reach every batch-size bucket.
const TOKENS: usize = 100;

/// A test of one op. Its operands are filled with random values between −1 and 1.
pub struct OpTest {
    inputs: Vec<Vec<usize>>,
    weights: Vec<(String, Vec<usize>)>,
    tolerance: f32,
    devices: Option<Vec<Device>>,
}

/// How an op did on one backend.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// The backend, such as `cpu (avx2, 3 threads)`. An op without a GPU kernel has the CPU beside the GPU.
    pub backend: String,
    /// The largest difference from the reference, as a share of the largest result.
    pub error: f32,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: within {:.1e} of the reference, and the same in every batch", self.backend, self.error)
    }
}

impl OpTest {
    /// A test with an input of each of these row shapes.
    pub fn new(inputs: &[&[usize]]) -> Self {
        Self {
            inputs: inputs.iter().map(|axes| axes.to_vec()).collect(),
            weights: Vec::new(),
            tolerance: 1e-4,
            devices: None,
        }
    }

    /// Adds what [`Scope::weight`] finds under this name.
    pub fn with_weight(mut self, name: &str, axes: &[usize]) -> Self {
        self.weights.push((name.to_owned(), axes.to_vec()));
        self
    }

    /// Sets the [error](Outcome::error) that is allowed. The default is 10⁻⁴.
    pub fn with_tolerance(self, tolerance: f32) -> Self {
        Self { tolerance, ..self }
    }

    /// Sets the devices to test on. The default is the CPU and every usable GPU, software ones included.
    pub fn with_devices(self, devices: &[Device]) -> Self {
        Self { devices: Some(devices.to_vec()), ..self }
    }

    /// Runs the op, which gives floats for each token, on each device and each of the CPU's instruction sets.
    ///
    /// Its results must match the reference's. Their bits must be the same in batches of any size, beside another
    /// sequence, on any number of threads, and after wrong drafts were taken back. The error names what was not.
    pub fn run(&self, op: impl for<'g> Fn(Scope<'g>, &[Value<'g>]) -> Value<'g>) -> Result<Vec<Outcome>> {
        let mut tensors = Tensors::new(0);
        for (index, axes) in self.inputs.iter().enumerate() {
            tensors = tensors.rows(&format!("input_{index}"), axes.iter().product());
        }
        let tensors =
            self.weights.iter().fold(tensors, |tensors, (name, axes)| tensors.random(name, axes, Format::F32));
        let case = tensors.try_build(|s| {
            let inputs =
                self.inputs.iter().enumerate().map(|(index, axes)| rows(s, &format!("input_{index}")).reshape(axes));
            op(s, &Vec::from_iter(inputs))
        });
        let mut check = Check::new(String::new(), case.map_err(Error::from_backend)?, TOKENS, self.tolerance);
        tensorweld_codegen::lower(&check.case.graph, None, Rounding::None).map_err(Error::from_backend)?;
        let want = check.expected();
        let mut outcomes = Vec::new();
        if !want.iter().all(|x| x.is_finite()) || want.iter().all(|&x| x == 0.0) {
            return Err(Error::Model(
                "the reference's results are all zero or not all finite, so they prove nothing".into(),
            ));
        }

        let usable =
            || devices().devices.into_iter().filter(|info| info.unusable.is_none()).map(|info| info.device).collect();
        for device in self.devices.clone().unwrap_or_else(usable) {
            let sets = Isa::available().into_iter().map(|isa| isa.to_string().parse().ok());
            for instruction_set in if device == Device::Cpu { sets.collect() } else { vec![None] } {
                outcomes.push(examine(&mut check, device, instruction_set, &want)?);
            }
        }
        Ok(outcomes)
    }
}

/// Puts an executor that needs no memory in place of a model's own, to measure the scheduler alone. It is no stable
/// interface.
#[doc(hidden)]
pub fn replace_executor(model: &crate::Model, executor: Box<dyn tensorweld_codegen::Executor>) {
    let runner = &mut model.worker.lock().runner;
    runner.executor = executor;
    runner.capacity = Capacity { slots: usize::MAX, pages: usize::MAX };
}

/// The way of a forward pass through a model's devices, for a pipeline that is to [replace](replace_executor) its
/// executor. It is no stable interface.
#[doc(hidden)]
pub fn pipeline_schedule(model: &crate::Model) -> tensorweld_codegen::PipelineSchedule {
    model.layout.schedule.clone()
}

/// Runs the check on one backend, whose results must be near `want`.
fn examine(
    check: &mut Check,
    device: Device,
    instruction_set: Option<InstructionSet>,
    want: &[f32],
) -> Result<Outcome> {
    let load = |threads| {
        let activations = Activations::F32;
        let kv_dtype = KvDtype::F32;
        let threads = Some(threads);
        let options = LoadOptions {
            devices: vec![device],
            instruction_set,
            threads,
            activations,
            kv_dtype,
            ..LoadOptions::default()
        };
        let graph = check.case.graph.clone();
        let model = Model {
            family: "test",
            graph,
            context_length: 512,
            vocabulary: VOCABULARY,
            layers: 1,
            dflash: None,
            has_long_rope: false,
            pooler: None,
            adapter_tensors: Vec::new(),
        };
        let spec = ModelSpec::from_graph(&check.case.checkpoint, model, &options);
        let mut placement = Placement::for_loading(&spec, &options, &Machine::this())?;
        Ok::<_, Error>((placement.label(), load_executor(&spec, &mut placement, LoadSettings::DEFAULT)?.0))
    };
    let (backend, mut executor) = load(3)?;
    let single_threaded = (device == Device::Cpu).then(|| load(1)).transpose()?;
    check.name.clone_from(&backend);
    let got = check.results(&mut *executor);
    let error = check.accuracy(&got, want).map_err(Error::Model)?;
    SCHEDULES.iter().try_for_each(|chunks| check.exactness(&mut *executor, chunks, &got)).map_err(Error::Model)?;
    check.rollback(&mut *executor, &got).map_err(Error::Model)?;
    if let Some((label, mut executor)) = single_threaded {
        check.name = label;
        check.exactness(&mut *executor, &[TOKENS], &got).map_err(Error::Model)?;
    }
    Ok(Outcome { backend, error })
}
