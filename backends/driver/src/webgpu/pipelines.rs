//! Compiles kernel source to compute pipelines.

use wgpu::{Backend, Features};

use super::faults::{catch_panic, scoped};
use crate::cache::CacheEntry;
use crate::{Access, Error, Language, Result, Source};

/// A kernel that is compiled to a compute pipeline.
pub(super) struct Kernel {
    pub name: String,
    /// The number of buffers that the kernel takes.
    pub buffers: usize,
    pub layout: wgpu::BindGroupLayout,
    pub pipeline: wgpu::ComputePipeline,
}

/// Compiles one batch of kernels, from any thread.
pub(super) struct Compiler<'a> {
    device: &'a wgpu::Device,
    /// The pipeline cache, which only Vulkan needs. Metal and DirectX 12 keep their own.
    cache: Option<Cache>,
}

/// A pipeline cache, with its file on disk.
struct Cache {
    pipelines: wgpu::PipelineCache,
    entry: CacheEntry,
    /// What the file held, so that it is rewritten only if the cache changed.
    loaded: Option<Vec<u8>>,
}

impl<'a> Compiler<'a> {
    /// A compiler for the kernels of `batch`. Each batch has its own cache entry on disk, so that none grows without
    /// bound.
    pub fn new(device: &'a wgpu::Device, batch: &[&Source]) -> Self {
        let cached = !batch.is_empty() && device.features().contains(Features::PIPELINE_CACHE);
        Self { device, cache: cached.then(|| Cache::load(device, batch)).flatten() }
    }

    pub fn compile(&self, source: &Source) -> Result<Kernel> {
        let failed = |log: String| Error::Compilation { kernel: source.name.clone(), log };
        let backend = self.device.adapter_info().backend;
        let takes_msl = backend == Backend::Metal && self.device.features().contains(Features::PASSTHROUGH_SHADERS);
        if !(source.language == Language::Wgsl || source.language == Language::Msl && takes_msl) {
            return Err(failed(format!("{backend:?} does not take {:?} source", source.language)));
        }
        let built = catch_panic(|| scoped(self.device, || self.build(source))).map_err(failed)?;
        built.map_err(|error| failed(error.to_string()))
    }

    /// Writes the pipeline cache to disk, if it changed.
    pub fn save(self) {
        let Some(Cache { pipelines, entry, loaded }) = self.cache else { return };
        if let Some(data) = pipelines.get_data().filter(|data| loaded.as_ref() != Some(data)) {
            entry.store(&data);
        }
    }

    fn build(&self, source: &Source) -> Kernel {
        let label = Some(source.name.as_str());
        let module = self.module(source);
        let entry = |(binding, access): (u32, &Access)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                // wgpu tracks whole buffers, and forbids reading through one binding what another may write.
                ty: wgpu::BufferBindingType::Storage { read_only: *access == Access::Constant },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(&source.buffers).map(entry).collect();
        let layout =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let pipeline_layout =
            wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.device.create_pipeline_layout(&pipeline_layout)),
            module: &module,
            entry_point: label,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: self.cache.as_ref().map(|cache| &cache.pipelines),
        });
        Kernel { name: source.name.clone(), buffers: entries.len(), layout, pipeline }
    }

    #[allow(unsafe_code)]
    fn module(&self, source: &Source) -> wgpu::ShaderModule {
        let label = Some(source.name.as_str());
        let text = source.text.as_str().into();
        if source.language == Language::Msl {
            let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
                label,
                msl: Some(text),
                // Despite its name, this is the size of a workgroup.
                num_workgroups: (source.units, 1, 1),
                ..Default::default()
            };
            // SAFETY: Kernels are the engine's own and stay within their bindings, which wgpu numbers in order from 0.
            unsafe { self.device.create_shader_module_passthrough(descriptor) }
        } else {
            let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(text) };
            // SAFETY: Kernels are the engine's own: they stay within their bindings, and their loops end.
            unsafe { self.device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) }
        }
    }
}

impl Cache {
    #[allow(unsafe_code)]
    fn load(device: &wgpu::Device, batch: &[&Source]) -> Option<Self> {
        let info = device.adapter_info();
        let model = wgpu::util::pipeline_cache_key(&info)?;
        let mut key = vec![model.as_str(), &info.driver, &info.driver_info];
        key.extend(batch.iter().map(|source| source.text.as_str()));
        let entry = CacheEntry::new("wgpu", &key);
        let loaded = entry.load();
        let create = |data| {
            let descriptor = wgpu::PipelineCacheDescriptor { label: None, data, fallback: true };
            // SAFETY: The checksum shows that the data is what `get_data` returned for this device and driver.
            scoped(device, || unsafe { device.create_pipeline_cache(&descriptor) }).ok()
        };
        let pipelines = create(loaded.as_deref()).or_else(|| create(None))?;
        Some(Self { pipelines, entry, loaded })
    }
}
