//! What `inspect` reports of where a load would put the weights, and what that would cost.

use aotload::{ByteSize, MemoryPlan};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Plan {
    mapped_bytes: u64,
    paged_bytes: u64,
    buffer_bytes: u64,
    resident_bytes: u64,
    offloaded_bytes: u64,
    reserve_bytes: u64,
    budget_bytes: u64,
    least_budget_bytes: u64,
    call_read_bytes: u64,
    storage_bytes_per_second: Option<f64>,
}

impl Plan {
    /// The storage is measured only if a call would read from it.
    pub fn new(plan: MemoryPlan, storage_rate: impl FnOnce() -> Option<f64>) -> Self {
        Self {
            mapped_bytes: plan.mapped_bytes,
            paged_bytes: plan.paged_bytes,
            buffer_bytes: plan.buffer_bytes,
            resident_bytes: plan.resident_bytes,
            offloaded_bytes: plan.offloaded_bytes,
            reserve_bytes: plan.reserve_bytes,
            budget_bytes: plan.budget_bytes,
            least_budget_bytes: plan.least_budget_bytes,
            call_read_bytes: plan.call_read_bytes,
            storage_bytes_per_second: (plan.call_read_bytes > 0).then(storage_rate).flatten(),
        }
    }

    pub fn places(&self) -> impl Iterator<Item = String> {
        let parts = [
            (self.mapped_bytes - self.paged_bytes, "mapped from the file"),
            (self.paged_bytes, "left in storage, and read when it is needed"),
            (self.buffer_bytes, "of buffers for that"),
            (self.resident_bytes, "on the GPU"),
            (self.reserve_bytes, "kept free there to work in"),
            (self.offloaded_bytes, "in pinned host memory"),
        ];
        parts
            .into_iter()
            .filter(|it| it.0 > 0)
            .map(|(bytes, place)| format!("{} {place}", ByteSize(bytes)))
    }

    pub fn budget(&self) -> String {
        let least = self.least_budget_bytes.div_ceil(1 << 20);
        format!("{}, where {least} MiB is the least that would do", ByteSize(self.budget_bytes))
    }

    /// `call` is the word for one.
    pub fn cost(&self, call: &str) -> Vec<String> {
        let bytes = Some(self.call_read_bytes).filter(|&it| it > 0);
        let reads = bytes.map(|it| format!("a {call} would read about {}", ByteSize(it)));
        let speed = self.storage_bytes_per_second.map(|rate| {
            let calls = rate / self.call_read_bytes as f64;
            format!(
                "at the {:.1} GB/s that it gives now, that allows {calls:.2} {call}s/s",
                rate / 1e9
            )
        });
        reads.into_iter().chain(speed).collect()
    }
}
