//! Watches a new container load its constants, and points each one where we want it.
//!
//! For each constant in turn, the container copies its bytes out of the weights (from torch 2.7)
//! and makes a tensor of the copy. We record the copy and do not make it.

use std::ops::Range;

use crate::{ConstantRecord, Tensor};

#[derive(Default)]
pub(crate) struct Loading {
    /// The addresses of the artifact's weights.
    weights: Range<usize>,
    /// The first element of each constant. A survey has none, and reads no constant.
    addresses: Vec<*mut u8>,
    /// Its target, and its source's offset in the weights.
    last_copy: Option<(*mut u8, usize)>,
    pub records: Vec<ConstantRecord>,
    /// Whether one of those lies outside the weights.
    pub has_stray: bool,
    /// The container's view of each constant.
    pub tensors: Vec<Tensor>,
}

impl Loading {
    pub(crate) fn new(weights: *mut [u8], addresses: Vec<*mut u8>) -> Self {
        Self {
            weights: weights.addr()..weights.addr() + weights.len(),
            addresses,
            ..Self::default()
        }
    }

    fn offset_in_weights(&self, address: *const u8) -> Option<usize> {
        self.weights.contains(&address.addr()).then(|| address.addr() - self.weights.start)
    }

    /// Whether this is a copy of a constant, which must then be skipped.
    pub(super) fn skips_copy(&mut self, target: *mut u8, source: *const u8) -> bool {
        let offset = self.offset_in_weights(source);
        self.last_copy = offset.map(|offset| (target, offset)).or(self.last_copy);
        // One that was handed its weights copies them from where they are to stay.
        offset.is_some() || self.addresses.get(self.records.len()) == Some(&source.cast_mut())
    }

    /// Records a constant whose storage the container believes to be at `data`, and from which its
    /// `bytes` count so far. Gives its first element, unless this is a survey.
    pub(super) fn place(&mut self, data: *mut u8, mut record: ConstantRecord) -> Option<*mut u8> {
        let copied = self.last_copy.take().filter(|&(target, _)| target == data);
        let start = copied.map(|(_, offset)| offset).or(self.offset_in_weights(data));
        let Range { start: first, end } = record.bytes;
        match start {
            _ if first == end => {}
            Some(start) if end <= self.weights.len() - start => {
                record.bytes = start + first..start + end
            }
            _ => self.has_stray = true,
        }
        self.records.push(record);
        self.addresses.get(self.records.len() - 1).copied()
    }
}
