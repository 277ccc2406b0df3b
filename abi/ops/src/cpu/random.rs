//! The seeds from which an artifact's kernels draw their own random numbers.

use std::hash::{BuildHasher, RandomState};

use aotload_tensor::{Error, Number, Tensor};

use super::Context;

/// Fills `output` from `low..high`. Each call differs, as in a torch that was given no seed.
///
/// # Safety
/// No other thread may use the elements of `output`, and no slice of them may be alive.
pub unsafe fn integers(_: Context, output: &Tensor, low: i64, high: i64) -> Result<(), Error> {
    if low >= high {
        return Err(Error::Invalid(format!("there is no number in {low}..{high}")));
    }
    let keys = RandomState::new();
    let draw = |at: u64| low.wrapping_add_unsigned(keys.hash_one(at) % low.abs_diff(high));
    // SAFETY: the caller's promise.
    let elements = unsafe { output.elements_in_place() }?;
    output.offsets().zip(0..).for_each(|(at, count)| elements.set(at, Number::Int(draw(count))));
    Ok(())
}
