//! Column-major matrices in device memory, and their product, summed in `f64`.

use std::ops::Range;

use half::{bf16, f16};

use crate::memory::Memory;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    F16,
    Bf16,
    F32,
    F64,
}

impl Kind {
    pub fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    pub fn read(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
            Self::Bf16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32().into(),
            Self::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
            Self::F64 => f64::from_le_bytes(bytes.try_into().unwrap()),
        }
    }

    fn append(self, value: f64, bytes: &mut Vec<u8>) {
        match self {
            Self::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
            Self::F32 => bytes.extend((value as f32).to_le_bytes()),
            Self::F64 => bytes.extend(value.to_le_bytes()),
        }
    }
}

/// The rows and columns are those in memory, before any transposing.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: usize,
    pub kind: Kind,
    pub is_transposed: bool,
    pub rows: usize,
    pub cols: usize,
    pub leading: usize,
    pub batch_stride: usize,
}

impl Matrix {
    /// The addresses of `count` of them.
    pub fn span(&self, count: usize) -> Range<usize> {
        if self.rows * self.cols == 0 {
            return 0..0;
        }
        self.start
            ..self.of_batch(count - 1).column_start(self.cols - 1) + self.rows * self.kind.size()
    }

    pub fn of_batch(self, index: usize) -> Self {
        Self { start: self.start + index * self.batch_stride * self.kind.size(), ..self }
    }

    fn column_start(&self, col: usize) -> usize {
        self.start + col * self.leading * self.kind.size()
    }

    fn column(&self, memory: &Memory, col: usize) -> Vec<f64> {
        let mut bytes = vec![0; self.rows * self.kind.size()];
        memory.read(self.column_start(col), &mut bytes);
        bytes.chunks(self.kind.size()).map(|bytes| self.kind.read(bytes)).collect()
    }

    /// Visits each element with its row and column after any transposing.
    fn visit(&self, memory: &Memory, mut visit: impl FnMut(usize, usize, f64)) {
        for col in (0..self.cols).filter(|_| self.rows > 0) {
            for (row, value) in self.column(memory, col).into_iter().enumerate() {
                if self.is_transposed { visit(col, row, value) } else { visit(row, col, value) }
            }
        }
    }
}

/// `c = alpha * a × b + beta * c`, where `c` is not read if `beta` is 0.
pub fn multiply(memory: &Memory, [a, b, c]: [Matrix; 3], inner: usize, alpha: f64, beta: f64) {
    let (mut right, mut sums) = (vec![0.0; inner * c.cols], vec![0.0; c.rows * c.cols]);
    b.visit(memory, |row, col, value| right[row * c.cols + col] = value);
    a.visit(memory, |row, col, value| {
        let sums = &mut sums[row * c.cols..][..c.cols];
        sums.iter_mut().zip(&right[col * c.cols..]).for_each(|(sum, it)| *sum += value * it);
    });
    for col in 0..c.cols {
        let old = if beta == 0.0 { vec![0.0; c.rows] } else { c.column(memory, col) };
        let mut bytes = Vec::new();
        for (row, old) in old.into_iter().enumerate() {
            c.kind.append(alpha * sums[row * c.cols + col] + beta * old, &mut bytes);
        }
        memory.write(c.column_start(col), &bytes);
    }
}
