//! Reads and writes a tensor's elements one at a time, for operators that take any type.

use std::array;
use std::cell::Cell;
use std::ops::Deref;

use num_complex::Complex64;

use crate::{Account, DType, Error, Number, Tensor, offsets};

/// The elements of a tensor on the host, by their offset from its first.
#[derive(Clone, Copy)]
pub struct Elements<'a> {
    /// Cells, since an operator's output may be one of its inputs.
    bytes: &'a [Cell<u8>],
    dtype: DType,
}

/// [`Elements`] that can be written.
#[derive(Clone, Copy)]
pub struct ElementsMut<'a>(Elements<'a>);

impl<'a> Deref for ElementsMut<'a> {
    type Target = Elements<'a>;

    fn deref(&self) -> &Elements<'a> {
        &self.0
    }
}

impl Tensor {
    /// For reading.
    pub fn elements(&self) -> Result<Elements<'_>, Error> {
        // SAFETY: the span lies in our storage, and only an `ElementsMut` writes to the cells.
        let bytes = unsafe { &*(self.host_span()? as *const [Cell<u8>]) };
        Ok(Elements { bytes, dtype: self.dtype })
    }

    /// For writing a tensor that we allocated and that has no other view.
    pub fn elements_mut(&mut self) -> Result<ElementsMut<'_>, Error> {
        self.bytes_mut()?;
        self.elements().map(ElementsMut)
    }

    /// For writing any tensor on the host.
    ///
    /// # Safety
    /// While the result is held, no other thread may use the elements, and no slice of them may be alive.
    pub unsafe fn elements_in_place(&self) -> Result<ElementsMut<'_>, Error> {
        self.elements().map(ElementsMut)
    }

    /// The values in row-major order.
    pub fn numbers(&self) -> Result<impl Iterator<Item = Number>, Error> {
        let elements = self.elements()?;
        Ok(self.offsets().map(move |at| elements.get(at)))
    }

    /// This new tensor with these values in row-major order, converted as torch does.
    pub fn filled(mut self, numbers: impl IntoIterator<Item = Number>) -> Result<Self, Error> {
        let (sizes, strides) = (self.sizes.clone(), self.strides.clone());
        let elements = self.elements_mut()?;
        offsets(&sizes, &strides).zip(numbers).for_each(|(at, number)| elements.set(at, number));
        Ok(self)
    }

    /// This tensor, or a copy on the host in another type.
    pub fn to_dtype(&self, dtype: DType, account: &Account) -> Result<Self, Error> {
        if self.dtype == dtype {
            return Ok(self.clone());
        }
        if self.dtype.is_float8() || dtype.is_float8() {
            return Err(Error::Unsupported(format!("converting {} to {dtype}", self.dtype)));
        }
        let is_unsigned = self.dtype == DType::U64 && dtype.is_inexact();
        let value = |it: Number| {
            if is_unsigned { Number::Float(it.int().cast_unsigned() as f64) } else { it }
        };
        Self::zeros(dtype, &self.sizes, account)?
            .filled(self.on_host(account)?.numbers()?.map(value))
    }

    /// The value of its only element.
    pub fn item(&self) -> Result<Number, Error> {
        let (on_host, count) = (self.on_host(Account::NONE)?, self.numel());
        let only = on_host.numbers()?.next().filter(|_| count == 1);
        only.ok_or_else(|| Error::Invalid(format!("{count} elements are not one number")))
    }
}

impl Elements<'_> {
    fn read<const N: usize>(self, at: usize) -> [u8; N] {
        let cells = &self.bytes[at * N..][..N];
        array::from_fn(|byte| cells[byte].get())
    }

    /// The element at an offset.
    #[inline]
    pub fn get(self, at: usize) -> Number {
        use Number::{Complex, Float, Int};
        let single = |at| f32::from_le_bytes(self.read(at)).into();
        let double = |at| f64::from_le_bytes(self.read(at));
        match self.dtype {
            DType::F32 => Float(single(at)),
            DType::F64 => Float(double(at)),
            DType::Complex64 => Complex(Complex64::new(single(2 * at), single(2 * at + 1))),
            DType::Complex128 => Complex(Complex64::new(double(2 * at), double(2 * at + 1))),
            DType::Bf16 => Float(half::bf16::from_le_bytes(self.read(at)).into()),
            DType::F16 => Float(half::f16::from_le_bytes(self.read(at)).into()),
            DType::I64 | DType::U64 => Int(i64::from_le_bytes(self.read(at))),
            DType::I32 => Int(i32::from_le_bytes(self.read(at)).into()),
            DType::U32 => Int(u32::from_le_bytes(self.read(at)).into()),
            DType::I16 => Int(i16::from_le_bytes(self.read(at)).into()),
            DType::U16 => Int(u16::from_le_bytes(self.read(at)).into()),
            DType::I8 => Int(i8::from_le_bytes(self.read(at)).into()),
            _ => Int(u8::from_le_bytes(self.read(at)).into()),
        }
    }
}

impl ElementsMut<'_> {
    fn write<const N: usize>(self, at: usize, bytes: [u8; N]) {
        self.bytes[at * N..][..N].iter().zip(bytes).for_each(|(cell, byte)| cell.set(byte));
    }

    /// Converts the number as torch does.
    #[inline]
    pub fn set(self, at: usize, number: Number) {
        let single = || number.float() as f32;
        match self.dtype {
            DType::F32 => self.write(at, single().to_le_bytes()),
            DType::F64 => self.write(at, number.float().to_le_bytes()),
            DType::Bf16 => self.write(at, half::bf16::from_f32(single()).to_le_bytes()),
            DType::F16 => self.write(at, half::f16::from_f32(single()).to_le_bytes()),
            DType::I64 | DType::U64 => self.write(at, number.int().to_le_bytes()),
            DType::I32 | DType::U32 => self.write(at, (number.int() as u32).to_le_bytes()),
            DType::I16 | DType::U16 => self.write(at, (number.int() as u16).to_le_bytes()),
            DType::Bool => self.write(at, [u8::from(number.is_true())]),
            DType::Complex64 => {
                self.write(2 * at, single().to_le_bytes());
                self.write(2 * at + 1, (number.complex().im as f32).to_le_bytes());
            }
            DType::Complex128 => {
                self.write(2 * at, number.float().to_le_bytes());
                self.write(2 * at + 1, number.complex().im.to_le_bytes());
            }
            _ => self.write(at, [number.int() as u8]),
        }
    }
}
