//! The memory behind tensors.

use std::alloc::{self, Layout};
use std::ptr;
use std::sync::Arc;

use crate::account::Charge;
use crate::cuda::{Block, Pool};
use crate::{Error, available_host_memory, host};

pub(crate) const DEVICE_CPU: i32 = 0;
pub(crate) const DEVICE_CUDA: i32 = 1;

/// What PyTorch's allocator gives, and so what compiled kernels may count on.
const ALIGNMENT: usize = 64;

/// Linux would grant such a request, and then kill the process for using it. So it is checked
/// first, which costs little beside touching that many pages.
const LARGE: usize = 32 << 20;

/// A range of bytes that the artifact's code reads and writes through raw pointers.
pub(crate) struct Storage {
    start: *mut u8,
    len: usize,
    owner: Owner,
    /// Set if the bytes are on a device, where the host cannot dereference them.
    pool: Option<Arc<Pool>>,
    /// Set if a model's call allocated them.
    _charge: Option<Charge>,
}

enum Owner {
    /// The model, which does not let such a tensor out.
    Borrowed,
    /// Another library, whose bytes stay until this is dropped.
    Foreign {
        _keeper: Box<dyn Send + Sync>,
    },
    /// There are no bytes, and the artifact is told that they are on this type of device.
    Phantom(i32),
    Heap(*mut u8, Layout),
    Pool(Block),
}

// SAFETY: the bytes belong to no thread. They are only written while being filled, or during a
// run, when the contract of `Container::run` keeps everyone else away.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Storage {
    /// On the device of `pool`, or else on the host.
    pub(crate) fn allocate(pool: Option<&Arc<Pool>>, len: usize) -> Result<Self, Error> {
        let Some(pool) = pool else { return Self::allocate_on_host(len) };
        let block = pool.allocate(len)?;
        let (start, pool) = (block.start(), Some(Arc::clone(pool)));
        Ok(Self { start, len, owner: Owner::Pool(block), pool, _charge: host::charge(len) })
    }

    /// Zeroed, because the artifact may leave parts unwritten that are later read as bytes.
    fn allocate_on_host(len: usize) -> Result<Self, Error> {
        if len >= LARGE && available_host_memory().is_some_and(|available| len as u64 > available) {
            return Err(Error::out_of_memory(len));
        }
        // Aligning by hand lets `calloc` serve it, which does not touch fresh pages.
        let layout = len.checked_add(ALIGNMENT).and_then(|len| Layout::array::<u8>(len).ok());
        let layout = layout.ok_or(Error::out_of_memory(len))?;
        // SAFETY: the size is not zero.
        let block = unsafe { alloc::alloc_zeroed(layout) };
        if block.is_null() {
            return Err(Error::out_of_memory(len));
        }
        let start = block.wrapping_add(block.addr().wrapping_neg() % ALIGNMENT);
        Ok(Self {
            start,
            len,
            owner: Owner::Heap(block, layout),
            pool: None,
            _charge: host::charge(len),
        })
    }

    /// # Safety
    /// The range must stay readable and writable for as long as a tensor uses it, on the device
    /// of `pool` or else on the host.
    pub(crate) unsafe fn borrow(pool: Option<Arc<Pool>>, start: *mut u8, len: usize) -> Self {
        Self { start, len, owner: Owner::Borrowed, pool, _charge: None }
    }

    /// # Safety
    /// As for [`Storage::borrow`], until `keeper` is dropped.
    pub(crate) unsafe fn foreign(
        pool: Option<Arc<Pool>>,
        (start, len): (*mut u8, usize),
        keeper: Box<dyn Send + Sync>,
    ) -> Self {
        Self { start, len, owner: Owner::Foreign { _keeper: keeper }, pool, _charge: None }
    }

    /// For a survey, in which the artifact only asks what a tensor is like, and for `None`.
    pub(crate) fn phantom(device_type: i32) -> Self {
        let owner = Owner::Phantom(device_type);
        Self { start: ptr::dangling_mut(), len: 0, owner, pool: None, _charge: None }
    }

    /// torch's code for it.
    pub(crate) fn device_type(&self) -> i32 {
        match self.owner {
            Owner::Phantom(device_type) => device_type,
            _ if self.pool.is_some() => DEVICE_CUDA,
            _ => DEVICE_CPU,
        }
    }

    pub(crate) fn pool(&self) -> Option<&Arc<Pool>> {
        self.pool.as_ref()
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.owner, Owner::Borrowed)
    }

    pub(crate) fn is_phantom(&self) -> bool {
        matches!(self.owner, Owner::Phantom(_))
    }

    /// Notes that work on other streams than the model's may use the bytes.
    pub(crate) fn lend(&self) {
        if let Owner::Pool(block) = &self.owner {
            block.lend();
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Owner::Heap(block, layout) = self.owner {
            // SAFETY: `allocate_on_host` got this block with this layout.
            unsafe { alloc::dealloc(block, layout) }
        }
    }
}
