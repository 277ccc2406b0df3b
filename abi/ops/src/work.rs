//! What the operators on this thread have done, from which a profile gives their rates.

use std::cell::Cell;

use aotload_tensor::Tensor;

thread_local! {
    static DONE: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
}

pub(crate) fn note(multiply_adds: usize, weight_bytes: usize) {
    let [before, bytes] = DONE.get();
    DONE.set([before.wrapping_add(multiply_adds), bytes.wrapping_add(weight_bytes)]);
}

/// A product of `[.., rows, inner]` with `matrix`, which has `columns` for each of those rows.
pub(crate) fn note_product(left: &Tensor, matrix: &Tensor, columns: usize) {
    note(
        left.numel().saturating_mul(columns),
        matrix.numel().saturating_mul(matrix.dtype().size()),
    );
}

/// The multiply-adds and the bytes of weights since the last call.
pub fn take() -> [usize; 2] {
    DONE.take()
}
