//! Unpacks some weights once for many rows, where each tile would otherwise do that again.
//!
//! It pays on Intel's AVX-512, whose two vector ports do the multiplying too. No result changes.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::{PANEL, PackedMatrix, Packing, SCALE_BYTES};
use crate::scratch::Scratch;
use crate::simd::{CACHE_LINE, Simd, dispatch};
use crate::{Error, Float, Isa};

/// A block of unsigned bytes, after its scales. The padding keeps the bytes on cache lines.
pub(super) const UNSIGNED_BLOCK_BYTES: usize =
    Packing::Int8.block_bytes().next_multiple_of(CACHE_LINE);
/// With fewer, unpacking costs more than it saves.
const LEAST_TILES: usize = 12;

/// The size of an unpacked block, if that is worth it.
pub(super) fn block_bytes(isa: Isa, packing: Packing, tiles: usize) -> Option<usize> {
    match packing {
        _ if tiles < LEAST_TILES || !isa.has_two_vector_ports => None,
        Packing::Bf16 if !isa.has_bf16() => Some(Packing::F32.block_bytes()),
        Packing::Int8 | Packing::Int4 if isa.has_vnni() => Some(UNSIGNED_BLOCK_BYTES),
        _ => None,
    }
}

/// These groups of each panel in turn, in blocks of `block_bytes`.
pub(super) fn unpack<'a>(
    isa: Isa,
    matrix: PackedMatrix,
    (panels, groups): (Range<usize>, Range<usize>),
    block_bytes: usize,
    scratch: &'a mut Scratch,
) -> Result<&'a [u8], Error> {
    let (own, panel_bytes) = (matrix.packing.block_bytes(), groups.len() * block_bytes);
    let start = if matrix.packing.is_quantized() { CACHE_LINE - SCALE_BYTES } else { 0 };
    let space = cast_slice_mut(scratch.take((start + panels.len() * panel_bytes) / 4)?);
    for (panel, target) in panels.zip(space[start..].chunks_exact_mut(panel_bytes)) {
        let source =
            &matrix.bytes[panel * matrix.panel_bytes()..][groups.start * own..groups.end * own];
        unpack_panel(isa, matrix.packing, source, target);
    }
    Ok(&space[start..])
}

dispatch! {
    fn unpack_panel<S>(simd, packing: Packing, source: &[u8], target: &mut [u8]) {
        if packing == Packing::Bf16 {
            let high = simd.splat_word(0xffff_0000);
            return spread(simd, source, target, #[inline(always)] |it| [simd.words_left_16(it), simd.and(it, high)]);
        }
        let (signs, low) = (simd.splat_word(0x8080_8080), simd.splat_word(0x0f0f_0f0f));
        let blocks = source.chunks_exact(packing.block_bytes());
        for (block, target) in blocks.zip(target.chunks_exact_mut(UNSIGNED_BLOCK_BYTES)) {
            let ((own_scales, words), (scales, bytes)) = (block.split_at(SCALE_BYTES), target.split_at_mut(SCALE_BYTES));
            scales.copy_from_slice(own_scales);
            if packing == Packing::Int8 {
                spread(simd, words, bytes, #[inline(always)] |it| [simd.xor(it, signs)]);
            } else {
                spread(simd, words, bytes, #[inline(always)] |it| [simd.and(it, low), simd.and(simd.halves_right_4(it), low)]);
            }
        }
    }
}

/// Each row of a panel's words gives `N` rows.
#[inline(always)]
fn spread<S: Simd, const N: usize>(
    simd: S,
    source: &[u8],
    target: &mut [u8],
    parts: impl Fn(S::Vector) -> [S::Vector; N],
) {
    let targets =
        cast_slice_mut::<u8, f32>(target).as_chunks_mut::<PANEL>().0.as_chunks_mut::<N>().0;
    for (row, rows) in source.chunks_exact(4 * PANEL).zip(targets) {
        for lane in (0..PANEL).step_by(S::LANES) {
            let parts = parts(simd.widen(Float::F32, &row[4 * lane..]));
            for at in 0..N {
                simd.store(parts[at], &mut rows[at][lane..]);
            }
        }
    }
}
