//! Random operators. Most models only draw seeds here, from which their kernels draw the rest.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};
use std::iter;

use aotload_tensor::{DType, Error, Number, Tensor};
use rand_mt::Mt;

use super::{Context, mismatch};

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

    /// `count` indices for each row of weights.
    pub fn multinomial(
        &mut self,
        cx: Context,
        weights: &Tensor,
        count: usize,
        replaces: bool,
    ) -> Result<Tensor, Error> {
        let &[ref rows @ .., len @ (1..)] = weights.sizes() else {
            return Err(mismatch(&[weights]));
        };
        let mut output = Tensor::zeros(DType::I64, &[rows, &[count]].concat(), cx.account)?;
        let (cells, mut values) = (output.elements_mut()?, weights.numbers()?.map(Number::float));
        for row in 0..weights.numel() / len {
            let mut line = Vec::from_iter(values.by_ref().take(len));
            let total: f64 = line.iter().sum();
            if !total.is_finite()
                || total <= 0.0
                || line.iter().any(|&it| it < 0.0)
                || (count > len && !replaces)
            {
                return Err(Error::Invalid(format!(
                    "row {row} is no distribution to draw {count} samples from"
                )));
            }
            let drawn = if replaces && count > 1 {
                (1..len).for_each(|at| line[at] += line[at - 1]);
                let mut draw = || self.unit(DType::F64) * line[len - 1];
                Vec::from_iter(
                    iter::repeat_with(&mut draw)
                        .take(count)
                        .map(|it| line.partition_point(|&sum| sum <= it).min(len - 1)),
                )
            } else {
                // Each waits for a time that falls with its weight, and the first to come are drawn.
                line.iter_mut().for_each(|it| {
                    *it /= self
                        .draw(Distribution::Exponential(1.0), DType::F64)
                        .float()
                        .max(f64::MIN_POSITIVE)
                });
                let (mut order, earlier) =
                    (Vec::from_iter(0..len), |one: &usize, other: &usize| {
                        line[*other].total_cmp(&line[*one])
                    });
                order.select_nth_unstable_by(count.saturating_sub(1), earlier);
                order.truncate(count);
                order.sort_by(earlier);
                order
            };
            drawn
                .into_iter()
                .enumerate()
                .for_each(|(at, it)| cells.set(row * count + at, Number::Int(it as i64)));
        }
        Ok(output)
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
