//! The weights that lie on a GPU already, for another load of the same checkpoint to use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use aotload_abi::{DeviceMemory, Gpu};

use crate::Constant;
use crate::open::{FileIdentity, Part};
use crate::weights::Sources;

/// A device's index, and some bytes of a file by their start and their end.
pub(super) type Key = (usize, FileIdentity, [usize; 2]);

/// Each with its slab, and its offset there.
type Published = BTreeMap<Key, (Weak<DeviceMemory>, usize)>;

fn published() -> MutexGuard<'static, Published> {
    static PUBLISHED: Mutex<Published> = Mutex::new(BTreeMap::new());
    PUBLISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The constants of a load that models may have in common, by their indices.
#[derive(Default)]
pub(crate) struct Sharing {
    /// Those that another model has put on the GPU, each with its slab and its offset.
    pub(super) found: BTreeMap<usize, (Arc<DeviceMemory>, usize)>,
    /// Those that this load will put there.
    pub(super) offered: BTreeMap<usize, Key>,
}

impl Sharing {
    /// Takes what it finds out of `sources`. `own` are the artifact's own weights, which it leaves.
    /// The compiled code never writes a parameter, and does not tell which buffers it writes.
    pub fn find(gpu: &Gpu, constants: &[Constant], sources: &mut Sources, own: &Part) -> Self {
        let (mut sharing, published) = (Self::default(), published());
        for (at, (constant, source)) in constants.iter().zip(sources).enumerate() {
            let is_checkpoint =
                |it: &&Part| !Arc::ptr_eq(&it.file, &own.file) && !it.file.is_scratch();
            let part = source.as_ref().filter(is_checkpoint);
            let Some(Part { file, range }) =
                part.filter(|_| constant.record.on_gpu && constant.is_parameter())
            else {
                continue;
            };
            let key = (gpu.facts().index, file.identity(), [range.start, range.end]);
            match published.get(&key).and_then(|(slab, offset)| Some((slab.upgrade()?, *offset))) {
                Some(place) => (_, *source) = (sharing.found.insert(at, place), None),
                None => _ = sharing.offered.insert(at, key),
            }
        }
        sharing
    }

    pub fn found_bytes(&self, constants: &[Constant]) -> u64 {
        self.found.keys().map(|&at| constants[at].bytes()).sum()
    }
}

/// Lets later loads use these weights, which have arrived at their offsets of `slab`.
pub(super) fn publish(slab: &Arc<DeviceMemory>, weights: impl Iterator<Item = (Key, usize)>) {
    let mut published = published();
    published.retain(|_, (slab, _)| slab.strong_count() > 0);
    published.extend(weights.map(|(key, offset)| (key, (Arc::downgrade(slab), offset))));
}

/// Whether the slab may be written: no other model uses it, and now none will find it.
pub(super) fn withdraw(slab: &Arc<DeviceMemory>) -> bool {
    let mut published = published();
    let is_alone = Arc::strong_count(slab) == 1;
    published.retain(|_, (other, _)| !is_alone || other.as_ptr() != Arc::as_ptr(slab));
    is_alone
}
