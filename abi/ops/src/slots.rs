//! What a layer with a state is told about its sequences' slots, on any device.

use aotload_tensor::{DType, Error, Tensor, row_major};

use crate::shapes::mismatch;

/// `docs/export.md` describes these inputs.
pub struct Slots<'a> {
    pub sequences: &'a Tensor,
    pub slots: &'a Tensor,
    pub state: &'a Tensor,
    /// The elements of a slot that earlier layers take.
    pub offset: usize,
}

impl Slots<'_> {
    /// Gives the elements of a slot. The layer's `operands` must lie apart from the state.
    pub(crate) fn check<'a>(
        &self,
        operands: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<usize, Error> {
        let &Self { sequences, slots, state, .. } = self;
        let (&[_], &[_, 2], &[_, slot_len]) = (sequences.sizes(), slots.sizes(), state.sizes())
        else {
            return Err(mismatch(&[sequences, slots, state]));
        };
        if state.dtype() != DType::F32 || !state.has_strides(&row_major(state.sizes())?) {
            return Err(mismatch(&[state]));
        }
        let check = |tensor: &Tensor| match tensor.overlaps(state)? {
            true => Err(Error::Invalid("the state shares memory with another input".into())),
            false => Ok(()),
        };
        operands.into_iter().try_for_each(check)?;
        [sequences, slots].into_iter().try_for_each(check).map(|()| slot_len)
    }
}
