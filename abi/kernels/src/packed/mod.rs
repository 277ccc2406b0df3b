//! Linear layers whose weights lie as package format 2 stores them, in panels of 16 outputs.
//!
//! An output is one lane of a vector, and its terms are added in the order of the inputs. So it
//! has the same bits whatever the other rows, the tiles and the threads are.

mod activations;
mod ahead;
mod group;
mod linear;
mod tile;
mod unpack;

pub use linear::{Arrived, expert_linear, expert_linear_as_read, linear};

use crate::simd::Support;
use crate::{Error, Float, Isa};

/// The outputs in a panel.
const PANEL: usize = 16;
/// The inputs that share a scale. A matrix is padded to whole groups.
const GROUP: usize = 32;
/// A quantized block starts with an `f16` scale for each output.
const SCALE_BYTES: usize = 2 * PANEL;
/// Twice the value of each four-bit float.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// Where a block of them has the scales of its second half.
const LATER_SCALES: usize = Packing::Int4.block_bytes();

/// How the weights of one panel and one group are stored. `docs/export.md` has each layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Packing {
    F32,
    F16,
    Bf16,
    Int8,
    Int4,
    Fp4,
}

impl Packing {
    /// Those with scales. The size of a block tells them apart.
    pub const QUANTIZED: [Self; 3] = [Self::Int8, Self::Int4, Self::Fp4];

    /// The bytes of one panel and one group.
    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4 * PANEL * GROUP,
            Self::F16 | Self::Bf16 => 2 * PANEL * GROUP,
            Self::Int8 => SCALE_BYTES + PANEL * GROUP,
            Self::Int4 => SCALE_BYTES + PANEL * GROUP / 2,
            Self::Fp4 => 2 * SCALE_BYTES + PANEL * GROUP / 2,
        }
    }

    /// The bytes of a matrix of `[outputs, inputs]`.
    pub fn matrix_bytes(self, [outputs, inputs]: [usize; 2]) -> usize {
        let blocks = outputs.div_ceil(PANEL).saturating_mul(inputs.div_ceil(GROUP));
        blocks.saturating_mul(self.block_bytes())
    }

    #[inline(always)]
    fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4 | Self::Fp4)
    }

    /// Of the instruction that multiplies and adds all the weights in a word at once.
    fn dot_product(self, isa: Isa) -> Support {
        match self {
            Self::F32 | Self::F16 => Support::Absent,
            Self::Bf16 => isa.bf16,
            Self::Int8 | Self::Int4 | Self::Fp4 => isa.vnni,
        }
    }

    /// One weight of a block.
    fn read(self, block: &[u8], output: usize, input: usize) -> f32 {
        let scale = || Float::F16.read(&block[2 * output..]);
        let word = |step: usize| 4 * (step * PANEL + output);
        let nibble = || block[SCALE_BYTES + word(input / 8) + input % 4] >> (input & 4) & 15;
        match self {
            Self::F32 => Float::F32.read(&block[word(input)..]),
            Self::F16 => Float::F16.read(&block[word(input) / 2..]),
            Self::Bf16 => Float::Bf16.read(&block[word(input / 2) + input % 2 * 2..]),
            Self::Int8 => {
                scale() * Float::I8.read(&block[SCALE_BYTES + word(input / 4) + input % 4..])
            }
            Self::Int4 => scale() * (f32::from(nibble()) - 8.0),
            Self::Fp4 => {
                let scales = &block[2 * input / GROUP * LATER_SCALES..];
                Float::F16.read(&scales[2 * output..])
                    * f32::from(FP4_LEVELS[usize::from(nibble())])
            }
        }
    }
}

/// The weights of a linear layer, or a table of embeddings.
#[derive(Clone, Copy)]
pub struct PackedMatrix<'a> {
    bytes: &'a [u8],
    packing: Packing,
    outputs: usize,
    inputs: usize,
}

impl<'a> PackedMatrix<'a> {
    /// Checks that `bytes` are exactly a matrix of `[outputs, inputs]`.
    pub fn new(bytes: &'a [u8], packing: Packing, shape: [usize; 2]) -> Result<Self, Error> {
        let [outputs, inputs] = shape;
        if bytes.is_empty() || bytes.len() != packing.matrix_bytes(shape) {
            return Err(Error::Shapes(vec![[outputs, inputs, packing.block_bytes(), bytes.len()]]));
        }
        Ok(Self { bytes, packing, outputs, inputs })
    }

    /// Unpacks the weights of one output, which are an embedding.
    pub fn read_row(self, output: usize, target: &mut [f32]) -> Result<(), Error> {
        Error::check_index("row", output, self.outputs)?;
        let panel = &self.bytes[output / PANEL * self.panel_bytes()..][..self.panel_bytes()];
        let blocks = panel.chunks_exact(self.packing.block_bytes());
        for (values, block) in target.chunks_mut(GROUP).zip(blocks) {
            for (input, value) in values.iter_mut().enumerate() {
                *value = self.packing.read(block, output % PANEL, input);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn groups(self) -> usize {
        self.inputs.div_ceil(GROUP)
    }

    #[inline(always)]
    fn panel_bytes(self) -> usize {
        self.groups() * self.packing.block_bytes()
    }
}
