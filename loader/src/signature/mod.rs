//! What an artifact takes, from its own checks and from its source, and the check of a call.

mod expression;
mod input;
mod keys;
mod layout;
mod outputs;
mod sizes;
mod small;
mod source;
mod verdict;

use aotload_abi::{Argument, Dims, Error as AbiError, Survey};
pub use input::Input;
use sizes::Dynamic;
use source::Hints;
use verdict::Proofs;

use crate::open::Artifact;
use crate::{ErrorKind, LoadOptions, Tensor};

/// What the server needs to name and describe an artifact's tensors before it loads that.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "they are as in `Model`")]
pub struct CallDescription {
    pub input_keys: Vec<String>,
    pub possible_input_keys: Vec<Vec<String>>,
    pub output_keys: Vec<String>,
    /// Of the inputs and of the outputs, such as `[1][mask]` for that keyword.
    pub subscripts: [Vec<String>; 2],
    /// For each output, the sizes that never vary, or an empty list.
    pub output_sizes: Vec<Vec<Option<usize>>>,
}

pub(crate) struct Signature {
    /// Empty if the artifact has no input checks.
    pub inputs: Vec<Input>,
    pub input_keys: Vec<String>,
    pub possible_input_keys: Vec<Vec<String>>,
    pub output_keys: Vec<String>,
    hints: Vec<Hints>,
    /// Whether a run asserts how the sizes and strides of its inputs relate.
    has_asserts: bool,
    seeks_extremes: bool,
    dynamic: Vec<Dynamic>,
    /// For each input, the sizes that a call may have.
    accepted: Vec<Input>,
    is_checked: bool,
    trusts_inputs: bool,
    proofs: Proofs,
}

impl Signature {
    pub fn of(survey: &Survey, artifact: &Artifact, options: &LoadOptions) -> Self {
        let possible_input_keys = keys::of_inputs(survey);
        let inputs = Vec::from_iter(survey.inputs.iter().cloned().map(Input));
        let hints = Hints::read(artifact.wrapper_source().unwrap_or_default(), &survey.input_names);
        let has_asserts = artifact.elf.mentions("\nError in op: ");
        let dynamic = Dynamic::all_of(&inputs, &hints, has_asserts);
        let mut accepted = inputs.clone();
        for Dynamic { input, at, range, .. } in &dynamic {
            let (size_at, start) = (|symbols| hints[*input].size_at(*at, symbols), *range.start());
            // An export takes each symbol to be 2 at least. A higher bound was asked for or inferred.
            let is_usual = size_at(2).unwrap_or(2) == start;
            if options.allow_small_sizes || (options.allow_size_one && is_usual) {
                accepted[*input].0.sizes[*at] = size_at(0).unwrap_or(0).min(start)..=*range.end();
            }
        }
        Self {
            input_keys: match &possible_input_keys[..] {
                [only] => only.clone(),
                _ => (0..survey.input_names.len()).map(|at| at.to_string()).collect(),
            },
            possible_input_keys,
            output_keys: keys::of_outputs(&survey.call_spec[1], survey.output_names.len()),
            is_checked: options.check_inputs,
            trusts_inputs: options.trust_inputs,
            proofs: Proofs::default(),
            seeks_extremes: options.check_inputs
                && !dynamic.is_empty()
                && small::seeks_extremes(&artifact.elf),
            inputs,
            hints,
            has_asserts,
            dynamic,
            accepted,
        }
    }

    pub fn describe(&self, call_spec: &[String; 2], artifact: &Artifact) -> CallDescription {
        let counts = [self.input_keys.len(), self.output_keys.len()];
        CallDescription {
            input_keys: self.input_keys.clone(),
            possible_input_keys: self.possible_input_keys.clone(),
            output_keys: self.output_keys.clone(),
            subscripts: [0, 1].map(|side| keys::subscripts(&call_spec[side], counts[side])),
            output_sizes: outputs::fixed_sizes(
                artifact.wrapper_source().unwrap_or_default(),
                counts[1],
            ),
        }
    }

    /// Checks each input by itself, and says how it is to be passed.
    pub fn arguments<'a>(&self, given: &'a [Tensor]) -> Result<Vec<Argument<'a>>, ErrorKind> {
        if given.len() != self.hints.len() {
            let (expected, given) = (self.hints.len(), given.len());
            return Err(ErrorKind::InvalidInput(format!("takes {expected} inputs, not {given}")));
        }
        if self.is_checked {
            (0..given.len()).try_for_each(|at| self.check_type_and_bounds(at, given))?;
        }
        given.iter().enumerate().map(|(at, tensor)| self.argument(at, tensor)).collect()
    }

    /// Puts a failure of a call in the caller's terms.
    pub fn explain(&self, error: AbiError, given: &[Tensor]) -> ErrorKind {
        match error {
            AbiError::Input(at, text) => self.explain_assert(at, &text, given),
            AbiError::SharedInput(at) => ErrorKind::InvalidInput(format!(
                "writes to input {}, whose elements share memory with each other or with another input; pass a copy",
                self.input_keys[at]
            )),
            other => other.into(),
        }
    }

    /// Its text reads `expected size 18==16, stride 1==1 at dim=0`.
    fn explain_assert(&self, position: usize, text: &str, given: &[Tensor]) -> ErrorKind {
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
        let Some(input) = self.accepted.get(position) else {
            return match self.hints[position].dtype.filter(|&dtype| dtype != tensor.dtype()) {
                Some(dtype) => Err(self.refusal(&dtype.to_string(), position, given, "")),
                None => Ok(()),
            };
        };
        let is_alike =
            tensor.dtype() == input.dtype() && tensor.shape().len() == input.shape().len();
        let dimensions = || input.shape().iter().zip(tensor.shape());
        if is_alike && dimensions().all(|(range, size)| range.contains(size)) {
            return Ok(());
        }
        let is_only_small = is_alike
            && dimensions().enumerate().all(|(at, (range, size))| {
                let least = self.hints[position].size_at(at, 0).unwrap_or(0);
                let is_dynamic = range.start() != range.end();
                range.contains(size) || is_dynamic && (least..*range.start()).contains(size)
            });
        let hint =
            if is_only_small { "; with --allow-small-sizes a smaller size is tried" } else { "" };
        Err(self.refusal(&input.to_string(), position, given, hint))
    }

    /// Whether it matters in which order the export had the dimensions, and nothing tells that.
    fn has_unknown_order(&self, position: usize, tensor: &Tensor) -> bool {
        let strides = &self.inputs[position].0.strides;
        let open =
            strides.iter().zip(tensor.shape()).filter(|&(it, &size)| it.is_none() && size > 1);
        self.hints[position].order.is_none() && open.count() > 1 && tensor.0.numel() > 0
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
