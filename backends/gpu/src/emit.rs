//! Turns a kernel into source: cubecl's compilers print it, and a few [edits](crate::edit) correct what they print.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{PoisonError, RwLock};

use cubecl::ir::{ElemType, UIntKind};
use cubecl::prelude::{ExecutionMode, KernelDefinition};
use cubecl::{Compiler, Info};
use cubecl_cpp::shared::{Dialect, SharedMemory, type_vectorized_definitions};
use cubecl_cpp::{ComputeKernel, MslCompiler};
use tensorweld_driver::{Language, Source, Target};
use tensorweld_graph::{Error, Result, ensure};

use crate::definition::{Definition, Kernel, Start, UNITS};
use crate::edit::replace_only;
use crate::intrinsics;
use crate::template::Template;

/// The text that cubecl printed for a kernel, with its intrinsics still unresolved.
struct Printed {
    text: String,
    /// The size of the shared memory that cubecl declared.
    shared_bytes: usize,
}

/// The source of a kernel in the target's language, with `name` as its entry point. It is the same on every call.
pub(crate) fn emit(kernel: &dyn Kernel, target: Target, name: &str) -> Result<Source> {
    // cubecl numbers its C++ temporaries by one counter for all threads, which each compilation resets. The few kernels
    // that have any are written again, alone.
    static TEMPORARIES: RwLock<()> = RwLock::new(());
    let shared_lock = TEMPORARIES.read().unwrap_or_else(PoisonError::into_inner);
    let source = write_source(kernel, target, name)?;
    drop(shared_lock);
    if !source.text.contains("_tmp_") {
        return Ok(source);
    }
    let _exclusive_lock = TEMPORARIES.write().unwrap_or_else(PoisonError::into_inner);
    write_source(kernel, target, name)
}

fn write_source(kernel: &dyn Kernel, target: Target, name: &str) -> Result<Source> {
    let (definition, buffers) = Definition::build(kernel, target, name);
    let intrinsic_count = intrinsics::count_calls(&definition.body);
    let language = kernel.language(target);
    let template = kernel.template();
    let printed = match language {
        #[cfg(feature = "cuda")]
        Language::Cuda => cuda::print(definition, &buffers, kernel.start(), template.as_ref())?,
        Language::Msl => print_cpp(compile::<MslCompiler>(definition)?)?,
        #[cfg(feature = "wgpu")]
        Language::Wgsl => wgsl::print(definition, &buffers)?,
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => {
            let extension = language.extension();
            return Err(Error(format!("this build leaves out the feature that writes .{extension} kernels")));
        }
    };

    // Only a template may use all of a multiprocessor's shared memory.
    let max_shared_bytes =
        target.card.filter(|_| template.is_some()).map_or(target.shared_bytes, |card| card.shared_bytes);
    let shared_bytes = printed.shared_bytes.max(template.as_ref().map_or(0, |template| template.shared_bytes));
    ensure!(
        buffers.len() <= target.bindings && shared_bytes <= max_shared_bytes,
        "kernel {name} needs {} buffers and {shared_bytes} bytes of shared memory, and the device has {} and \
 {max_shared_bytes}; run this model with --device cpu",
        buffers.len(),
        target.bindings,
    );

    let headers = template.as_ref().map_or(String::new(), Template::text);
    let text = intrinsics::link(&printed.text, intrinsic_count, language, &headers)?;
    let units = template.map_or(UNITS, |template| template.units) as u32;
    let starts_early = language == Language::Cuda && kernel.start() != Start::Late;
    Ok(Source { name: name.to_owned(), language, text, buffers, units, shared_bytes, starts_early })
}

fn compile<C: Compiler + Default>(definition: KernelDefinition) -> Result<C::Representation> {
    let name = definition.options.kernel_name.clone();
    let index = ElemType::UInt(UIntKind::U32).into();
    C::default()
        .compile(definition, &Default::default(), ExecutionMode::Unchecked, index)
        .map_err(|cause| Error(format!("cubecl cannot compile kernel {name}: {cause}; --device cpu needs no kernel")))
}

/// Prints a kernel as CUDA or MSL.
fn print_cpp<D: Dialect>(mut kernel: ComputeKernel<D>) -> Result<Printed> {
    // Sizes are compiled in, so the buffer of lengths that cubecl adds is dropped.
    kernel.info = Info::default();
    kernel.flags.has_info = false;
    kernel.body.info_by_ptr = false;
    kernel.body.has_dynamic_meta = false;

    // cubecl overlaps shared arrays whose uses do not, which would need barriers that the kernels do not have.
    let arrays = &mut kernel.body.shared_memories;
    arrays.sort_by_key(|(SharedMemory::Array { index, .. } | SharedMemory::Value { index, .. })| *index);
    let mut shared_bytes = 0;
    for array in arrays {
        let bytes = array.size().next_multiple_of(16);
        let (SharedMemory::Array { offset, .. } | SharedMemory::Value { offset, .. }) = array;
        *offset = shared_bytes;
        shared_bytes += bytes;
    }

    // cubecl would define the vector types in the order of a hash table, and with an attribute that only CUDA has.
    let mut vector_types = BTreeSet::new();
    for item in kernel.items.drain() {
        let definition = fmt::from_fn(|f| type_vectorized_definitions(f, &[item].into())).to_string();
        // A scalar needs no definition.
        if !definition.is_empty() {
            vector_types.insert(replace_only(&definition, "__align__", "alignas")?);
        }
    }
    let vector_types = String::from_iter(vector_types);
    let text = replace_only(&kernel.to_string(), "struct info_st", &format!("{vector_types}\n\nstruct info_st"))?;
    Ok(Printed { text, shared_bytes })
}

#[cfg(feature = "cuda")]
mod cuda {
    use tensorweld_driver::Access;

    use super::*;

    pub(super) fn print(
        definition: KernelDefinition,
        buffers: &[Access],
        start: Start,
        template: Option<&Template>,
    ) -> Result<Printed> {
        let kernel = compile::<cubecl::cuda::CudaCompiler>(definition)?;
        let uses_tensor_cores = kernel.flags.inst_wmma;
        let Printed { mut text, shared_bytes } = print_cpp(kernel)?;

        // NVRTC has all that kernels use built in, so users need no headers.
        text = replace_only(&text, "#include <cuda_runtime.h>\n", "")?;
        if uses_tensor_cores {
            text = replace_only(&text, "#include <mma.h>\n", "")?;
        }

        // Told only the size of a cube, ptxas spills to fit one more on a multiprocessor. Any kernel fits once.
        let bounds = template.map_or(" ".to_owned(), |template| format!("__launch_bounds__({}, 1) ", template.units));
        text = replace_only(&text, &format!("__launch_bounds__({UNITS})"), &bounds)?;

        Ok(Printed { text: remove_restrict(text, buffers, start)?, shared_bytes })
    }

    /// Takes `__restrict__` off the inputs that an earlier launch may still be writing when the kernel starts.
    ///
    /// cubecl promises that inputs never change, which would let their loads move above the wait for them. That holds
    /// only for constants and for the first buffer, which the host writes.
    pub(super) fn remove_restrict(mut text: String, buffers: &[Access], start: Start) -> Result<String> {
        for (index, &access) in buffers.iter().enumerate() {
            let may_change = match start {
                Start::Late => false,
                Start::WaitsFirst | Start::WaitsInBody => index > 0 && access == Access::Read,
                Start::PinsLoads => access != Access::Write,
            };
            if may_change {
                text = replace_only(&text, &format!("__restrict__ buffer_{index}"), &format!("buffer_{index}"))?;
            }
        }
        Ok(text)
    }
}

#[cfg(feature = "wgpu")]
mod wgsl {
    use tensorweld_driver::Access;

    use super::*;

    pub(super) fn print(definition: KernelDefinition, buffers: &[Access]) -> Result<Printed> {
        let mut shader = compile::<cubecl::wgpu::WgslCompiler>(definition)?;
        shader.info = Info::default();
        let text = mark_read_only(shader.to_string(), buffers)?;
        Ok(Printed { text, shared_bytes: shader.shared_memory_bytes() })
    }

    /// Declares the constant buffers read-only. cubecl declares every buffer writable, which costs barriers and the
    /// read-only cache.
    pub(super) fn mark_read_only(mut text: String, buffers: &[Access]) -> Result<String> {
        for index in (0..buffers.len()).filter(|&index| buffers[index] == Access::Constant) {
            let name = format!("buffer_{index}_global");
            text = replace_only(&text, &format!("read_write> {name}"), &format!("read> {name}"))?;
        }
        Ok(text)
    }
}

#[cfg(all(test, feature = "cuda", feature = "wgpu"))]
mod tests {
    use tensorweld_driver::Access::{Constant, Read, Write};

    use super::*;
    use crate::kernels::sample::SamplerShape;

    #[test]
    fn a_kernel_that_starts_early_waits_and_promises_nothing_of_its_inputs() {
        // Its buffers are a constant, an input and two outputs.
        let [kernel, ..] = SamplerShape { vocabulary: 300, rows: 1, sequences: 1 }.kernels();
        let text = emit(&*kernel, Target::typical(Language::Cuda), "kernel").unwrap().text;
        assert!(text.contains("__restrict__ buffer_0") && !text.contains("__restrict__ buffer_1"), "{text}");
        assert!(text.contains("await_inputs();") && !text.contains("/*cuda") && !text.contains("#include"), "{text}");

        let text = emit(&*kernel, Target::typical(Language::Wgsl), "kernel").unwrap().text;
        assert!(text.contains("read> buffer_0") && text.contains("read_write> buffer_1"), "{text}");
    }

    #[test]
    fn an_input_whose_restrict_is_not_found_is_an_error() {
        let text = "(const float* __restrict__ buffer_0, const float* buffer_1, const float* __restrict__ buffer_10)";
        let error = cuda::remove_restrict(text.into(), &[Read, Read], Start::WaitsFirst).unwrap_err();
        assert!(error.0.contains("__restrict__ buffer_1"), "{error}");
    }

    #[test]
    fn a_constant_whose_declaration_is_not_found_is_an_error() {
        let text = "var<storage, read_write> buffer_0_global: array<u32>;";
        assert!(wgsl::mark_read_only(text.into(), &[Constant, Write]).unwrap().contains("read> buffer_0_global"));
        assert!(wgsl::mark_read_only(text.into(), &[Write, Constant]).is_err());
    }
}
