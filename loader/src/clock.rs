//! Times the steps of a load.

use std::time::Instant;

use crate::StepTime;

pub(crate) struct Clock {
    last: Instant,
    pub steps: Vec<StepTime>,
}

impl Clock {
    pub fn start() -> Self {
        Self { last: Instant::now(), steps: Vec::new() }
    }

    pub fn end_of(&mut self, name: &'static str) {
        let now = Instant::now();
        self.steps.push(StepTime { name, duration: now - self.last });
        self.last = now;
    }
}
