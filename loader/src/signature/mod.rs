//! What an artifact takes, from its own checks and from its source, and the check of a call.

mod expression;
mod input;
mod keys;
mod layout;
mod source;

use std::ops::RangeInclusive;

use aotload_abi::{Argument, Dims, Survey};
pub use input::Input;
use source::Hints;

use crate::open::Artifact;
use crate::{ErrorKind, LoadOptions, Tensor};

pub(crate) struct Signature {
    /// Empty if the artifact has no input checks.
    pub inputs: Vec<Input>,
    pub input_keys: Vec<String>,
    pub output_keys: Vec<String>,
    hints: Vec<Hints>,
    /// Whether a run asserts how the sizes and strides of its inputs relate.
    has_asserts: bool,
    is_checked: bool,
    allows_size_one: bool,
}

impl Signature {
    pub fn of(survey: &Survey, artifact: &Artifact, options: &LoadOptions) -> Self {
        let [takes, gives] = &survey.call_spec;
        Self {
            inputs: survey.inputs.iter().cloned().map(Input).collect(),
            input_keys: keys::keys_in(takes, survey.input_names.len(), true),
            output_keys: keys::keys_in(gives, survey.output_names.len(), false),
            hints: Hints::read(artifact.wrapper_source().unwrap_or_default(), &survey.input_names),
            has_asserts: artifact.elf.mentions("\nError in op: "),
            is_checked: options.check_inputs,
            allows_size_one: options.allow_size_one,
        }
    }

    /// Checks a call, and says how each input is to be passed.
    pub fn arguments<'a>(&self, given: &'a [Tensor]) -> Result<Vec<Argument<'a>>, ErrorKind> {
        if given.len() != self.hints.len() {
            let (expected, given) = (self.hints.len(), given.len());
            return Err(ErrorKind::InvalidInput(format!("takes {expected} inputs, not {given}")));
        }
        if self.is_checked {
            (0..given.len()).try_for_each(|at| self.check_type_and_bounds(at, given))?;
            (0..self.inputs.len()).try_for_each(|at| self.check_equal_sizes(at, given))?;
        }
        given.iter().enumerate().map(|(at, tensor)| self.argument(at, tensor)).collect()
    }

    /// For an assert that has failed. Its text reads `expected size 18==16, stride 1==1 at dim=0`.
    pub fn explain(&self, position: usize, text: &str, given: &[Tensor]) -> ErrorKind {
        let pair = |label: &str, part: &str| {
            let (found, rest) = part.split_once(label)?.1.split_once("==")?;
            let wanted = rest.split([',', ' ']).next()?;
            let dimension = part.rsplit_once("dim=")?.1;
            (found != wanted).then(|| format!("{label}{wanted} in dimension {dimension}"))
        };
        let first = |label| text.split("; ").find_map(|part| pair(label, part));
        let wanted = match (first("size "), first("stride ")) {
            (Some(size), _) => format!("{size}, to fit the other sizes,"),
            (_, Some(stride)) => {
                format!("a tensor with {stride}, like the one that it was exported for,")
            }
            _ => format!("another tensor ({text})"),
        };
        self.refusal(&wanted, position, given, "")
    }

    fn refusal(&self, wanted: &str, position: usize, given: &[Tensor], hint: &str) -> ErrorKind {
        let (key, dtype, shape) =
            (&self.input_keys[position], given[position].dtype(), given[position].shape());
        ErrorKind::InvalidInput(format!(
            "takes {wanted} as input {key}, not {dtype} {shape:?}{hint}"
        ))
    }

    /// Unlike the artifact's own checks, this sees a wrong rank.
    fn check_type_and_bounds(&self, position: usize, given: &[Tensor]) -> Result<(), ErrorKind> {
        let tensor = &given[position];
        let Some(input) = self.inputs.get(position) else {
            return match self.hints[position].dtype.filter(|&dtype| dtype != tensor.dtype()) {
                Some(dtype) => Err(self.refusal(&dtype.to_string(), position, given, "")),
                None => Ok(()),
            };
        };
        let is_alike =
            tensor.dtype() == input.dtype() && tensor.shape().len() == input.shape().len();
        let dimensions = || input.shape().iter().zip(tensor.shape()).enumerate();
        let fits = || dimensions().all(|(_, (range, size))| range.contains(size));
        let works = is_alike
            && dimensions().all(|(at, (range, size))| {
                (self.least_size(position, at, range)..=*range.end()).contains(size)
            });
        if works && (self.allows_size_one || fits()) {
            return Ok(());
        }
        let hint = if works { "; size 1 works with the input checks off" } else { "" };
        Err(self.refusal(&input.to_string(), position, given, hint))
    }

    /// An export takes a dynamic size to be at least 2, and compiles code that works from 0.
    fn least_size(
        &self,
        position: usize,
        dimension: usize,
        range: &RangeInclusive<usize>,
    ) -> usize {
        let (hints, &start) = (&self.hints[position], range.start());
        // An empty input that should have had another's size would be read all the same.
        let are_sizes_compared = self.has_asserts
            || hints.read_dimensions.is_some()
            || self.dynamic_dimensions().count() == 1;
        match hints.least_size(dimension, start) {
            Some(least) => least,
            None if start == 2 && *range.end() > 2 => usize::from(!are_sizes_compared),
            None => start,
        }
    }

    /// Each with its input's position, its own, and its range.
    fn dynamic_dimensions(&self) -> impl Iterator<Item = (usize, usize, &RangeInclusive<usize>)> {
        let all = self.inputs.iter().enumerate().flat_map(|(position, input)| {
            input.shape().iter().enumerate().map(move |(at, range)| (position, at, range))
        });
        all.filter(|(.., range)| range.start() != range.end())
    }

    /// Whether every call is refused whose sizes should agree with each other and do not.
    pub fn compares_all_sizes(&self) -> bool {
        let is_read = |position: usize, at| {
            self.hints[position].read_dimensions.as_ref().is_some_and(|it| it.contains(&at))
        };
        let is_pinned_down = |(position, at, range): (usize, usize, &RangeInclusive<usize>)| {
            let sources =
                self.dynamic_dimensions().filter(|it| it.2 == range && is_read(it.0, it.1));
            is_read(position, at) || !may_be_derived(range) && sources.count() == 1
        };
        self.has_asserts
            || self.dynamic_dimensions().count() <= 1
            || self.dynamic_dimensions().all(is_pinned_down)
    }

    /// A dynamic size that the wrapper does not read is one that it does read, with the same range.
    /// That finds most sizes that disagree before anything runs, also where there are no asserts.
    fn check_equal_sizes(&self, position: usize, given: &[Tensor]) -> Result<(), ErrorKind> {
        let is_read = |position: usize, at| {
            self.hints[position].read_dimensions.as_ref().is_none_or(|it| it.contains(&at))
        };
        for (_, at, range) in self.dynamic_dimensions().filter(|it| it.0 == position) {
            if is_read(position, at) || may_be_derived(range) || self.hints[position].is_derived(at)
            {
                continue;
            }
            let sources =
                self.dynamic_dimensions().filter(|it| it.2 == range && is_read(it.0, it.1));
            let sizes =
                Dims::from_iter(sources.map(|(position, at, _)| given[position].shape()[at]));
            if !sizes.is_empty() && !sizes.contains(&given[position].shape()[at]) {
                let sizes = Vec::from_iter(sizes.iter().map(usize::to_string)).join(" or ");
                let wanted = format!("size {sizes} in dimension {at}, to fit the other sizes,");
                return Err(self.refusal(&wanted, position, given, ""));
            }
        }
        Ok(())
    }

    fn argument<'a>(
        &self,
        position: usize,
        Tensor(tensor): &'a Tensor,
    ) -> Result<Argument<'a>, ErrorKind> {
        let (sizes, whole_record) =
            (tensor.sizes(), self.inputs.get(position).map(|input| &input.0));
        let record = whole_record.filter(|record| record.sizes.len() == sizes.len());
        let order = match self.hints[position].order.as_ref().filter(|it| it.len() == sizes.len()) {
            Some(order) => Dims::from_slice(order),
            None => match layout::other_possible_order(tensor, record) {
                None => (0..sizes.len()).collect(),
                // An assert refuses it if it is wrong.
                Some(own) if self.has_asserts && self.is_checked => own,
                Some(_) => {
                    let (key, strides) = (&self.input_keys[position], tensor.strides());
                    return Err(ErrorKind::InvalidInput(format!(
                        "does not tell whether input {key} was exported with strides in the order of {strides:?}; if it was not, pass it contiguous, and if it was, export it as a .pt2 with torch 2.16 or later"
                    )));
                }
            },
        };
        let bounds = record.filter(|_| self.is_checked).map_or(&[][..], |record| &record.sizes);
        let raised = || sizes.iter().zip(bounds).map(|(&size, range)| size.max(*range.start()));
        Ok(Argument {
            tensor,
            strides: layout::strides_in(&order, sizes, record),
            stays_on_host: whole_record.is_some_and(|record| record.on_gpu == Some(false)),
            within_bounds: raised()
                .zip(sizes)
                .any(|(raised, &size)| raised != size)
                .then(|| raised().collect()),
        })
    }
}

/// With no upper bound, a sum or a multiple of other sizes could have the same range.
fn may_be_derived(range: &RangeInclusive<usize>) -> bool {
    *range.start() > 2 && *range.end() >= i64::MAX as usize
}
