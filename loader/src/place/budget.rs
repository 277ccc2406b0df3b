//! Keeps a loaded model within its budget. Addresses never depend on what is resident, so the plan
//! for the host can be made again between any two calls.

use aotload_abi::Container;

use super::{Instance, StorageReads, Streaming};
use crate::plan::{Budget, HostPlan};
use crate::{Constant, ErrorKind};

impl Instance {
    fn present_budget(&self) -> Budget {
        self.budget.beside(self.places.pinned_bytes()).beside(self.set_aside)
    }

    /// After a failure, all is as it was.
    pub(super) fn follow_budget(&mut self, constants: &[Constant]) -> Result<(), ErrorKind> {
        let budget = self.present_budget();
        let plan = budget.plan(constants, &self.places.mapped_indices())?;
        if budget.is_stated && self.pool.is_none() {
            let each = (plan.working_bytes / budget.runners) as usize;
            self.runners.all().iter().for_each(|it| it.limit_working_memory(each));
        }
        self.stop_streaming();
        if !plan.policies.is_empty() {
            // Its readers would bring in what is no longer resident.
            let was_reading = self.read_ahead.take().is_some();
            self.start_streaming(constants, &budget, plan)?;
            if was_reading {
                self.read_ahead(constants);
            }
        }
        Ok(())
    }

    fn start_streaming(
        &mut self,
        constants: &[Constant],
        budget: &Budget,
        plan: HostPlan,
    ) -> Result<(), ErrorKind> {
        let weights = (constants, &self.places.mapped);
        let streaming = Streaming::new(weights, self.is_written, budget, plan, &self.meter);
        for container in self.runners.all() {
            container.use_store(Some(streaming.new_store(&self.options)?));
        }
        self.streaming = Some(streaming);
        Ok(())
    }

    pub(super) fn stop_streaming(&mut self) {
        self.runners.all().iter_mut().for_each(|it| it.use_store(None));
        self.streaming = None;
    }

    /// Gives the engine so much of the budget, beyond what it had at the load.
    pub fn set_aside(&mut self, constants: &[Constant], bytes: u64) -> Result<(), ErrorKind> {
        let before = std::mem::replace(&mut self.set_aside, bytes);
        self.follow_budget(constants).inspect_err(|_| self.set_aside = before)
    }

    /// How much more could be set aside, if the budget is the user's.
    pub fn spare_bytes(&self, constants: &[Constant]) -> Option<u64> {
        let budget = Some(self.present_budget()).filter(|it| it.is_stated)?;
        Some(
            budget
                .bytes
                .saturating_sub(budget.least_bytes(constants, &self.places.mapped_indices())),
        )
    }

    /// What its calls can count on for their tensors, if they read weights from storage.
    pub fn streaming_reserve(&self) -> Option<u64> {
        let plan = &self.streaming.as_ref()?.plan;
        (plan.call_read_bytes > 0).then_some(plan.working_bytes)
    }

    pub fn storage_reads(&self) -> Option<StorageReads> {
        self.streaming.as_ref().map(|_| self.meter.reads())
    }

    /// Waits until a runner is idle, and has it do some work that reads weights.
    pub fn compute<T>(
        &self,
        work: impl FnOnce(&mut Container) -> Result<T, ErrorKind>,
    ) -> Result<T, ErrorKind> {
        self.runners.with_one(|it| Streaming::during(self.streaming.as_ref(), || work(it)))
    }
}
