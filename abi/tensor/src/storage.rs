//! The memory behind tensors.

use std::sync::Arc;
use std::{mem, ptr};

use aotload_cuda::{Block, MemoryPool};

use crate::account::Charge;
use crate::heap::HeapBlock;
use crate::{Account, Blocking, Error};

/// torch's code for the device type.
pub const DEVICE_CPU: i32 = 0;
/// torch's code for the device type.
pub const DEVICE_CUDA: i32 = 1;

/// A range of bytes that the artifact's code reads and writes through raw pointers.
pub struct Storage {
    start: *mut u8,
    len: usize,
    owner: Owner,
    /// Set if the bytes are on a device, where the host cannot dereference them.
    pool: Option<Arc<MemoryPool>>,
    /// Set if a model's call allocated them.
    charge: Option<Charge>,
}

enum Owner {
    /// The model, which does not let such a tensor out.
    Borrowed,
    /// The same, for a GPU's weight that lies in host memory which the GPU cannot reach.
    Absent,
    /// The same, for a weight that freezing has packed. Strides do not describe it.
    Packed(Box<Blocking>),
    /// Another library, whose bytes stay until this is dropped.
    Foreign {
        _keeper: Box<dyn Send + Sync>,
    },
    /// There are no bytes, and the artifact is told that they are on this type of device.
    Phantom(i32),
    Heap(HeapBlock),
    Pool(Block),
    /// Another model on the same device.
    Neighbour(Arc<Storage>),
}

// SAFETY: the bytes belong to no thread. They are written only through `&mut Tensor` while it is
// their one view, or by `unsafe` calls whose contracts keep other threads away.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Storage {
    /// On the device of `pool`, or else on the host. It may hold what an earlier tensor left.
    pub(crate) fn allocate(
        pool: Option<&Arc<MemoryPool>>,
        len: usize,
        account: &Account,
    ) -> Result<Self, Error> {
        let Some(pool) = pool else { return Self::on_heap(len, false, account) };
        Ok(Self::in_block(pool.allocate(len)?, len, account))
    }

    /// The first `len` bytes of a block, or all of a shorter one.
    pub fn in_block(block: Block, len: usize, account: &Account) -> Self {
        let (start, len, pool) =
            (block.start(), len.min(block.size()), Some(Arc::clone(block.pool())));
        Self { start, len, owner: Owner::Pool(block), pool, charge: account.charge(len) }
    }

    pub(crate) fn on_heap(len: usize, is_zeroed: bool, account: &Account) -> Result<Self, Error> {
        let block = account.heap_block(len, is_zeroed)?;
        Ok(Self {
            start: block.start(),
            len,
            owner: Owner::Heap(block),
            pool: None,
            charge: account.charge(len),
        })
    }

    /// The same bytes, to be worked on by the stream of `pool`, which is on the same device.
    pub(crate) fn share_with(self: &Arc<Self>, pool: &Arc<MemoryPool>) -> Self {
        let (owner, pool) = (Owner::Neighbour(Arc::clone(self)), Some(Arc::clone(pool)));
        Self { start: self.start, len: self.len, owner, pool, charge: None }
    }

    /// Memory that stays its owner's.
    ///
    /// # Safety
    /// The range must stay readable and writable for as long as a tensor uses it, on the device
    /// of `pool` or else on the host.
    pub unsafe fn borrow(pool: Option<Arc<MemoryPool>>, start: *mut u8, len: usize) -> Self {
        Self { start, len, owner: Owner::Borrowed, pool, charge: None }
    }

    /// A weight that must be copied to the device of `pool` for each use.
    ///
    /// # Safety
    /// As for [`Storage::borrow`] on the host.
    pub unsafe fn absent(pool: Arc<MemoryPool>, start: *mut u8, len: usize) -> Self {
        Self { start, len, owner: Owner::Absent, pool: Some(pool), charge: None }
    }

    /// A weight that freezing has packed.
    ///
    /// # Safety
    /// As for [`Storage::borrow`] on the host, with the length that `blocking` has.
    pub unsafe fn packed(start: *mut u8, blocking: Blocking) -> Self {
        Self {
            start,
            len: blocking.bytes,
            owner: Owner::Packed(blocking.into()),
            pool: None,
            charge: None,
        }
    }

    /// Its layout and its bytes, if it was made by [`Storage::packed`].
    pub fn as_packed(&self) -> Option<(&Blocking, &[u8])> {
        let Owner::Packed(blocking) = &self.owner else { return None };
        // SAFETY: the promise that was made for it, and no tensor can write to such a storage.
        Some((blocking, unsafe { std::slice::from_raw_parts(self.start, self.len) }))
    }

    /// The same bytes on the host, if they are absent from their device.
    pub(crate) fn on_host(&self) -> Option<Self> {
        // SAFETY: the promise that was made for `self`.
        self.is_absent().then(|| unsafe { Self::borrow(None, self.start, self.len) })
    }

    /// Whether it was made by [`Storage::absent`].
    pub fn is_absent(&self) -> bool {
        matches!(self.owner, Owner::Absent)
    }

    /// # Safety
    /// As for [`Storage::borrow`], until `keeper` is dropped.
    pub(crate) unsafe fn foreign(
        pool: Option<Arc<MemoryPool>>,
        (start, len): (*mut u8, usize),
        keeper: Box<dyn Send + Sync>,
    ) -> Self {
        Self { start, len, owner: Owner::Foreign { _keeper: keeper }, pool, charge: None }
    }

    /// For a survey, in which the artifact only asks what a tensor is like, and for `None`.
    pub fn phantom(device_type: i32) -> Self {
        let owner = Owner::Phantom(device_type);
        Self { start: ptr::dangling_mut(), len: 0, owner, pool: None, charge: None }
    }

    /// torch's code for it.
    pub fn device_type(&self) -> i32 {
        match self.owner {
            Owner::Phantom(device_type) => device_type,
            _ if self.pool.is_some() => DEVICE_CUDA,
            _ => DEVICE_CPU,
        }
    }

    /// Set if the bytes are on a GPU.
    pub fn pool(&self) -> Option<&Arc<MemoryPool>> {
        self.pool.as_ref()
    }

    /// Set if the bytes are a block of that pool.
    pub fn block(&self) -> Option<&Block> {
        if let Owner::Pool(block) = &self.owner { Some(block) } else { None }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether it is valid only for as long as its model.
    pub fn is_borrowed(&self) -> bool {
        matches!(self.owner, Owner::Borrowed | Owner::Absent | Owner::Packed(_))
    }

    pub(crate) fn is_on_heap(&self) -> bool {
        matches!(self.owner, Owner::Heap(..))
    }

    pub(crate) fn is_phantom(&self) -> bool {
        matches!(self.owner, Owner::Phantom(_))
    }

    /// Notes that work on other streams than the model's may use the bytes.
    pub(crate) fn lend(&self) {
        match &self.owner {
            Owner::Pool(block) => block.lend(),
            Owner::Neighbour(storage) => storage.lend(),
            _ => {}
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let (Owner::Heap(block), Some(charge)) =
            (mem::replace(&mut self.owner, Owner::Borrowed), &self.charge)
        {
            charge.recycle(block);
        }
    }
}
