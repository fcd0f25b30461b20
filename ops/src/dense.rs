//! Moves slices in and out of burn's tensors, which do the references' dense algebra.

use burn_flex::Flex;
use burn_tensor::TensorData;

/// A tensor of burn's CPU backend.
pub(crate) type Tensor<const RANK: usize> = burn_tensor::Tensor<Flex, RANK>;

/// Copies a row-major slice into a tensor with these axes.
pub(crate) fn tensor<const RANK: usize>(values: &[f32], axes: [usize; RANK]) -> Tensor<RANK> {
    Tensor::from_data(TensorData::new(values.to_vec(), axes), &Default::default())
}

/// Copies a tensor into a row-major slice of the same size.
pub(crate) fn store<const RANK: usize>(tensor: Tensor<RANK>, out: &mut [f32]) {
    out.copy_from_slice(tensor.into_data().as_slice().expect("references compute in f32"));
}
