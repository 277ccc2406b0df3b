//! Decides what a store's buffer holds. It knows sizes and the order of uses, and nothing of files.

use std::collections::BTreeMap;
use std::mem;

use rangemap::RangeSet;

/// What is read and evicted as a whole: a dense weight, or all matrices of one expert.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub len: usize,
    /// Set for an expert.
    pub layer: Option<usize>,
}

pub(super) struct Cache {
    units: Vec<Unit>,
    /// Where each unit starts that the buffer holds.
    starts: BTreeMap<usize, usize>,
    free: RangeSet<usize>,
    capacity: usize,
    /// The dense units as the last call used them, and how far this call has come in that.
    order: Vec<usize>,
    position: usize,
    used: Vec<usize>,
    /// How often each layer's router has chosen, and that count when it last chose each unit.
    visits: Vec<u64>,
    chosen_at: Vec<u64>,
    /// How often any router has chosen, and that count when each layer's last did.
    clock: u64,
    visited_at: Vec<u64>,
}

impl Cache {
    /// It has no room yet. The first call is taken to use the dense units in their own order.
    pub fn new(units: Vec<Unit>) -> Self {
        let layers = units.iter().filter_map(|it| it.layer).max().map_or(0, |last| last + 1);
        Self {
            starts: BTreeMap::new(),
            free: RangeSet::new(),
            capacity: 0,
            order: (0..units.len()).filter(|&at| units[at].layer.is_none()).collect(),
            position: 0,
            used: Vec::new(),
            visits: vec![0; layers],
            chosen_at: vec![0; units.len()],
            clock: 0,
            visited_at: vec![0; layers],
            units,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn grow(&mut self, len: usize) {
        self.free.insert(self.capacity..self.capacity + len);
        self.capacity += len;
    }

    pub fn start_of(&self, unit: usize) -> Option<usize> {
        self.starts.get(&unit).copied()
    }

    pub fn begin_call(&mut self) {
        if !self.used.is_empty() {
            self.order = mem::take(&mut self.used);
        }
        self.position = 0;
    }

    pub fn note_dense(&mut self, unit: usize) {
        self.used.push(unit);
        let skipped = self.coming().position(|it| it == unit);
        if let Some(skipped) = skipped {
            self.position = (self.position + skipped + 1) % self.order.len();
        }
    }

    pub fn note_experts(&mut self, layer: usize, units: impl Iterator<Item = usize>) {
        self.clock += 1;
        self.visited_at[layer] = self.clock;
        self.visits[layer] += 1;
        units.for_each(|unit| self.chosen_at[unit] = self.visits[layer]);
    }

    /// Keeps an expert that its router is likely to choose next.
    pub fn note_foreseen(&mut self, layer: usize, unit: usize) {
        self.chosen_at[unit] = self.visits[layer];
    }

    /// After the end of this call comes the start of the next.
    fn coming(&self) -> impl Iterator<Item = usize> {
        let (past, coming) = self.order.split_at(self.position);
        coming.iter().chain(past).copied()
    }

    /// The dense units that are next to be used, from one `in_use` on, as far as `len` bytes hold them.
    pub fn window(&self, in_use: Option<usize>, mut len: usize) -> Vec<usize> {
        let mut window = Vec::new();
        for unit in in_use.into_iter().chain(self.coming()) {
            if !window.contains(&unit) {
                let Some(left) = len.checked_sub(self.units[unit].len) else { break };
                len = left;
                window.push(unit);
            }
        }
        window
    }

    /// Frees the room of the dense units that are not `needed`.
    pub fn drop_dense(&mut self, is_needed: impl Fn(usize) -> bool) {
        let held = self.starts.keys().copied().take_while(|&it| self.units[it].layer.is_none());
        Vec::from_iter(held.filter(|&it| !is_needed(it))).into_iter().for_each(|it| self.evict(it));
    }

    pub fn has_room_for(&self, unit: usize) -> bool {
        self.gap_for(unit).is_some()
    }

    fn gap_for(&self, unit: usize) -> Option<usize> {
        self.free.iter().find(|gap| gap.len() >= self.units[unit].len).map(|gap| gap.start)
    }

    /// Gives a unit its start, after evicting what it must of those that are not `needed`.
    pub fn place(&mut self, unit: usize, is_needed: impl Fn(usize) -> bool) -> Option<usize> {
        let len = Some(self.units[unit].len).filter(|&len| len <= self.capacity)?;
        loop {
            if let Some(start) = self.gap_for(unit) {
                self.free.remove(start..start + len);
                self.starts.insert(unit, start);
                return Some(start);
            }
            self.evict(self.last_needed(&is_needed)?);
        }
    }

    /// The unit whose next use is guessed to be the most layers away. For an expert that is a whole
    /// call more for each time that its router has passed it over. Plain LRU would evict the layer
    /// that comes next, and in a cache that is smaller than one call's experts it would never hit.
    fn last_needed(&self, is_needed: impl Fn(usize) -> bool) -> Option<usize> {
        let layers = self.visits.len() as u64;
        let until_visit = |at: &u64| (layers - (self.clock - at) % layers) % layers;
        let until_visit = Vec::from_iter(self.visited_at.iter().map(until_visit));
        let mut last = None;
        for &unit in self.starts.keys() {
            let wait = |layer: usize| {
                (self.visits[layer] - self.chosen_at[unit]) * layers + until_visit[layer]
            };
            let own = Some((self.units[unit].layer.map_or(1, wait), unit));
            if own > last && !is_needed(unit) {
                last = own;
            }
        }
        last.map(|(_, unit)| unit)
    }

    fn evict(&mut self, unit: usize) {
        if let Some(start) = self.starts.remove(&unit) {
            self.free.insert(start..start + self.units[unit].len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache_of(units: impl Iterator<Item = Unit>, capacity: usize) -> Cache {
        let mut cache = Cache::new(units.collect());
        cache.grow(capacity);
        cache
    }

    /// The hits of one call, in which each of four layers of four experts chooses these.
    fn hits(cache: &mut Cache, chosen: &[usize]) -> usize {
        let visit = |layer: usize| {
            let units = Vec::from_iter(chosen.iter().map(|it| 4 * layer + it));
            cache.note_experts(layer, units.iter().copied());
            let missing = Vec::from_iter(units.iter().filter(|&&it| cache.start_of(it).is_none()));
            for &unit in &missing {
                cache.place(*unit, |it| units.contains(&it)).unwrap();
            }
            units.len() - missing.len()
        };
        (0..4).map(visit).sum()
    }

    fn experts() -> impl Iterator<Item = Unit> {
        (0..16).map(|at| Unit { len: 1, layer: Some(at / 4) })
    }

    #[test]
    fn a_cache_that_is_smaller_than_a_calls_experts_still_hits() {
        let cache = &mut cache_of(experts(), 6);
        let total: usize = (0..13).map(|_| hits(cache, &[0, 1])).sum();
        assert!(total >= 12 * 4, "{total}");
    }

    #[test]
    fn the_experts_that_were_passed_over_longest_go_first() {
        let cache = &mut cache_of(experts(), 8);
        assert_eq!([[0], [1], [0], [2], [0], [1]].map(|it| hits(cache, &it)), [0, 0, 4, 0, 4, 0]);
    }

    #[test]
    fn reading_ahead_follows_the_last_call_and_goes_on_into_the_next() {
        let cache = &mut cache_of((0..4).map(|_| Unit { len: 10, layer: None }), 30);
        assert_eq!(cache.window(None, 30), [0, 1, 2]);
        [3, 1, 1, 0].into_iter().for_each(|unit| cache.note_dense(unit));
        cache.begin_call();
        let windows = [3, 1, 1, 0].map(|unit| {
            cache.note_dense(unit);
            cache.window(None, 25)
        });
        assert_eq!(windows, [[1, 0], [1, 0], [0, 3], [3, 1]]);
    }
}
