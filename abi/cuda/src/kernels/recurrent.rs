//! The arguments of `recurrent.cu`.

use super::{Kernel, KernelFile};

pub const CAUSAL_CONVOLUTION: Kernel<Convolve> =
    Kernel::new(KernelFile::Recurrent, c"causal_convolution", 128);
pub const SCAN: Kernel<Scan> = Kernel::new(KernelFile::Recurrent, c"scan", 64);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slots {
    pub state: u64,
    pub sequences: u64,
    pub slots: u64,
    pub tokens: usize,
    pub sequence_count: usize,
    pub slot_count: usize,
    pub slot_len: usize,
    pub offset: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Operand {
    pub start: u64,
    pub token_step: usize,
    pub head_step: usize,
}

#[repr(C)]
pub struct Convolve {
    pub slots: Slots,
    pub input: Operand,
    pub weights: Operand,
    pub output: u64,
    pub channels: usize,
    pub taps: usize,
}

#[repr(C)]
pub struct Scan {
    pub slots: Slots,
    pub queries: Operand,
    pub keys: Operand,
    pub values: Operand,
    pub decays: Operand,
    pub rates: Operand,
    pub output: u64,
    pub heads: usize,
    pub group_len: usize,
    pub depth: usize,
    pub width: usize,
    pub decay_row_step: usize,
    pub decay_column_step: usize,
}
