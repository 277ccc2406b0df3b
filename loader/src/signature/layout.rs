//! The strides in which an input is passed.
//!
//! An artifact's checks name a stride only if all that lies inside it is static. The other
//! dimensions repeat that innermost block, so all that is left to know is their order.

use std::cmp::Reverse;

use aotload_abi::{Dims, InputRecord, Tensor};

/// The stride of a dimension, if the checks name it.
fn named(record: Option<&InputRecord>, at: usize) -> Option<usize> {
    *record?.strides.get(at)?
}

/// With the dimensions that have no named stride in `order`, outermost first.
pub(super) fn strides_in(order: &[usize], sizes: &[usize], record: Option<&InputRecord>) -> Dims {
    let takes_room = |at: &usize| record.and_then(|it| it.sizes.get(*at)) != Some(&(1..=1));
    let steps = (0..sizes.len()).filter(takes_room).filter_map(|at| Some((named(record, at)?, at)));
    let outermost = steps.max_by_key(|&(step, at)| (step, sizes[at]));
    let mut block = outermost.map_or(1, |(step, at)| step.saturating_mul(sizes[at]));
    let mut strides = Dims::from_elem(0, sizes.len());
    for &at in order.iter().rev() {
        strides[at] = named(record, at).unwrap_or(block);
        if named(record, at).is_none() {
            block = block.saturating_mul(sizes[at]);
        }
    }
    strides
}

/// The tensor's own order, if that is not row-major and the model may have been exported for it.
pub(super) fn other_possible_order(tensor: &Tensor, record: Option<&InputRecord>) -> Option<Dims> {
    let (sizes, strides) = (tensor.sizes(), tensor.strides());
    let long = || (0..sizes.len()).filter(|&at| sizes[at] > 1);
    let has_named_strides = long().all(|at| named(record, at).is_none_or(|it| it == strides[at]));
    let open = Dims::from_iter(long().filter(|&at| named(record, at).is_none() && strides[at] > 0));
    if !has_named_strides
        || tensor.numel() == 0
        || open.is_sorted_by_key(|&at| Reverse(strides[at]))
    {
        return None;
    }
    let mut order = Dims::from_iter(0..sizes.len());
    order.sort_by_key(|&at| Reverse(strides[at]));
    Some(order)
}
