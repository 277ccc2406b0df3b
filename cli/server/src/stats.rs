//! What Triton's statistics extension reports of a model's calls.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, Default, Serialize)]
struct Total {
    count: u64,
    ns: u128,
}

impl Total {
    fn add(&mut self, duration: Duration) {
        (self.count, self.ns) = (self.count + 1, self.ns + duration.as_nanos());
    }
}

/// Joining the inputs, the call, and splitting its outputs.
pub type Phases = [Duration; 3];

#[derive(Default)]
pub struct Stats {
    last_request_ms: u128,
    /// Those that failed, and the others.
    requests: [Total; 2],
    queue: Total,
    /// Each request counts the whole of its batch's.
    phases: [Total; 3],
    by_batch_size: BTreeMap<usize, [Total; 3]>,
}

impl Stats {
    pub fn count_request(&mut self, has_worked: bool, duration: Duration) {
        self.last_request_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        self.requests[usize::from(has_worked)].add(duration);
    }

    /// `waits` has one for each request in it.
    pub fn count_batch(
        &mut self,
        size: usize,
        waits: impl Iterator<Item = Duration>,
        phases: Phases,
    ) {
        let add = |totals: &mut [Total; 3]| {
            totals.iter_mut().zip(phases).for_each(|(it, more)| it.add(more))
        };
        add(self.by_batch_size.entry(size).or_default());
        for wait in waits {
            self.queue.add(wait);
            add(&mut self.phases);
        }
    }

    pub fn to_json(&self, name: &str, version: Option<&str>) -> Value {
        let phases = |[input, infer, output]: [Total; 3], mut fields: Value| {
            for (name, total) in [("input", input), ("infer", infer), ("output", output)] {
                fields[format!("compute_{name}")] = json!(total);
            }
            fields
        };
        let ([fail, success], none) = (self.requests, Total::default());
        let requests = json!({"success": success, "fail": fail, "queue": self.queue, "cache_hit": none, "cache_miss": none});
        let batches = || self.by_batch_size.iter();
        json!({
            "name": name,
            "version": version,
            "last_inference": self.last_request_ms,
            "inference_count": batches().map(|(&size, it)| size as u64 * it[0].count).sum::<u64>(),
            "execution_count": batches().map(|(_, it)| it[0].count).sum::<u64>(),
            "inference_stats": phases(self.phases, requests),
            "response_stats": {},
            "batch_stats": Value::from_iter(batches().map(|(size, it)| phases(*it, json!({"batch_size": size})))),
            "memory_usage": [],
        })
    }
}
