//! The contract of `Driver`, on every adapter at hand.

mod common;

use std::process::Command;
use std::sync::{Arc, Mutex};

use common::{WIDTH, dispatch, download, first_words, mirror, upload};
use tensorweld_driver::{
    Adapter, AdapterKind, Api, Binding, Driver, Error, HostCopy, KernelId, SharedMemory, Source, testing,
};

fn drivers() -> impl Iterator<Item = Box<dyn Driver>> {
    testing::adapters().into_iter().map(|adapter| adapter.open().unwrap())
}

fn compile_mirror(driver: &mut dyn Driver) -> KernelId {
    driver.compile(&[&mirror(driver.target().language)], &|_| ()).unwrap()[0]
}

fn counting(words: usize) -> Vec<u32> {
    (0..words as u32).collect()
}

#[test]
fn new_buffers_are_zero_even_where_freed_ones_lay() {
    for mut driver in drivers() {
        let used = upload(&mut *driver, &[7; 1000]);
        driver.free(used.buffer);
        let fresh = driver.allocate(4000, "a test").unwrap();
        assert_eq!(download(&mut *driver, &first_words(fresh, 1000)), [0; 1000]);
    }
}

#[test]
fn on_cuda_a_buffer_grows_in_place_and_recordings_reach_its_new_end() {
    const ROWS: usize = 3000;
    for adapter in testing::adapters() {
        let mut driver = adapter.open().unwrap();
        let kernel = compile_mirror(&mut *driver);
        let one = upload(&mut *driver, &[1; 4]);
        let input = upload(&mut *driver, &[6; ROWS * WIDTH]);
        let output = driver.allocate_growable(4 * WIDTH, 16 << 20, "a test").unwrap();
        let launch = dispatch(kernel, &[&one, &input, &first_words(output, WIDTH)]);
        let recording = driver.record(vec![launch], None).unwrap();
        driver.run(recording, [1, 0]).unwrap();

        let has_grown = driver.grow_in_place(output, 4 * ROWS * WIDTH, "a test").unwrap();
        assert_eq!(has_grown, adapter.api == Api::Cuda);
        assert!(!driver.grow_in_place(output, 64 << 20, "a test").unwrap());
        assert!(!driver.grow_in_place(one.buffer, 1 << 20, "a test").unwrap());
        if has_grown {
            let words = download(&mut *driver, &first_words(output, ROWS * WIDTH));
            assert!(words[..WIDTH] == [7; WIDTH] && words[WIDTH..].iter().all(|&word| word == 0));
            driver.run(recording, [20, 0]).unwrap();
            assert!(download(&mut *driver, &first_words(output, 20 * WIDTH)) == [7; 20 * WIDTH]);
        }
    }
}

#[test]
fn an_upload_follows_earlier_launches_and_precedes_those_that_await_it() {
    let memory: SharedMemory = Arc::new(bytemuck::cast_slice::<u32, u8>(&[[10; WIDTH], [20; WIDTH]].concat()).to_vec());
    for adapter in testing::adapters() {
        let mut driver = adapter.open().unwrap();
        let kernel = compile_mirror(&mut *driver);
        let one = upload(&mut *driver, &[1; 4]);
        let input = upload(&mut *driver, &[6; WIDTH]);
        let output = upload(&mut *driver, &[0; WIDTH]);
        let recording = driver.record(vec![dispatch(kernel, &[&one, &input, &output])], None).unwrap();
        let copy =
            |nth: usize| [HostCopy { from: 4 * WIDTH * nth..4 * WIDTH * (nth + 1), to: input.buffer, offset: 0 }];

        driver.run(recording, [1, 0]).unwrap();
        driver.start_upload(&memory, &copy(0)).unwrap();
        driver.finish().unwrap();
        assert!(download(&mut *driver, &output) == [7; WIDTH] && download(&mut *driver, &input) == [10; WIDTH]);

        let started = driver.start_upload(&memory, &copy(1)).unwrap();
        assert_eq!(started.is_some(), adapter.api == Api::Cuda);
        started.into_iter().for_each(|started| driver.await_upload(started).unwrap());
        driver.run(recording, [1, 0]).unwrap();
        assert!(download(&mut *driver, &output) == [21; WIDTH]);
        assert!(matches!(driver.start_upload(&memory, &copy(2)), Err(Error::Refused(_))));
    }
}

#[test]
fn transfers_longer_than_the_staging_memory_arrive_whole() {
    for mut driver in drivers() {
        let words = counting((20 << 20) + 3);
        let all = upload(&mut *driver, &words);
        driver.write(all.buffer, 0, bytemuck::cast_slice(&words)).unwrap();
        let rest = Binding { buffer: all.buffer, bytes: 12..all.bytes.end };
        assert!(download(&mut *driver, &rest) == words[3..]);
    }
}

#[test]
fn a_started_read_gives_what_was_there_when_it_started() {
    for mut driver in drivers() {
        let words = upload(&mut *driver, &counting(100_000));
        // The second round reuses the staging memory of the first.
        for round in 1..=2u32 {
            let before = driver.start_read(&words).unwrap();
            driver.write(words.buffer, 4, &(100 * round).to_le_bytes()).unwrap();
            let after = driver.start_read(&Binding { buffer: words.buffer, bytes: 4..12 }).unwrap();
            driver.write(words.buffer, 4, &counting(2)[1].to_le_bytes()).unwrap();

            let mut all = vec![0u32; 100_000];
            let mut two = [0u32; 2];
            driver.finish_read(after, bytemuck::cast_slice_mut(&mut two)).unwrap();
            driver.finish_read(before, bytemuck::cast_slice_mut(&mut all)).unwrap();
            assert!(all == counting(100_000) && two == [100 * round, all[2]], "{two:?}");
        }
    }
}

#[test]
fn writes_copies_and_frees_take_effect_in_order() {
    for mut driver in drivers() {
        let from = upload(&mut *driver, &[1, 2, 3, 4]);
        let to = upload(&mut *driver, &[9; 6]);
        driver.write(from.buffer, 4, &5u32.to_le_bytes()).unwrap();
        driver.copy(&Binding { bytes: 4..16, ..from }, to.buffer, 8).unwrap();
        driver.write(from.buffer, 0, &[0; 16]).unwrap();
        driver.free(from.buffer);
        assert_eq!(download(&mut *driver, &to), [9, 9, 5, 3, 4, 9]);
    }
}

#[test]
fn each_launch_of_a_long_recording_sees_the_one_before() {
    for mut driver in drivers() {
        let kernel = compile_mirror(&mut *driver);
        let one = upload(&mut *driver, &[1; 4]);
        let arena = upload(&mut *driver, &counting(4 * WIDTH)).buffer;
        let [front, back] = [0, 8 * WIDTH].map(|start| Binding { buffer: arena, bytes: start..start + 8 * WIDTH });
        let there_and_back = [dispatch(kernel, &[&one, &front, &back]), dispatch(kernel, &[&one, &back, &front])];
        let launches: Vec<_> = there_and_back.iter().cycle().take(100).cloned().collect();

        let mut expected = counting(2 * WIDTH);
        for graph_rows in [None, Some([2, 0])] {
            let recording = driver.record(launches.clone(), graph_rows).unwrap();
            assert_eq!(download(&mut *driver, &front), expected, "recording must run nothing");
            driver.run(recording, [2, 0]).unwrap();
            driver.run(recording, [2, 0]).unwrap();
            driver.forget(recording);
            for word in &mut expected {
                *word += 200;
            }
            assert_eq!(download(&mut *driver, &front), expected);
        }
    }
}

#[test]
fn a_write_between_runs_reaches_only_the_later_one() {
    for mut driver in drivers() {
        let kernel = compile_mirror(&mut *driver);
        let addend = upload(&mut *driver, &[0; 4]);
        let sum = upload(&mut *driver, &[0; WIDTH]);
        let spare = upload(&mut *driver, &[0; WIDTH]);
        let launches = vec![dispatch(kernel, &[&addend, &sum, &spare]), dispatch(kernel, &[&addend, &spare, &sum])];
        let recording = driver.record(launches, Some([1, 1])).unwrap();
        for value in [1u32, 10, 100] {
            driver.write(addend.buffer, 0, &value.to_le_bytes()).unwrap();
            driver.run(recording, [1, 1]).unwrap();
        }
        assert_eq!(download(&mut *driver, &sum), [222; WIDTH]);
    }
}

#[test]
fn a_grid_follows_its_own_row_count() {
    for mut driver in drivers() {
        let kernel = compile_mirror(&mut *driver);
        let one = upload(&mut *driver, &[1; 4]);
        let input = upload(&mut *driver, &[0; 3 * WIDTH]);
        let output = upload(&mut *driver, &[0; 3 * WIDTH]);
        let mut launch = dispatch(kernel, &[&one, &input, &output]);
        launch.grid.row_count_index = 1;
        launch.grid.rows_per_cube = 4;
        for (rows, graph_rows, cubes) in [([9, 0], None, 0), ([9, 0], Some([9, 0]), 0), ([0, 5], None, 2)] {
            let recording = driver.record(vec![launch.clone()], graph_rows).unwrap();
            driver.run(recording, rows).unwrap();
            assert_eq!(download(&mut *driver, &output).iter().sum::<u32>(), cubes * WIDTH as u32);
        }
    }
}

#[test]
fn a_driver_moves_between_threads() {
    for mut driver in drivers() {
        let words = upload(&mut *driver, &[1, 2, 3, 4]);
        assert_eq!(std::thread::spawn(move || download(&mut *driver, &words)).join().unwrap(), [1, 2, 3, 4]);
    }
}

#[test]
fn compilation_reports_progress_and_keeps_the_order() {
    for mut driver in drivers() {
        let plain = mirror(driver.target().language);
        let scaled =
            |by| Source { text: plain.text.replace("addend[0]", &format!("addend[0] * {by}")), ..plain.clone() };
        let sources = [1, 2, 3].map(scaled);
        let reported = Mutex::new(Vec::new());
        let kernels = driver.compile(&sources.each_ref(), &|done| reported.lock().unwrap().push(done)).unwrap();
        assert_eq!(*reported.lock().unwrap(), [1, 2, 3]);

        let one = upload(&mut *driver, &[1; 4]);
        let input = upload(&mut *driver, &[0; WIDTH]);
        let output = upload(&mut *driver, &[0; WIDTH]);
        for (kernel, by) in kernels.into_iter().zip(1..) {
            let recording = driver.record(vec![dispatch(kernel, &[&one, &input, &output])], None).unwrap();
            driver.run(recording, [1, 0]).unwrap();
            assert_eq!(download(&mut *driver, &output), [by; WIDTH]);
        }
    }
}

#[test]
fn a_kernel_that_does_not_compile_is_named_with_the_log() {
    for mut driver in drivers() {
        let good = mirror(driver.target().language);
        let bad = Source { text: good.text.replace("addend[0]", "no_such_name"), ..good.clone() };
        let error = driver.compile(&[&good, &bad], &|_| ()).unwrap_err();
        let message = error.to_string();
        assert!(matches!(error, Error::Compilation { .. }), "{message}");
        assert!(
            ["kernel mirror", "no_such_name", "--device cpu"].iter().all(|part| message.contains(part)),
            "{message}"
        );

        let misnamed = Source { name: "absent".into(), ..good };
        assert!(matches!(driver.compile(&[&misnamed], &|_| ()), Err(Error::Compilation { .. })));
        driver.finish().unwrap();
    }
}

#[test]
fn running_out_of_memory_names_the_purpose_and_is_not_final() {
    for mut adapter in testing::adapters() {
        adapter.total_bytes = Some(5 << 20);
        let mut driver = adapter.open().unwrap();
        let first = driver.allocate(3 << 20, "weights").unwrap();
        let message = driver.allocate(3 << 20, "keys and values").unwrap_err().to_string();
        let parts = ["3 MiB of keys and values", "--context", "quantisation", "--device cpu"];
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        driver.free(first);
        driver.allocate(3 << 20, "keys and values").unwrap();

        // With no known total, the API itself refuses.
        adapter.total_bytes = None;
        let mut driver = adapter.open().unwrap();
        assert!(matches!(driver.allocate(1 << 46, "weights"), Err(Error::OutOfMemory { .. })));
        driver.finish().unwrap();
    }
}

#[test]
fn calls_that_break_the_rules_are_refused() {
    for mut driver in drivers() {
        let kernel = compile_mirror(&mut *driver);
        let one = upload(&mut *driver, &[1; 4]);
        let input = upload(&mut *driver, &[0; WIDTH]);
        let output = upload(&mut *driver, &[0; WIDTH]);
        let misaligned = Binding { buffer: input.buffer, bytes: 16..64 };
        let valid = dispatch(kernel, &[&one, &input, &output]);
        let mut too_wide = valid.clone();
        too_wide.grid.z = 65_536;
        let recording = driver.record(vec![valid], Some([1, 1])).unwrap();

        let results = [
            driver.write(one.buffer, 8, &[0; 12]),
            driver.write(one.buffer, 2, &[0; 4]),
            driver.read(&one, &mut [0; 4]),
            driver.copy(&input, one.buffer, 32),
            driver.record(vec![dispatch(kernel, &[&one, &input])], None).map(drop),
            driver.record(vec![dispatch(kernel, &[&one, &misaligned, &output])], None).map(drop),
            driver.record(vec![too_wide], None).map(drop),
        ];
        for result in results {
            assert!(matches!(result, Err(Error::Refused(_))), "{result:?}");
        }
        driver.free(output.buffer);
        assert!(matches!(driver.run(recording, [1, 1]), Err(Error::Refused(_))));
        assert_eq!(download(&mut *driver, &one), [1; 4]);
    }
}

/// Runs itself in a child process that has no GPU, with libtest capturing its output as it does by default.
#[test]
fn a_test_that_is_skipped_for_want_of_a_gpu_says_so() {
    const NAME: &str = "a_test_that_is_skipped_for_want_of_a_gpu_says_so";
    if std::env::var_os("IN_OWN_PROCESS").is_some() {
        return assert!(testing::adapters().is_empty());
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", NAME]).env_remove("TENSORWELD_REQUIRE_GPU").env_remove("RUST_TEST_NOCAPTURE");
    // OpenGL is never used, so wgpu finds no adapter.
    command.envs([("IN_OWN_PROCESS", "1"), ("TENSORWELD_TEST_DEVICE", "wgpu"), ("WGPU_BACKEND", "gl")]);
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    assert!(stderr.contains(&format!("SKIPPED {NAME}: there is no usable GPU")), "{stderr}");
    assert!(stderr.contains("wgpu"), "{stderr}");
}

#[test]
fn an_unusable_adapter_says_why_when_opened() {
    let mut adapter = Adapter::imaginary(Api::Wgpu, AdapterKind::Discrete, "Old card");
    adapter.unusable = Some("its limits are too low".into());
    assert_eq!(adapter.open().err().unwrap().to_string(), "Old card cannot be used: its limits are too low");
}
