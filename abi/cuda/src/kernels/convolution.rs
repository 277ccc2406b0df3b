//! The arguments of `convolution.cu`.

use super::{Float, Kernel, KernelFile};

pub const GATHER_WINDOWS: Kernel<Gather> =
    Kernel::new(KernelFile::Convolution, c"gather_windows", 256);
pub const DEPTHWISE: Kernel<Depthwise> = Kernel::new(KernelFile::Convolution, c"depthwise", 256);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    pub step_bytes: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Windows {
    pub image: u64,
    pub batch_bytes: usize,
    pub channel_bytes: usize,
    pub axes: [Axis; 3],
    pub is_transposed: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Gather {
    pub windows: Windows,
    pub target: u64,
    pub size: usize,
    pub groups: usize,
    pub channels: usize,
    pub first_position: usize,
    pub items: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Depthwise {
    pub windows: Windows,
    pub weights: u64,
    pub bias: u64,
    pub output: u64,
    pub float: Float,
    pub channels: usize,
    pub multiplier: usize,
    pub is_channels_last: u64,
    pub items: usize,
}
