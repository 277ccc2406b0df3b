//! Chooses the weights that stay in host memory.

use super::padded_bytes;
use crate::Constant;
use crate::constant::Role;

fn is_movable(constant: &Constant) -> bool {
    let is_weight = !matches!(constant.role, Role::KvCache | Role::Other);
    constant.record.on_gpu && is_weight && constant.bytes() > 0
}

pub(super) fn movable_bytes(constants: &[Constant]) -> u64 {
    constants.iter().filter(|constant| is_movable(constant)).map(padded_bytes).sum()
}

/// Marks at least `excess` bytes, or all that can move.
///
/// A token reads one row of a lookup table, so those go first. It reads all of every other weight,
/// so their cost is their size, and the choice only avoids moving more than it must.
pub(super) fn choose(constants: &[Constant], mut excess: u64) -> Vec<bool> {
    let mut chosen = vec![false; constants.len()];
    let mut left = Vec::from_iter((0..constants.len()).filter(|&at| is_movable(&constants[at])));
    left.sort_by_key(|&at| constants[at].bytes());
    while excess > 0 && !left.is_empty() {
        let table = left.iter().rposition(|&at| constants[at].is_lookup_table());
        let enough = left.partition_point(|&at| padded_bytes(&constants[at]) < excess);
        let next = left.remove(table.unwrap_or(enough.min(left.len() - 1)));
        chosen[next] = true;
        excess = excess.saturating_sub(padded_bytes(&constants[next]));
    }
    chosen
}
