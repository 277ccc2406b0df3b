//! Chooses the dense weights that are not kept, on the host or on a GPU.

use std::cmp::Reverse;

use crate::Constant;

/// The size of the weight that has the middle byte, among these in the order of their sizes.
fn typical_bytes(constants: &[Constant], indices: &[usize]) -> u64 {
    let mut sizes = Vec::from_iter(indices.iter().map(|&at| constants[at].bytes()));
    sizes.sort_unstable();
    let mut left = sizes.iter().sum::<u64>() / 2;
    let is_middle =
        |&size: &u64| left.checked_sub(size).map(|it| left = it).is_none_or(|()| left == 0);
    sizes.into_iter().find(is_middle).unwrap_or(0)
}

/// The usual weights, and those such as a large head, which would need a far larger buffer.
pub(super) fn split_outliers(
    constants: &[Constant],
    indices: &[usize],
) -> (Vec<usize>, Vec<usize>) {
    let most = 2 * typical_bytes(constants, indices);
    indices.iter().partition(|&&at| constants[at].bytes() <= most)
}

/// Weights with at least `excess` bytes, or all. The largest go first, since a large read is the
/// quickest. They are spread over the layers, so that reading and computing go on side by side.
pub(super) fn choose(
    constants: &[Constant],
    mut indices: Vec<usize>,
    mut excess: u64,
) -> Vec<usize> {
    let class = |&at: &usize| Reverse(constants[at].bytes().checked_ilog2());
    indices.sort_by_key(class);
    let mut chosen = Vec::new();
    for alike in indices.chunk_by(|one, other| class(one) == class(other)) {
        let size = |at: usize| u128::from(constants[at].bytes());
        let (total, mut passed, mut taken) = (alike.iter().map(|&at| size(at)).sum::<u128>(), 0, 0);
        for &at in alike {
            passed += size(at);
            if taken * total < passed * u128::from(excess) {
                taken += size(at);
                chosen.push(at);
            }
        }
        excess = excess.saturating_sub(taken as u64);
    }
    chosen
}

pub(super) fn total_bytes(constants: &[Constant], indices: &[usize]) -> u64 {
    indices.iter().map(|&at| constants[at].bytes()).sum()
}

pub(super) fn largest_bytes(constants: &[Constant], indices: &[usize]) -> u64 {
    indices.iter().map(|&at| constants[at].bytes()).max().unwrap_or(0)
}
