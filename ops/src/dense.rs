//! Moves slices in and out of burn's tensors, which do the references' dense algebra.

use burn_flex::Flex;
use burn_tensor::TensorData;

pub(crate) type Tensor<const RANK: usize> = burn_tensor::Tensor<Flex, RANK>;

pub(crate) fn tensor<const RANK: usize>(values: &[f32], axes: [usize; RANK]) -> Tensor<RANK> {
    Tensor::from_data(TensorData::new(values.to_vec(), axes), &Default::default())
}

pub(crate) fn store<const RANK: usize>(tensor: Tensor<RANK>, out: &mut [f32]) {
    out.copy_from_slice(tensor.into_data().as_slice().expect("references compute in f32"));
}
