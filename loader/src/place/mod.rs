//! The place step: the container that will run, with each constant at its planned address.

mod budget;
mod buffers;
mod chunks;
mod places;
mod read_ahead;
mod runners;
mod shared;
mod source;
mod streaming;
mod upload;

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aotload_abi::{Container, MemoryPool, Tensor};
pub use buffers::InitialBuffers;
use places::Places;
use read_ahead::ReadAhead;
use runners::Runners;
pub(crate) use shared::Sharing;
pub use streaming::StorageReads;
pub(crate) use streaming::storage_rate;
use streaming::{Meter, Streaming};

use crate::link::Linked;
use crate::open::{MappedFile, Part, while_unchanged};
use crate::plan::{Budget, Plan};
use crate::weights::{self, Sources, files_of};
use crate::{Constant, ErrorKind, LoadOptions, UploadReport};

pub(crate) struct Instance {
    // Dropped first, since it points into the rest.
    pub runners: Runners,
    /// The first runner's, on a GPU. Other libraries hand tensors over on its stream.
    pub pool: Option<Arc<MemoryPool>>,
    places: Places,
    read_ahead: Option<ReadAhead>,
    budget: Budget,
    /// What the engine has taken of the budget since the load.
    set_aside: u64,
    /// Set while some mapped weights are not resident.
    streaming: Option<Streaming>,
    meter: Arc<Meter>,
    /// Whether the caller has written to a constant.
    is_written: bool,
    /// The files that a run reads.
    pub files: Vec<Arc<MappedFile>>,
    options: LoadOptions,
    /// Each new container reads the end of the artifact's weights.
    _own_weights: Part,
    _images: Vec<File>,
}

/// # Safety
/// `linked` must be one or more images of the artifact that has `own_weights` and `constants`. The sources
/// must be for those, and the plan for the constants that have a source.
pub(crate) unsafe fn place(
    (linked, own_weights): (Vec<Linked>, &Part),
    constants: &[Constant],
    (plan, budget, sharing): (Plan, Budget, Sharing),
    sources: Sources,
    options: &LoadOptions,
) -> Result<(Instance, Option<UploadReport>), ErrorKind> {
    if plan.memory.paged_bytes > 0 {
        files_of(&sources).iter().for_each(|file| file.exceeds_memory.store(true, Relaxed));
    }
    let (gpu, mut places) = (linked[0].library.gpu(), Places::new(constants.len()));
    gpu.map(|gpu| places.allocate_sharing(gpu, constants, plan, &sharing)).transpose()?;
    let upload = places.fill(gpu, constants, sources, options)?;
    places.publish(&sharing.offered);
    let pool = gpu.map(|gpu| Arc::clone(&gpu.pool));
    let (containers, images) =
        linked.into_iter().map(|it| (Container::new(it.library), it.image)).unzip();
    let mut instance = Instance {
        runners: Runners::new(containers),
        pool,
        files: files_of(&places.mapped),
        places,
        read_ahead: None,
        budget,
        set_aside: 0,
        streaming: None,
        meter: Arc::default(),
        is_written: false,
        options: options.without_observer(),
        _own_weights: own_weights.clone(),
        _images: images,
    };
    instance.choose_graphs(false);
    instance.rebuild(constants)?;
    Ok((instance, upload))
}

impl Instance {
    /// Gives the constants that have a source those values: on a GPU in place, and otherwise by
    /// mapping them in place of the old ones. After a failure, nothing runs until it has succeeded.
    pub fn replace(&mut self, constants: &[Constant], sources: Sources) -> Result<(), ErrorKind> {
        let new = self.make_room(constants, weights::given(&sources))?;
        self.retire();
        self.read_ahead = None;
        self.stop_streaming();
        let outcome =
            self.places.fill(self.runners.first().gpu(), constants, sources, &self.options);
        self.files = files_of(&self.places.mapped);
        outcome.inspect_err(|_| self.places.vacate(&new))?;
        self.rebuild(constants)
    }

    /// Turns CUDA graphs on if the options ask for them, or are silent and they are `usual`.
    pub fn choose_graphs(&mut self, usual: bool) {
        if self.options.cuda_graphs.unwrap_or(usual) {
            self.runners.all().iter_mut().for_each(Container::use_graphs);
        }
    }

    /// Starts reading the resident constants that every run reads whole, unless that has been done.
    pub fn read_ahead(&mut self, constants: &[Constant]) {
        let is_resident =
            |at| self.streaming.as_ref().is_none_or(|it| !it.plan.policies.contains_key(at));
        let all = self.places.mapped_indices();
        let wanted = all.iter().filter(|&at| constants[*at].is_read_whole() && is_resident(at));
        let parts = wanted.filter_map(|&at| self.places.mapped[at].as_ref());
        self.read_ahead.get_or_insert_with(|| ReadAhead::start(parts));
    }

    /// A copy on the host of the constant with this index.
    pub fn read(&self, constants: &[Constant], at: usize) -> Result<Tensor, ErrorKind> {
        let (is_built, address) = (self.addresses(constants).is_some(), self.places.address(at));
        Ok(self.runners.with_one(|container| match is_built {
            true => container.read_constant(at),
            // SAFETY: that is where the constant lies.
            false => unsafe { container.read_at(&constants[at].record, address) },
        })?)
    }

    /// Overwrites the constants with these indices, in memory of our own.
    pub fn write(
        &mut self,
        constants: &[Constant],
        values: &[(usize, Tensor)],
    ) -> Result<(), ErrorKind> {
        // What a failed replacement left half written must not run after an unrelated write.
        if self.addresses(constants).is_some() {
            self.runners.first().check_live()?;
        }
        let new = self.make_room(constants, values.iter().map(|(at, _)| *at).collect())?;
        let moves = |(at, _): &(usize, Tensor)| self.places.user_managed[*at].is_some();
        if self.runners.first().folds() || !new.is_empty() || values.iter().any(moves) {
            self.retire();
        }
        self.stop_streaming();
        self.is_written = true;
        let mut write = |(at, tensor): &(usize, Tensor)| {
            let first = self.places.own_address(*at).unwrap_or_default();
            // SAFETY: the constant has its room there, which is never lent out.
            unsafe { self.runners.first().write_at(&constants[*at].record, first, tensor) }
        };
        let outcome =
            while_unchanged(&self.files, || Ok(values.iter().try_for_each(&mut write)?));
        if let Err(error) = outcome {
            self.retire();
            self.places.vacate(&new);
            return Err(error);
        }
        values.iter().for_each(|(at, _)| self.places.user_managed[*at] = None);
        match self.runners.first().check_live() {
            Ok(()) => self.follow_budget(constants),
            Err(_) => self.rebuild(constants),
        }
    }

    /// Has the constants with these indices use the caller's tensors.
    pub fn share(
        &mut self,
        constants: &[Constant],
        tensors: &[(usize, Tensor)],
    ) -> Result<(), ErrorKind> {
        self.retire();
        for (at, tensor) in tensors {
            self.places.user_managed[*at] = Some(tensor.clone());
        }
        self.places.free_unused();
        self.rebuild(constants)
    }

    fn make_room(
        &mut self,
        constants: &[Constant],
        indices: Vec<usize>,
    ) -> Result<Vec<usize>, ErrorKind> {
        self.places.make_room(
            self.runners.first().gpu(),
            constants,
            indices,
            (&self.budget, &self.options),
        )
    }

    /// Of every constant, once all have a place.
    fn addresses(&self, constants: &[Constant]) -> Option<Vec<*mut u8>> {
        (0..constants.len()).map(|at| self.places.address(at)).collect()
    }

    /// Creates the container, once every constant has a place.
    fn rebuild(&mut self, constants: &[Constant]) -> Result<(), ErrorKind> {
        self.follow_budget(constants)?;
        let (addresses, containers) = (self.addresses(constants), self.runners.all());
        let offloaded = self.places.offloaded();
        // SAFETY: a mapping is only replaced while the containers are retired.
        containers.iter_mut().for_each(|it| unsafe { it.note_offloaded(offloaded.clone()) });
        let left =
            self.options.device_memory.map(|it| it.saturating_sub(self.places.resident_bytes()));
        for (gpu, left) in containers.iter().filter_map(|it| it.gpu().zip(left)) {
            gpu.limit_working_memory(left as usize / containers.len());
        }
        let Some(addresses) = addresses else { return Ok(()) };
        let placed = Vec::from_iter(constants.iter().map(|it| &it.record).zip(addresses));
        // SAFETY: each constant's bytes are there, in writable memory that the instance keeps.
        let rebuild = |container: &mut Container| unsafe { container.rebuild(&placed) };
        let rebuild_all = || Ok(containers.iter_mut().try_for_each(rebuild)?);
        let outcome = while_unchanged(&self.files, || {
            Streaming::during(self.streaming.as_ref(), rebuild_all)
        });
        outcome.inspect_err(|_| self.retire())
    }

    fn retire(&mut self) {
        self.runners.all().iter_mut().for_each(Container::retire);
    }
}
