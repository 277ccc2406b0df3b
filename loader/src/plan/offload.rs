//! Chooses the weights that are not kept on the GPU.

use super::{padded_bytes, spread};
use crate::Constant;
use crate::constant::Role;

fn is_movable(constant: &Constant) -> bool {
    constant.record.on_gpu && constant.is_weight()
}

pub(super) fn movable_bytes(constants: &[Constant]) -> u64 {
    constants.iter().filter(|constant| is_movable(constant)).map(padded_bytes).sum()
}

/// Marks at least `excess` bytes, and as many more as the copy of one of them takes while it is in
/// use. Or else it marks all that can move.
pub(super) fn choose(constants: &[Constant], excess: u64) -> Vec<bool> {
    let mut copy_bytes = 0;
    loop {
        let chosen = least_read(constants, excess + copy_bytes);
        let copied = chosen.iter().map(|&at| &constants[at]).filter(|it| !it.is_lookup_table());
        match copied.map(padded_bytes).max() {
            Some(largest) if largest > copy_bytes => copy_bytes = largest,
            _ => return (0..constants.len()).map(|at| chosen.contains(&at)).collect(),
        }
    }
}

/// A token reads one row of a table, a few of the experts, and all of any other weight.
fn least_read(constants: &[Constant], excess: u64) -> Vec<usize> {
    let with = |roles: &[Role]| {
        let has_role =
            |&at: &usize| is_movable(&constants[at]) && roles.contains(&constants[at].role);
        Vec::from_iter((0..constants.len()).filter(has_role))
    };
    let (usual, outliers) = spread::split_outliers(constants, &with(&[Role::Dense, Role::Tied]));
    let mut chosen = Vec::new();
    for group in [with(&[Role::Table]), with(&[Role::Expert]), usual, outliers] {
        let moved = chosen.iter().map(|&at| padded_bytes(&constants[at])).sum();
        chosen.extend(spread::choose(constants, group, excess.saturating_sub(moved)));
    }
    chosen
}
