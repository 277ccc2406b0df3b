//! What is known of one constant.

use std::ops::Range;

use crate::DType;

/// A parameter, a buffer or another tensor that the graph holds.
#[derive(Clone, Debug)]
pub struct ConstantRecord {
    /// Its name in the exported module.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub sizes: Vec<usize>,
    /// The step of each dimension, in elements.
    pub strides: Vec<usize>,
    /// From its first element to the end of its last, in the artifact's weights.
    pub bytes: Range<usize>,
    /// Whether it belongs on the GPU. A CUDA artifact can also have constants on the CPU.
    pub on_gpu: bool,
    /// Whether it is a parameter of the module, which no run changes.
    pub is_parameter: bool,
    /// Whether freezing has packed it in a layout of oneDNN's.
    pub is_opaque: bool,
    /// Whether only libtorch knows that layout.
    pub needs_libtorch: bool,
}

impl ConstantRecord {
    /// One with no name and no bytes yet.
    pub fn new(dtype: DType, sizes: &[usize], strides: &[usize], on_gpu: bool) -> Self {
        let (name, sizes, strides) = (String::new(), sizes.into(), strides.into());
        let [is_parameter, is_opaque, needs_libtorch] = [false; 3];
        Self {
            name,
            dtype,
            sizes,
            strides,
            bytes: 0..0,
            on_gpu,
            is_parameter,
            is_opaque,
            needs_libtorch,
        }
    }
}
