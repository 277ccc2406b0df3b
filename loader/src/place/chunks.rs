//! Cuts the uploads into chunks, each of which goes to the GPU in one copy.

use std::ops::Range;

use aotload_abi::DEVICE_ALIGNMENT;

/// Bytes of a file, and their offset in a slab.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub source: Range<usize>,
    pub target: usize,
}

impl Span {
    pub fn target_end(&self) -> usize {
        self.target + self.source.len()
    }
}

/// A shorter span shares a chunk with its neighbours. A longer one is worth a copy of its own,
/// and can then be read with no bounce buffer.
const SMALL: usize = 256 << 10;

/// Spans whose targets follow each other, with only padding between them. It is never empty.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Chunk(Vec<Span>);

impl Chunk {
    pub fn spans(&self) -> &[Span] {
        &self.0
    }

    pub fn target(&self) -> usize {
        self.0[0].target
    }

    /// With the padding.
    pub fn len(&self) -> usize {
        self.0[self.0.len() - 1].target_end() - self.target()
    }
}

/// The spans are of one file, in the order of their targets. Cuts fall on multiples of `chunk_len`
/// in the file, so that reads are of whole pages, and the blocks around a span fit in a slot of
/// that length.
pub(super) fn cut(uploads: &[Span], chunk_len: usize) -> Vec<Chunk> {
    let mut chunks: Vec<Chunk> = Vec::new();
    let mut has_room = false;
    for Span { source, target } in joined(uploads) {
        for window in (source.start / chunk_len * chunk_len..source.end).step_by(chunk_len) {
            let start = window.max(source.start);
            let span = Span {
                source: start..source.end.min(window + chunk_len),
                target: target + (start - source.start),
            };
            let is_small = span.source.len() < SMALL;
            match chunks.last_mut() {
                Some(last)
                    if has_room
                        && is_small
                        && span.target - (last.target() + last.len()) < DEVICE_ALIGNMENT
                        && span.target_end() - last.target() <= chunk_len =>
                {
                    last.0.push(span);
                }
                _ => chunks.push(Chunk(vec![span])),
            }
            has_room = is_small;
        }
    }
    chunks
}

/// Joins the spans that follow each other both in the file and on the GPU, as most weights do.
fn joined(uploads: &[Span]) -> Vec<Span> {
    let mut runs: Vec<Span> = Vec::new();
    for span in uploads {
        match runs.last_mut() {
            Some(run) if run.source.end == span.source.start && run.target_end() == span.target => {
                run.source.end = span.source.end;
            }
            _ => runs.push(span.clone()),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Back to back in the file, and aligned on the GPU.
    fn uploads(lens: &[usize]) -> Vec<Span> {
        let (mut start, mut target) = (0, 0);
        let span = |len: &usize| {
            let span = Span { source: start..start + len, target };
            (start, target) = (span.source.end, span.target_end().next_multiple_of(256));
            span
        };
        lens.iter().map(span).collect()
    }

    fn shapes(lens: &[usize]) -> Vec<(usize, usize)> {
        cut(&uploads(lens), MIB).iter().map(|chunk| (chunk.spans().len(), chunk.len())).collect()
    }

    #[test]
    fn small_constants_share_a_copy() {
        assert_eq!(shapes(&[10; 5000]), [(4096, MIB - 246), (904, 903 * 256 + 10)]);
    }

    #[test]
    fn a_chunk_never_covers_a_constant_that_it_does_not_hold() {
        let mut spans = uploads(&[256, 1, 10]);
        spans.remove(1);
        assert_eq!(cut(&spans, MIB).len(), 2);
    }

    #[test]
    fn constants_with_no_padding_are_one_run() {
        assert_eq!(
            shapes(&[512, 2 * MIB, 512, MIB / 2]),
            [(1, MIB), (1, MIB), (1, MIB / 2 + 1024)]
        );
    }

    #[test]
    fn a_run_is_cut_at_multiples_of_the_chunk_in_the_file() {
        assert_eq!(shapes(&[3, 2 * MIB]), [(1, 3), (1, MIB - 3), (1, MIB), (1, 3)]);
    }

    #[test]
    fn a_large_span_is_alone_in_its_chunk() {
        assert_eq!(shapes(&[3, SMALL + 1, 3, 3]), [(1, 3), (1, SMALL + 1), (2, 259)]);
    }
}
