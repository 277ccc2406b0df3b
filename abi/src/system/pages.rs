//! What Linux knows of this process's pages.

use std::fs::File;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;

const PAGE: usize = 4096;
const ENTRIES_AT_ONCE: usize = 2048;

/// An entry of `/proc/self/pagemap`.
#[derive(Clone, Copy)]
pub struct Page(u64);

impl Page {
    /// Whether it is private memory, as a page of a file's private mapping is once it is written.
    pub fn is_private(self) -> bool {
        let [of_a_file, swapped, present] = [61, 62, 63].map(|bit| self.0 >> bit & 1 == 1);
        !of_a_file && (present || swapped)
    }

    /// Whether it may have been written since this process was forked.
    pub(crate) fn is_unshared(self) -> bool {
        let [exclusive, swapped] = [56, 62].map(|bit| self.0 >> bit & 1 == 1);
        self.is_private() && (exclusive || swapped)
    }

    /// Whether any page at these addresses `is_so`. Yes, if Linux does not tell.
    pub fn any_at(addresses: Range<usize>, is_so: impl Fn(Self) -> bool) -> bool {
        Self::visit(addresses, is_so, |_| ControlFlow::Break(())).is_break()
    }

    /// Calls `visit` with the addresses on each page that `is_so`, or with all if Linux does not tell.
    pub fn visit(
        addresses: Range<usize>,
        is_so: impl Fn(Self) -> bool,
        mut visit: impl FnMut(Range<usize>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        if addresses.is_empty() {
            return ControlFlow::Continue(());
        }
        let (first, end) = (addresses.start / PAGE, addresses.end.div_ceil(PAGE));
        let (map, mut room) = (File::open("/proc/self/pagemap"), [[0; 8]; ENTRIES_AT_ONCE]);
        for start in (first..end).step_by(ENTRIES_AT_ONCE) {
            let entries = &mut room[..ENTRIES_AT_ONCE.min(end - start)];
            let read = |map: &File| map.read_exact_at(entries.as_flattened_mut(), 8 * start as u64);
            if !matches!(map.as_ref().map(read), Ok(Ok(()))) {
                return visit(addresses);
            }
            for (page, _) in
                (start..).zip(entries).filter(|it| is_so(Self(u64::from_ne_bytes(*it.1))))
            {
                visit(addresses.start.max(page * PAGE)..addresses.end.min((page + 1) * PAGE))?;
            }
        }
        ControlFlow::Continue(())
    }
}
