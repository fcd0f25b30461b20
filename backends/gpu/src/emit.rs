//! Turns a kernel into source, through cubecl's compilers.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{PoisonError, RwLock};

use cubecl::ir::{ElemType, UIntKind};
use cubecl::prelude::{ExecutionMode, KernelDefinition};
use cubecl::{Compiler, Info};
use cubecl_cpp::shared::{Dialect, SharedMemory, type_vectorized_definitions};
use cubecl_cpp::{ComputeKernel, MslCompiler};
use tensorweld_driver::{Access, Language, Source, Target};
use tensorweld_graph::{Error, Result, ensure};

use crate::definition::{Definition, Kernel, Start, UNITS};
use crate::intrinsics::{self, replace_once};
use crate::template::Template;

/// The source of a kernel in the target's language, with `name` as its entry point. It is the same on every call.
pub(crate) fn emit(kernel: &dyn Kernel, target: Target, name: &str) -> Result<Source> {
    // cubecl numbers its C++ temporaries by one counter for all threads, which each compilation resets. The few kernels
    // that have any are written again, alone.
    static TEMPORARIES: RwLock<()> = RwLock::new(());
    let together = TEMPORARIES.read().unwrap_or_else(PoisonError::into_inner);
    let source = write_source(kernel, target, name)?;
    drop(together);
    if !source.text.contains("_tmp_") {
        return Ok(source);
    }
    let _alone = TEMPORARIES.write().unwrap_or_else(PoisonError::into_inner);
    write_source(kernel, target, name)
}

fn write_source(kernel: &dyn Kernel, target: Target, name: &str) -> Result<Source> {
    let (definition, buffers) = Definition::build(kernel, target, name);
    let language = kernel.language(target);
    let starts_early = language == Language::Cuda && kernel.start() != Start::Late;
    let template = kernel.template();
    let (text, shared_bytes) = match language {
        #[cfg(feature = "cuda")]
        Language::Cuda => {
            let (text, shared_bytes) = print_cpp(compile::<cubecl::cuda::CudaCompiler>(definition)?);
            // NVRTC has all that kernels use built in, so users need no headers.
            let text = replace_once(&text, "#include <cuda_runtime.h>\n", "").replace("#include <mma.h>\n", "");
            // Told only the size of a cube, ptxas spills to fit one more on a multiprocessor. Any kernel fits once.
            let bounds = template.as_ref().map_or(" ".to_owned(), |it| format!("__launch_bounds__({}, 1) ", it.units));
            let text = replace_once(&text, &format!("__launch_bounds__({UNITS})"), &bounds);
            (if starts_early { mark_changing_buffers(text, &buffers, kernel.start()) } else { text }, shared_bytes)
        }
        Language::Msl => print_cpp(compile::<MslCompiler>(definition)?),
        #[cfg(feature = "wgpu")]
        Language::Wgsl => {
            let mut shader = compile::<cubecl::wgpu::WgslCompiler>(definition)?;
            shader.info = Info::default();
            (mark_constant_buffers(shader.to_string(), &buffers), shader.shared_memory_bytes())
        }
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => {
            return Err(Error(format!(
                "this build leaves out the feature that writes .{} kernels",
                language.extension()
            )));
        }
    };
    let Target { bindings, shared_bytes: room, card, .. } = target;
    let room = card.filter(|_| template.is_some()).map_or(room, |card| card.shared_bytes);
    let shared_bytes = template.as_ref().map_or(shared_bytes, |it| it.shared_bytes.max(shared_bytes));
    ensure!(
        buffers.len() <= bindings && shared_bytes <= room,
        "kernel {name} needs {} buffers and {shared_bytes} bytes of shared memory, and the device has {bindings} and \
         {room}; run this model with --device cpu",
        buffers.len(),
    );
    let text = intrinsics::link(&text, language, &template.as_ref().map_or(String::new(), Template::text));
    let units = template.map_or(UNITS, |it| it.units) as u32;
    Ok(Source { name: name.to_owned(), language, text, buffers, units, shared_bytes, starts_early })
}

fn compile<C: Compiler + Default>(definition: KernelDefinition) -> Result<C::Representation> {
    let (name, index) = (definition.options.kernel_name.clone(), ElemType::UInt(UIntKind::U32).into());
    C::default()
        .compile(definition, &Default::default(), ExecutionMode::Unchecked, index)
        .map_err(|cause| Error(format!("cubecl cannot compile kernel {name}: {cause}; --device cpu needs no kernel")))
}

/// Sizes are compiled in, so the buffer of lengths that cubecl adds is dropped.
fn print_cpp<D: Dialect>(mut kernel: ComputeKernel<D>) -> (String, usize) {
    (kernel.info, kernel.flags.has_info) = (Info::default(), false);
    (kernel.body.info_by_ptr, kernel.body.has_dynamic_meta) = (false, false);

    // cubecl overlaps arrays whose uses do not, which would need barriers that the kernels do not have.
    let (arrays, mut end) = (&mut kernel.body.shared_memories, 0);
    arrays.sort_by_key(|(SharedMemory::Array { index, .. } | SharedMemory::Value { index, .. })| *index);
    for array in arrays {
        let bytes = array.size().next_multiple_of(16);
        let (SharedMemory::Array { offset, .. } | SharedMemory::Value { offset, .. }) = array;
        (*offset, end) = (end, end + bytes);
    }

    // cubecl would define these in the order of a hash table.
    let define = |item| fmt::from_fn(|f| type_vectorized_definitions(f, &[item].into())).to_string();
    let vectors = String::from_iter(kernel.items.drain().map(define).collect::<BTreeSet<_>>());
    let vectors = vectors.replace("__align__", "alignas");
    (replace_once(&kernel.to_string(), "struct info_st", &format!("{vectors}\n\nstruct info_st")), end)
}

/// cubecl promises that inputs never change, which would let their loads move above the wait for them. That holds only for
/// constants and for the first buffer, which the host writes.
#[cfg(feature = "cuda")]
fn mark_changing_buffers(text: String, buffers: &[Access], start: Start) -> String {
    let changing = buffers.iter().enumerate().filter(|&(at, &access)| match start {
        Start::Prefetching => access != Access::Write,
        _ => at > 0 && access == Access::Read,
    });
    changing
        .fold(text, |text, (at, _)| replace_once(&text, &format!("__restrict__ buffer_{at}"), &format!("buffer_{at}")))
}

/// cubecl declares every buffer writable, which costs barriers and the read-only cache.
#[cfg(feature = "wgpu")]
fn mark_constant_buffers(text: String, buffers: &[Access]) -> String {
    let constant = buffers.iter().enumerate().filter(|(_, access)| **access == Access::Constant);
    constant
        .fold(text, |text, (at, _)| text.replace(&format!("read_write> buffer_{at}_"), &format!("read> buffer_{at}_")))
}
