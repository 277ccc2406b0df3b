//! An input or an output that a Triton configuration lists.

use aotload::{DType, Input};

use super::datatypes;
use crate::triton_config;

/// In a shape, -1 is any size. The batch is a part of both.
pub struct Port {
    pub name: String,
    /// Among the model's tensors.
    pub position: usize,
    pub dtype: DType,
    /// As clients see it.
    pub shape: Vec<i64>,
    models_shape: Vec<i64>,
}

impl Port {
    pub fn new(
        given: &triton_config::Port,
        position: usize,
        is_batched: bool,
    ) -> Result<Self, String> {
        let name = given.name.clone();
        let dtype = datatypes::type_called(given.data_type.trim_start_matches("TYPE_"));
        let dtype = dtype.map_err(|problem| format!("{name}: {problem}"))?;
        let whole = |dims: &[i64]| [&[-1][..usize::from(is_batched)], dims].concat();
        let reshaped = given.reshape.as_ref().map_or(&given.dims, |it| &it.shape);
        let (shape, models_shape) = (whole(&given.dims), whole(reshaped));
        // Between sizes that vary, both must have as many elements.
        let runs = |shape: &[i64]| {
            let count = |run: &[i64]| {
                run.iter().try_fold(1u64, |all, &it| all.checked_mul(it.try_into().ok()?))
            };
            shape.split(|&it| it == -1).map(count).collect::<Option<Vec<_>>>()
        };
        if runs(&shape).is_none() || runs(&shape) != runs(&models_shape) {
            return Err(format!(
                "{name}: the dims {:?} cannot be the shape {reshaped:?}",
                given.dims
            ));
        }
        Ok(Self { name, position, dtype, shape, models_shape })
    }

    /// Whether the artifact takes any tensor that fits it.
    pub fn check_against(&self, input: &Input) -> Result<(), String> {
        let fits = |(&size, range): (&i64, &std::ops::RangeInclusive<usize>)| match usize::try_from(
            size,
        ) {
            Ok(size) if range.start() == range.end() => size == *range.end(),
            // The loader tries a size below the range, or says why not.
            Ok(size) => size <= *range.end(),
            Err(_) => true,
        };
        let sizes_fit = self.models_shape.iter().zip(input.shape()).all(fits);
        if self.has_form(input.dtype(), input.shape().len()) && sizes_fit {
            return Ok(());
        }
        Err(self.contradiction(input))
    }

    pub fn has_form(&self, dtype: DType, rank: usize) -> bool {
        (self.dtype, self.models_shape.len()) == (dtype, rank)
    }

    /// The same for the sizes of an output that never vary.
    pub fn check_against_fixed(&self, sizes: &[Option<usize>]) -> Result<(), String> {
        let fits = |(&stated, size): (&i64, &Option<usize>)| {
            stated < 0 || size.is_none_or(|it| it as i64 == stated)
        };
        if sizes.is_empty()
            || sizes.len() == self.models_shape.len()
                && self.models_shape.iter().zip(sizes).all(fits)
        {
            return Ok(());
        }
        Err(self.contradiction(format_args!("{:?}", super::with_any_size(sizes))))
    }

    pub fn contradiction(&self, found: impl std::fmt::Display) -> String {
        let Self { name, dtype, models_shape, .. } = self;
        format!("it gives {name} as {dtype} {models_shape:?}, and the artifact has {found}")
    }

    /// `None` unless a client's shape fits.
    pub fn for_model(&self, shape: &[usize]) -> Option<Vec<usize>> {
        translate(shape, &self.shape, &self.models_shape)
    }

    pub fn for_client(&self, shape: &[usize]) -> Option<Vec<usize>> {
        translate(shape, &self.models_shape, &self.shape)
    }
}

fn translate(shape: &[usize], from: &[i64], to: &[i64]) -> Option<Vec<usize>> {
    let pairs = || shape.iter().zip(from);
    let fits = shape.len() == from.len() && pairs().all(|(&size, &it)| it < 0 || size as i64 == it);
    let mut varying = pairs().filter(|it| *it.1 < 0).map(|it| *it.0);
    fits.then(|| to.iter().map(|&it| it.try_into().ok().or_else(|| varying.next())).collect())?
}
