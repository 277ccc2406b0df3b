//! What inputs an artifact takes.
//!
//! No call tells that, but each of its own checks names the value that it expected. So we offer it
//! inputs that are wrong in every way, and correct one thing after another.

use std::ops::RangeInclusive;
use std::ptr;

use aotload_tensor::{DEVICE_CUDA, Dims, Storage};
use smallvec::smallvec;

use crate::backend::Handle;
use crate::{DType, Error, Library, Tensor};

/// More than torch allows.
const RANK: usize = 65;
/// The artifact reads it as -1.
const WRONG: usize = usize::MAX;
const LARGEST: usize = i64::MAX as usize;
const NO_DEVICE: i32 = -1;

/// What the checks of one input demand.
#[derive(Clone, Debug)]
pub struct InputRecord {
    /// The type of its elements.
    pub dtype: DType,
    /// The sizes that each dimension may have.
    pub sizes: Vec<RangeInclusive<usize>>,
    /// The step of each dimension, unless that depends on a dynamic size.
    pub strides: Vec<Option<usize>>,
    /// Whether it belongs on the GPU, if that is checked.
    pub on_gpu: Option<bool>,
}

/// One input, as it is offered and as far as it is known.
#[derive(Clone)]
struct Guess {
    record: InputRecord,
    sizes: Dims,
    device: i32,
}

/// Gives nothing if the artifact says something that we do not understand.
pub(super) fn probe(
    library: &Library,
    model: Handle,
    (inputs, outputs): (usize, usize),
) -> Vec<InputRecord> {
    let record = InputRecord {
        dtype: DType::Complex128,
        sizes: Vec::new(),
        strides: Vec::new(),
        on_gpu: None,
    };
    let mut guesses =
        vec![Guess { record, sizes: smallvec![WRONG; RANK], device: NO_DEVICE }; inputs];
    let mut last = String::new();
    loop {
        let complaint = match offer(library, model, &guesses, outputs) {
            Err(Error::Artifact(text)) if text.starts_with("input_handles[") => text,
            // It has passed its checks, and failed at the first thing that it then tried.
            _ => break,
        };
        if complaint == last || learn(&mut guesses, &complaint).is_none() {
            return Vec::new();
        }
        // That is the very last check.
        if guesses.last().is_some_and(|guess| guess.device != NO_DEVICE) {
            break;
        }
        last = complaint;
    }
    if last.is_empty() { Vec::new() } else { guesses.into_iter().map(|it| it.record).collect() }
}

fn offer(library: &Library, model: Handle, guesses: &[Guess], outputs: usize) -> Result<(), Error> {
    let host = library.host();
    let phantom = |Guess { record, sizes, device }: &Guess| {
        let stride = |at: usize| record.strides.get(at).copied().flatten().unwrap_or(WRONG);
        let (storage, strides) = (Storage::phantom(*device), (0..RANK).map(stride).collect());
        host.give(&Tensor::over(storage, record.dtype, sizes.clone(), strides, 0))
    };
    let mut inputs: Vec<Handle> = guesses.iter().map(phantom).collect::<Result<_, _>>()?;
    let mut outputs = vec![ptr::null_mut(); outputs];
    host.backend().expect_inputs(inputs.len());
    // SAFETY: each array has its length. No kernel can be reached: the model has no constants, and
    // after its checks every call fails that would give it a tensor's address.
    unsafe {
        let outcome = host.call_quietly(|| {
            (library.api.run_bare)(model, inputs.as_mut_ptr(), outputs.as_mut_ptr())
        });
        inputs.into_iter().chain(outputs).for_each(|handle| host.backend().discard(handle));
        outcome.map(drop)
    }
}

/// A complaint reads `input_handles[1]: unmatched dim value at 0, expected: 8, but got: -1`.
fn learn(guesses: &mut [Guess], complaint: &str) -> Option<()> {
    let (what, expectation) = complaint.split_once(", expected")?;
    let numbers = |text: &str| -> Vec<usize> {
        text.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
    };
    let (place, expected) = (numbers(what), numbers(expectation).first().copied()?);
    let Guess { record, sizes, device } = guesses.get_mut(*place.first()?)?;
    let Some(&at) = place.get(1) else {
        if what.ends_with("dtype") {
            record.dtype = DType::from_code(expected.try_into().ok()?).ok()?;
        } else {
            // It prints the code twice, with nothing between.
            *device = i32::from(expected != 0) * DEVICE_CUDA;
            record.on_gpu = Some(expected != 0);
        }
        return Some(());
    };
    sizes.get(at)?;
    if record.sizes.len() <= at {
        record.sizes.resize(at + 1, 0..=LARGEST);
        record.strides.resize(at + 1, None);
    }
    match () {
        () if what.contains("unmatched dim") => {
            (record.sizes[at], sizes[at]) = (expected..=expected, expected)
        }
        () if what.contains("too small") => {
            (record.sizes[at], sizes[at]) = (expected..=LARGEST, LARGEST)
        }
        () if what.contains("too large") => {
            (record.sizes[at], sizes[at]) = (*record.sizes[at].start()..=expected, expected)
        }
        () if what.contains("stride") => {
            record.strides[at] = Some(expected);
            // The sizes are known by now, and should be ones that it can do sums with.
            for (size, range) in sizes.iter_mut().zip(&record.sizes) {
                *size = (*range.start()).max(2).min(*range.end());
            }
        }
        () => return None,
    }
    Some(())
}
