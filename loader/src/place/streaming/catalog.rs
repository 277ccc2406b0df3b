//! The weights that a store reads, and how they are grouped into the units of its cache.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::cache::Unit;
use crate::open::{MappedFile, Part};
use crate::plan::buffered_bytes;
use crate::weights::files_of;

#[derive(Clone)]
pub(super) struct Weight {
    pub part: Part,
    /// Whether its mapping may have been written, and so differ from the file.
    pub may_differ: bool,
}

/// A dense weight, or one matrix of one expert.
pub(super) struct Matrix {
    pub weight: Weight,
    pub unit: usize,
    /// Of its first page within the unit.
    pub offset: usize,
}

/// All that a store can be asked for. The dense units come first.
#[derive(Default)]
pub(super) struct Catalog {
    pub units: Vec<Unit>,
    /// In the order of their units.
    pub matrices: Vec<Matrix>,
    /// The units of each layer's experts, in the order in which the layers are likely to run.
    pub layers: Vec<Range<usize>>,
    by_address: BTreeMap<usize, usize>,
}

impl Catalog {
    pub fn add_dense(&mut self, weight: Weight) {
        self.add_unit([weight].into_iter(), None);
    }

    /// Each of `weights` is `count` matrices.
    pub fn add_experts(&mut self, weights: Vec<Weight>, count: usize) {
        let layer = self.layers.len();
        self.layers.push(self.units.len()..self.units.len() + count);
        for expert in 0..count {
            let matrix = |Weight { part, may_differ }: &Weight| {
                let len = part.range.len() / count;
                Weight {
                    part: part.part(expert * len..(expert + 1) * len),
                    may_differ: *may_differ,
                }
            };
            self.add_unit(weights.iter().map(matrix), Some(layer));
        }
    }

    fn add_unit(&mut self, weights: impl Iterator<Item = Weight>, layer: Option<usize>) {
        let (unit, mut len) = (self.units.len(), 0);
        for weight in weights {
            let offset = len;
            len += buffered_bytes(weight.part.range.len() as u64) as usize;
            self.by_address.insert(weight.part.addresses().start, self.matrices.len());
            self.matrices.push(Matrix { weight, unit, offset });
        }
        self.units.push(Unit { len, layer });
    }

    pub fn files(&self) -> Vec<Arc<MappedFile>> {
        files_of(&Vec::from_iter(self.matrices.iter().map(|it| Some(it.weight.part.clone()))))
    }

    /// The index of the matrix that has all of these bytes.
    pub fn find(&self, bytes: &[u8]) -> Option<usize> {
        let start = bytes.as_ptr().addr();
        let (_, &at) = self.by_address.range(..=start).next_back()?;
        let end = self.matrices[at].weight.part.addresses().end;
        (start + bytes.len() <= end && !bytes.is_empty()).then_some(at)
    }

    pub fn matrices_of(&self, unit: usize) -> Range<usize> {
        let [start, end] =
            [unit, unit + 1].map(|it| self.matrices.partition_point(|own| own.unit < it));
        start..end
    }
}
