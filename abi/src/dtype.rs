//! Element types, with the codes that PyTorch gives them.

use std::fmt;

use aotload_kernels::Float;

use crate::Error;

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $size:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`torch.", $name, "`")] $variant,)*
        }

        impl DType {
            /// Bytes per element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }

            pub(crate) const fn code(self) -> i32 {
                match self {
                    $(Self::$variant => $code,)*
                }
            }

            pub(crate) fn from_code(code: i32) -> Result<Self, Error> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    _ => Err(Error::Unsupported(format!("the element type with code {code}"))),
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

dtypes! {
    U8 = 0, "uint8", 1;
    I8 = 1, "int8", 1;
    I16 = 2, "int16", 2;
    I32 = 3, "int32", 4;
    I64 = 4, "int64", 8;
    F16 = 5, "float16", 2;
    F32 = 6, "float32", 4;
    F64 = 7, "float64", 8;
    Bool = 11, "bool", 1;
    Bf16 = 15, "bfloat16", 2;
}

impl DType {
    /// The kernels' name for the type, if they compute in it.
    pub(crate) fn float(self) -> Option<Float> {
        match self {
            Self::F32 => Some(Float::F32),
            Self::Bf16 => Some(Float::Bf16),
            Self::F16 => Some(Float::F16),
            _ => None,
        }
    }
}
