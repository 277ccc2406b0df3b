//! What the operators of every device ask about shapes and strides.

use aotload_tensor::{Account, Dims, Error, Tensor, row_major, strides_in_order};

/// A row-major view of the same values with other sizes, or a copy if they do not lie so.
pub(crate) fn reshape(
    tensor: &Tensor,
    sizes: &[usize],
    account: &Account,
) -> Result<Tensor, Error> {
    let packed = tensor.with_strides(&row_major(tensor.sizes())?, account)?;
    packed.reinterpret(sizes.into(), row_major(sizes)?, 0)
}

pub(crate) fn mismatch(tensors: &[&Tensor]) -> Error {
    let shapes = Vec::from_iter(tensors.iter().map(|tensor| tensor.sizes()));
    Error::Invalid(format!("the shapes {shapes:?} do not fit together"))
}

/// The dimensions of `[batch, channel, ...]` with the channels moved innermost.
pub(crate) fn channels_last(rank: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..rank).filter(|&dimension| dimension != 1).chain([1])
}

/// Whether torch takes these strides for channels-last ones, where sizes of 1 leave it a choice.
pub(crate) fn looks_channels_last(sizes: &[usize], strides: &[usize]) -> bool {
    if !matches!(sizes.len(), 4 | 5) || strides[1] == 0 || sizes.contains(&0) {
        return false;
    }
    let mut least = 0;
    channels_last(sizes.len()).rev().all(|dimension| {
        let is_ambiguous = dimension == 0 && least == strides[1];
        let is_outside = strides[dimension] >= least;
        least = strides[dimension].saturating_mul(sizes[dimension]);
        is_outside && !is_ambiguous
    })
}

pub(crate) fn image_strides(sizes: &[usize], is_channels_last: bool) -> Result<Dims, Error> {
    match is_channels_last {
        true => strides_in_order(sizes, channels_last(sizes.len())),
        false => row_major(sizes),
    }
}
