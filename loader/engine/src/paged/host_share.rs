//! The engine's part of the host's budget. It grows with the KV cache, whose pages take memory only
//! once they are filled, so until then the weights have that room.

use aotload::Model;

use crate::{EngineOptions, Result};

/// A new plan empties the cache of experts, so it is made seldom.
const LEAST_STEP: u64 = 16 << 20;

pub(super) struct HostShare {
    /// What the load has set aside for the KV cache, and for logits.
    first: [u64; 2],
    taken: u64,
}

impl HostShare {
    /// The load itself has counted the least `slot_bytes` that a text needs.
    pub fn new(options: &EngineOptions, slot_bytes: u64) -> Self {
        Self {
            first: [options.first_kv_bytes() + slot_bytes, options.first_logits_bytes() / 2],
            taken: 0,
        }
    }

    /// The most for a KV cache that is on the host, unless the user has chosen that.
    pub fn affordable_kv_bytes(&self, model: &Model, options: &EngineOptions) -> u64 {
        match options.load.stated_memory().zip(model.spare_host_bytes()) {
            Some((budget, spare)) => (budget / 4).clamp(self.first[0], self.first[0] + spare / 2),
            None => aotload::available_host_memory().map_or(u64::MAX, |it| it / 4),
        }
    }

    /// Makes room for so many bytes of the KV cache, and of logits.
    pub fn cover(&mut self, model: &mut Model, [kv_bytes, logits_bytes]: [u64; 2]) -> Result<()> {
        let needed =
            kv_bytes.saturating_sub(self.first[0]) + logits_bytes.saturating_sub(self.first[1]);
        if needed > self.taken {
            let most = model.spare_host_bytes().map_or(u64::MAX, |spare| self.taken + spare / 2);
            let wanted = (needed + needed / 2 + LEAST_STEP).min(most).max(needed);
            model.set_aside(wanted)?;
            self.taken = wanted;
        }
        Ok(())
    }
}
