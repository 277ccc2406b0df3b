//! The arguments of `quantized.cu`.

use super::{Float, Kernel, KernelFile};

/// The outputs of a block.
pub const OUTPUTS: usize = 16;
/// The inputs of a piece.
pub const PIECE: usize = 8;
/// The pieces that a block takes at a time.
pub const PIECES: usize = 32;
/// The rows that a block takes at a time.
pub const ROWS: usize = 16;

pub const MATVEC_OF_ONE: Kernel<Matvec> = Kernel::new(KernelFile::Quantized, c"matvec_of_one", 128);
pub const MATVEC_OF_MANY: Kernel<Matvec> =
    Kernel::new(KernelFile::Quantized, c"matvec_of_many", 128);
pub const UNPACK: Kernel<Unpack> = Kernel::new(KernelFile::Quantized, c"unpack", 128);

#[derive(Clone, Copy, Default)]
#[repr(u64)]
pub enum Layout {
    #[default]
    Int8Rows,
    Int4Tiles,
    Int8Panels,
    Int4Panels,
    Fp4Panels,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Matrix {
    pub layout: Layout,
    pub weights: u64,
    pub outputs: usize,
    pub pieces: usize,
    pub stride_bytes: usize,
    pub scales: u64,
    pub scale_float: Float,
    pub group_shift: u64,
    pub word_shift: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Rows {
    pub start: u64,
    pub float: Float,
    pub stride: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Matvec {
    pub matrix: Matrix,
    pub input: Rows,
    pub output: Rows,
    pub rows: usize,
    pub choices: u64,
    pub experts: usize,
    pub expert_bytes: usize,
    pub parts: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Unpack {
    pub matrix: Matrix,
    pub target: Rows,
    pub first_output: usize,
    pub indices: u64,
}
