//! Arithmetic on sizes and strides.

use std::{iter, mem};

use smallvec::{SmallVec, smallvec};

use crate::{DType, Error};

/// Sizes or strides. The artifact reads them in place as `int64_t`, so none exceeds `i64::MAX`.
pub type Dims = SmallVec<[usize; 4]>;

fn too_large(sizes: &[usize]) -> Error {
    Error::Invalid(format!("a tensor of shape {sizes:?} is too large"))
}

/// Bytes from the start of the storage to the end of the last element, or 0 if there is none.
pub fn extent(
    dtype: DType,
    sizes: &[usize],
    strides: &[usize],
    offset: usize,
) -> Result<usize, Error> {
    if sizes.contains(&0) {
        return Ok(0);
    }
    let last = sizes.iter().zip(strides).try_fold(offset, |last, (size, &stride)| {
        last.checked_add((size - 1).checked_mul(stride)?)
    });
    last.and_then(|last| last.checked_add(1)?.checked_mul(dtype.size()))
        .ok_or_else(|| too_large(sizes))
}

/// Strides with no gaps, and the last dimension innermost.
pub fn row_major(sizes: &[usize]) -> Result<Dims, Error> {
    strides_in_order(sizes, 0..sizes.len())
}

/// Strides with no gaps, for dimensions that lie in `order`, outermost first.
pub fn strides_in_order(
    sizes: &[usize],
    order: impl DoubleEndedIterator<Item = usize>,
) -> Result<Dims, Error> {
    let mut strides = smallvec![0; sizes.len()];
    let mut stride = 1usize;
    for dimension in order.rev() {
        strides[dimension] = stride;
        stride = stride.saturating_mul(sizes[dimension].max(1));
    }
    if i64::try_from(stride).is_ok() { Ok(strides) } else { Err(too_large(sizes)) }
}

/// Where each element lies, in row-major order.
pub fn offsets<'a>(sizes: &'a [usize], strides: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
    let mut index: Dims = smallvec![0; sizes.len()];
    let mut next = (!sizes.contains(&0)).then_some(0);
    iter::from_fn(move || {
        let current = next.take()?;
        let mut offset = current;
        for (at, (&size, &stride)) in index.iter_mut().zip(sizes.iter().zip(strides)).rev() {
            if *at + 1 < size {
                (*at, next) = (*at + 1, Some(offset + stride));
                break;
            }
            offset -= mem::take(at) * stride;
        }
        Some(current)
    })
}

/// A position among `len`, where a negative one counts from the end.
pub fn wrap(index: i64, len: usize, what: &str) -> Result<usize, Error> {
    let wrapped = if index < 0 { index.wrapping_add_unsigned(len as u64) } else { index };
    let outside = || Error::Invalid(format!("{what} {index} is out of bounds for size {len}"));
    usize::try_from(wrapped).ok().filter(|&at| at < len).ok_or_else(outside)
}
