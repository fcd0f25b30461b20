//! Finds and loads a model.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorweld::{ChatTemplate, LoadOptions, LoadProgress, ModelFile, hub};

use crate::errors::exception;
use crate::keywords::{self, one_or_more, word};
use crate::log;
use crate::model::Model;
use crate::waiting::{Caller, in_background_reporting};

/// The arguments of a call to `progress`: a stage, what is done of it, and its total.
type Report = (&'static str, u64, u64);

/// The reports that Python has not yet had. Each stage has only its latest.
#[derive(Clone, Default)]
struct Reports(Arc<Mutex<Vec<Report>>>);

impl Reports {
    fn add(&self, stage: &'static str, done: u64, total: u64) {
        let mut reports = self.0.lock();
        reports.retain(|&(earlier, ..)| earlier != stage);
        reports.push((stage, done, total));
    }

    fn deliver(&self, listener: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Some(listener) = listener else { return Ok(()) };
        let reports = std::mem::take(&mut *self.0.lock());
        reports.into_iter().try_for_each(|report| listener.call1(report).map(drop))
    }
}

/// What `load` was asked for, besides the model.
#[derive(Default)]
struct Settings {
    options: LoadOptions,
    template: Option<ChatTemplate>,
}

impl Settings {
    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let options = &mut self.options;
        match name {
            "device" => options.devices = one_or_more(value, word)?,
            "split_mode" => options.split_mode = word(value)?,
            "split" => options.split = value.extract()?,
            "cpu_experts" => options.cpu_experts = value.extract()?,
            "expert_cache" => options.expert_cache = value.extract()?,
            "memory_limit" => options.memory_limits = one_or_more(value, |limit| limit.extract())?,
            "threads" => options.threads = value.extract()?,
            "context" => options.context = value.extract()?,
            "batch" => options.batch = value.extract()?,
            "parallel" => options.parallel = value.extract()?,
            "queue" => options.queue = value.extract()?,
            "kv_dtype" => options.kv_dtype = word(value)?,
            "activations" => options.activations = word(value)?,
            "no_drafts" => options.no_drafts = value.extract()?,
            "drafter" => options.drafter = value.extract()?,
            "lora" => options.lora = one_or_more(value, |path| path.extract())?,
            "adapters" => options.adapters = one_or_more(value, |path| path.extract())?,
            "mmproj" => options.projector = value.extract()?,
            "no_mmproj" => options.no_images = value.extract()?,
            "image_tokens" => options.image_tokens = value.extract()?,
            "spill_dir" => options.spill_dir = value.extract()?,
            "chat_template" => self.template = Some(ChatTemplate::new(&value.extract::<String>()?).map_err(exception)?),
            _ => return Err(keywords::unknown()),
        }
        Ok(())
    }

    fn load(self, model: PathBuf, reports: &Reports, caller: &Caller) -> tensorweld::Result<tensorweld::Model> {
        let Self { mut options, template } = self;
        let resolve = |name: PathBuf| {
            caller.check()?;
            let reports = reports.clone();
            hub::resolve(name, move |download| reports.add("download", download.done, download.total))
        };
        let mut file = ModelFile::open(resolve(model)?)?;
        if let Some(template) = template {
            file.set_chat_template(template);
        }
        options.drafter = options.drafter.filter(|_| !options.no_drafts).map(resolve).transpose()?;
        caller.check()?;
        file.load_with_progress(&options, |progress| {
            match progress {
                LoadProgress::Kernels { done, total } => reports.add("kernels", done, total),
                LoadProgress::Weights { done, total } => reports.add("weights", done, total),
                _ => {}
            }
            if caller.check().is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
    }
}

/// Loads a model by its path or hub id. `progress` is called on this thread.
#[pyfunction]
pub fn load(
    py: Python<'_>,
    model: PathBuf,
    options: &Bound<'_, PyDict>,
    progress: Option<&Bound<'_, PyAny>>,
) -> PyResult<Model> {
    log::start();
    let mut settings = Settings::default();
    keywords::for_each(options, |name, value| settings.set(name, value))?;
    let reports = Reports::default();
    let added = reports.clone();
    let work = move |caller: &Caller| settings.load(model, &added, caller);
    in_background_reporting(py, work, || reports.deliver(progress)).map(Model::new)
}
