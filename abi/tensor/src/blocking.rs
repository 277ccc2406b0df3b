//! The layout of a weight that freezing has packed, from oneDNN's description of it.

use std::sync::OnceLock;

use crate::{DType, Dims};

/// Where the fields of oneDNN 3's `dnnl_memory_desc` lie. A list has room for 12 of `i64`.
/// Up to the oneDNN of torch 2.11 at least, a flag comes before the rank.
const RANK: [usize; 2] = [0, 4];
const SIZES: usize = 8;
const TYPE: usize = 104;
const PADDED_SIZES: usize = 112;
/// Those of each dimension, and then that of the first element.
const OFFSETS: usize = 208;
const KIND: usize = 312;
const STRIDES: usize = 320;
const BLOCK_COUNT: usize = 416;
const BLOCK_SIZES: usize = 424;
const BLOCK_DIMENSIONS: usize = 520;
const END_OF_BLOCKS: usize = 616;
const FLAGS: usize = 640;

const KIND_BLOCKED: usize = 2;
/// These flags say that sums follow the weights, and leave the weights as they are.
const COMPENSATIONS: usize = 1 | 8;

/// An element's offset is the sum of one offset for each of its indices.
#[derive(Debug)]
pub struct Blocking {
    /// For each dimension, those offsets in elements. With groups, they are one more dimension.
    pub offsets: Vec<Vec<usize>>,
    /// Set if it has no blocks.
    pub strides: Option<Dims>,
    /// With the padding.
    pub bytes: usize,
    /// For whoever needs the sum of each output's weights.
    pub totals: OnceLock<Vec<i32>>,
}

impl Blocking {
    /// `None` unless the description agrees with the tensor, and has nothing that is not known here.
    pub fn read(description: &[u8], dtype: DType, sizes: &[usize]) -> Option<Self> {
        let word =
            |at: usize| Some(u32::from_le_bytes(*description.get(at..)?.first_chunk()?) as usize);
        let list = |at: usize, len: usize| -> Option<Dims> {
            (0..len)
                .map(|it| word(at + 8 * it).filter(|_| word(at + 8 * it + 4) == Some(0)))
                .collect()
        };
        let rank = list(SIZES, 12)?.iter().position(|&it| it == 0).filter(|&it| it <= 6)?;
        let blocks = word(BLOCK_COUNT).filter(|&it| it <= 12)?;
        let (own, padded, strides) =
            (list(SIZES, rank)?, list(PADDED_SIZES, rank)?, list(STRIDES, rank)?);
        let blocks = Vec::from_iter(
            list(BLOCK_DIMENSIONS, blocks)?.into_iter().zip(list(BLOCK_SIZES, blocks)?),
        );
        let has_sizes = match &own[..] {
            [groups, made, rest @ ..] if rank > sizes.len() => {
                sizes.split_first() == Some((&(groups * made), rest))
            }
            own => own == sizes,
        };
        let types = [DType::F16, DType::Bf16, DType::F32, DType::I32, DType::I8];
        let is_known = has_sizes
            && RANK.map(word).contains(&Some(rank))
            && types.get(word(TYPE)?.checked_sub(1)?) == Some(&dtype)
            && word(KIND)? == KIND_BLOCKED
            && description
                .get(OFFSETS..KIND)?
                .iter()
                .chain(description.get(END_OF_BLOCKS..FLAGS)?)
                .all(|&it| it == 0)
            && word(FLAGS)? & !COMPENSATIONS == 0
            && blocks.iter().all(|&(dimension, size)| dimension < rank && size > 0)
            && blocks
                .iter()
                .try_fold(1u16, |all, it| all.checked_mul(it.1.try_into().ok()?))
                .is_some()
            && own.iter().zip(&padded).all(|(own, padded)| own <= padded);
        let offset = |dimension: usize, mut index: usize| {
            let (mut offset, mut step) = (0, 1);
            for &(own, size) in blocks.iter().rev() {
                if own == dimension {
                    (offset, index) = (offset + index % size * step, index / size);
                }
                step *= size;
            }
            index.saturating_mul(strides[dimension]).saturating_add(offset)
        };
        is_known.then_some(())?;
        let last =
            (0..rank).try_fold(0usize, |last, at| last.checked_add(offset(at, padded[at] - 1)))?;
        let (bytes, mut offsets) = (last.checked_add(1)?.checked_mul(dtype.size())?, Vec::new());
        for (dimension, &len) in own.iter().enumerate() {
            let mut list = Vec::new();
            list.try_reserve_exact(len).ok()?;
            list.extend((0..len).map(|index| offset(dimension, index)));
            offsets.push(list);
        }
        Some(Self {
            offsets,
            strides: blocks.is_empty().then_some(strides),
            bytes,
            totals: OnceLock::new(),
        })
    }
}
