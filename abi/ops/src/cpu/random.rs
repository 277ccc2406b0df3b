//! Random operators. Most models only draw seeds here, from which their kernels draw the rest.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};
use std::iter;

use aotload_tensor::{DType, Error, Number, Tensor};
use rand_mt::Mt;

use super::Context;

/// torch's algorithm, so that a seed gives the kernels the seeds that `torch.manual_seed` does.
#[derive(Clone)]
pub struct Generator(Box<Mt>);

#[derive(Clone, Copy)]
pub enum Distribution {
    /// From the first to below the second.
    Integers(i64, i64),
    Uniform(f64, f64),
    /// The mean and the standard deviation.
    Normal(f64, f64),
    /// The rate.
    Exponential(f64),
    /// The probability of a 1.
    Bernoulli(f64),
}

impl Generator {
    pub fn new(seed: Option<u64>) -> Self {
        Self(Mt::new(seed.unwrap_or_else(|| RandomState::new().hash_one(())) as u32).into())
    }

    /// Unlike a seed of torch's, all 64 bits count.
    pub fn of_key(key: u64) -> Self {
        Self(Mt::new_with_key([key as u32, (key >> 32) as u32]).into())
    }

    fn bits(&mut self) -> u64 {
        u64::from(self.0.next_u32()) << 32 | u64::from(self.0.next_u32())
    }

    /// Below 1 also once it has been rounded to `dtype`.
    fn unit(&mut self, dtype: DType) -> f64 {
        let (bits, digits) = match dtype.real() {
            DType::F64 => (self.bits(), 53),
            DType::F16 => (self.0.next_u32().into(), 11),
            DType::Bf16 => (self.0.next_u32().into(), 8),
            _ => (self.0.next_u32().into(), 24),
        };
        (bits % (1 << digits)) as f64 / (1u64 << digits) as f64
    }

    fn draw(&mut self, distribution: Distribution, dtype: DType) -> Number {
        let mut real = |spread: f64| match distribution {
            Distribution::Uniform(low, high) => low + (high - low) * self.unit(dtype),
            Distribution::Normal(_, deviation) => {
                let (angle, radius) = (self.unit(DType::F64), self.unit(DType::F64));
                spread * deviation * (-2.0 * (-radius).ln_1p()).sqrt() * (TAU * angle).cos()
            }
            Distribution::Exponential(rate) => -(-self.unit(DType::F64)).ln_1p() / rate,
            Distribution::Bernoulli(probability) => f64::from(self.unit(DType::F64) < probability),
            Distribution::Integers(..) => 0.0,
        };
        let mean = if let Distribution::Normal(mean, _) = distribution { mean } else { 0.0 };
        match distribution {
            Distribution::Integers(low, high) => {
                let count = low.abs_diff(high);
                let bits = if count >= 1 << 28 { self.bits() } else { self.0.next_u32().into() };
                Number::Int(low.wrapping_add_unsigned(bits % count))
            }
            // The two halves share the variance.
            _ if dtype.is_complex() => Number::Complex(num_complex::c64(
                mean + real(0.5f64.sqrt()),
                mean + real(0.5f64.sqrt()),
            )),
            _ => Number::Float(mean + real(1.0)),
        }
    }

    /// This new tensor, filled.
    pub fn fill(&mut self, tensor: Tensor, distribution: Distribution) -> Result<Tensor, Error> {
        if let Distribution::Integers(low, high) = distribution
            && low >= high
        {
            return Err(Error::Invalid(format!("there is no number in {low}..{high}")));
        }
        let (dtype, count) = (tensor.dtype(), tensor.numel());
        tensor.filled(iter::repeat_with(|| self.draw(distribution, dtype)).take(count))
    }

    /// Ones with these probabilities, and otherwise zeros.
    pub fn bernoulli(
        &mut self,
        cx: Context,
        dtype: DType,
        probabilities: &Tensor,
    ) -> Result<Tensor, Error> {
        let draw = |probability: Number| {
            self.draw(Distribution::Bernoulli(probability.float()), DType::F64)
        };
        Tensor::zeros(dtype, probabilities.sizes(), cx.account)?
            .filled(probabilities.numbers()?.map(draw))
    }

    pub fn permutation(&mut self, cx: Context, dtype: DType, len: usize) -> Result<Tensor, Error> {
        let mut output =
            Tensor::zeros(dtype, &[len], cx.account)?.filled((0..).map(Number::Int))?;
        let cells = output.elements_mut()?;
        for at in 0..len.saturating_sub(1) {
            let other =
                at + self.draw(Distribution::Integers(0, (len - at) as i64), dtype).int() as usize;
            let displaced = cells.get(at);
            cells.set(at, cells.get(other));
            cells.set(other, displaced);
        }
        Ok(output)
    }
}
