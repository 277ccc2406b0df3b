//! Divides the host's budget: which mapped weights stay in memory, and how the others are read.

use std::collections::BTreeMap;

use super::spread::{self, largest_bytes, total_bytes};
use crate::constant::Role;
use crate::open::PAGE;
use crate::{Constant, ErrorKind};

const LEAST_RESERVE: u64 = 16 << 20;
/// What a chunk of a prompt needs in the largest models.
const MOST_RESERVE: u64 = 256 << 20;
const MOST_SLACK: u64 = 64 << 20;

/// How a weight is read that is not resident.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Policy {
    /// Into a buffer, ahead of each use.
    Streamed,
    /// An expert at a time, into a buffer that keeps it until the room is needed.
    Cached,
    /// Through its mapping: a table, or a weight that no buffer has room for.
    Mapped,
}

/// The host memory that one model may use, in bytes.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    /// `u64::MAX` if Linux does not say what is available.
    pub bytes: u64,
    /// A budget that is only our estimate refuses nothing, and limits no call of a user's.
    pub is_stated: bool,
    /// Code, threads, and what the engine holds.
    pub overhead: u64,
    pub reserve: Option<u64>,
    pub runners: u64,
    /// The weights that one token reads, of a language model.
    pub token_bytes: Option<u64>,
    /// Whether it has format 2, all of whose matrices our operators read.
    pub is_paged: bool,
    /// If not, Linux decides what stays in memory.
    pub streams: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct HostPlan {
    /// By the index of the constant. The others are resident.
    pub policies: BTreeMap<usize, Policy>,
    /// Each runner's buffer.
    pub buffer_bytes: u64,
    /// The part of that which is for reading ahead. The rest caches experts.
    pub ring_bytes: u64,
    /// What may be in memory of the weights that are read through their mapping.
    pub slack_bytes: u64,
    /// For the tensors of all runners' calls.
    pub working_bytes: u64,
    pub resident_bytes: u64,
    pub paged_bytes: u64,
    /// What a call reads, or a token of a language model, if routers choose at random.
    pub call_read_bytes: u64,
}

/// What a direct read of so many bytes fills, wherever they start.
pub(crate) fn buffered_bytes(len: u64) -> u64 {
    len.next_multiple_of(PAGE as u64) + PAGE as u64
}

/// These weights, by the layer that one router serves. A wrong guess costs only speed.
pub(crate) fn expert_layers(constants: &[Constant], indices: &[usize]) -> Vec<Vec<usize>> {
    let layer =
        |&at: &usize| (constants[at].name().rsplitn(3, '.').last(), constants[at].shape()[0]);
    indices.chunk_by(|one, other| layer(one) == layer(other)).map(Vec::from).collect()
}

/// The default for a budget that has so much beyond the least.
pub fn host_reserve(spare_bytes: u64) -> u64 {
    (spare_bytes / 8).clamp(LEAST_RESERVE, MOST_RESERVE)
}

/// The kernels' scratch space and the allocator's waste grow with the tensors.
fn with_scratch(working_bytes: u64) -> u64 {
    working_bytes.saturating_add(working_bytes / 2)
}

impl Budget {
    /// With so many more bytes that are not mapped weights.
    pub fn beside(&self, bytes: u64) -> Self {
        Self { overhead: self.overhead.saturating_add(bytes), ..self.clone() }
    }

    /// With every matrix read from storage. `mapped` are indices of `constants`.
    pub fn least_bytes(&self, constants: &[Constant], mapped: &[usize]) -> u64 {
        let movable = total_bytes(constants, &matrices(constants, mapped));
        let fixed = self.overhead.saturating_add(total_bytes(constants, mapped) - movable);
        let working = with_scratch(self.reserve.unwrap_or(LEAST_RESERVE));
        fixed.saturating_add(working).saturating_add(self.slack_for(movable))
    }

    pub fn plan(&self, constants: &[Constant], mapped: &[usize]) -> Result<HostPlan, ErrorKind> {
        let (total, matrices) = (total_bytes(constants, mapped), matrices(constants, mapped));
        let least_bytes = self.least_bytes(constants, mapped);
        let Some(spare) = self.bytes.checked_sub(least_bytes).filter(|_| self.streams) else {
            if self.is_stated {
                return Err(ErrorKind::BudgetTooSmall { least_bytes, budget_bytes: self.bytes });
            }
            // Linux evicts what is needed next, so a call reads all of it again.
            let paged_bytes = total.saturating_sub(self.bytes);
            let call_read_bytes =
                if paged_bytes > 0 { self.token_bytes.unwrap_or(total) } else { 0 };
            let (resident_bytes, working_bytes) = (total - paged_bytes, u64::MAX);
            return Ok(HostPlan {
                resident_bytes,
                working_bytes,
                paged_bytes,
                call_read_bytes,
                ..HostPlan::default()
            });
        };
        let least_reserve = self.reserve.unwrap_or(LEAST_RESERVE);
        let working_bytes = self.reserve.unwrap_or(host_reserve(spare));
        let room = spare - with_scratch(working_bytes - least_reserve);
        let movable = total_bytes(constants, &matrices);
        let mut plan = HostPlan { working_bytes, resident_bytes: total, ..HostPlan::default() };
        if let Some(left) = room.saturating_add(self.slack_for(movable)).checked_sub(movable) {
            plan.working_bytes += left / 3 * 2;
            return Ok(plan);
        }
        plan.divide(constants, &matrices, room, self.runners);
        plan.paged_bytes = total_bytes(constants, &Vec::from_iter(plan.policies.keys().copied()));
        plan.resident_bytes -= plan.paged_bytes;
        let taken = movable - plan.paged_bytes + plan.buffer_bytes * self.runners;
        plan.slack_bytes = self.slack_for(movable) + (room - taken);
        plan.call_read_bytes = self.call_read_bytes(constants, &plan);
        Ok(plan)
    }

    fn slack_for(&self, movable: u64) -> u64 {
        (movable / if self.is_paged { 256 } else { 32 }).min(MOST_SLACK)
    }

    fn call_read_bytes(&self, constants: &[Constant], plan: &HostPlan) -> u64 {
        let sum = |is_counted: &dyn Fn(usize, &Constant) -> bool| -> u64 {
            let all = constants.iter().enumerate();
            all.filter(|&(at, it)| is_counted(at, it)).map(|(_, it)| it.bytes()).sum()
        };
        let is_dense = |it: &Constant| it.is_read_whole() && !it.has_separate_experts();
        let dense = sum(&|at, it| is_dense(it) && plan.policies.contains_key(&at));
        let experts = sum(&|_, it| it.has_separate_experts());
        let uncached = sum(&|at, _| plan.policies.get(&at) == Some(&Policy::Cached))
            .saturating_sub(plan.buffer_bytes - plan.ring_bytes);
        let chosen = self.token_bytes.map_or(0, |it| it.saturating_sub(sum(&|_, it| is_dense(it))));
        dense + (u128::from(chosen) * u128::from(uncached) / u128::from(experts.max(1))) as u64
    }
}

/// The weights that need not be resident.
fn matrices(constants: &[Constant], mapped: &[usize]) -> Vec<usize> {
    let is_matrix = |it: &Constant| it.is_weight() && it.shape().len() > 1 && !it.record.is_opaque;
    mapped.iter().copied().filter(|&at| is_matrix(&constants[at])).collect()
}

impl HostPlan {
    /// The resident matrices and all runners' buffers take at most `room`. A dense byte is read by
    /// every token, so it gets the room before an expert's.
    fn divide(&mut self, constants: &[Constant], matrices: &[usize], room: u64, runners: u64) {
        let (tables, rest): (Vec<_>, Vec<_>) =
            matrices.iter().partition(|&&at| constants[at].role == Role::Table);
        self.assign(tables, Policy::Mapped);
        if total_bytes(constants, &rest) <= room {
            return;
        }
        let (experts, dense): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|&at| constants[at].has_separate_experts());
        // With room for all of one layer's experts, a chunk of a prompt reads each once.
        let buffered = |&at: &usize| {
            let count = constants[at].shape()[0] as u64;
            count * buffered_bytes(constants[at].bytes() / count)
        };
        let layers = expert_layers(constants, &experts);
        let layer_bytes = layers.iter().map(|it| it.iter().map(buffered).sum()).max().unwrap_or(0);
        let for_experts = (runners * layer_bytes).min(room / 2);
        let kept = self.stream_dense(constants, dense, room - for_experts, runners);
        self.buffer_bytes =
            if experts.is_empty() { self.ring_bytes } else { (room - kept) / runners };
        self.assign(experts, Policy::Cached);
    }

    /// Gives the bytes that stay resident. With all runners' rings, they take at most `room`.
    fn stream_dense(
        &mut self,
        constants: &[Constant],
        mut dense: Vec<usize>,
        room: u64,
        runners: u64,
    ) -> u64 {
        loop {
            let total = total_bytes(constants, &dense);
            if total <= room {
                return total;
            }
            let (usual, outliers) = spread::split_outliers(constants, &dense);
            let one = buffered_bytes(largest_bytes(constants, &usual));
            let each = room.saturating_sub(total_bytes(constants, &outliers)) / runners;
            if one <= each {
                // One is in use while the next ones are read, and small reads must be many.
                let ring = (each / 4).clamp(2 * one, 3 * one).max((each / 16).min(64 << 20));
                self.ring_bytes = ring.min(each);
                let chosen =
                    spread::choose(constants, usual, total + self.ring_bytes * runners - room);
                let kept = total - total_bytes(constants, &chosen);
                self.assign(chosen, Policy::Streamed);
                return kept;
            }
            let largest = largest_bytes(constants, &dense);
            let too_large = dense.extract_if(.., |at| constants[*at].bytes() == largest);
            self.assign(too_large.collect(), Policy::Mapped);
        }
    }

    fn assign(&mut self, indices: Vec<usize>, policy: Policy) {
        self.policies.extend(indices.into_iter().map(|at| (at, policy)));
    }
}
