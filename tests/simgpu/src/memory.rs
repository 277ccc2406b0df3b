//! Device memory. Its addresses fault on the host, and its bytes lie in a sparse file that is
//! mapped only while a kernel runs, so they are not in the process's resident set.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::{ptr, slice};

use memmap2::{MmapMut, MmapOptions};

use crate::state::Owned;

/// Addresses are never reused, so that a stale one is always caught.
const ADDRESS_SPACE: usize = 1 << 42;
const GAP: usize = 1 << 16;
/// Only this much of a new allocation is filled, or 16 GB would be written twice.
const MOST_FILLED: usize = 8 << 20;

pub struct Memory {
    file: File,
    pub addresses: Range<usize>,
    next: usize,
    /// The length of each, by its start.
    pub allocations: BTreeMap<usize, Owned<usize>>,
    /// The same for host memory that a device can address.
    windows: BTreeMap<usize, Owned<usize>>,
    /// The device address of each of those, by its host address.
    pub window_starts: BTreeMap<usize, usize>,
}

impl Memory {
    pub fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping and the descriptor are new, and both are checked before use.
        let (start, file) = unsafe {
            let start = libc::mmap(ptr::null_mut(), ADDRESS_SPACE, libc::PROT_NONE, flags, -1, 0);
            let descriptor = libc::memfd_create(c"simgpu-memory".as_ptr(), libc::MFD_CLOEXEC);
            assert!(start != libc::MAP_FAILED && descriptor >= 0, "simgpu cannot reserve memory");
            (start.addr(), File::from_raw_fd(descriptor))
        };
        file.set_len(ADDRESS_SPACE as u64).unwrap();
        let addresses = start..start + ADDRESS_SPACE;
        let (allocations, windows, window_starts) = Default::default();
        Self { file, addresses, next: start, allocations, windows, window_starts }
    }

    /// Where another process can open the bytes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// It is aligned to the 256 bytes that CUDA promises, and no further.
    pub fn allocate(&mut self, device: usize, len: usize, filling: u8) -> usize {
        let start = self.reserve(len + 256) + 256;
        self.allocations.insert(start, Owned { device, value: len });
        self.write(start, &vec![filling; len.min(MOST_FILLED)]);
        start
    }

    pub fn free(&mut self, start: usize) -> Option<Owned<usize>> {
        let freed = self.allocations.remove(&start)?;
        self.discard(start - 256, freed.value + 256);
        Some(freed)
    }

    /// Gives host pages a second address, for the device. They move into our file, so that the
    /// interpreter sees them too, and they stay in the process's resident set.
    ///
    /// # Safety
    /// `host` must start whole pages of anonymous memory that no other thread is using.
    pub unsafe fn open_window(&mut self, device: usize, host: usize, len: usize) {
        let (start, pages) = (self.reserve(len), ptr::with_exposed_provenance_mut::<u8>(host));
        let (protection, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE,
        );
        // SAFETY: the caller's promise. The new mapping has the same bytes as the old.
        unsafe {
            self.write(start, slice::from_raw_parts(pages, len));
            let (file, offset) = (self.file.as_raw_fd(), self.offset(start) as i64);
            assert_eq!(
                libc::mmap(pages.cast(), len, protection, flags, file, offset),
                pages.cast()
            );
        }
        self.windows.insert(start, Owned { device, value: len });
        self.window_starts.insert(host, start);
    }

    /// Unlike a driver's, this loses the bytes.
    pub fn close_window(&mut self, host: usize) {
        let Some(start) = self.window_starts.remove(&host) else { return };
        let len = self.windows.remove(&start).map_or(0, |window| window.value);
        self.discard(start, len);
    }

    fn reserve(&mut self, len: usize) -> usize {
        let start = self.next.next_multiple_of(GAP) + GAP;
        self.next = start + len;
        assert!(self.next <= self.addresses.end, "the simulator has run out of addresses");
        start
    }

    fn discard(&self, start: usize, len: usize) {
        let (offset, len) = (self.offset(start) as i64, len.next_multiple_of(4096) as i64);
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: it only changes our own file.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset, len) };
    }

    /// Whether one live allocation or window of the device holds the whole range.
    pub fn holds(&self, device: usize, range: &Range<usize>) -> bool {
        [&self.allocations, &self.windows].iter().any(|it| containing(it, range) == Some(device))
    }

    /// Whether a device reaches this address over the bus.
    pub fn is_on_host(&self, address: usize) -> bool {
        containing(&self.windows, &(address..address + 1)).is_some()
    }

    /// The allocation or the window that has this address.
    pub fn allocation_around(&self, address: usize) -> Option<Range<usize>> {
        [&self.allocations, &self.windows].into_iter().find_map(|entries| {
            let (&start, entry) = entries.range(..=address).next_back()?;
            Some(start..start + entry.value).filter(|it| it.contains(&address))
        })
    }

    pub fn map(&self, range: Range<usize>) -> MmapMut {
        let mut options = MmapOptions::new();
        // SAFETY: the file is ours and keeps its length, and the simulator does one thing at a time.
        unsafe { options.offset(self.offset(range.start)).len(range.len()).map_mut(&self.file) }
            .unwrap()
    }

    pub fn read(&self, start: usize, bytes: &mut [u8]) {
        self.file.read_exact_at(bytes, self.offset(start)).unwrap();
    }

    pub fn write(&self, start: usize, bytes: &[u8]) {
        self.file.write_all_at(bytes, self.offset(start)).unwrap();
    }

    fn offset(&self, address: usize) -> u64 {
        (address - self.addresses.start) as u64
    }
}

/// The device of the entry that holds the whole range.
pub fn containing(entries: &BTreeMap<usize, Owned<usize>>, range: &Range<usize>) -> Option<usize> {
    let (start, entry) = entries.range(..=range.start).next_back()?;
    (range.end <= start + entry.value).then_some(entry.device)
}

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}
