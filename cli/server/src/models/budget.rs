//! Divides `--memory` and `--device-memory`. A model is allotted the most that it can ever take,
//! before it loads. So nobody waits for memory while holding some, and nobody waits for ever.

use std::iter::Sum;
use std::ops::Add;

use aotload::{ByteSize, MemoryUse};

use super::ModelSettings;
use super::profile::Profile;
use crate::failure::Failure;
use crate::loader::Limits;

/// What the process may come to need beyond its size at the start: more of its own code, the
/// buffers of connections, and what the allocator keeps.
const SERVER_GROWTH: u64 = 24 << 20;
/// Under a tight budget, a KV cache still gets room for so many tokens if it can.
const LEAST_KV_TOKENS: usize = 8192;

/// What a language model on a GPU takes beyond its tensors, and alone would take from free memory:
/// cuBLAS's workspace for graphs, a prompt's attention scores, and unpacked weights.
const GPU_SCRATCH_BYTES: u64 = 3 * (32 << 20);

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub host: u64,
    pub device: u64,
}

impl Size {
    pub fn fits(self, capacity: Self) -> bool {
        self.host <= capacity.host && self.device <= capacity.device
    }

    /// The part that is where this model computes.
    fn of(&mut self, profile: &Profile) -> &mut u64 {
        if profile.is_on_gpu { &mut self.device } else { &mut self.host }
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            host: self.host.saturating_add(other.host),
            device: self.device.saturating_add(other.device),
        }
    }
}

impl Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), Add::add)
    }
}

/// What one loaded model counts for, and the limits that keep it within that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allotment {
    pub size: Size,
    pub working_bytes: u64,
    pub limits: Limits,
}

pub struct Budget {
    /// For all models together.
    pub capacity: Size,
    /// For the bodies of all requests and responses together.
    pub body_bytes: u64,
    /// Each model's share of what would be left if all were loaded.
    spare: Size,
    is_for_one_model: bool,
    settings: ModelSettings,
}

impl Budget {
    /// `profiles` has one for each model, if it can be served.
    pub fn new(settings: &ModelSettings, profiles: &[Option<&Profile>]) -> Result<Self, Failure> {
        let available = aotload::available_host_memory().unwrap_or(u64::MAX);
        let (host, body_bytes) = match settings.memory {
            None => (available, available / 4),
            Some(memory) => {
                let own = MemoryUse::now().host_bytes + SERVER_GROWTH;
                let bodies = (memory / 8).min(settings.most_body_bytes);
                let Some(host) = memory.checked_sub(own + bodies) else {
                    let (memory, own) = (ByteSize(memory), ByteSize(own + bodies));
                    let problem =
                        format!("--memory is {memory}, and the server itself needs {own}");
                    return Err(Failure::new(problem));
                };
                (host, bodies)
            }
        };
        let mut budget = Self {
            capacity: Size { host, device: settings.device_memory.unwrap_or(u64::MAX) },
            body_bytes,
            spare: Size::default(),
            is_for_one_model: profiles.len() == 1,
            settings: settings.clone(),
        };
        let served = || profiles.iter().flatten();
        let least: Size = served().filter_map(|it| Some(budget.allot("", it, 0).ok()?.size)).sum();
        let share = |all: u64, taken, is_on_gpu| {
            let count = served().filter(|it| it.is_on_gpu == is_on_gpu).count();
            all.saturating_sub(taken) / count.max(1) as u64
        };
        budget.spare = Size {
            host: share(host, least.host, false),
            device: settings.device_memory.map_or(0, |all| share(all, least.device, true)),
        };
        Ok(budget)
    }

    /// The flag's value for where this model computes.
    fn stated(&self, profile: &Profile) -> Option<u64> {
        if profile.is_on_gpu { self.settings.device_memory } else { self.settings.memory }
    }

    /// For a model whose calls are known to need `least_working` bytes.
    pub fn allot(
        &self,
        name: &str,
        profile: &Profile,
        least_working: u64,
    ) -> Result<Allotment, Failure> {
        let (settings, is_stated) = (&self.settings, self.stated(profile).is_some());
        let spare = *{ self.spare }.of(profile);
        let room = self.room_beside_weights(profile);
        let working_bytes = match profile.context {
            None if is_stated => {
                (profile.working_bytes + spare).min(room.max(profile.working_bytes))
            }
            Some(_) if is_stated && profile.is_on_gpu && !self.is_for_one_model => {
                settings.reserve.unwrap_or(profile.working_bytes + GPU_SCRATCH_BYTES)
            }
            _ => profile.working_bytes,
        }
        .max(least_working);
        let kv_memory = self.kv_bytes(profile, spare, room.saturating_sub(working_bytes));
        let mut size = Size { host: profile.overhead_bytes, device: 0 };
        *size.of(profile) +=
            (profile.weight_bytes + working_bytes).saturating_add(kv_memory.unwrap_or(0));

        let mut limits = Limits { kv_memory, ..Limits::default() };
        if !profile.is_on_gpu {
            limits.working_memory = settings.memory.and(Some(working_bytes));
        } else {
            let excess = size.device.saturating_sub(self.capacity.device);
            if settings.offload && excess > 0 {
                size.host += (excess + profile.largest_weight_bytes).min(profile.weight_bytes);
            }
            // There is nobody to share with, or it needs all that it can get.
            if is_stated && (self.is_for_one_model || settings.offload && excess > 0) {
                size.device = self.capacity.device;
            }
            limits.device_memory = settings.device_memory.and(Some(size.device));
            limits.reserve = Some(profile.working_bytes.max(least_working));
            limits.offload = settings.offload;
        }
        let mut allotment = Allotment { size, working_bytes, limits };
        if settings.memory.is_none() {
            // A model that exceeds the memory runs alone, and its load decides what is resident.
            allotment.size.host = size.host.min(self.capacity.host);
        } else if size.host > self.capacity.host {
            let streamed = self.streamed(profile, allotment, least_working);
            allotment = streamed.filter(|it| it.size.host < size.host).unwrap_or(allotment);
        }
        self.check(name, allotment.size).map(|()| allotment)
    }

    /// For a model whose weights do not fit even alone. It gets all that there is, since each byte
    /// that it lacks is read for each token.
    fn streamed(
        &self,
        profile: &Profile,
        whole: Allotment,
        least_working: u64,
    ) -> Option<Allotment> {
        let (least, capacity, mut limits) =
            (profile.least_bytes?, self.capacity.host, whole.limits);
        let mut working_bytes = whole.working_bytes;
        let mut needed = least;
        if !profile.is_on_gpu {
            let room = capacity.saturating_sub(least);
            working_bytes =
                self.settings.reserve.unwrap_or(aotload::host_reserve(room)).max(least_working);
            let kv_memory = self.kv_bytes(profile, 0, room / 4);
            let reserve = Some(working_bytes);
            limits = Limits { kv_memory, reserve, working_memory: reserve, ..limits };
            needed = least
                .saturating_add(working_bytes.saturating_mul(2))
                .saturating_add(kv_memory.unwrap_or(0));
        }
        limits.memory = Some(capacity);
        Some(Allotment {
            size: Size { host: needed.max(capacity), ..whole.size },
            working_bytes,
            limits,
        })
    }

    fn room_beside_weights(&self, profile: &Profile) -> u64 {
        let overhead = if profile.is_on_gpu { 0 } else { profile.overhead_bytes };
        { self.capacity }.of(profile).saturating_sub(profile.weight_bytes + overhead)
    }

    fn kv_bytes(&self, profile: &Profile, spare: u64, room: u64) -> Option<u64> {
        let estimate = profile.engine_memory?;
        let room = match self.stated(profile) {
            _ if self.settings.kv_memory.is_some() => return self.settings.kv_memory,
            Some(_) => room,
            // Only the engine sees how much of the GPU is free.
            None if profile.is_on_gpu && self.is_for_one_model => return None,
            // A share of that would make the context depend on what else is loaded.
            None if profile.is_on_gpu => u64::MAX,
            None => self.capacity.host / 4,
        };
        let wanted = estimate.kv_bytes_for(LEAST_KV_TOKENS).saturating_add(spare);
        Some(estimate.kv_bytes_within(wanted.min(room)))
    }

    fn check(&self, name: &str, size: Size) -> Result<(), Failure> {
        let (needed, capacity, flag) = match size.fits(self.capacity) {
            true => return Ok(()),
            false if size.host > self.capacity.host => (size.host, self.capacity.host, "--memory"),
            false => (size.device, self.capacity.device, "--device-memory"),
        };
        let (needed, capacity) = (ByteSize(needed), ByteSize(capacity));
        let problem = format!("{name} needs {needed}, and {flag} has {capacity} for models");
        Err(Failure::new(problem)
            .with_help(format!("raise {flag}, or lower --reserve or --kv-memory")))
    }

    /// The working memory for another try of a call that had `had` bytes and needed `needed`.
    /// `None` if more cannot be given.
    pub fn more_working(&self, profile: &Profile, had: u64, needed: u64) -> Option<u64> {
        let is_ours_to_give = match profile.is_on_gpu {
            true => !self.is_for_one_model,
            false => self.settings.memory.is_some(),
        };
        let room = match self.allot("", profile, 0).ok()?.limits.memory.zip(profile.least_bytes) {
            Some((memory, least)) if !profile.is_on_gpu => memory.saturating_sub(least) / 3,
            _ => self.room_beside_weights(profile),
        };
        let more = had.max(needed).saturating_mul(2).min(room);
        (is_ours_to_give && more > had && more >= needed).then_some(more)
    }

    /// The most tokens in a text, which a small KV cache lowers.
    pub fn context(&self, profile: &Profile) -> Option<usize> {
        let kv_memory = self.allot("", profile, 0).ok().and_then(|it| it.limits.kv_memory);
        let paged = profile.engine_memory.zip(kv_memory);
        paged.map(|(estimate, bytes)| estimate.context_with(bytes)).or(profile.context)
    }
}
