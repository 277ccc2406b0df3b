//! Decides which models are loaded, and who gets to use them. It only counts, and does nothing
//! itself. First come, first served: a request is overtaken only where that cannot delay it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use super::budget::{Allotment, Size};

pub type InstanceId = u64;

/// Why a model is unloaded, in the order of its metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Memory,
    Idle,
    Replaced,
    Asked,
}

/// What a request needs.
#[derive(Clone, Copy, Debug)]
pub struct Requirement {
    pub model: usize,
    /// Of its file. A later one will do.
    pub revision: u64,
    pub allotment: Allotment,
}

pub struct Waiter<W> {
    pub need: Requirement,
    pub ticket: W,
    /// Whether it has had to wait.
    pub has_waited: bool,
    /// A load has shown that the GPU holds no more than this.
    device_capacity: u64,
}

enum Phase<L> {
    Loading,
    Loaded(L),
    Unloading,
}

/// One load of a model. It counts in full from before the load until it has been dropped.
struct Instance<L> {
    need: Requirement,
    phase: Phase<L>,
    users: usize,
    /// While it has users, when the last of them came. Otherwise when the last one left.
    last_used: Instant,
    /// Set once it takes no new users.
    retired: Option<Reason>,
    /// If so, it is unloaded only once it is retired, or at the end.
    has_state: bool,
    /// What the others held on the GPU when its load began.
    device_neighbours: u64,
}

pub enum Action<W, L> {
    /// Whoever gets it must [`Scheduler::release`] it.
    Grant(Waiter<W>, InstanceId, L),
    /// To be answered with `loaded` or `failed`.
    Load { id: InstanceId, need: Requirement, ticket: W, is_alone_on_gpu: bool },
    /// To be answered with `unloaded`.
    Unload { model: usize, loaded: L, reason: Reason, has_state: bool },
    /// Models with a state hold the memory that it needs.
    Refuse(Waiter<W>),
}

/// `W` stands for a waiting request, and `L` for a loaded model.
pub struct Scheduler<W, L> {
    capacity: Size,
    idle_timeout: Option<Duration>,
    instances: BTreeMap<InstanceId, Instance<L>>,
    pub waiting: Vec<Waiter<W>>,
    last_id: InstanceId,
    actions: Vec<Action<W, L>>,
}

impl<L> Instance<L> {
    fn suits<W>(&self, Waiter { need, .. }: &Waiter<W>) -> bool {
        self.retired.is_none()
            && self.need.model == need.model
            && self.need.revision >= need.revision
            && self.need.allotment.working_bytes >= need.allotment.working_bytes
    }

    fn must_stay(&self) -> bool {
        self.has_state && self.retired.is_none()
    }

    fn is_idle(&self) -> bool {
        self.users == 0 && matches!(self.phase, Phase::Loaded(_))
    }
}

impl<W: Clone, L: Clone> Scheduler<W, L> {
    pub fn new(capacity: Size, idle_timeout: Option<Duration>) -> Self {
        let (instances, waiting, actions) = Default::default();
        Self { capacity, idle_timeout, instances, waiting, last_id: 0, actions }
    }

    /// The need must fit the capacity.
    pub fn enqueue(&mut self, need: Requirement, ticket: W) {
        let device_capacity = self.capacity.device;
        self.waiting.push(Waiter { need, ticket, has_waited: false, device_capacity });
    }

    pub fn release(&mut self, id: InstanceId) {
        let Some(instance) = self.instances.get_mut(&id) else { return };
        instance.users -= 1;
        if instance.users == 0 {
            instance.last_used = Instant::now();
        }
    }

    /// A call has left a state in it, which an unload would lose.
    pub fn note_state(&mut self, id: InstanceId) {
        self.instances.entry(id).and_modify(|it| it.has_state = true);
    }

    /// The chosen instances take no new users, and are unloaded after their last.
    pub fn retire(&mut self, reason: Reason, is_chosen: impl Fn(InstanceId, &Requirement) -> bool) {
        for (_, instance) in self.instances.iter_mut().filter(|(id, it)| is_chosen(**id, &it.need))
        {
            instance.retired.get_or_insert(reason);
        }
    }

    /// All who wait for it get it, wherever they stand, so that one load serves many.
    pub fn loaded(&mut self, id: InstanceId, loaded: L) {
        let Some(instance) = self.instances.get_mut(&id) else { return };
        (instance.phase, instance.last_used) = (Phase::Loaded(loaded.clone()), Instant::now());
        for waiter in self.waiting.extract_if(.., |it| instance.suits(it)).collect::<Vec<_>>() {
            instance.users += 1;
            self.actions.push(Action::Grant(waiter, id, loaded.clone()));
        }
    }

    /// Gives those who must be refused. If the GPU lacked memory that other models hold, they wait
    /// for another try instead.
    pub fn failed(&mut self, id: InstanceId, lacking_device_bytes: Option<u64>) -> Vec<Waiter<W>> {
        let Some(instance) = self.instances.remove(&id) else { return Vec::new() };
        let neighbours = instance.device_neighbours.max(self.used().device);
        let Some(lacking) = lacking_device_bytes.filter(|_| neighbours > 0) else {
            return self.waiting.extract_if(.., |it| instance.suits(it)).collect();
        };
        for waiter in self.waiting.iter_mut().filter(|it| instance.suits(it)) {
            let own = waiter.need.allotment.size.device;
            let seen = own.saturating_add(neighbours.saturating_sub(lacking));
            waiter.device_capacity = waiter.device_capacity.min(seen);
        }
        Vec::new()
    }

    pub fn unloaded(&mut self, id: InstanceId) {
        self.instances.remove(&id);
    }

    pub fn used(&self) -> Size {
        self.used_without(&BTreeSet::new())
    }

    fn used_without(&self, leaving: &BTreeSet<InstanceId>) -> Size {
        let staying = self.instances.iter().filter(|(id, _)| !leaving.contains(id));
        staying.map(|(_, it)| it.need.allotment.size).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty() && self.waiting.is_empty()
    }

    pub fn all_loaded(&self) -> impl Iterator<Item = (&Requirement, &L)> {
        self.instances.values().filter_map(|it| match &it.phase {
            Phase::Loaded(loaded) => Some((&it.need, loaded)),
            _ => None,
        })
    }

    /// What is to be done after the calls since the last one. If it `is_closing`, nothing stays idle.
    pub fn next_actions(&mut self, is_closing: bool) -> Vec<Action<W, L>> {
        let leaving = self.serve_waiting();
        for (id, instance) in self.instances.iter_mut().filter(|(_, it)| it.is_idle()) {
            let timeout = self.idle_timeout.filter(|_| !instance.has_state);
            let is_overdue = timeout.is_some_and(|it| instance.last_used.elapsed() >= it);
            let reason = (instance.retired)
                .or(leaving.contains(id).then_some(Reason::Memory))
                .or((is_overdue || is_closing).then_some(Reason::Idle));
            if let Some(reason) = reason
                && let Phase::Loaded(loaded) = mem::replace(&mut instance.phase, Phase::Unloading)
            {
                instance.retired = Some(reason);
                let (model, has_state) = (instance.need.model, instance.has_state);
                self.actions.push(Action::Unload { model, loaded, reason, has_state });
            }
        }
        mem::take(&mut self.actions)
    }

    /// Gives the instances that must make room for the first request that lacks it. They take no
    /// later request, or a steady stream of those would starve that one.
    fn serve_waiting(&mut self) -> BTreeSet<InstanceId> {
        let (mut leaving, mut blocked_models) = (BTreeSet::new(), BTreeSet::new());
        let mut first_blocked: Option<(Size, Size)> = None;
        for waiter in mem::take(&mut self.waiting) {
            match self.instances.iter_mut().rev().find(|(_, it)| it.suits(&waiter)) {
                Some((id, Instance { phase: Phase::Loaded(loaded), users, last_used, .. }))
                    if !leaving.contains(id) =>
                {
                    (*users, *last_used) = (*users + 1, Instant::now());
                    self.actions.push(Action::Grant(waiter, *id, loaded.clone()));
                    continue;
                }
                None if !blocked_models.contains(&waiter.need.model) => {
                    self.retire_outgrown(&waiter.need);
                    let size = waiter.need.allotment.size;
                    let capacity = Size { device: waiter.device_capacity, ..self.capacity };
                    let delays_nobody = first_blocked.is_none_or(|(first, capacity)| {
                        (self.used_without(&leaving) + first + size).fits(capacity)
                    });
                    if delays_nobody && self.has_room(size, capacity, &BTreeSet::new()) {
                        self.start_load(&waiter);
                    } else if !self.has_room(size, capacity, &self.movable()) {
                        self.actions.push(Action::Refuse(waiter));
                        continue;
                    } else if blocked_models.insert(waiter.need.model) && first_blocked.is_none() {
                        (leaving, first_blocked) =
                            (self.victims(size, capacity), Some((size, capacity)));
                    }
                }
                _ => {}
            }
            self.waiting.push(Waiter { has_waited: true, ..waiter });
        }
        leaving
    }

    fn has_room(&self, size: Size, capacity: Size, leaving: &BTreeSet<InstanceId>) -> bool {
        (self.used_without(leaving) + size).fits(capacity)
    }

    /// One that is still loading has requests of its own to serve first.
    fn retire_outgrown(&mut self, need: &Requirement) {
        for it in self.instances.values_mut().filter(|it| matches!(it.phase, Phase::Loaded(_))) {
            if it.need.model == need.model && it.need.revision <= need.revision {
                it.retired.get_or_insert(Reason::Replaced);
            }
        }
    }

    fn start_load(&mut self, waiter: &Waiter<W>) {
        self.last_id += 1;
        let (id, need, device_neighbours) = (self.last_id, waiter.need, self.used().device);
        let (phase, last_used) = (Phase::Loading, Instant::now());
        self.instances.insert(
            id,
            Instance {
                need,
                phase,
                users: 0,
                last_used,
                retired: None,
                has_state: false,
                device_neighbours,
            },
        );
        let (ticket, is_alone_on_gpu) = (waiter.ticket.clone(), device_neighbours == 0);
        self.actions.push(Action::Load { id, need, ticket, is_alone_on_gpu });
    }

    /// Those that may be unloaded to make room.
    fn movable(&self) -> BTreeSet<InstanceId> {
        self.instances.iter().filter(|(_, it)| !it.must_stay()).map(|(&id, _)| id).collect()
    }

    /// The least recently used that free enough, idle ones before those in use.
    fn victims(&self, size: Size, capacity: Size) -> BTreeSet<InstanceId> {
        let mut candidates = Vec::from_iter(&self.instances);
        candidates.sort_by_key(|(_, it)| {
            let is_staying = !matches!(it.phase, Phase::Unloading);
            (is_staying, !it.is_idle(), it.retired.is_none(), it.last_used)
        });
        // From all of them, each that can be is spared, the most valuable first.
        let mut victims = self.movable();
        for (id, _) in candidates.into_iter().rev() {
            if victims.remove(id) && !self.has_room(size, capacity, &victims) {
                victims.insert(*id);
            }
        }
        victims
    }
}

#[cfg(test)]
#[path = "scheduler_tests.rs"]
mod tests;
