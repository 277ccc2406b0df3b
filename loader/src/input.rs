//! What an artifact takes.

use std::ops::RangeInclusive;

use aotload_abi::InputRecord;

use crate::{DType, ErrorKind, Tensor};

/// What one input must be like, as the artifact's own checks demand it.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
/// # let model = unsafe { aotload::LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
/// let tokens = &model.inputs()[0];
/// assert_eq!((tokens.dtype(), tokens.shape()), (aotload::DType::I32, &[1..=1, 2..=256][..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Input(pub(crate) InputRecord);

impl Input {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The sizes that each dimension may have. One with no upper bound ends at `i64::MAX`.
    pub fn shape(&self) -> &[RangeInclusive<usize>] {
        &self.0.sizes
    }

    /// Unlike the artifact's own checks, this sees a wrong rank.
    pub(crate) fn check(
        &self,
        position: usize,
        given: &Tensor,
        allow_size_one: bool,
    ) -> Result<(), ErrorKind> {
        let pairs = || self.shape().iter().zip(given.shape());
        let is_alike = given.dtype() == self.dtype() && given.shape().len() == self.shape().len();
        let fits = is_alike && pairs().all(|(range, size)| range.contains(size));
        // An export takes it that a dynamic size is at least 2, and compiles code that needs only 1.
        let works = is_alike
            && pairs().all(|(range, size)| {
                range.contains(size) || (*size == 1 && *range.start() == 2 && *range.end() > 2)
            });
        if fits || (works && allow_size_one) {
            return Ok(());
        }
        let hint = if works { "; size 1 works with the input checks off" } else { "" };
        let (dtype, shape) = (given.dtype(), given.shape());
        Err(ErrorKind::InvalidInput(format!(
            "takes {self} as input {position}, not {dtype} {shape:?}{hint}"
        )))
    }
}

/// Such as `int32 [1, 2..=256]`.
impl std::fmt::Display for Input {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let size = |range: &RangeInclusive<usize>| match (*range.start(), *range.end()) {
            (least, most) if least == most => least.to_string(),
            (least, most) if most >= i64::MAX as usize => format!("{least}.."),
            (least, most) => format!("{least}..={most}"),
        };
        write!(
            formatter,
            "{} [{}]",
            self.dtype(),
            Vec::from_iter(self.shape().iter().map(size)).join(", ")
        )
    }
}
