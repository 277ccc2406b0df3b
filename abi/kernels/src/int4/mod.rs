//! Matmuls with weights of four bits, as torch packs them for the CPU.
//!
//! Columns come in blocks, and a block has a line of bytes for each step of the sum. In a whole
//! block, a line's low nibbles are the first half of its columns. In a short one at the end, they
//! are every other column.

mod panels;
mod streamed;

use crate::matmul::blocked::Blocked;
use crate::matmul::{Epilogue, Kernel, Word};
use crate::matrix::Matrix;
use crate::{Batch, BatchMut, Cpu, Error, pool};

/// Beyond these, it pays to unpack the weights into panels.
const MOST_STREAMED_ROWS: usize = 15;
/// A nibble stands for its value less this.
const MIDPOINT: f32 = 8.0;
const PREFETCH_BYTES: usize = 1024;

/// The instruction set that torch used when it packed the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int4Packing {
    /// Blocks of 32 columns.
    Avx2 = 32,
    /// Blocks of 64 columns.
    Avx512 = 64,
}

/// `left × weights`, where a weight is `(nibble - 8) * scale + zero`.
pub struct Int4Matmul<'a> {
    /// `[1, 1, m, k]`
    pub left: Batch<'a>,
    /// `k × n` nibbles.
    pub weights: &'a [u8],
    /// How they lie.
    pub packing: Int4Packing,
    /// `[1, 1, groups, 2 n]`: for each equal share of `k`, each column's scale and zero.
    pub scales_and_zeros: Batch<'a>,
}

/// Multiplies into `output`, which is `[1, 1, m, n]`.
pub fn int4_matmul(cpu: Cpu, operands: Int4Matmul, output: BatchMut) -> Result<(), Error> {
    let Int4Matmul { left, weights, packing, scales_and_zeros } = operands;
    let shape @ [_, _, m, n] = output.shape();
    let (k, groups) = (left.shape()[3], scales_and_zeros.shape()[2]);
    if [left.shape(), scales_and_zeros.shape(), shape]
        != [[1, 1, m, k], [1, 1, groups, 2 * n], [1, 1, m, n]]
        || !n.is_multiple_of(2)
        || k.checked_mul(n / 2) != Some(weights.len())
        || k == 0
        || !k.is_multiple_of(groups)
    {
        return Err(Error::Shapes(vec![left.shape(), scales_and_zeros.shape(), shape]));
    }
    let pool = pool::sized_for(cpu.pool, m.saturating_mul(2 * weights.len()));
    let scales = scales_and_zeros.matrix([0, 0]);
    let weights = Weights { nibbles: weights, scales, block: packing as usize, k };
    if m > MOST_STREAMED_ROWS {
        let blocked = Blocked {
            kernel: Kernel { isa: cpu.isa, word: Word::F32 },
            rows: &left.matrix([0, 0]),
            columns: &weights,
            depth: k,
            epilogue: Epilogue::PLAIN,
            is_transposed: false,
        };
        return output
            .matrices()
            .try_for_each(|(_, output)| blocked.run(Cpu { pool, ..cpu }, output));
    }
    streamed::multiply(Cpu { pool, ..cpu }, left.matrix([0, 0]), weights, output)
}

struct Weights<'a> {
    nibbles: &'a [u8],
    /// A row for each group, with each column's scale and zero.
    scales: Matrix<'a>,
    /// The columns of a whole block.
    block: usize,
    k: usize,
}
