//! The inputs and outputs of a run.

use std::fmt;

use aotload_abi::{Account, Number};

use crate::{DType, Device, Error};

/// An input or an output of a model.
///
/// The output of a model on a GPU lies there. Reading it copies only its own elements to the host,
/// so [`Tensor::select`] first what you need. A clone is another view of the same elements.
#[derive(Clone)]
pub struct Tensor(pub(crate) aotload_abi::Tensor);

impl Tensor {
    /// A tensor with a copy of `values`, which are in row-major order.
    ///
    /// ```
    /// let matrix = aotload::Tensor::from_slice(&[2, 3], &[1i64, 2, 3, 4, 5, 6])?;
    /// assert_eq!(matrix.select(1, 2)?.to_vec::<i64>()?, [3, 6]);
    /// # Ok::<(), aotload::Error>(())
    /// ```
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self, Error> {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.encode()).collect();
        Self::from_bytes(T::DTYPE, shape, &bytes)
    }

    /// A tensor of any type with a copy of `bytes`, which are little-endian and row-major.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, Error> {
        aotload_abi::Tensor::from_bytes(dtype, shape, bytes).map(Self).map_err(Error::of_tensor)
    }

    /// A tensor of zeros on the host. A large one takes its memory only as it is written.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, Error> {
        aotload_abi::Tensor::zeros(dtype, shape, Account::NONE).map(Self).map_err(Error::of_tensor)
    }

    /// For the command: each element is the next number, and for a complex type the next two.
    #[doc(hidden)]
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut next: impl FnMut() -> f64,
    ) -> Result<Self, Error> {
        let number = || {
            if dtype.is_complex() {
                Number::of_parts(next(), next())
            } else {
                Number::Float(next())
            }
        };
        Self::zeros(dtype, shape)?
            .0
            .filled(std::iter::repeat_with(number))
            .map(Self)
            .map_err(Error::of_tensor)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.0.sizes()
    }

    /// Where the elements lie.
    pub fn device(&self) -> Device {
        self.0.gpu_index().map_or(Device::Cpu, Device::Cuda)
    }

    /// Whether it stands for an output that is `None` in Python. It then has no elements.
    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// This tensor if it lies in host memory, and otherwise a copy there.
    pub fn to_host(&self) -> Result<Self, Error> {
        self.0.on_host(Account::NONE).map(Self).map_err(Error::of_tensor)
    }

    /// A view of `index` in `dimension`, without that dimension, like `torch.select`.
    pub fn select(&self, dimension: usize, index: usize) -> Result<Self, Error> {
        self.0.select(dimension, index).map(Self).map_err(Error::of_tensor)
    }

    /// The elements in row-major order. `T` must be the tensor's own type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, Error> {
        if self.dtype() != T::DTYPE {
            let problem = format!("the tensor holds {}, not {}", self.dtype(), T::DTYPE);
            return Err(Error::of_argument(problem));
        }
        Ok(T::decode(&self.to_bytes()?))
    }

    /// The elements of a `float32`, `bfloat16` or `float16` tensor, in row-major order.
    pub fn to_f32_vec(&self) -> Result<Vec<f32>, Error> {
        self.0.to_f32().map_err(Error::of_tensor)
    }

    /// For the engine: as [`Tensor::to_f32_vec`], in `pinned` if that is faster, or else in `plain`.
    #[doc(hidden)]
    pub fn read_f32<'a>(
        &self,
        pinned: &'a mut crate::HostBuffer,
        plain: &'a mut Vec<f32>,
    ) -> Result<&'a mut [f32], Error> {
        pinned.read(&self.0, plain).map_err(Error::of_tensor)
    }

    /// The bytes of the elements, little-endian and row-major.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        self.0.to_bytes().map_err(Error::of_tensor)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Tensor({}, {:?})", self.dtype(), self.shape())
    }
}

/// A Rust type that a tensor can hold. Other types go through [`Tensor::from_bytes`].
pub trait Element: sealed::Encoding {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Encoding: Copy {
        fn encode(self) -> impl IntoIterator<Item = u8>;
        fn decode(bytes: &[u8]) -> Vec<Self>;
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident = $encode:expr, $decode:expr;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Encoding for $type {
            fn encode(self) -> impl IntoIterator<Item = u8> {
                $encode(self)
            }

            fn decode(bytes: &[u8]) -> Vec<Self> {
                bytes.as_chunks().0.iter().copied().map($decode).collect()
            }
        }
    )*};
}

elements! {
    bool: Bool = |value| [u8::from(value)], |[byte]: [u8; 1]| byte != 0;
    u8: U8 = u8::to_le_bytes, u8::from_le_bytes;
    i8: I8 = i8::to_le_bytes, i8::from_le_bytes;
    i16: I16 = i16::to_le_bytes, i16::from_le_bytes;
    i32: I32 = i32::to_le_bytes, i32::from_le_bytes;
    i64: I64 = i64::to_le_bytes, i64::from_le_bytes;
    f32: F32 = f32::to_le_bytes, f32::from_le_bytes;
    f64: F64 = f64::to_le_bytes, f64::from_le_bytes;
}
