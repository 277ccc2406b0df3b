//! What one input must be like.

use std::ops::RangeInclusive;

use aotload_abi::InputRecord;

use crate::DType;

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
}

/// Such as `int32 [1, 2 to 256]`.
impl std::fmt::Display for Input {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let size = |range: &RangeInclusive<usize>| match (*range.start(), *range.end()) {
            (least, most) if least == most => least.to_string(),
            (least, most) if most >= i64::MAX as usize => format!("{least} or more"),
            (least, most) => format!("{least} to {most}"),
        };
        write!(
            formatter,
            "{} [{}]",
            self.dtype(),
            Vec::from_iter(self.shape().iter().map(size)).join(", ")
        )
    }
}
