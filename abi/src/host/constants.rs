//! Watches a new container load its constants, and points each one where we want it.
//!
//! For each constant in turn, the container copies its bytes out of the weights (from torch 2.8)
//! and makes a tensor of the copy. We record the copy and do not make it.

use std::ops::Range;

use crate::{DType, Error, Tensor};

/// A constant that the artifact stores, as opposed to one that it folds from others.
pub struct ConstantRecord {
    /// Its name in the exported module.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub sizes: Vec<usize>,
    /// Where its storage starts in the weights.
    pub storage_start: usize,
    /// The bytes of its storage that it reaches. A view of a larger tensor reaches only some.
    pub view: Range<usize>,
    /// Whether it belongs on the GPU. A CUDA artifact can also have constants on the CPU.
    pub on_gpu: bool,
    /// Whether it is a parameter of the module, which no run changes.
    pub is_parameter: bool,
}

struct SkippedCopy {
    target: *mut u8,
    source_offset: usize,
}

pub(crate) struct Loading {
    weights: *mut [u8],
    /// The storage for each constant in turn. A survey has none, and reads no constant.
    addresses: std::vec::IntoIter<*mut u8>,
    last_copy: Option<SkippedCopy>,
    pub records: Vec<ConstantRecord>,
    /// The container's view of each constant.
    pub tensors: Vec<Tensor>,
}

impl Loading {
    pub(super) fn new(weights: *mut [u8], addresses: Vec<*mut u8>) -> Self {
        Self {
            weights,
            addresses: addresses.into_iter(),
            last_copy: None,
            records: Vec::new(),
            tensors: Vec::new(),
        }
    }

    fn offset_in_weights(&self, address: *const u8) -> Option<usize> {
        address
            .addr()
            .checked_sub(self.weights.addr())
            .filter(|&offset| offset < self.weights.len())
    }

    /// Whether this is a copy out of the weights, which must then be skipped.
    pub(super) fn skips_copy(&mut self, target: *mut u8, source: *const u8) -> bool {
        let Some(source_offset) = self.offset_in_weights(source) else { return false };
        self.last_copy = Some(SkippedCopy { target, source_offset });
        true
    }

    /// Records the constant that the container believes to be at `data`, and gives its storage.
    pub(super) fn place(
        &mut self,
        data: *mut u8,
        dtype: DType,
        sizes: &[usize],
        view: Range<usize>,
        on_gpu: bool,
    ) -> Result<*mut u8, Error> {
        let copied = self.last_copy.take().filter(|copy| copy.target == data);
        let storage_start = copied.map(|copy| copy.source_offset).or(self.offset_in_weights(data));
        let storage_start = match storage_start {
            _ if view.is_empty() => 0,
            Some(start) if view.end <= self.weights.len() - start => start,
            _ => {
                return Err(Error::Invalid(
                    "a constant lies outside the artifact's weights".into(),
                ));
            }
        };
        // The container tells the name and the kind only once it exists.
        self.records.push(ConstantRecord {
            name: String::new(),
            dtype,
            sizes: sizes.to_vec(),
            storage_start,
            view,
            on_gpu,
            is_parameter: false,
        });
        Ok(self.addresses.next().unwrap_or(self.weights.cast::<u8>().wrapping_add(storage_start)))
    }
}
