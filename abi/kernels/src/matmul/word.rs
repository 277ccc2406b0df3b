//! Words: the four bytes of an operand that one lane multiplies in one instruction.
//!
//! Whatever they hold, words and their sums are kept in `f32` slices, and moved as bits.

use bytemuck::cast_slice_mut;

use crate::matrix::{Grid, Matrix};
use crate::simd::Simd;
use crate::{Float, Isa};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Word {
    F32,
    /// A row has both words of each element, and a panel has them in neighbouring lanes.
    F64,
    /// Summed in `f32`.
    Bf16Pair,
    /// Summed in `i32`. `vpmaddubsw` would take four bytes at once, but it saturates.
    I16Pair,
    /// Summed in `i32`. The instruction wants one side unsigned, so panels hold 128 more.
    I8Quad,
}

impl Word {
    /// The fastest one that holds both types exactly.
    pub fn for_floats(isa: Isa, floats: [Float; 2]) -> Self {
        let fit = floats.iter().all(|float| matches!(float, Float::Bf16 | Float::I8));
        if fit && isa.has_bf16() { Self::Bf16Pair } else { Self::F32 }
    }

    pub fn for_integers(isa: Isa) -> Self {
        if isa.has_vnni() { Self::I8Quad } else { Self::I16Pair }
    }

    /// The bytes of each of its elements.
    #[inline(always)]
    pub fn element_size(self) -> usize {
        match self {
            Self::F32 | Self::F64 => 4,
            Self::Bf16Pair | Self::I16Pair => 2,
            Self::I8Quad => 1,
        }
    }

    /// The words that so many elements need.
    #[inline(always)]
    pub fn count(self, elements: usize) -> usize {
        (elements * self.element_size()).div_ceil(4)
    }

    /// The rows of `matrix` as words, if they need no conversion.
    #[inline(always)]
    pub fn view(self, matrix: Matrix) -> Option<Matrix> {
        let grid = matrix.grid;
        match (self, grid.float) {
            (Self::F32, Float::F32) => Some(matrix),
            (Self::Bf16Pair, Float::Bf16) | (Self::I8Quad, Float::I8) => {
                let bytes = grid.cols * self.element_size();
                let words = Grid { float: Float::F32, cols: bytes / 4, col_stride: 4, ..grid };
                (grid.has_dense_rows() && bytes.is_multiple_of(4))
                    .then_some(Matrix { grid: words, ..matrix })
            }
            _ => None,
        }
    }

    /// Converts a row into the elements of `words`, from the element `first` on.
    #[inline(always)]
    pub fn convert<S: Simd>(
        self,
        simd: S,
        (matrix, row): (Matrix, usize),
        words: &mut [f32],
        first: usize,
    ) {
        let integer = |byte: u8| byte.cast_signed();
        match (self, matrix.grid.float) {
            (Self::F32 | Self::F64, _) => matrix.widen_row(simd, row, &mut words[first..]),
            (Self::Bf16Pair, Float::Bf16) => map_row(matrix, row, words, first, u16::from_le_bytes),
            (Self::Bf16Pair, _) => map_row(matrix, row, words, first, |[byte]| {
                (f32::from(integer(byte)).to_bits() >> 16) as u16
            }),
            (Self::I16Pair, _) => {
                map_row(matrix, row, words, first, |[byte]| i16::from(integer(byte)));
            }
            (Self::I8Quad, _) => map_row(matrix, row, words, first, |[byte]| byte),
        }
    }

    /// What the instruction does in one lane.
    #[inline(always)]
    pub fn model(self, row: f32, panel: f32, sum: f32) -> f32 {
        let (a, b) = (row.to_bits(), panel.to_bits());
        let plus = |it: i32| f32::from_bits(sum.to_bits().wrapping_add_signed(it));
        match self {
            Self::F32 | Self::F64 => unreachable!("every instruction set has their tiles"),
            Self::Bf16Pair => {
                let high = |word: u32| f32::from_bits(word & 0xffff_0000);
                high(a << 16) * high(b << 16) + (high(a) * high(b) + sum)
            }
            Self::I16Pair => {
                let half = |word: u32, shift: u32| i32::from((word >> shift) as i16);
                plus(half(a, 0) * half(b, 0) + half(a, 16) * half(b, 16))
            }
            Self::I8Quad => {
                let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
                plus(pairs.map(|(a, b)| i32::from(a.cast_signed()) * i32::from(b)).sum())
            }
        }
    }
}

#[inline(always)]
fn map_row<const SIZE: usize, Element: bytemuck::Pod>(
    matrix: Matrix,
    row: usize,
    words: &mut [f32],
    first: usize,
    convert: impl Fn([u8; SIZE]) -> Element,
) {
    let target = &mut cast_slice_mut(words)[first..][..matrix.grid.cols];
    if matrix.grid.has_dense_rows() {
        for (to, &from) in target.iter_mut().zip(matrix.dense_row(row).as_chunks().0) {
            *to = convert(from);
        }
    } else {
        for (col, to) in target.iter_mut().enumerate() {
            let at = row * matrix.grid.row_stride + col * matrix.grid.col_stride;
            *to = convert(std::array::from_fn(|byte| matrix.bytes[at + byte]));
        }
    }
}
