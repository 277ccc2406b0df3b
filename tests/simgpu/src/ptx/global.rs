//! The device memory that one launch may reach, and the traffic that it causes.

use memmap2::MmapMut;

use crate::memory::Memory;

const SECTOR_BYTES: usize = 32;
/// Less than the L2 of any card that holds a large model. It starts each launch empty.
const CACHE_BYTES: usize = 4 << 20;
const WAYS: usize = 8;

pub struct Global {
    /// Each allocation that the arguments point into, by its start.
    mapped: Vec<(usize, MmapMut)>,
    /// The sector in each line of the cache, doubled, plus 1 once it has been written. Each set
    /// starts with the line that was used last.
    tags: Vec<usize>,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

impl Global {
    pub fn open(memory: &Memory, arguments: &[u64]) -> Self {
        let around = arguments.iter().filter_map(|&word| memory.allocation_around(word as usize));
        let mut allocations = Vec::from_iter(around);
        allocations.sort_by_key(|it| it.start);
        allocations.dedup();
        let mapped = allocations.into_iter().map(|it| (it.start, memory.map(it))).collect();
        Self { mapped, tags: vec![0; CACHE_BYTES / SECTOR_BYTES], read_bytes: 0, written_bytes: 0 }
    }

    pub fn bytes(&mut self, address: usize, len: usize, writes: bool) -> Option<&mut [u8]> {
        let sector = address / SECTOR_BYTES;
        let sets = self.tags.as_chunks_mut::<WAYS>().0;
        let set = &mut sets[sector % (CACHE_BYTES / SECTOR_BYTES / WAYS)];
        let way = set.iter().position(|tag| tag / 2 == sector).unwrap_or(WAYS - 1);
        (0..way).rev().for_each(|at| set.swap(at, at + 1));
        let tag = &mut set[0];
        if writes && *tag != 2 * sector + 1 {
            (*tag, self.written_bytes) = (2 * sector + 1, self.written_bytes + SECTOR_BYTES as u64);
        } else if *tag / 2 != sector {
            (*tag, self.read_bytes) = (2 * sector, self.read_bytes + SECTOR_BYTES as u64);
        }
        let (start, bytes) = self.mapped.iter_mut().rfind(|(start, _)| *start <= address)?;
        bytes.get_mut(address - *start..)?.get_mut(..len)
    }
}
