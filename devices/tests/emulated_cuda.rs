//! CUDA's ways of failing, and what only CUDA's driver does. `.ci/emulate-cuda` supplies the GPU and runs these.
#![cfg(target_os = "linux")]

mod common;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use common::{WIDTH, dispatch, download, mirror, upload};
use tensorweld_devices::{Adapter, Api, Driver, Error, Language, Result, Source, adapters};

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

#[track_caller]
fn assert_says<T>(result: Result<T>, parts: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)) && message.contains("--device cpu"), "{message}");
}

/// The mirror, with a part of its text replaced.
fn altered(from: &str, to: &str) -> Source {
    let source = mirror(Language::Cuda);
    assert!(source.text.contains(from));
    Source { text: source.text.replace(from, to), ..source }
}

/// Runs a kernel like the mirror on one row that counts from 0, with 1 as the addend.
fn run_on_a_row(driver: &mut dyn Driver, source: &Source) -> Result<Vec<u32>> {
    let kernel = driver.compile(&[source], &|_| ())?[0];
    let (one, input) = (upload(driver, &[1; 4]), upload(driver, &(0..WIDTH as u32).collect::<Vec<_>>()));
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
        let (mut driver, source) = (adapter().open().unwrap(), mirror(Language::Cuda));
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
        ("board[255 - threadIdx.x]", "board[256]", "reads 4 bytes outside its buffers and its shared memory"),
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
        let [one, a, b, c] = [&[1; 4][..], &[0; WIDTH], &[0; WIDTH], &[0; WIDTH]].map(|it| upload(&mut *driver, it));
        let chain = vec![dispatch(kernel, &[&one, &a, &b]), dispatch(kernel, &[&one, &b, &c])];
        let recording = driver.record(chain, Some([1, 0]))?;
        driver.run(recording, [1, 0]).and_then(|()| driver.finish()).map(|()| download(&mut *driver, &c))
    };
    with_variables(&[], || {
        let waiting_before = |text: &str| altered(text, &format!("{wait} {text}"));
        assert_eq!(mirror_twice(waiting_before("board[threadIdx.x] =")).unwrap(), [2; WIDTH]);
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
    let (one, input) = (upload(&mut *driver, &[1; 4]), upload(&mut *driver, &[0; 3 * WIDTH]));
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
