//! Matmuls in `f64`, which the other kernels would round to `f32`.

use crate::{Error, ThreadPool, pool};

/// A matrix at any strides, which are in elements.
#[derive(Clone, Copy)]
pub struct DoubleMatrix<'a> {
    /// Aligned for `f64`.
    pub bytes: &'a [u8],
    /// The rows and the columns.
    pub shape: [usize; 2],
    /// The step of each.
    pub strides: [usize; 2],
}

impl DoubleMatrix<'_> {
    fn lies_in_its_bytes(&self) -> bool {
        let reach = |at: usize| self.shape[at].saturating_sub(1).saturating_mul(self.strides[at]);
        reach(0).saturating_add(reach(1)) < self.bytes.len() / 8
            && self.bytes.as_ptr().cast::<f64>().is_aligned()
    }
}

/// `output = alpha * left × right + beta * output`, where the output is row-major. No size may be 0.
pub fn double_matmul(
    threads: &dyn ThreadPool,
    [left, right]: [DoubleMatrix; 2],
    [alpha, beta]: [f64; 2],
    output: &mut [u8],
) -> Result<(), Error> {
    let ([rows, inner], [right_inner, columns]) = (left.shape, right.shape);
    let result = DoubleMatrix { bytes: output, shape: [rows, columns], strides: [columns, 1] };
    let is_sound = [left, right, result].iter().all(DoubleMatrix::lies_in_its_bytes);
    if !is_sound || inner != right_inner || [rows, inner, columns].contains(&0) {
        return Err(Error::Shapes(vec![[1, 1, rows, inner], [1, 1, right_inner, columns]]));
    }
    let threads = pool::sized_for(threads, rows.saturating_mul(inner).saturating_mul(columns));
    let rows_each = rows.div_ceil(threads.threads()).next_multiple_of(8);
    let parts = output[..8 * rows * columns].chunks_mut(8 * rows_each * columns).enumerate();
    pool::for_each(threads, parts, |(): &mut (), (number, part)| {
        let [[left_row, left_column], [right_row, right_column]] =
            [left, right].map(|it| it.strides.map(|step| step as isize));
        let first =
            left.bytes.as_ptr().cast::<f64>().wrapping_add(number * rows_each * left.strides[0]);
        // SAFETY: all three matrices were checked to be aligned and to lie in their bytes, and this
        // thread alone has its part of the output.
        unsafe {
            matrixmultiply::dgemm(
                part.len() / (8 * columns),
                inner,
                columns,
                alpha,
                first,
                left_row,
                left_column,
                right.bytes.as_ptr().cast(),
                right_row,
                right_column,
                beta,
                part.as_mut_ptr().cast(),
                columns as isize,
                1,
            );
        }
        Ok(())
    })
}
