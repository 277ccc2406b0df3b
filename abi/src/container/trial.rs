//! A trial: a call that leaves no trace, and shows whether the same call would be sound.
//!
//! On the CPU it runs in a copy of the process, so that neither a crash nor a write gets out. CUDA
//! does not survive a fork, so on a GPU the buffers are put back afterwards.

use aotload_cuda::Shortage;
use aotload_tensor::{Fence, Number};
use serde::{Deserialize, Serialize};

use super::{Argument, Container};
use crate::system::{Ending, Page, in_child};
use crate::{Account, Error, Tensor};

/// What a trial has shown.
#[derive(Debug)]
pub enum Finding {
    /// The call keeps within its tensors.
    Sound(Effects),
    /// It reaches outside a tensor, or crashes.
    Strays,
    /// It ends in an error before it has strayed, and the true call will too.
    Fails,
    /// The trial could not be made, for this reason.
    Unknown(String),
}

/// What a sound call has done.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Effects {
    /// Whether it has changed an input or a constant.
    pub writes: bool,
    /// Whether an output has any element.
    pub gives_elements: bool,
    /// Whether one of those is what a search for a maximum or a minimum starts from.
    pub gives_extremes: bool,
}

/// What a trial's process sends back.
#[derive(Deserialize, Serialize)]
enum Answer {
    Sound(Effects),
    Refused(usize, String),
    OutOfMemory { asked: usize, held: usize },
    Failed,
}

impl Effects {
    fn of(outputs: &[Tensor], writes: bool) -> Self {
        let has_extreme = |it: &Tensor| {
            let is_extreme = |number| match number {
                Number::Float(value) => value.is_infinite(),
                Number::Int(value) => [i64::MIN, i64::MAX]
                    .map(|end| end >> (64 - 8 * it.dtype().size()))
                    .contains(&value),
                Number::Complex(_) => false,
            };
            it.numbers().is_ok_and(|mut numbers| numbers.any(is_extreme))
        };
        let gives_elements = outputs.iter().any(|it| it.numel() > 0);
        Self { writes, gives_elements, gives_extremes: outputs.iter().any(has_extreme) }
    }
}

impl Container {
    /// Tries a call. The artifact's refusal of an input is an [`Error::Input`]. A look at only
    /// one side of each tensor saves a run on the CPU.
    ///
    /// # Safety
    /// The inputs must have the types and ranks that the model was compiled for.
    pub unsafe fn try_out(
        &mut self,
        arguments: &[Argument],
        on_both_sides: bool,
    ) -> Result<Finding, Error> {
        self.check_live()?;
        if self.gpu().is_some() {
            // SAFETY: the caller's promise.
            return unsafe { self.try_on_gpu(arguments) };
        }
        let mut try_with = |fence: Fence| {
            let inputs = self.fenced_inputs(arguments, &[], &fence)?;
            Ok(match self.run_in_child(arguments, &inputs, &fence) {
                Ending::Crashed(_) => Finding::Strays,
                Ending::Lost(reason) => Finding::Unknown(reason),
                Ending::Answered(text) => match serde_json::from_str(&text) {
                    Ok(Answer::Sound(effects)) => Finding::Sound(effects),
                    Ok(Answer::Failed) => Finding::Fails,
                    Ok(Answer::Refused(at, text)) => return Err(Error::Input(at, text)),
                    Ok(Answer::OutOfMemory { asked, held }) => {
                        return Err(Error::OutOfMemory(Shortage {
                            held,
                            ..Shortage::on_host(asked)
                        }));
                    }
                    Err(error) => Finding::Unknown(error.to_string()),
                },
            })
        };
        let [first, second] = Fence::both();
        let first = try_with(first)?;
        if !on_both_sides || matches!(first, Finding::Strays | Finding::Unknown(_)) {
            return Ok(first);
        }
        Ok(match (first, try_with(second)?) {
            (Finding::Fails, Finding::Sound(_)) | (Finding::Sound(_), Finding::Fails) => {
                Finding::Unknown("only one of two trials failed".into())
            }
            (_, second) => second,
        })
    }

    /// Whether a call reaches further from the start of an empty input than its `reach`, in
    /// elements. False if a trial cannot tell.
    pub fn reaches_beyond(
        &mut self,
        arguments: &[Argument],
        reach: &[usize],
    ) -> Result<bool, Error> {
        if self.gpu().is_some() {
            return Ok(false);
        }
        for fence in &Fence::both() {
            let inputs = self.fenced_inputs(arguments, reach, fence)?;
            let mut empty = inputs.iter().filter(|it| it.numel() == 0);
            if let Ending::Crashed(address) = self.run_in_child(arguments, &inputs, fence)
                && empty.any(|it| it.data().addr().abs_diff(address) < Fence::LEAST_GUARD)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An empty one gets its `reach` of elements on each side, within the fence.
    fn fenced_inputs(
        &self,
        arguments: &[Argument],
        reach: &[usize],
        fence: &Fence,
    ) -> Result<Vec<Tensor>, Error> {
        let account = Account::open();
        account.set_fence(Some(fence.clone()));
        let copy = |(at, Argument { tensor, strides, stays_on_host, .. }): (usize, &Argument)| {
            let pool = self.gpu().filter(|_| !stays_on_host).map(|gpu| &gpu.pool);
            let (dtype, sizes) = (tensor.dtype(), tensor.sizes().into());
            if let Some(&reach) = reach.get(at).filter(|_| tensor.numel() == 0) {
                let room = Tensor::zeros(dtype, &[2 * reach], &account)?;
                return room.reinterpret(sizes, strides.clone(), reach as isize);
            }
            let copy = Tensor::allocate_in(pool, dtype, sizes, strides.clone(), &account)?;
            // SAFETY: the copy is new.
            unsafe { copy.copy_from(tensor, Account::NONE) }.map(|()| copy)
        };
        let copies = arguments.iter().enumerate().map(copy).collect::<Result<_, _>>();
        self.gpu().map_or(Ok(()), |gpu| gpu.finish())?;
        Ok(copies?)
    }

    fn run_in_child(&mut self, arguments: &[Argument], inputs: &[Tensor], fence: &Fence) -> Ending {
        in_child(move || {
            let container = &mut *self;
            let host = container.library.host();
            let outside = || inputs.iter().chain(&container.constants);
            host.account.set_fence(Some(fence.clone()));
            host.backend().fence_own_tensors(outside().cloned().collect());
            // SAFETY: whatever the call does, it does to a process that is about to end.
            let answer = match unsafe { container.run_arranged(arguments, &Vec::from_iter(inputs)) }
            {
                Ok(outputs) => Answer::Sound(Effects::of(&outputs, outside().any(is_written))),
                Err(Error::Input(at, text)) => Answer::Refused(at, text),
                Err(Error::OutOfMemory(Shortage { asked, held, .. })) => {
                    Answer::OutOfMemory { asked, held }
                }
                Err(_) => Answer::Failed,
            };
            serde_json::to_string(&answer).unwrap_or_default()
        })
    }

    /// # Safety
    /// As for [`Container::try_out`].
    unsafe fn try_on_gpu(&self, arguments: &[Argument]) -> Result<Finding, Error> {
        let host = self.library.host();
        if !host.backend().can_be_captured() {
            return Ok(Finding::Unknown("libtorch's tensors on a GPU cannot be fenced".into()));
        }
        let buffers = Vec::from_iter(self.buffers.iter().map(|&at| &self.constants[at]));
        let saved: Vec<_> =
            buffers.iter().map(|it| super::copy_on_host(it)).collect::<Result<_, _>>()?;
        let (generator, mut writes) = (host.random.borrow().clone(), false);
        // The outputs, and what the call has changed.
        let mut effects = |fence: &Fence| {
            let inputs = self.fenced_inputs(arguments, &[], fence)?;
            host.account.set_fence(Some(fence.clone()));
            // SAFETY: the caller's promise, and the margins take what a small size reaches.
            let outputs = unsafe { self.run_arranged(arguments, &Vec::from_iter(&inputs)) };
            host.account.set_fence(None);
            host.random.replace(generator.clone());
            let mut changed = Vec::new();
            let before = saved.iter().chain(arguments.iter().map(|it| it.tensor));
            for (at, (now, before)) in
                buffers.iter().copied().chain(&inputs).zip(before).enumerate()
            {
                let values = super::copy_on_host(now)?;
                if values.to_bytes()? != before.to_bytes()? {
                    changed.push(values);
                    if at < buffers.len() {
                        // SAFETY: the constant is this model's, and no run is under way.
                        unsafe { now.copy_from(before, Account::NONE) }?;
                    }
                }
            }
            self.gpu().map_or(Ok(()), |gpu| gpu.finish())?;
            writes |= !changed.is_empty();
            let outputs = outputs?.into_iter().map(|it| Ok(it.on_host(Account::NONE)?));
            outputs.chain(changed.into_iter().map(Ok)).collect::<Result<Vec<_>, Error>>()
        };
        let fences = Fence::both();
        let (first, second) = (effects(&fences[0])?, effects(&fences[1])?);
        let agrees = first.len() == second.len() && first.iter().zip(&second).all(is_alike);
        let is_sound = agrees && !fences.iter().any(Fence::is_breached);
        Ok(if is_sound { Finding::Sound(Effects::of(&first, writes)) } else { Finding::Strays })
    }
}

/// Atomic sums on a GPU differ in their last digits from run to run.
fn is_alike((one, other): (&Tensor, &Tensor)) -> bool {
    let is_close = || {
        let magnitudes = one.numbers().ok()?.map(|it| it.complex().norm());
        let room = magnitudes.filter(|it| it.is_finite()).fold(0.0, f64::max) / 64.0;
        let is_near = |(one, other): (Number, Number)| {
            let (one, other) = (one.complex(), other.complex());
            one == other || (one - other).norm() <= room || (one.is_nan() && other.is_nan())
        };
        Some(one.numbers().ok()?.zip(other.numbers().ok()?).all(is_near))
    };
    one.sizes() == other.sizes()
        && (one.to_bytes().ok() == other.to_bytes().ok()
            || one.dtype().is_inexact() && is_close() == Some(true))
}

/// Whether this process has written to a page of the tensor since it was forked. Yes, if Linux
/// does not tell.
fn is_written(tensor: &Tensor) -> bool {
    tensor
        .span()
        .ok()
        .is_none_or(|it| Page::any_at(it.start.addr()..it.end.addr(), Page::is_unshared))
}
