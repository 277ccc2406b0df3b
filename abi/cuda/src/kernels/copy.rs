//! The argument of `copy.cu`.

use smallvec::SmallVec;

use super::{Float, Kernel, KernelFile};

/// One dimension of a copy, with its steps in bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Axis {
    pub count: usize,
    pub target_step: usize,
    pub source_step: usize,
}

pub(crate) type Axes = SmallVec<[Axis; 4]>;

pub(crate) const MOST_AXES: usize = 6;

pub(crate) const COPY: Kernel<Copy> = Kernel::new(KernelFile::Copy, c"copy", 256);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Copy {
    pub target: u64,
    pub source: u64,
    pub value: [u8; 16],
    pub size: usize,
    pub target_float: Float,
    pub source_float: Float,
    pub items: usize,
    pub rank: usize,
    pub axes: [Axis; MOST_AXES],
}
