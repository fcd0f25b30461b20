//! CUDA's ways of failing, and what only CUDA's driver does. `.ci/emulate-cuda` supplies the GPU and runs these.
#![cfg(target_os = "linux")]

mod common;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use common::{WIDTH, dispatch, download, mirror, upload};
use tensorweld_driver::{Access, Adapter, Api, Driver, Error, Language, Result, Source, adapters};

/// Runs `body` in a process of its own, with these variables set. A driver reads them once, and stays lost once lost.
fn with_variables(variables: &[(&str, &str)], body: impl FnOnce()) {
    if env::var_os("IN_OWN_PROCESS").is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--include-ignored"]);
    let output = command.env("IN_OWN_PROCESS", "1").envs(variables.iter().copied()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
}

fn adapter() -> Adapter {
    let adapter = adapters(Api::Cuda).unwrap().remove(0);
    assert_eq!(adapter.name, "CUDA emulator");
    adapter
}

/// Asserts that `result` is an error whose message has all these parts, and offers the CPU as a way out.
#[track_caller]
fn assert_says<T>(result: Result<T>, parts: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)) && message.contains("--device cpu"), "{message}");
}

/// The mirror kernel, with a part of its text replaced.
fn altered(from: &str, to: &str) -> Source {
    let source = mirror(Language::Cuda);
    assert!(source.text.contains(from));
    Source { text: source.text.replace(from, to), ..source }
}

/// Runs a kernel like the mirror on one row that counts from 0, with 1 as the addend.
fn run_on_a_row(driver: &mut dyn Driver, source: &Source) -> Result<Vec<u32>> {
    let kernel = driver.compile(&[source], &|_| ())?[0];
    let one = upload(driver, &[1; 4]);
    let input = upload(driver, &(0..WIDTH as u32).collect::<Vec<_>>());
    let output = upload(driver, &[0; WIDTH]);
    let recording = driver.record(vec![dispatch(kernel, &[&one, &input, &output])], None)?;
    driver.run(recording, [1, 0])?;
    let mut words = vec![0; WIDTH];
    driver.read(&output, bytemuck::cast_slice_mut(&mut words))?;
    Ok(words)
}

fn assert_mirrors(driver: &mut dyn Driver, source: &Source) {
    assert_eq!(run_on_a_row(driver, source).unwrap(), (1..=WIDTH as u32).rev().collect::<Vec<_>>());
}

#[test]
fn no_driver_says_to_install_one() {
    // The loader gives up at a file that is no library, so these hide any real driver.
    let folder = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        fs::write(folder.path().join(name), "").unwrap();
    }
    with_variables(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())], || {
        assert_says(adapters(Api::Cuda), &["driver is missing", "libcuda.so.1", "install it", "--device wgpu"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn an_old_driver_says_which_release_is_needed() {
    with_variables(&[("EMULATED_CUDA_VERSION", "11080")], || {
        assert_says(adapters(Api::Cuda), &["too old", "CUDA 11.8", "release 525"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_driver_with_no_gpu_says_where_to_look() {
    with_variables(&[("EMULATED_CUDA_INIT_RESULT", "100")], || {
        assert_says(adapters(Api::Cuda), &["finds no GPU", "CUDA_VISIBLE_DEVICES"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_driver_that_does_not_start_gives_its_reason() {
    with_variables(&[("EMULATED_CUDA_INIT_RESULT", "803")], || {
        assert_says(adapters(Api::Cuda), &["CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_gpu_with_no_nvrtc_is_listed_with_the_package_to_install() {
    with_variables(&[("TENSORWELD_NVRTC", "/no/such/folder")], || {
        let adapter = adapter();
        assert!(adapter.unusable.is_some());
        assert_says(adapter.open(), &["/no/such/folder", "pip install \"nvidia-cuda-nvrtc==13.*\"", "--device wgpu"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn an_nvrtc_newer_than_the_driver_names_an_older_package() {
    with_variables(&[("EMULATED_CUDA_VERSION", "12080")], || {
        assert_says(adapter().open(), &["newer than the driver's CUDA 12.8", "pip install nvidia-cuda-nvrtc-cu12"]);
    });
}

#[test]
#[ignore = "needs the emulator, and NVRTC from pip for the first python3 on PATH"]
fn the_nvrtc_that_pip_installs_is_found_and_makes_machine_code() {
    with_variables(&[("TENSORWELD_NVRTC", "")], || {
        let mut driver = adapter().open().unwrap();
        assert_says(driver.compile(&[&mirror(Language::Cuda)], &|_| ()), &["machine code for a real GPU"]);
        let log = ["mirror.cu(7)", "\"no_such_name\" is undefined", "NVRTC_ERROR_COMPILATION"];
        assert_says(driver.compile(&[&altered("addend[0]", "no_such_name")], &|_| ()), &log);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_card_without_tensor_cores_gets_its_own_kernels() {
    with_variables(&[("EMULATED_CUDA_CAPABILITY", "75")], || {
        assert_eq!(adapter().target.matrix, None);
        assert_mirrors(&mut *adapter().open().unwrap(), &mirror(Language::Cuda));
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_card_without_byte_dot_products_is_unusable() {
    with_variables(&[("EMULATED_CUDA_CAPABILITY", "52")], || {
        assert_says(adapter().open(), &["compute capability is 5.2", "newer card"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn memory_that_others_hold_runs_out_and_a_dropped_driver_returns_its_own() {
    with_variables(&[("EMULATED_CUDA_FREE_BYTES", "5242880")], || {
        let mut driver = adapter().open().unwrap();
        driver.allocate(3 << 20, "weights").unwrap();
        assert_says(driver.allocate(3 << 20, "keys and values"), &["3 MiB of keys and values", "close other programs"]);
        assert_eq!(adapter().free_bytes, Some(2 << 20));
        assert_mirrors(&mut *driver, &mirror(Language::Cuda));
        drop(driver);
        assert_eq!(adapter().free_bytes, Some(5 << 20));
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_lost_device_fails_every_later_call_until_it_is_opened_again() {
    with_variables(&[("EMULATED_CUDA_LAUNCHES", "1")], || {
        let mut driver = adapter().open().unwrap();
        let source = mirror(Language::Cuda);
        assert_mirrors(&mut *driver, &source);
        let failed_read = run_on_a_row(&mut *driver, &source).map(drop);
        for result in [failed_read, driver.finish(), driver.allocate(16, "a test").map(drop)] {
            assert!(matches!(result, Err(Error::Lost(_))), "{result:?}");
            assert_says(result, &["the GPU was lost", "CUDA_ERROR_ECC_UNCORRECTABLE", "start again"]);
        }
        drop(driver);
        assert_mirrors(&mut *adapter().open().unwrap(), &source);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn faults_in_kernels_lose_the_device() {
    let faults = [
        ("input[blockIdx.x * 256 +", "input[1 +", "reads 4 bytes outside its buffers"),
        ("tile[255 - threadIdx.x]", "tile[256]", "reads 4 bytes outside its buffers and its shared memory"),
        ("addend[0]", "*(const unsigned*)((const char*)addend + 2 * addend[0])", "misaligned"),
        ("__syncthreads();", "", "races with another unit"),
        ("__syncthreads();", "if (threadIdx.x < 32) __syncthreads();\n__syncthreads();", "diverges"),
        ("addend[0]", "(threadIdx.x % 2 ? __shfl_xor_sync(-1, 1u, 1) : 0)", "diverges"),
        ("addend[0]", "(1u << 32 * addend[0])", "shifts by 32"),
    ];
    with_variables(&[], || {
        for (from, to, cause) in faults {
            let result = run_on_a_row(&mut *adapter().open().unwrap(), &altered(from, to));
            assert_says(result, &["the GPU was lost", "in kernel mirror", cause]);
        }
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_launch_that_starts_early_must_wait_before_it_reads_results_or_writes() {
    let wait = r#"asm volatile("griddepcontrol.wait;" ::: "memory");"#;
    let mirror_twice = |source: Source| -> Result<Vec<u32>> {
        let mut driver = adapter().open()?;
        let kernel = driver.compile(&[&Source { starts_early: true, ..source }], &|_| ())?[0];
        let [one, a, b, c] =
            [&[1; 4][..], &[0; WIDTH], &[0; WIDTH], &[0; WIDTH]].map(|words| upload(&mut *driver, words));
        let chain = vec![dispatch(kernel, &[&one, &a, &b]), dispatch(kernel, &[&one, &b, &c])];
        let recording = driver.record(chain, Some([1, 0]))?;
        driver.run(recording, [1, 0]).and_then(|()| driver.finish()).map(|()| download(&mut *driver, &c))
    };
    with_variables(&[], || {
        let waiting_before = |text: &str| altered(text, &format!("{wait} {text}"));
        assert_eq!(mirror_twice(waiting_before("tile[threadIdx.x] =")).unwrap(), [2; WIDTH]);
        assert_says(mirror_twice(waiting_before("__syncthreads();")), &["reads what an earlier launch writes"]);
        assert_says(mirror_twice(altered("input[blockIdx.x * 256 + threadIdx.x]", "0")), &["writes before it has"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_kernel_may_have_as_much_shared_memory_as_the_card_allows() {
    let mut driver = adapter().open().unwrap();
    let far = altered("(dynamic_shared_mem)", "(dynamic_shared_mem + (99 << 10))");
    assert_mirrors(&mut *driver, &Source { shared_bytes: 100 << 10, ..far.clone() });
    assert_says(driver.compile(&[&Source { shared_bytes: 1 << 20, ..far }], &|_| ()), &["kernel mirror"]);
}

#[test]
#[ignore = "needs the emulator"]
fn a_graph_is_replayed_for_any_rows_that_it_covers() {
    let mut driver = adapter().open().unwrap();
    let kernel = driver.compile(&[&mirror(Language::Cuda)], &|_| ()).unwrap()[0];
    let one = upload(&mut *driver, &[1; 4]);
    let input = upload(&mut *driver, &[0; 3 * WIDTH]);
    let output = upload(&mut *driver, &[0; 3 * WIDTH]);
    let recording = driver.record(vec![dispatch(kernel, &[&one, &input, &output])], Some([2, 0])).unwrap();
    for (rows, cubes) in [(1, 2), (3, 3)] {
        driver.run(recording, [rows, 0]).unwrap();
        assert_eq!(download(&mut *driver, &output).iter().sum::<u32>(), cubes * WIDTH as u32);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_cached_kernel_is_compiled_again_only_if_it_is_damaged() {
    let cache = tempfile::tempdir().unwrap();
    with_variables(&[("TENSORWELD_CACHE_DIR", cache.path().to_str().unwrap())], || {
        let folder = PathBuf::from(env::var_os("TENSORWELD_CACHE_DIR").unwrap()).join("kernels-v1/cuda");
        let run_and_find_file = || {
            assert_mirrors(&mut *adapter().open().unwrap(), &mirror(Language::Cuda));
            let [file] = <[_; 1]>::try_from(fs::read_dir(&folder).unwrap().flatten().collect::<Vec<_>>()).unwrap();
            (file.path(), file.metadata().unwrap().ino())
        };
        let (path, first) = run_and_find_file();
        assert_eq!(run_and_find_file().1, first);
        fs::write(&path, &fs::read(&path).unwrap()[..1000]).unwrap();
        assert_ne!(run_and_find_file().1, first);
    });
}

/// Runs `common/pipeline.cu` with a part of its text replaced, after a launch that writes its input.
fn run_pipeline(from: &str, to: &str) -> Result<Vec<f32>> {
    const HALVES_FROM_ONE: [u32; 4] = [0x3c00, 0x4000, 0x4200, 0x4400];
    let text = include_str!("common/pipeline.cu");
    assert_eq!(text.matches(from).count(), 1, "{from}");
    let pipeline = Source {
        name: "pipeline".into(),
        text: text.replace(from, to),
        buffers: vec![Access::Read, Access::Write],
        units: 384,
        starts_early: true,
        ..mirror(Language::Cuda)
    };
    let mut driver = adapter().open()?;
    let kernels = driver.compile(&[&mirror(Language::Cuda), &pipeline], &|_| ())?;
    let reversed = Vec::from_iter((0..WIDTH).rev().map(|word| HALVES_FROM_ONE[word / 64] * 0x1_0001));
    let [zero, source, input, output] =
        [&[0; 4][..], &reversed, &[0; WIDTH], &[0; 128]].map(|words| upload(&mut *driver, words));
    let chain = vec![dispatch(kernels[0], &[&zero, &source, &input]), dispatch(kernels[1], &[&input, &output])];
    let recording = driver.record(chain, Some([1, 0]))?;
    driver.run(recording, [1, 0])?;
    driver.finish()?;
    Ok(download(&mut *driver, &output).into_iter().map(f32::from_bits).collect())
}

#[test]
#[ignore = "needs the emulator"]
fn faults_in_pipelines_lose_the_device() {
    let release = "if (threadIdx.x % 32 == 0) arrive(empty + 8 * stage_index);";
    let await_full = "await(full + 8 * stage_index, round / STAGES % 2);";
    let await_empty = "await(empty + 8 * stage_index, round / STAGES % 2 ^ 1);";
    let wgmma_wait = "    wgmma_wait();";
    let rewrite = |fence: &str| {
        let word = "((volatile unsigned*)dynamic_shared_mem)[64 * stage_index]";
        format!(r#"{await_full} if (threadIdx.x == 0) {word} = {word}; {fence} asm volatile("bar.sync 1, 128;");"#)
    };
    let faults = [
        (await_full, "", "races with a copy"),
        (await_full, "await(full + 8 * stage_index, 0);", "deadlock"),
        (await_empty, "", "races with a copy"),
        (release, "", "deadlocked; warp 0 waits for the mbarrier at byte 512"),
        ("threadIdx.x, CONSUMERS)", "threadIdx.x, 1)", "deadlock"),
        (wgmma_wait, &format!("{release} wgmma_wait(); continue;"), "no barrier orders it after a read"),
        (wgmma_wait, "sums[1] = 0; wgmma_wait();", "changes the sums"),
        (wgmma_wait, "ones[1] = 0; wgmma_wait();", "changes the registers of A"),
        ("    wgmma_fence();", "", "no wgmma.fence"),
        (await_full, &rewrite(""), "no fence.proxy.async follows the write"),
        (", fence();", ";", "no fence.proxy.async follows the initialisation"),
        ("__syncthreads();", "", "holds no mbarrier"),
        ("expect(full + 8 * stage_index, STAGE_BYTES)", "expect(full + 8 * stage_index, 512)", "waits for the bytes"),
        ("STAGE_BYTES, STAGE_BYTES,", "STAGE_BYTES, 248,", "multiple of 16"),
        ("input + round * STAGE_BYTES", "input + 8", "misaligned"),
        ("input + round * STAGE_BYTES", "input + 784", "outside its buffers"),
        ("copy(stages + stage_index * STAGE_BYTES", "copy(stages + 1024", "outside its 1024 of shared memory"),
        ("    await_inputs();", "", "reads what an earlier launch writes"),
        ("u32 40;", "u32 128;", "give up registers"),
        ("    start_wgmma(", "if (threadIdx.x != 5) start_wgmma(", "its warp diverges"),
        ("    start_wgmma(", "if (threadIdx.x >= 32) start_wgmma(", "of its warpgroup"),
        (await_full, &format!("if (round == 3) break; {await_full}"), "ends with a bulk copy"),
    ];
    with_variables(&[], || {
        // Each of 16 inputs adds 1 + 2 + 3 + 4.
        assert_eq!(run_pipeline(release, release).unwrap(), [160.0; 128]);
        assert_eq!(run_pipeline(await_full, &rewrite("fence();")).unwrap(), [160.0; 128]);
        let read_early = "if (round == 3) return output[threadIdx.x] = sums[0], wgmma_wait(); wgmma_wait();";
        assert!(run_pipeline(wgmma_wait, read_early).unwrap().iter().all(|sum| sum.is_nan()));
        for (from, to, cause) in faults {
            assert_says(run_pipeline(from, to), &["the GPU was lost", "in kernel pipeline", cause]);
        }
    });
}

#[test]
#[ignore = "needs the emulator"]
fn barriers_order_only_the_units_that_take_part() {
    let halves = |barrier: &str| {
        altered("__syncthreads();", &format!(r#"asm volatile("{barrier}" :: "r"(1 + threadIdx.x / 128));"#))
    };
    with_variables(&[], || {
        assert_mirrors(&mut *adapter().open().unwrap(), &halves("bar.sync 1, 256;"));
        assert_says(run_on_a_row(&mut *adapter().open().unwrap(), &halves("bar.sync %0, 128;")), &["races"]);
        assert_says(run_on_a_row(&mut *adapter().open().unwrap(), &halves("bar.arrive 1, 256;")), &["races"]);
        assert_says(run_on_a_row(&mut *adapter().open().unwrap(), &halves("bar.sync %0, 256;")), &["deadlocked"]);
        assert_says(run_on_a_row(&mut *adapter().open().unwrap(), &altered("__syncthreads", "__syncwarp")), &["races"]);

        let early_exit = altered("__syncthreads();", "if (threadIdx.x >= 32) return; __syncthreads();");
        let words = run_on_a_row(&mut *adapter().open().unwrap(), &early_exit).unwrap();
        assert_eq!(words[31..33], [225, 0]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn a_background_copy_is_seen_only_after_its_wait() {
    let copying = |wait: &str| {
        let copy = r#"if (threadIdx.x < 64) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
            :: "r"(__cvta_generic_to_shared(tile + 4 * threadIdx.x)), "l"(input + 4 * threadIdx.x));"#;
        let store = "tile[threadIdx.x] = input[blockIdx.x * 256 + threadIdx.x];";
        altered(store, &format!(r#"{copy} asm volatile("cp.async.commit_group; {wait}");"#))
    };
    with_variables(&[], || {
        assert_mirrors(&mut *adapter().open().unwrap(), &copying("cp.async.wait_group 0;"));
        let result = run_on_a_row(&mut *adapter().open().unwrap(), &copying("cp.async.wait_group 1;"));
        assert_says(result, &["races with a copy"]);
    });
}

#[test]
#[ignore = "needs the emulator"]
fn each_card_has_its_own_shared_memory_and_instructions() {
    with_variables(&[("EMULATED_CUDA_CAPABILITY", "89"), ("EMULATED_CUDA_MULTIPROCESSORS", "7")], || {
        assert_eq!(adapter().target.card.map(|card| (card.multiprocessors, card.shared_bytes)), Some((7, 99 << 10)));
        let large = Source { shared_bytes: 100 << 10, ..mirror(Language::Cuda) };
        assert_says(adapter().open().unwrap().compile(&[&large], &|_| ()), &["kernel mirror"]);
        assert_says(run_pipeline("ROUNDS = 4", "ROUNDS = 4"), &["wgmma_mma_async"]);
    });
}

/// The expected values are worked out from the instructions' definitions in the PTX ISA.
#[test]
#[ignore = "needs the emulator"]
fn conversions_and_bit_operations_follow_the_ptx_isa() {
    let cases = [
        // 448 is the largest E4M3, and 17 lies halfway between 16 and 18.
        ("cvt.rn.satfinite.e4m3x2.f32 pair, 1000.0, -17.0; mov.b32 %0, pair", 0x7ed8),
        // 1.5 and 0.5 of the least subnormal round to even.
        ("cvt.rn.satfinite.e4m3x2.f32 pair, 0.0029296875, 0.0009765625; mov.b32 %0, pair", 0x0200),
        ("cvt.rn.f16x2.e4m3x2 %0, 0xfe01", 0xdf00_1800),
        ("cvt.rn.f16x2.f32 %0, 1.0, -2.0", 0x3c00_c000),
        // 1.5 × 683 is a tie, which the least subnormal breaks upward. Two roundings would lose that.
        ("fma.rn.f16x2 %0, 0x3e003e00, 0x61566156, 0x00010000", 0x6401_6400),
        ("sub.f16x2 %0, 0x64036400, 0x64006400", 0x4200_0000),
        ("prmt.b32 %0, 0x83828180, 0x07060504, 0xc841", 0x00ff_0481),
        ("lop3.b32 %0, 0xf0, 0xcc, 0xaa, 0x96", 0x96),
    ];
    let statement = |(nth, (code, _)): (usize, &(&str, u32))| {
        format!(r#"if (threadIdx.x == {nth}) asm("{{.reg .b16 pair; {code};}}" : "=r"(output[{nth}]));"#)
    };
    let statements = String::from_iter(cases.iter().enumerate().map(statement));
    let source = altered("__syncthreads();", &format!("{statements} return;"));
    let words = run_on_a_row(&mut *adapter().open().unwrap(), &source).unwrap();
    assert_eq!(words[..cases.len()], cases.map(|(_, want)| want));
}

#[test]
#[ignore = "needs the emulator"]
fn a_buffer_that_cannot_grow_stays_whole_and_freeing_it_returns_all_its_memory() {
    with_variables(&[("EMULATED_CUDA_FREE_BYTES", "1048576")], || {
        let mut driver = adapter().open().unwrap();
        for _ in 0..3 {
            let buffer = driver.allocate_growable(16, 8 << 20, "the KV cache").unwrap();
            driver.write(buffer, 0, &[1, 0, 0, 0]).unwrap();
            assert!(driver.grow_in_place(buffer, 600 << 10, "the KV cache").unwrap());
            assert_says(driver.grow_in_place(buffer, 2 << 20, "the KV cache"), &["out of memory", "the KV cache"]);
            assert!(driver.grow_in_place(buffer, 1 << 20, "the KV cache").unwrap());
            assert_eq!(download(&mut *driver, &common::first_words(buffer, 2)), [1, 0]);
            driver.free(buffer);
        }
    });
}

#[test]
#[ignore = "needs the emulator"]
fn without_virtual_memory_buffers_have_a_fixed_size() {
    with_variables(&[("EMULATED_CUDA_VIRTUAL_MEMORY", "0")], || {
        let mut driver = adapter().open().unwrap();
        let buffer = driver.allocate_growable(16, 1 << 20, "a test").unwrap();
        assert!(!driver.grow_in_place(buffer, 1 << 20, "a test").unwrap());
    });
}
