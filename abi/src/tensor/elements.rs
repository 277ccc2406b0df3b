//! Reads and writes a tensor's elements one at a time, for operators that take any type.

use std::cell::Cell;
use std::{array, slice};

use super::Tensor;
use crate::{DType, Error};

/// The value of an element of any real type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Whole(i64),
    Real(f64),
}

impl Number {
    pub fn real(self) -> f64 {
        match self {
            Self::Whole(value) => value as f64,
            Self::Real(value) => value,
        }
    }

    pub fn whole(self) -> i64 {
        match self {
            Self::Whole(value) => value,
            Self::Real(value) => value as i64,
        }
    }

    /// Applies `whole` if both are, and otherwise `real`.
    pub fn combine(
        self,
        other: Self,
        whole: fn(i64, i64) -> i64,
        real: fn(f64, f64) -> f64,
    ) -> Self {
        match (self, other) {
            (Self::Whole(own), Self::Whole(other)) => Self::Whole(whole(own, other)),
            _ => Self::Real(real(self.real(), other.real())),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, i64::wrapping_add, |own, other| own + other)
    }

    pub fn times(self, other: Self) -> Self {
        self.combine(other, i64::wrapping_mul, |own, other| own * other)
    }

    /// Orders numbers of one kind as torch sorts them: NaN last, and the two zeros equal.
    pub fn rank(self) -> u64 {
        const SIGN: u64 = 1 << 63;
        match self {
            Self::Whole(value) => value.cast_unsigned() ^ SIGN,
            Self::Real(value) if value.is_nan() => u64::MAX,
            Self::Real(value) if value < 0.0 => !value.to_bits(),
            Self::Real(value) => value.to_bits() | SIGN,
        }
    }
}

/// The elements of a tensor on the host, by their offset from its first.
#[derive(Clone, Copy)]
pub(crate) struct Elements<'a> {
    /// Cells, since an operator's output may be one of its inputs.
    bytes: &'a [Cell<u8>],
    dtype: DType,
}

impl Tensor {
    /// Only for the thread that runs the model, or for a tensor that is new. No slice from
    /// [`Tensor::bytes`] may be alive while they are written.
    pub(crate) fn elements(&self) -> Result<Elements<'_>, Error> {
        use DType::{Complex64, Complex128, F8E4M3, F8E5M2, U64};
        if let dtype @ (Complex64 | Complex128 | F8E4M3 | F8E5M2 | U64) = self.dtype {
            return Err(Error::Unsupported(format!("this operator on {dtype}")));
        }
        let span = self.host_span()?;
        let len = span.end.addr() - span.start.addr();
        // SAFETY: the span lies in our storage, and cells allow other cells of the same bytes.
        let bytes = unsafe { slice::from_raw_parts(span.start.cast(), len) };
        Ok(Elements { bytes, dtype: self.dtype })
    }

    /// The values in row-major order.
    pub(crate) fn numbers(&self) -> Result<impl Iterator<Item = Number>, Error> {
        let elements = self.elements()?;
        Ok(self.offsets().map(move |at| elements.get(at)))
    }

    /// Sets the values in row-major order, converting them as torch does.
    pub(crate) fn fill(&self, numbers: impl IntoIterator<Item = Number>) -> Result<(), Error> {
        let elements = self.elements()?;
        self.offsets().zip(numbers).for_each(|(at, number)| elements.set(at, number));
        Ok(())
    }
}

impl Elements<'_> {
    fn read<const N: usize>(self, at: usize) -> [u8; N] {
        let cells = &self.bytes[at * N..][..N];
        array::from_fn(|byte| cells[byte].get())
    }

    fn write<const N: usize>(self, at: usize, bytes: [u8; N]) {
        self.bytes[at * N..][..N].iter().zip(bytes).for_each(|(cell, byte)| cell.set(byte));
    }

    pub fn get(self, at: usize) -> Number {
        use Number::{Real, Whole};
        match self.dtype {
            DType::F32 => Real(f32::from_le_bytes(self.read(at)).into()),
            DType::F64 => Real(f64::from_le_bytes(self.read(at))),
            DType::Bf16 => Real(half::bf16::from_le_bytes(self.read(at)).into()),
            DType::F16 => Real(half::f16::from_le_bytes(self.read(at)).into()),
            DType::I64 => Whole(i64::from_le_bytes(self.read(at))),
            DType::I32 => Whole(i32::from_le_bytes(self.read(at)).into()),
            DType::U32 => Whole(u32::from_le_bytes(self.read(at)).into()),
            DType::I16 => Whole(i16::from_le_bytes(self.read(at)).into()),
            DType::U16 => Whole(u16::from_le_bytes(self.read(at)).into()),
            DType::I8 => Whole(i8::from_le_bytes(self.read(at)).into()),
            _ => Whole(u8::from_le_bytes(self.read(at)).into()),
        }
    }

    pub fn set(self, at: usize, number: Number) {
        let single = || number.real() as f32;
        match self.dtype {
            DType::F32 => self.write(at, single().to_le_bytes()),
            DType::F64 => self.write(at, number.real().to_le_bytes()),
            DType::Bf16 => self.write(at, half::bf16::from_f32(single()).to_le_bytes()),
            DType::F16 => self.write(at, half::f16::from_f32(single()).to_le_bytes()),
            DType::I64 => self.write(at, number.whole().to_le_bytes()),
            DType::I32 | DType::U32 => self.write(at, (number.whole() as u32).to_le_bytes()),
            DType::I16 | DType::U16 => self.write(at, (number.whole() as u16).to_le_bytes()),
            DType::Bool => self.write(at, [u8::from(number.real() != 0.0)]),
            _ => self.write(at, [number.whole() as u8]),
        }
    }
}
