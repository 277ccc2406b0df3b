//! The value of one element, in any type.

use num_complex::Complex64;

/// A `uint64` or a float8 is an `Int` with the same bits.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs)]
pub enum Number {
    Int(i64),
    Float(f64),
    Complex(Complex64),
}

impl Number {
    /// A complex one.
    pub fn of_parts(real: f64, imaginary: f64) -> Self {
        Self::Complex(Complex64::new(real, imaginary))
    }

    /// Rounded if need be, and without an imaginary part.
    pub fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
            Self::Complex(value) => value.re,
        }
    }

    /// Cut toward zero.
    pub fn int(self) -> i64 {
        if let Self::Int(value) = self { value } else { self.float() as i64 }
    }

    /// With an imaginary part of 0, if it has none.
    pub fn complex(self) -> Complex64 {
        if let Self::Complex(value) = self { value } else { self.float().into() }
    }

    /// Whether it is not zero.
    pub fn is_true(self) -> bool {
        self.complex() != Complex64::ZERO
    }

    /// Applies `int` if both are integers, and otherwise `float`.
    pub fn combine(
        self,
        other: Self,
        int: fn(i64, i64) -> i64,
        float: fn(f64, f64) -> f64,
    ) -> Self {
        match (self, other) {
            (Self::Int(own), Self::Int(other)) => Self::Int(int(own, other)),
            _ => Self::Float(float(self.float(), other.float())),
        }
    }

    /// Integers wrap, as in torch.
    #[inline]
    pub fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Complex(_), _) | (_, Self::Complex(_)) => {
                Self::Complex(self.complex() + other.complex())
            }
            _ => self.combine(other, i64::wrapping_add, |own, other| own + other),
        }
    }

    /// Integers wrap, as in torch.
    #[inline]
    pub fn times(self, other: Self) -> Self {
        match (self, other) {
            (Self::Complex(own), Self::Complex(other)) => Self::Complex(own * other),
            (Self::Complex(own), real) | (real, Self::Complex(own)) => {
                Self::Complex(own * real.float())
            }
            _ => self.combine(other, i64::wrapping_mul, |own, other| own * other),
        }
    }

    /// A `Scalar` of torch's, which the C interface always passes as a double.
    pub fn of_scalar(value: f64) -> Self {
        if value == value as i64 as f64 { Self::Int(value as i64) } else { Self::Float(value) }
    }

    /// Orders real numbers of one kind as torch sorts them: NaN last, and the two zeros equal.
    pub fn rank(self) -> u64 {
        const SIGN: u64 = 1 << 63;
        match (self, self.float()) {
            (Self::Int(value), _) => value.cast_unsigned() ^ SIGN,
            (_, value) if value.is_nan() => u64::MAX,
            (_, value) if value < 0.0 => !value.to_bits(),
            (_, value) => value.to_bits() | SIGN,
        }
    }
}
