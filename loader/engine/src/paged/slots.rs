//! Which slots of state are in use. A state cannot be rewound, so a text can go on from cached pages
//! only where a snapshot has kept the state after them.

use std::collections::{BTreeMap, HashMap};

#[derive(Default)]
struct Slot {
    users: usize,
    /// For a snapshot: the serial number of the last page that it has seen.
    after: Option<u64>,
    /// When its last user left.
    released: u64,
}

pub(super) struct Slots {
    capacity: usize,
    /// Only those that have ever been taken, since the others cost no memory.
    all: Vec<Slot>,
    empty: Vec<u32>,
    snapshots: HashMap<u64, u32>,
    /// Snapshots with no user, the least recently used first.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

impl Slots {
    pub fn new(capacity: usize) -> Self {
        let (all, empty, snapshots, idle) = Default::default();
        Self { capacity, all, empty, snapshots, idle, clock: 0 }
    }

    /// How many have ever been taken.
    pub fn touched(&self) -> usize {
        self.all.len()
    }

    /// How many can be taken.
    pub fn available(&self) -> usize {
        self.capacity - self.all.len() + self.empty.len() + self.idle.len()
    }

    /// The snapshot after the page with this serial number.
    pub fn find(&self, page: u64) -> Option<u32> {
        self.snapshots.get(&page).copied()
    }

    /// Keeps a snapshot from being evicted.
    pub fn share(&mut self, slot: u32) {
        let Slot { users, released, .. } = &mut self.all[slot as usize];
        if *users == 0 {
            self.idle.remove(released);
        }
        *users += 1;
    }

    /// A slot to write to.
    pub fn take(&mut self) -> Option<u32> {
        let slot = match self.empty.pop() {
            Some(slot) => slot,
            None if self.all.len() < self.capacity => {
                self.all.push(Slot::default());
                self.all.len() as u32 - 1
            }
            None => self.idle.pop_first()?.1,
        };
        let taken =
            std::mem::replace(&mut self.all[slot as usize], Slot { users: 1, ..Slot::default() });
        taken.after.map(|page| self.snapshots.remove(&page));
        Some(slot)
    }

    /// Makes a slot that will not be written again the snapshot after this page, which has none.
    pub fn publish(&mut self, slot: u32, page: u64) {
        self.all[slot as usize].after = Some(page);
        self.snapshots.insert(page, slot);
    }

    /// Frees the snapshot after this page, unless a text is using it.
    pub fn discard(&mut self, page: u64) {
        if let Some(slot) = self.find(page).filter(|&it| self.all[it as usize].users == 0) {
            self.snapshots.remove(&page);
            self.idle.remove(&std::mem::take(&mut self.all[slot as usize]).released);
            self.empty.push(slot);
        }
    }

    pub fn release(&mut self, number: u32) {
        let slot = &mut self.all[number as usize];
        slot.users -= 1;
        match (slot.users, slot.after) {
            (0, None) => self.empty.push(number),
            (0, Some(_)) => {
                self.clock += 1;
                slot.released = self.clock;
                self.idle.insert(self.clock, number);
            }
            _ => {}
        }
    }
}
