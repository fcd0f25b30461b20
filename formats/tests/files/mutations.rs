//! However a header is damaged, opening it gives either a one-line error or a checkpoint that keeps its promises.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tensorweld_formats::{Checkpoint, Format, Result};

use crate::{folders, hadamard, open};

/// Bytes to write somewhere in a file: one of any value, a digit, or a number at the edge of some range.
fn mutations() -> impl Strategy<Value = Vec<(Index, Vec<u8>)>> {
    let edges = vec![0, 1, 9, 42, 1 << 22, (1 << 31) - 1, 1 << 32, 1 << 44, 1 << 63, u64::MAX - 31, u64::MAX];
    let edge = (select(edges), select(vec![4, 8])).prop_map(|(number, width)| number.to_le_bytes()[..width].to_vec());
    vec((any::<Index>(), prop_oneof![vec(any::<u8>(), 1), vec(b'0'..=b'9', 1), edge]), 1..3)
}

fn mutated(mut file: Vec<u8>, mutations: &[(Index, Vec<u8>)]) -> Vec<u8> {
    for (position, bytes) in mutations {
        let at = position.index(file.len() - bytes.len());
        file[at..at + bytes.len()].copy_from_slice(bytes);
    }
    file
}

fn check(opened: Result<Checkpoint>) {
    let checkpoint = match opened {
        Ok(checkpoint) => checkpoint,
        Err(error) => return assert!(!error.to_string().contains(char::is_control), "{error}"),
    };
    for tensor in checkpoint.tensors() {
        // This panics unless the bytes are exactly the blocks that the shape calls for.
        tensor.format.decode(&checkpoint.bytes(tensor), &mut vec![0.0; tensor.elements() as usize]);
        let Some(hadamard) = checkpoint.hadamard() else { continue };
        if let Some(rotation) = hadamard.rotation(&tensor.name) {
            let inputs = tensor.shape[tensor.shape.len() - 1];
            assert_eq!(inputs % rotation.block, 0);
            assert_eq!(hadamard.signs(inputs).map(<[f32]>::len), rotation.signed.then_some(inputs));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_mutated_gguf_file_is_refused_or_sound(mutations in mutations()) {
        let file = hadamard::model().zeros("a", &[1, 128], Format::Q2_0).zeros("b", &[1, 128], Format::PTQ1_0);
        check(open(&mutated(file.to_bytes(), &mutations)));
    }

    #[test]
    fn a_mutated_safetensors_file_is_refused_or_sound(mutations in mutations()) {
        let file = folders::safetensors(&[("a", "F32", 2), ("b", "BF16", 4), ("c", "I64", 1)]);
        check(folders::open_weights(&mutated(file, &mutations)));
    }
}
