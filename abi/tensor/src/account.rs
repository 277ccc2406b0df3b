//! One model's working memory: the count of the tensors that its calls allocate, and their pool.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::heap::{HeapBlock, HeapPool};
use crate::{Error, Fence};

const NO_LIMIT: usize = usize::MAX;

/// Counts the bytes of live tensors.
pub struct Account(Option<Arc<Counts>>);

struct Counts {
    held: AtomicUsize,
    peak: AtomicUsize,
    /// For host memory, with what the pool keeps.
    limit: AtomicUsize,
    /// `None` once the account is dropped, which results may outlive.
    pool: Mutex<Option<HeapPool>>,
    /// Saves other calls than trials from taking the lock.
    is_fenced: AtomicBool,
    fence: Mutex<Option<Fence>>,
}

impl Counts {
    /// It never waits, since in a forked child the holder may not exist.
    fn pool(&self) -> Option<MutexGuard<'_, Option<HeapPool>>> {
        self.pool.try_lock().ok()
    }
}

/// Bytes that count against an account until this is dropped.
pub(crate) struct Charge(Arc<Counts>, usize);

impl Account {
    /// For tensors that are the caller's, and no model's.
    pub const NONE: &Self = &Self(None);

    /// One that holds nothing yet.
    pub fn open() -> Self {
        let pool = Mutex::new(Some(HeapPool::default()));
        Self(Some(Arc::new(Counts {
            held: 0.into(),
            peak: 0.into(),
            limit: NO_LIMIT.into(),
            pool,
            is_fenced: false.into(),
            fence: None.into(),
        })))
    }

    /// How its new tensors are fenced from now on, if at all.
    pub fn set_fence(&self, fence: Option<Fence>) {
        if let Some(counts) = &self.0 {
            counts.is_fenced.store(fence.is_some(), Relaxed);
            *counts.fence.lock().unwrap_or_else(PoisonError::into_inner) = fence;
        }
    }

    pub(crate) fn fence(&self) -> Option<Fence> {
        let counts = self.0.as_ref().filter(|it| it.is_fenced.load(Relaxed))?;
        counts.fence.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// From now on, a tensor on the host that would take it past `bytes` is out of memory.
    pub fn limit(&self, bytes: usize) {
        self.0.as_ref().inspect(|counts| counts.limit.store(bytes, Relaxed));
    }

    pub(crate) fn charge(&self, bytes: usize) -> Option<Charge> {
        let counts = self.0.as_ref()?;
        counts.peak.fetch_max(counts.held.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Some(Charge(Arc::clone(counts), bytes))
    }

    /// At least `len` bytes of host memory. Unless `is_zeroed`, they may hold an earlier tensor.
    pub(crate) fn heap_block(&self, len: usize, is_zeroed: bool) -> Result<HeapBlock, Error> {
        let limit = self.0.as_ref().map_or(NO_LIMIT, |counts| counts.limit.load(Relaxed));
        let left = limit.checked_sub(self.held().saturating_add(len));
        let left = left.ok_or(Error::out_of_memory(len))?;
        if let Some(fence) = self.fence() {
            return fence.on_host(len).map(HeapBlock::Fenced);
        }
        // What a longer block has to spare would not be counted.
        let longest = if limit == NO_LIMIT { len.saturating_mul(2) } else { len };
        let pooled = || {
            let mut guard = self.0.as_ref()?.pool()?;
            let pool = guard.as_mut()?;
            let block = pool.take(len..=longest);
            pool.shrink_to(left);
            block
        };
        let Some(block) = pooled() else {
            return HeapBlock::zeroed(len).or_else(|_| {
                self.0.as_ref().and_then(|it| it.pool()?.as_mut().map(std::mem::take));
                HeapBlock::zeroed(len)
            });
        };
        if is_zeroed {
            // SAFETY: the block is ours alone, and at least this long.
            unsafe { block.start().write_bytes(0, len) };
        }
        Ok(block)
    }

    /// The bytes that count against it now.
    pub fn held(&self) -> usize {
        self.0.as_ref().map_or(0, |counts| counts.held.load(Relaxed))
    }

    /// The most that it has held.
    pub fn peak(&self) -> usize {
        self.0.as_ref().map_or(0, |counts| counts.peak.load(Relaxed))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.0.as_ref().and_then(|counts| counts.pool()?.take());
    }
}

impl Charge {
    /// Gives the tensor's block to the account's pool, which holds at most twice the peak.
    pub(crate) fn recycle(&self, block: HeapBlock) {
        if block.is_worth_pooling()
            && let Some(mut guard) = self.0.pool()
            && let Some(pool) = guard.as_mut()
        {
            pool.put(block, self.0.peak.load(Relaxed).saturating_mul(2));
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.held.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Tensor};

    const MIB: usize = 1 << 20;

    fn pooled_bytes(counts: &Counts) -> usize {
        counts.pool().unwrap().as_ref().map_or(0, HeapPool::bytes)
    }

    #[test]
    fn a_block_is_used_again_and_zeros_are_still_zeros() {
        let account = &Account::open();
        let mut first = Tensor::zeros(DType::U8, &[MIB], account).unwrap();
        first.bytes_mut().unwrap().fill(7);
        drop(first);
        assert_eq!(pooled_bytes(account.0.as_ref().unwrap()), MIB);
        let second = Tensor::zeros(DType::U8, &[MIB - 5], account).unwrap();
        assert_eq!(pooled_bytes(account.0.as_ref().unwrap()), 0);
        assert!(second.bytes().unwrap().iter().all(|&byte| byte == 0));
    }

    #[test]
    fn a_limit_covers_the_tensors_and_the_pool() {
        let account = &Account::open();
        account.limit(5 * MIB);
        let zeros = |len| Tensor::zeros(DType::U8, &[len * MIB], account);
        drop(zeros(3).unwrap());
        let _held = zeros(4).unwrap();
        assert_eq!(pooled_bytes(account.0.as_ref().unwrap()), 0);
        assert!(matches!(zeros(2), Err(Error::OutOfMemory(_))) && zeros(1).is_ok());
    }

    #[test]
    fn the_pool_is_bounded_and_goes_with_the_account() {
        let account = Account::open();
        let counts = Arc::clone(account.0.as_ref().unwrap());
        for len in (1..40).map(|it| it * MIB / 8) {
            drop(Tensor::zeros(DType::U8, &[len], &account));
            assert!((len..=2 * len).contains(&pooled_bytes(&counts)));
        }
        let result = Tensor::zeros(DType::U8, &[MIB], &account);
        drop(account);
        assert_eq!(pooled_bytes(&counts), 0);
        drop(result);
        assert_eq!(pooled_bytes(&counts), 0);
    }
}
