//! Element types, with the codes and names that PyTorch and safetensors give them.

use std::fmt;

use crate::Error;

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $stored:literal, $size:literal;)*) => {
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

            #[doc(hidden)]
            pub fn safetensors_name(self) -> &'static str {
                match self {
                    $(Self::$variant => $stored,)*
                }
            }

            #[doc(hidden)]
            pub fn from_safetensors(name: &str) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|it| it.safetensors_name() == name)
            }

            #[doc(hidden)]
            pub const fn code(self) -> i32 {
                match self {
                    $(Self::$variant => $code,)*
                }
            }

            #[doc(hidden)]
            pub fn from_code(code: i32) -> Result<Self, Error> {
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
    U8 = 0, "uint8", "U8", 1;
    I8 = 1, "int8", "I8", 1;
    I16 = 2, "int16", "I16", 2;
    I32 = 3, "int32", "I32", 4;
    I64 = 4, "int64", "I64", 8;
    F16 = 5, "float16", "F16", 2;
    F32 = 6, "float32", "F32", 4;
    F64 = 7, "float64", "F64", 8;
    Complex64 = 9, "complex64", "C64", 8;
    Complex128 = 10, "complex128", "C128", 16;
    Bool = 11, "bool", "BOOL", 1;
    Bf16 = 15, "bfloat16", "BF16", 2;
    F8E5M2 = 23, "float8_e5m2", "F8_E5M2", 1;
    F8E4M3 = 24, "float8_e4m3fn", "F8_E4M3", 1;
    U16 = 27, "uint16", "U16", 2;
    U32 = 28, "uint32", "U32", 4;
    U64 = 29, "uint64", "U64", 8;
}

impl DType {
    /// Whether it is one of the types whose elements we only copy, and never convert.
    pub(crate) fn is_float8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    #[doc(hidden)]
    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    /// Whether it is a float of 16 bits or more, or complex.
    #[doc(hidden)]
    pub fn is_inexact(self) -> bool {
        self.is_complex() || matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The type of each half of a complex number, or else this one.
    #[doc(hidden)]
    pub fn real(self) -> Self {
        match self {
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            real => real,
        }
    }

    /// The narrowest complex type that holds it.
    #[doc(hidden)]
    pub fn complex(self) -> Self {
        if self.real() == Self::F64 { Self::Complex128 } else { Self::Complex64 }
    }
}
