//! Reads the weights that are not resident as a call needs them.
//!
//! Our operators ask a [`Store`] for theirs, which has read them into a buffer. Any other code reads
//! them through their mapping, and the [`Sweeper`] takes those pages away again.

mod buffer;
mod cache;
mod catalog;
mod meter;
mod readers;
mod store;
mod sweeper;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use aotload_abi::WeightStore;
use buffer::Sizes;
use catalog::{Catalog, Weight};
pub(super) use meter::Meter;
pub use meter::StorageReads;
use readers::Reading;
pub(crate) use readers::storage_rate;
use store::Store;
use sweeper::Sweeper;

use crate::plan::{Budget, HostPlan, Policy, expert_layers};
use crate::weights::Sources;
use crate::{Constant, ErrorKind, LoadOptions};

pub(super) struct Streaming {
    pub plan: HostPlan,
    catalog: Arc<Catalog>,
    sweeper: Sweeper,
    /// What must stay available on the machine as a buffer grows, unless the budget is the user's.
    keeps_available: Option<u64>,
    meter: Arc<Meter>,
}

impl Streaming {
    /// `is_written` says that any constant may have pages of its own.
    pub fn new(
        (constants, mapped): (&[Constant], &Sources),
        is_written: bool,
        budget: &Budget,
        plan: HostPlan,
        meter: &Arc<Meter>,
    ) -> Self {
        let weight = |at: usize| {
            let may_differ = is_written || !constants[at].is_read_only;
            Some(Weight { part: mapped[at].clone()?, may_differ })
        };
        let with = |policy| {
            Vec::from_iter(plan.policies.iter().filter(|it| *it.1 == policy).map(|it| *it.0))
        };
        let mut catalog = Catalog::default();
        let mut dense = with(Policy::Streamed);
        dense.sort_by_key(|&at| constants[at].likely_turn());
        dense.into_iter().filter_map(weight).for_each(|it| catalog.add_dense(it));
        let mut layers = expert_layers(constants, &with(Policy::Cached));
        layers.sort_by_key(|layer| constants[layer[0]].likely_turn());
        for layer in layers {
            let count = constants[layer[0]].shape()[0];
            catalog.add_experts(layer.into_iter().filter_map(weight).collect(), count);
        }
        let mut swept = Vec::new();
        for (&at, weight) in plan.policies.keys().filter_map(|at| Some((at, weight(*at)?))) {
            let constant = &constants[at];
            weight.part.file.fence_off(weight.part.range.clone(), constant.is_lookup_table());
            // Linux keeps the rows that are often read, which is best unless a call reads all. That
            // is known only of a language model's matrices.
            let is_read_whole = budget.token_bytes.is_some()
                && constant.is_read_whole()
                && (constant.shape().len() == 2 || budget.is_paged);
            swept.extend((budget.is_stated || is_read_whole).then_some(weight));
        }
        Self {
            catalog: catalog.into(),
            sweeper: Sweeper::new(swept, plan.slack_bytes),
            // Resident pages of a file count as available.
            keeps_available: (!budget.is_stated)
                .then_some(plan.resident_bytes + plan.working_bytes / 2),
            meter: Arc::clone(meter),
            plan,
        }
    }

    /// For one runner.
    pub fn new_store(&self, options: &LoadOptions) -> Result<Box<dyn WeightStore>, ErrorKind> {
        let sizes = Sizes {
            buffer_len: self.plan.buffer_bytes as usize,
            ring_len: self.plan.ring_bytes as usize,
            keeps_available: self.keeps_available,
        };
        let (catalog, meter) = (Arc::clone(&self.catalog), Arc::clone(&self.meter));
        let reading = Reading::of(options, catalog.files())?;
        Ok(Box::new(Store::new(catalog, sizes, reading, meter)))
    }

    /// Does work that may read weights.
    pub fn during<T>(
        streaming: Option<&Self>,
        work: impl FnOnce() -> Result<T, ErrorKind>,
    ) -> Result<T, ErrorKind> {
        let Some(Self { sweeper, meter, .. }) = streaming else { return work() };
        // The artifact passes on only that an operator has failed.
        sweeper
            .during(meter, work)
            .map_err(|other| meter.take_failure().map_or(other, ErrorKind::Io))
    }
}
