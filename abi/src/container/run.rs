//! One run: brings the inputs into the model's layout, and takes the outputs.

use std::ptr;

use aotload_tensor::{Dims, GPU_KERNEL_ALIGNMENT, extent};
use smallvec::SmallVec;

use super::Container;
use crate::backend::Handle;
use crate::{Account, DType, Error, Gpu, Tensor, host};

/// Up to this size, one more copy on the host costs less than one more to the GPU.
const SMALL_INPUT_BYTES: usize = 64 << 10;

/// An input, and how the model is to get it.
pub struct Argument<'a> {
    /// The caller's.
    pub tensor: &'a Tensor,
    /// What the model was compiled for.
    pub strides: Dims,
    /// Whether a CUDA artifact takes it on the CPU.
    pub stays_on_host: bool,
    /// Sizes for the artifact's check of their bounds, if the true ones work and would not pass.
    pub within_bounds: Option<Dims>,
}

impl Container {
    /// Runs the model. No output borrows from it.
    ///
    /// # Safety
    /// The inputs must be of a kind that the model was compiled for, as far as its own checks do
    /// not tell. Nothing else may be using an input that the model writes.
    pub unsafe fn run(&mut self, arguments: &[Argument]) -> Result<Vec<Tensor>, Error> {
        self.library.host().begin_profiled_call();
        // SAFETY: the caller's promise.
        let outputs = unsafe { self.arrange_and_run(arguments) };
        self.library.host().end_profiled_call();
        outputs
    }

    /// # Safety
    /// As for [`Container::run`].
    unsafe fn arrange_and_run(&mut self, arguments: &[Argument]) -> Result<Vec<Tensor>, Error> {
        self.check_live()?;
        self.library.host().check_not_forked()?;
        let together = self.uploaded_together(arguments);
        let together = together.inspect_err(|_| _ = self.gpu().map(Gpu::finish))?;
        let aliased = aliased(arguments);
        let prepared = together.into_iter().enumerate().map(|(at, uploaded)| {
            uploaded.map_or_else(|| self.arranged(&arguments[at], aliased.contains(&at)), Ok)
        });
        // The caller may free its inputs once we return, so no copy of one may still be queued.
        let passed: Vec<_> =
            prepared.collect::<Result<_, _>>().inspect_err(|_| _ = self.gpu().map(Gpu::finish))?;
        // SAFETY: the caller's promise.
        unsafe {
            let outputs = self.run_or_launch(arguments, &Vec::from_iter(&passed))?;
            self.write_back(arguments, &passed, &aliased).map(|()| outputs)
        }
    }

    /// Passes on what the model has written to copies of the inputs. After a refusal, none of those
    /// inputs has changed.
    ///
    /// # Safety
    /// As for [`Container::run`].
    unsafe fn write_back(
        &mut self,
        arguments: &[Argument],
        passed: &[Tensor],
        aliased: &[usize],
    ) -> Result<(), Error> {
        let changed =
            changed_copies(arguments, passed, aliased, self.writes_across != Some(false))?;
        let is_across = |input: &Tensor, copy: &Tensor| input.gpu_index() != copy.gpu_index();
        // Fetching a copy costs a transfer, so the first call that has elements to write decides.
        if self.writes_across.is_none()
            && passed.iter().all(|it| it.numel() > 0)
            && arguments.iter().zip(passed).any(|(it, copy)| is_across(it.tensor, copy))
        {
            self.writes_across = Some(changed.iter().any(|(input, copy)| is_across(input, copy)));
        }
        for (input, copy) in changed {
            // SAFETY: the caller vouches for an input that the model writes. Any other gets the
            // bytes that it has.
            unsafe { input.copy_from(copy, Account::NONE) }?;
            input.storage().pool().map_or(Ok(()), |pool| pool.stream.finish())?;
        }
        Ok(())
    }

    /// The small inputs that go from the host to the GPU, which get there in one copy.
    fn uploaded_together(&self, arguments: &[Argument]) -> Result<Vec<Option<Tensor>>, Error> {
        let (mut bytes, mut starts) = (Vec::new(), vec![None; arguments.len()]);
        let Some(gpu) = self.gpu() else { return Ok(vec![None; arguments.len()]) };
        for (Argument { tensor, strides, stays_on_host, .. }, start) in
            arguments.iter().zip(&mut starts)
        {
            let len = extent(tensor.dtype(), tensor.sizes(), strides, 0)?;
            if !stays_on_host && !tensor.is_on_gpu() && (1..=SMALL_INPUT_BYTES).contains(&len) {
                bytes.resize(bytes.len().next_multiple_of(GPU_KERNEL_ALIGNMENT), 0);
                *start = Some(bytes.len());
                bytes.extend_from_slice(tensor.with_strides(strides, Account::NONE)?.bytes()?);
            }
        }
        if bytes.is_empty() {
            return Ok(vec![None; arguments.len()]);
        }
        let all = Tensor::from_bytes(DType::U8, &[bytes.len()], &bytes)?
            .to_device(&gpu.pool, Account::NONE)?;
        let view = |(Argument { tensor, strides, .. }, start): (&Argument, Option<usize>)| {
            start.map(|start| {
                all.retype(tensor.dtype(), tensor.sizes().into(), strides.clone(), start)
            })
        };
        Ok(arguments.iter().zip(starts).map(|it| view(it).transpose()).collect::<Result<_, _>>()?)
    }

    /// The input itself if it lies as the model needs it, and otherwise a copy that does. The code
    /// was compiled for inputs that lie apart, so one that `is_aliased` is copied too.
    fn arranged(&self, argument: &Argument, is_aliased: bool) -> Result<Tensor, Error> {
        let (Argument { tensor, strides, .. }, account) = (argument, Account::NONE);
        let arranged = match self.gpu().filter(|_| !argument.stays_on_host) {
            Some(gpu) => tensor.with_strides(strides, account)?.to_device(&gpu.pool, account)?,
            None => tensor.on_host(account)?.with_strides(strides, account)?,
        };
        let will_do = arranged.is_aligned() && !(is_aliased && arranged.data() == tensor.data());
        Ok(if will_do { arranged } else { arranged.copy_with_strides(account)? })
    }

    /// # Safety
    /// As for [`Container::run`].
    unsafe fn run_or_launch(
        &self,
        arguments: &[Argument],
        inputs: &[&Tensor],
    ) -> Result<Vec<Tensor>, Error> {
        // SAFETY: the caller's promise.
        let (call, host) =
            (|| unsafe { self.run_arranged(arguments, inputs) }, self.library.host());
        let (Some(gpu), Some(graphs)) = (self.gpu(), &self.graphs) else { return call() };
        // A graph would keep whatever the artifact's code had read from them during the capture.
        let is_on_host = |tensor: &Tensor| !tensor.is_on_gpu() && tensor.numel() > 0;
        let refusal = if !host.backend().can_be_captured() {
            "it runs through libtorch"
        } else if host.recorder.is_some() {
            "it is being profiled"
        } else if inputs.iter().copied().chain(&self.constants).any(is_on_host) {
            "it has an input or a constant on the CPU"
        } else {
            // SAFETY: the graphs are this container's own, and end when it is retired.
            return unsafe { graphs.borrow_mut().run((gpu, &host.account), inputs, call) };
        };
        graphs.borrow_mut().report.refusal = Some(refusal.into());
        call()
    }

    /// # Safety
    /// As for [`Container::run`].
    pub(super) unsafe fn run_arranged(
        &self,
        arguments: &[Argument],
        inputs: &[&Tensor],
    ) -> Result<Vec<Tensor>, Error> {
        let host = self.library.host();
        host.store.borrow_mut().iter_mut().for_each(|store| store.begin_call());
        host.routers.borrow_mut().begin_call();
        let mut given: Vec<Handle> =
            inputs.iter().map(|it| host.give(it)).collect::<Result<_, _>>()?;
        let watched = given.iter().zip(arguments);
        host.input_checks.watch(
            watched.map(|(&handle, it)| (handle, it.within_bounds.clone(), it.tensor.numel() == 0)),
        );
        let mut handles = vec![ptr::null_mut(); self.output_count];
        // SAFETY: the handle is live, each array has its length, and the caller vouches for the rest.
        let printed = self.compute(|stream| unsafe {
            let (given_count, count, proxy) = (given.len(), handles.len(), ptr::null_mut());
            let (given, outputs) = (given.as_mut_ptr(), handles.as_mut_ptr());
            (self.library.api.run)(self.handle, given, given_count, outputs, count, stream, proxy)
        });
        let printed = printed.map_err(|error| match (error, host.input_checks.last_read()) {
            (Error::Artifact(text), Some(at)) if text.contains("\nError in op: input") => {
                Error::Input(at, text.lines().next().unwrap_or_default().into())
            }
            (other, _) => other,
        });
        host.input_checks.watch([].into_iter());
        // SAFETY: the artifact nulls the inputs that it takes, and gives up the outputs that it
        // has made, also in a call that fails.
        let outputs = unsafe {
            given.into_iter().for_each(|input| host.backend().discard(input));
            self.take_all(&handles)
        };
        // An output that viewed a constant has been copied since the call was waited for.
        let copied = self.gpu().map_or(Ok(()), Gpu::finish);
        host::print(&printed?);
        copied?;
        outputs
    }

    /// A result that is returned twice is one handle in two places.
    ///
    /// # Safety
    /// Each handle must be null or live, and is not used again.
    unsafe fn take_all(&self, handles: &[Handle]) -> Result<Vec<Tensor>, Error> {
        let mut distinct = handles.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        // SAFETY: the caller's promise. All are taken before an error is returned, so none leaks.
        let taken =
            Vec::from_iter(distinct.iter().map(|&it| unsafe { self.library.host().take(it) }));
        let taken: Vec<Tensor> = taken.into_iter().collect::<Result<_, _>>()?;
        // A result that only views an input has met no check, and may be larger than that is.
        taken.iter().try_for_each(|it| it.span().map(drop))?;
        Ok(handles
            .iter()
            .map(|handle| taken[distinct.partition_point(|it| it < handle)].clone())
            .collect())
    }
}

/// The positions of the inputs whose bytes lie among another's.
fn aliased(arguments: &[Argument]) -> Dims {
    let span = |(at, it): (usize, &Argument)| Some((it.tensor.span().ok()?, at));
    let mut spans = SmallVec::<[_; 8]>::from_iter(arguments.iter().enumerate().filter_map(span));
    spans.sort_unstable_by_key(|(span, _)| span.start);
    let mut found = Dims::new();
    for (index, (span, at)) in spans.iter().enumerate() {
        let later = spans[index + 1..].iter().take_while(|(other, _)| other.start < span.end);
        found.extend(later.flat_map(|(_, other)| [*at, *other]));
    }
    found
}

/// Unlike [`Tensor::overlaps`], this is false for two halves of each row of one matrix.
fn share_an_element(one: &Tensor, other: &Tensor) -> bool {
    fn starts(tensor: &Tensor) -> impl Iterator<Item = usize> {
        tensor.offsets().map(|at| tensor.data().addr() + at * tensor.dtype().size())
    }
    let mut own = Vec::from_iter(starts(one));
    own.sort_unstable();
    starts(other).any(|start| {
        let next = own.partition_point(|it| it + one.dtype().size() <= start);
        own.get(next).is_some_and(|&it| it < start + other.dtype().size())
    })
}

/// The inputs whose copy the model may have written, each with that copy.
fn changed_copies<'a>(
    arguments: &[Argument<'a>],
    passed: &'a [Tensor],
    aliased: &[usize],
    across_devices: bool,
) -> Result<Vec<(&'a Tensor, &'a Tensor)>, Error> {
    let mut changed = Vec::new();
    for (at, (&Argument { tensor: input, .. }, copy)) in arguments.iter().zip(passed).enumerate() {
        let is_across = input.gpu_index() != copy.gpu_index();
        if input.data() == copy.data() || (is_across && !across_devices) || input.numel() == 0 {
            continue;
        }
        let mut dimensions = input.sizes().iter().zip(input.strides());
        let repeats = dimensions.any(|(&len, &step)| len > 1 && step == 0);
        let is_aliased = aliased.contains(&at);
        let is_same = || match input.has_strides(copy.strides()) && !input.is_on_gpu() && !is_across
        {
            true if input.bytes()? == copy.bytes()? => Ok(true),
            _ => Ok::<_, Error>(input.to_bytes()? == copy.to_bytes()?),
        };
        // Comparing on a GPU would cost more than the copy.
        if (repeats || is_aliased || is_across || !input.is_on_gpu()) && is_same()? {
            continue;
        }
        let is_shared =
            |&other: &usize| other != at && share_an_element(input, arguments[other].tensor);
        if repeats || (is_aliased && aliased.iter().any(is_shared)) {
            return Err(Error::SharedInput(at));
        }
        changed.push((input, copy));
    }
    Ok(changed)
}
