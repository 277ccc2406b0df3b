use super::*;

/// Tickets are numbers, and a loaded model is its index.
struct Table {
    scheduler: Scheduler<usize, usize>,
    loading: Vec<(InstanceId, usize)>,
    unloading: Vec<(InstanceId, usize)>,
    /// Each ticket with its instance.
    granted: Vec<(usize, InstanceId)>,
    tickets: usize,
}

fn need(model: usize, host: u64) -> Requirement {
    let allotment = Allotment { size: Size { host, device: 0 }, ..Allotment::default() };
    Requirement { model, revision: 0, allotment }
}

impl Table {
    fn new(host: u64) -> Self {
        let (loading, unloading, granted) = Default::default();
        Self {
            scheduler: Scheduler::new(Size { host, device: u64::MAX }, None),
            loading,
            unloading,
            granted,
            tickets: 0,
        }
    }

    fn follow(&mut self) {
        for action in self.scheduler.next_actions(false) {
            match action {
                Action::Grant(waiter, id, model) => {
                    assert_eq!(model, waiter.need.model);
                    self.granted.push((waiter.ticket, id));
                }
                Action::Refuse(_) => panic!("no model here has a state"),
                Action::Load { id, need, .. } => self.loading.push((id, need.model)),
                Action::Unload { model, .. } => {
                    let is_new = |(id, it): &(&InstanceId, &Instance<_>)| {
                        matches!(it.phase, Phase::Unloading)
                            && it.need.model == model
                            && !self.unloading.contains(&(**id, model))
                    };
                    let id = *self.scheduler.instances.iter().find(is_new).unwrap().0;
                    assert!(self.granted.iter().all(|it| it.1 != id), "a model in use is unloaded");
                    self.unloading.push((id, model));
                }
            }
        }
        assert!(self.scheduler.used().fits(self.scheduler.capacity));
    }

    fn ask(&mut self, need: Requirement) -> usize {
        self.tickets += 1;
        self.scheduler.enqueue(need, self.tickets);
        self.follow();
        self.tickets
    }

    /// Ends one load or unload, if there is any.
    fn progress(&mut self) -> bool {
        match (self.unloading.pop(), self.loading.is_empty()) {
            (Some((id, _)), _) => self.scheduler.unloaded(id),
            (None, false) => {
                let (id, model) = self.loading.remove(0);
                self.scheduler.loaded(id, model);
            }
            (None, true) => return false,
        }
        self.follow();
        true
    }

    /// Whether it has its model after all loads and unloads.
    fn gets(&mut self, ticket: usize) -> bool {
        while self.progress() {}
        self.granted.iter().any(|it| it.0 == ticket)
    }

    fn end(&mut self, ticket: usize) {
        assert!(self.gets(ticket));
        self.end_at(self.granted.iter().position(|it| it.0 == ticket).unwrap());
    }

    fn end_at(&mut self, index: usize) {
        self.scheduler.release(self.granted.remove(index).1);
        self.follow();
    }

    fn use_once(&mut self, need: Requirement) {
        let ticket = self.ask(need);
        self.end(ticket);
    }

    fn loaded(&self) -> Vec<usize> {
        self.scheduler.all_loaded().map(|it| *it.1).collect()
    }
}

#[test]
fn the_least_recently_used_idle_model_goes_and_no_more_than_must() {
    let mut table = Table::new(30);
    let _oldest_but_in_use = table.ask(need(0, 10));
    [(1, 2), (2, 9), (3, 9), (2, 9), (4, 9)]
        .into_iter()
        .for_each(|(model, size)| table.use_once(need(model, size)));
    assert_eq!(table.loaded(), [0, 1, 2, 4]);
}

#[test]
fn a_model_that_must_make_room_takes_no_later_request_and_the_others_do() {
    let mut table = Table::new(21);
    let [first, _] = [0, 1].map(|model| table.ask(need(model, 10)));
    assert!(table.gets(first));
    let [blocked, behind, beside, small] =
        [(2, 10), (0, 10), (1, 10), (3, 1)].map(|(model, size)| table.ask(need(model, size)));
    assert_eq!(
        [blocked, behind, beside, small].map(|it| table.gets(it)),
        [false, false, true, true]
    );
    table.end(first);
    assert!(table.gets(blocked) && !table.gets(behind));
}

#[test]
fn a_new_file_takes_an_idle_models_room_while_the_old_one_finishes() {
    let mut table = Table::new(20);
    let old = table.ask(need(0, 10));
    table.use_once(need(1, 10));
    let new = table.ask(Requirement { revision: 1, ..need(0, 10) });
    assert!(table.gets(old) && table.gets(new));
    assert_eq!(table.loaded(), [0, 0]);
    table.end(old);
    assert_eq!(table.loaded(), [0]);
}

#[test]
fn a_gpu_that_proves_too_small_is_cleared_before_the_load_is_given_up() {
    let on_gpu = |model| Requirement {
        allotment: Allotment { size: Size { host: 0, device: 10 }, ..Allotment::default() },
        ..need(model, 0)
    };
    let mut table = Table::new(0);
    (0..2).for_each(|model| table.use_once(on_gpu(model)));
    table.ask(on_gpu(2));
    for (left, refused) in [(&[1][..], 0), (&[], 0), (&[], 1)] {
        let (id, _) = table.loading.pop().unwrap();
        assert_eq!(table.scheduler.failed(id, Some(3)).len(), refused);
        table.follow();
        assert_eq!(table.loaded(), left);
        if !table.unloading.is_empty() {
            table.progress();
        }
    }
}

#[test]
fn under_random_load_nobody_is_starved() {
    for seed in 0..40u64 {
        let mut state = seed;
        let mut random = |bound: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % bound
        };
        let (mut table, mut revisions) = (Table::new(100), [0; 8]);
        for _ in 0..5000 {
            match random(3) {
                0 if table.scheduler.waiting.len() + table.granted.len() < 12 => {
                    // Most are for two small models, which would keep the large ones out.
                    let bound = [2, 2, 2, 8][random(4)];
                    let (model, working_bytes) = (random(bound), [0, 0, 0, 0, 0, 9][random(6)]);
                    revisions[model] += u64::from(random(50) == 0);
                    let mut need = need(model, 7 + 12 * model as u64 + working_bytes);
                    need.revision = revisions[model];
                    need.allotment.working_bytes = working_bytes;
                    table.ask(need);
                }
                1 if !table.granted.is_empty() => table.end_at(0),
                _ => _ = table.progress(),
            }
            let oldest = table.scheduler.waiting.first().map_or(table.tickets, |it| it.ticket);
            assert!(table.tickets - oldest < 150, "seed {seed}");
        }
        while table.progress() || !table.granted.is_empty() {
            if !table.granted.is_empty() {
                table.end_at(0);
            }
        }
        assert!(table.scheduler.waiting.is_empty(), "seed {seed}");
    }
}
