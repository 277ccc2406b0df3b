//! Has the readers fill a buffer as the cache decides, and hands its bytes to an operator.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{io, mem};

use aotload_abi::{Arrived, Page, TensorError, available_host_memory};

use super::Meter;
use super::cache::Cache;
use super::catalog::{Catalog, Matrix};
use super::readers::{Readers, Reading};
use crate::open::PAGE;

/// The buffer comes into use so much at a time.
const GROWTH: usize = 64 << 20;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub buffer_len: usize,
    pub ring_len: usize,
    /// The buffer stops growing when the machine has no more than this available.
    pub keeps_available: Option<u64>,
}

pub(super) struct Buffer {
    catalog: Arc<Catalog>,
    sizes: Sizes,
    meter: Arc<Meter>,
    readers: Readers,
    cache: Cache,
    /// The reads under way for each matrix, and for each unit.
    matrix_reads: Vec<usize>,
    unit_reads: Vec<usize>,
    /// The layer whose router has chosen last, and the offset of the matrix that was wanted first.
    visit: Option<(usize, usize)>,
    /// The next layer's experts, the likeliest first.
    pub likely: Vec<usize>,
    /// The units that were read for that guess.
    foreseen: Vec<usize>,
}

pub(super) enum Failure {
    Read(io::Error),
    Work(TensorError),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Read(error)
    }
}

impl Buffer {
    pub fn new(
        catalog: &Arc<Catalog>,
        sizes: Sizes,
        reading: Reading,
        meter: &Arc<Meter>,
    ) -> io::Result<Self> {
        Ok(Self {
            readers: Readers::start(reading, sizes.buffer_len.max(PAGE))?,
            cache: Cache::new(catalog.units.clone()),
            matrix_reads: vec![0; catalog.matrices.len()],
            unit_reads: vec![0; catalog.units.len()],
            catalog: Arc::clone(catalog),
            sizes,
            meter: Arc::clone(meter),
            visit: None,
            likely: Vec::new(),
            foreseen: Vec::new(),
        })
    }

    pub fn is_of_the_parent(&self) -> bool {
        self.readers.is_of_the_parent()
    }

    pub fn begin_call(&mut self) {
        self.cache.begin_call();
        self.visit = None;
    }

    /// `matrices` has the index of the one that each of `wanted` lies in.
    pub fn read(
        &mut self,
        wanted: &[&[u8]],
        matrices: &[usize],
        work: &mut dyn FnMut(&Arrived) -> Result<(), TensorError>,
    ) -> Result<(), Failure> {
        let dense = self.note_use(matrices);
        let mut left = Vec::from_iter(0..wanted.len());
        while !left.is_empty() {
            while self.finish_one(false)? {}
            self.drop_spent(dense);
            if self.fetch(&Vec::from_iter(left.iter().map(|&at| matrices[at]))) && dense.is_some() {
                self.read_ahead(dense);
            }
            let has_arrived = |at: &mut usize| {
                let unit = self.catalog.matrices[matrices[*at]].unit;
                self.cache.start_of(unit).is_some() && self.matrix_reads[matrices[*at]] == 0
            };
            let ready = Vec::from_iter(left.extract_if(.., has_arrived));
            let arrived: Vec<_> = if !ready.is_empty() {
                ready.into_iter().map(|at| (at, self.bytes_of(matrices[at], wanted[at]))).collect()
            } else if self.readers.in_flight > 0 {
                let started = Instant::now();
                self.finish_one(true)?;
                self.meter.wait_nanos.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
                continue;
            } else {
                // The whole buffer is too small for one of them.
                left.drain(..).map(|at| (at, wanted[at])).collect()
            };
            work(&arrived).map_err(Failure::Work)?;
        }
        if dense.is_some() {
            while self.finish_one(false)? {}
            self.drop_spent(None);
            self.read_ahead(None);
        }
        Ok(())
    }

    /// Gives the unit, if it is a dense one.
    fn note_use(&mut self, matrices: &[usize]) -> Option<usize> {
        let Matrix { unit, offset, .. } = self.catalog.matrices[matrices[0]];
        let Some(layer) = self.catalog.units[unit].layer else {
            self.cache.note_dense(unit);
            return Some(unit);
        };
        // Its other matrices are wanted for the same choice.
        if self.visit.is_none_or(|(last, first)| last != layer || first == offset) {
            self.visit = Some((layer, offset));
            let units = Vec::from_iter(matrices.iter().map(|&at| self.catalog.matrices[at].unit));
            let foreseen = mem::take(&mut self.foreseen);
            let is_hit =
                |unit: &&usize| self.cache.start_of(**unit).is_some() && !foreseen.contains(unit);
            let hits = units.iter().filter(is_hit).count();
            self.meter.hits.fetch_add(hits as u64, Relaxed);
            self.meter.misses.fetch_add((units.len() - hits) as u64, Relaxed);
            let room = self.sizes.buffer_len.saturating_sub(self.sizes.ring_len)
                / self.catalog.units[unit].len;
            log::trace!("experts {units:?}, with room for {room}");
            self.cache.note_experts(layer, units.into_iter());
            self.foresee(layer + 1, matrices, room);
        }
        None
    }

    /// Starts reading the experts that are `chosen`, and behind them some of the next layer's. A
    /// wrong guess delays a right read, so only the likeliest are taken, unless a prompt needs most.
    fn foresee(&mut self, layer: usize, chosen: &[usize], room: usize) {
        let mut likely = mem::take(&mut self.likely);
        let Some(units) = self.catalog.layers.get(layer).cloned() else { return };
        let mut most = chosen.len().div_ceil(4);
        if 4 * chosen.len() > 3 * units.len() {
            (likely, most) = (Vec::from_iter(0..units.len()), units.len());
        } else {
            likely.truncate(chosen.len());
        }
        let likely = likely.into_iter().filter(|&it| it < units.len()).map(|it| units.start + it);
        let missing =
            Vec::from_iter(likely.filter(|&it| self.cache.start_of(it).is_none()).take(most));
        if chosen.len() + missing.len() <= room && self.fetch(chosen) {
            missing.iter().for_each(|&unit| self.cache.note_foreseen(layer, unit));
            let first_matrices = missing.iter().map(|&it| self.catalog.matrices_of(it).start);
            self.fetch(&Vec::from_iter(chosen.iter().copied().chain(first_matrices)));
            self.foreseen = missing;
        }
    }

    /// Whether a read had finished.
    fn finish_one(&mut self, waits: bool) -> io::Result<bool> {
        let finished = self.readers.next_finished(waits)?;
        if let Some(matrix) = finished {
            self.matrix_reads[matrix] -= 1;
            self.unit_reads[self.catalog.matrices[matrix].unit] -= 1;
        }
        Ok(finished.is_some())
    }

    fn drop_spent(&mut self, in_use: Option<usize>) {
        let window = self.cache.window(in_use, self.sizes.ring_len);
        self.cache
            .drop_dense(|it| window.contains(&it) || in_use == Some(it) || self.unit_reads[it] > 0);
    }

    fn read_ahead(&mut self, in_use: Option<usize>) {
        let window = self.cache.window(in_use, self.sizes.ring_len);
        // A dense unit has the index of its matrix.
        self.fetch(&window);
    }

    /// Starts reading the units of these matrices in turn, while there is room that none of
    /// them has. Tells whether there was for all.
    fn fetch(&mut self, matrices: &[usize]) -> bool {
        let catalog = Arc::clone(&self.catalog);
        let mut needed = Vec::from_iter(matrices.iter().map(|&at| catalog.matrices[at].unit));
        needed.sort_unstable();
        let (mut others, mut has_all) = (Vec::new(), true);
        for &matrix in matrices {
            let unit = catalog.matrices[matrix].unit;
            if self.cache.start_of(unit).is_some() {
                continue;
            }
            while !self.cache.has_room_for(unit) && self.grow() {}
            let is_needed =
                |it: usize| self.unit_reads[it] > 0 || needed.binary_search(&it).is_ok();
            let Some(start) = self.cache.place(unit, is_needed) else {
                has_all = false;
                break;
            };
            self.request(matrix, start);
            others
                .extend(catalog.matrices_of(unit).filter(|&it| it != matrix).map(|it| (it, start)));
        }
        // They are read while the first ones are multiplied.
        others.into_iter().for_each(|(matrix, start)| self.request(matrix, start));
        has_all
    }

    /// `start` is that of the matrix's unit, which has just been placed.
    fn request(&mut self, matrix: usize, start: usize) {
        let Matrix { ref weight, unit, offset } = self.catalog.matrices[matrix];
        // SAFETY: the cache has given the unit room for its pages, and evicts none that is being read.
        let reads = unsafe { self.readers.request(&weight.part, start + offset, matrix) };
        self.matrix_reads[matrix] += reads;
        self.unit_reads[unit] += reads;
        self.meter.bytes.fetch_add(weight.part.range.len() as u64, Relaxed);
    }

    /// Another program may have taken the memory since the load. Unlike a mapping's pages, Linux
    /// could not take the buffer's back.
    fn grow(&mut self) -> bool {
        let len = (self.sizes.buffer_len - self.cache.capacity()).min(GROWTH);
        let is_short = |least| available_host_memory().is_some_and(|it| it < least + len as u64);
        let is_cache = self.cache.capacity() >= self.sizes.ring_len.max(1);
        if len == 0 || is_cache && self.sizes.keeps_available.is_some_and(is_short) {
            self.sizes.buffer_len = self.cache.capacity();
            return false;
        }
        self.cache.grow(len);
        true
    }

    /// The buffer's copy of `wanted`, which lies in a matrix that has arrived.
    fn bytes_of(&self, matrix: usize, wanted: &[u8]) -> &[u8] {
        let Matrix { ref weight, unit, offset } = self.catalog.matrices[matrix];
        let (address, first_page) =
            (wanted.as_ptr().addr(), weight.part.addresses().start / PAGE * PAGE);
        let start = self.cache.start_of(unit).unwrap_or_default() + offset + address - first_page;
        // SAFETY: its reads have finished, each matrix is wanted once, and only `&mut self` starts more.
        let bytes = unsafe { self.readers.bytes(start..start + wanted.len()) };
        if weight.may_differ {
            let _ = Page::visit(address..address + wanted.len(), Page::is_private, |written| {
                let within = written.start - address..written.end - address;
                bytes[within.clone()].copy_from_slice(&wanted[within]);
                ControlFlow::Continue(())
            });
        }
        bytes
    }
}
