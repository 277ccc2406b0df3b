//! Copies of tensors, between any strides.

use std::ptr;

use half::{bf16, f16};

use crate::{Account, DType, Dims, Error, Tensor, offsets, row_major};

impl Tensor {
    /// A copy of the elements in row-major order.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let packed =
            self.on_host(Account::NONE)?.with_strides(&row_major(&self.sizes)?, Account::NONE)?;
        let (source, mut bytes) = (packed.bytes()?, Vec::new());
        bytes.try_reserve_exact(source.len()).map_err(|_| Error::out_of_memory(source.len()))?;
        bytes.extend_from_slice(source);
        Ok(bytes)
    }

    /// The elements in row-major order, if they are `float32`, `bfloat16` or `float16`.
    pub fn to_f32(&self) -> Result<Vec<f32>, Error> {
        fn widen<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(read).collect()
        }
        Ok(match self.dtype {
            DType::F32 => widen(&self.to_bytes()?, f32::from_le_bytes),
            DType::Bf16 => widen(&self.to_bytes()?, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            DType::F16 => widen(&self.to_bytes()?, |bytes| f16::from_le_bytes(bytes).to_f32()),
            other => return Err(Error::Invalid(format!("{other} does not widen to float32"))),
        })
    }

    /// This tensor if it is on the host, and otherwise a row-major copy there.
    pub fn on_host(&self, account: &Account) -> Result<Self, Error> {
        if self.is_on_gpu() { self.download(account) } else { Ok(self.clone()) }
    }

    /// The same values with these strides: a view if they lie so already, and otherwise a copy.
    pub fn with_strides(&self, strides: &[usize], account: &Account) -> Result<Self, Error> {
        match self.has_strides(strides) {
            true => self.reinterpret(self.sizes.clone(), strides.into(), 0),
            false => self.copy_as(strides.into(), account),
        }
    }

    /// A copy in storage of its own, with the same strides.
    pub fn copy_with_strides(&self, account: &Account) -> Result<Self, Error> {
        self.copy_as(self.strides.clone(), account)
    }

    /// A copy with no gaps and the same order of dimensions in memory, like `torch.clone`.
    pub fn copy_dense(&self, account: &Account) -> Result<Self, Error> {
        self.copy_as(self.dense_strides()?, account)
    }

    /// A copy on the same device.
    pub fn copy_as(&self, strides: Dims, account: &Account) -> Result<Self, Error> {
        let copy = Self::allocate_in(
            self.storage.pool(),
            self.dtype,
            self.sizes.clone(),
            strides,
            account,
        )?;
        // SAFETY: the copy is new.
        unsafe { copy.copy_from(self, account) }.map(|()| copy)
    }

    /// Takes the values of `source`, which is of the same shape and type, on any device.
    ///
    /// # Safety
    /// Nothing else may be using this tensor's elements, and no slice of them may be alive.
    pub unsafe fn copy_from(&self, source: &Self, account: &Account) -> Result<(), Error> {
        if (self.dtype, &self.sizes) != (source.dtype, &source.sizes) {
            let [own, other] = [self, source].map(|it| format!("{} {:?}", it.dtype, it.sizes()));
            return Err(Error::Invalid(format!("{own} cannot take the values of {other}")));
        }
        if let Some(view) = self.absent_view() {
            // SAFETY: the caller's promise.
            return unsafe { view.copy_from(source, account) };
        } else if self.is_on_gpu() {
            // SAFETY: the caller's promise.
            return unsafe { self.copy_on_device(source, account) };
        }
        let source = source.on_host(account)?;
        if self.data() == source.data() && self.has_strides(&source.strides) {
            return Ok(());
        }
        let source = self.apart_from(source, account)?;
        let (to, from) = (self.host_span()?.cast::<u8>(), source.host_span()?.cast::<u8>());
        let order = self.memory_order();
        let (target, source) = (self.permute(order.clone()), source.permute(order));
        // The innermost dimensions that are dense in both are one run of bytes.
        let (mut rank, mut run) = (target.sizes.len(), 1);
        while let Some(inner) = rank.checked_sub(1)
            && (target.sizes[inner] == 1
                || [&target, &source].iter().all(|it| it.strides[inner] == run))
        {
            (rank, run) = (inner, run * target.sizes[inner]);
        }
        if run == 0 {
            return Ok(());
        }
        let (size, outer) = (self.dtype.size(), rank.saturating_sub(1));
        let count = target.sizes[outer..rank].iter().product();
        let steps =
            [&target, &source].map(|it| it.strides[outer..rank].iter().sum::<usize>() * size);
        let [targets, sources] =
            [&target, &source].map(|it| offsets(&it.sizes[..outer], &it.strides[..outer]));
        for (target, source) in targets.zip(sources) {
            let (to, from) = (to.wrapping_add(target * size), from.wrapping_add(source * size));
            // SAFETY: both spans lie in their storage and apart, and the caller vouches for the
            // rest. A length that is a constant makes each copy one instruction.
            unsafe {
                match run * size {
                    1 => copy_runs(to, from, 1, count, steps),
                    2 => copy_runs(to, from, 2, count, steps),
                    4 => copy_runs(to, from, 4, count, steps),
                    len => copy_runs(to, from, len, count, steps),
                }
            }
        }
        Ok(())
    }

    /// `source`, or a copy if writing this tensor could change it.
    pub(super) fn apart_from(&self, source: Self, account: &Account) -> Result<Self, Error> {
        if self.overlaps(&source)? { source.copy_dense(account) } else { Ok(source) }
    }
}

/// # Safety
/// Each of the `count` runs must be valid for a copy that does not overlap.
#[inline(always)]
unsafe fn copy_runs(to: *mut u8, from: *const u8, len: usize, count: usize, steps: [usize; 2]) {
    for at in 0..count {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from.add(at * steps[1]), to.add(at * steps[0]), len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(sizes: &[usize], strides: &[usize], skip: isize) -> Tensor {
        let counting = Tensor::from_bytes(DType::U8, &[24], &Vec::from_iter(0..24)).unwrap();
        counting.reinterpret(sizes.into(), strides.into(), skip).unwrap()
    }

    #[test]
    fn a_dense_copy_has_the_strides_that_torch_clone_gives() {
        for (sizes, strides, cloned) in [
            (&[2, 3][..], &[1, 8][..], &[1, 2][..]),
            (&[2, 2, 3], &[3, 12, 1], &[3, 6, 1]),
            (&[2, 3], &[0, 2], &[3, 1]),
            (&[2, 3, 2], &[1, 0, 4], &[1, 2, 6]),
        ] {
            let original = view(sizes, strides, 1);
            let copy = original.copy_dense(Account::NONE).unwrap();
            assert_eq!(copy.strides(), cloned);
            assert_eq!(copy.to_bytes().unwrap(), original.to_bytes().unwrap());
        }
    }

    #[test]
    fn a_strided_copy_keeps_its_gaps() {
        let copy = view(&[2, 2], &[1, 8], 3).copy_with_strides(Account::NONE).unwrap();
        assert_eq!((copy.strides(), copy.offset()), (&[1, 8][..], 0));
        assert_eq!(copy.to_bytes().unwrap(), [3, 11, 4, 12]);
    }

    #[test]
    fn a_view_past_its_storage_cannot_be_read() {
        assert!(view(&[4], &[8], 0).to_bytes().is_err());
        assert!(view(&[3], &[usize::MAX / 2 + 1], 0).to_bytes().is_err());
        assert_eq!(view(&[0, 4], &[9, 9], 30).to_bytes().unwrap(), b"");
    }
}
