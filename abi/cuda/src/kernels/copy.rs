//! The argument of `copy.cu`.

use super::{Float, Kernel, Source};
use crate::Axis;

pub(crate) const MOST_AXES: usize = 6;

pub(crate) const COPY: Kernel<Copy> = Kernel::new(Source::Copy, c"copy", 256);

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
