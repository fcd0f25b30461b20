//! Tests an op on every backend of this machine, for accuracy and for batch invariance.

use std::fmt;

use tensorweld_codegen::{NO_PROGRESS, Rounding};
use tensorweld_cpu::Isa;
use tensorweld_formats::Format;
use tensorweld_graph::{Scope, Value};
use tensorweld_models::Model;
use tensorweld_reference::testing::{Check, SCHEDULES, Tensors, VOCABULARY, rows};

use crate::device::Machine;
use crate::engine::{Blueprint, executor};
use crate::placement::Placement;
use crate::{Activations, Device, Error, InstructionSet, KvDtype, LoadOptions, Result, devices};

/// Enough to cross a page of the cache, and for every size of step.
const TOKENS: usize = 100;

/// An op's operands, filled with random values between −1 and 1.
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
    /// Such as `cpu (avx2, 3 threads)`. An op without a GPU kernel has the CPU beside the GPU.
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
    /// With an input of each of these row shapes.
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

    /// The [error](Outcome::error) that is allowed. The default is 10⁻⁴.
    pub fn with_tolerance(self, tolerance: f32) -> Self {
        Self { tolerance, ..self }
    }

    /// The default is the CPU and every usable GPU, software ones included.
    pub fn with_devices(self, devices: &[Device]) -> Self {
        Self { devices: Some(devices.to_vec()), ..self }
    }

    /// Runs the op, which gives floats for each token, on each device and each of the CPU's instruction sets.
    ///
    /// Its results must match the reference's. Their bits must be the same in steps of any size, beside another
    /// sequence, on any number of threads, and after wrong drafts were taken back. The error names what was not.
    pub fn run(&self, op: impl for<'g> Fn(Scope<'g>, &[Value<'g>]) -> Value<'g>) -> Result<Vec<Outcome>> {
        let mut tensors = Tensors::new(0);
        for (at, axes) in self.inputs.iter().enumerate() {
            tensors = tensors.rows(&format!("input_{at}"), axes.iter().product());
        }
        let tensors =
            self.weights.iter().fold(tensors, |tensors, (name, axes)| tensors.random(name, axes, Format::F32));
        let case = tensors.try_build(|s| {
            let inputs = self.inputs.iter().enumerate().map(|(at, axes)| rows(s, &format!("input_{at}")).reshape(axes));
            op(s, &Vec::from_iter(inputs))
        });
        let mut check = Check::new(String::new(), case.map_err(Error::compiling)?, TOKENS, self.tolerance);
        tensorweld_codegen::lower(&check.case.graph, None, Rounding::None).map_err(Error::compiling)?;
        let (want, mut outcomes) = (check.expected(), Vec::new());
        if !want.iter().all(|x| x.is_finite()) || want.iter().all(|&x| x == 0.0) {
            return Err(Error::Model(
                "the reference's results are all zero or not all finite, so they prove nothing".into(),
            ));
        }

        let usable = || devices().devices.into_iter().filter(|it| it.unusable.is_none()).map(|it| it.device).collect();
        for device in self.devices.clone().unwrap_or_else(usable) {
            let sets = Isa::available().into_iter().map(|isa| isa.to_string().parse().ok());
            for instruction_set in if device == Device::Cpu { sets.collect() } else { vec![None] } {
                outcomes.push(examine(&mut check, device, instruction_set, &want)?);
            }
        }
        Ok(outcomes)
    }
}

fn examine(
    check: &mut Check,
    device: Device,
    instruction_set: Option<InstructionSet>,
    want: &[f32],
) -> Result<Outcome> {
    let load = |threads| {
        let (activations, kv_dtype, threads) = (Activations::F32, KvDtype::F32, Some(threads));
        let options = LoadOptions {
            devices: vec![device],
            instruction_set,
            threads,
            activations,
            kv_dtype,
            ..LoadOptions::default()
        };
        let graph = check.case.graph.clone();
        let model =
            Model { family: "test", graph, context_length: 512, vocabulary: VOCABULARY, layers: 1, dflash: None };
        let blueprint = Blueprint::of(&check.case.checkpoint, model, &options);
        let mut placement = Placement::for_loading(&blueprint, &options, &Machine::this())?;
        Ok::<_, Error>((placement.label(), executor(&blueprint, &mut placement, [NO_PROGRESS; 2])?))
    };
    let ((backend, mut executor), single) = (load(3)?, (device == Device::Cpu).then(|| load(1)).transpose()?);
    check.name.clone_from(&backend);
    let got = check.results(&mut *executor);
    let error = check.accuracy(&got, want).map_err(Error::Model)?;
    SCHEDULES.iter().try_for_each(|chunks| check.exactness(&mut *executor, chunks, &got)).map_err(Error::Model)?;
    check.rollback(&mut *executor, &got).map_err(Error::Model)?;
    if let Some((label, mut executor)) = single {
        check.name = label;
        check.exactness(&mut *executor, &[TOKENS], &got).map_err(Error::Model)?;
    }
    Ok(Outcome { backend, error })
}
