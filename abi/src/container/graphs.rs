//! Turns a call that repeats into a CUDA graph.
//!
//! The first call with some inputs runs as usual, and is watched for what a graph would not repeat.
//! The second is captured, and it and all later ones launch that graph.

use std::collections::VecDeque;

use aotload_cuda::{Graph, Place, watch_for_host_work};
use aotload_tensor::Storage;

use crate::{Account, DType, Dims, Error, Gpu, Tensor};

/// The kinds of call that are remembered. The least recent makes room.
const MOST_KINDS: usize = 32;
/// For one kind. It needs another graph while the caller holds the outputs of the last.
const MOST_CAPTURES: usize = 4;

/// What CUDA graphs have done for a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaGraphs {
    /// How many it has captured.
    pub captures: u64,
    /// How many of its calls were one launch of a graph.
    pub launches: u64,
    /// Why the latest call that could not be captured was not.
    pub refusal: Option<String>,
}

impl CudaGraphs {
    #[doc(hidden)]
    pub fn total(parts: Vec<Self>) -> Self {
        Self {
            captures: parts.iter().map(|it| it.captures).sum(),
            launches: parts.iter().map(|it| it.launches).sum(),
            refusal: parts.into_iter().find_map(|it| it.refusal),
        }
    }
}

#[derive(Default)]
pub(super) struct Graphs {
    /// The most recent first.
    kinds: VecDeque<Kind>,
    pub report: CudaGraphs,
}

/// Calls whose inputs have the same addresses, types, sizes and strides.
struct Kind {
    inputs: Vec<(usize, View)>,
    captured: Vec<Captured>,
    failed_captures: usize,
}

#[derive(PartialEq)]
struct View {
    dtype: DType,
    sizes: Dims,
    strides: Dims,
}

struct Captured {
    graph: Graph,
    /// Of each block that a launch gives.
    result_bytes: Vec<usize>,
    /// Each with the index of its block and its offset in bytes. `None` is Python's.
    outputs: Vec<Option<(usize, usize, View)>>,
}

impl View {
    fn of(tensor: &Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            sizes: tensor.sizes().into(),
            strides: tensor.strides().into(),
        }
    }
}

impl Graphs {
    /// The graphs name the addresses of the weights, so they end with those.
    pub fn clear(&mut self) {
        self.kinds.clear();
    }

    /// The outputs of `call`, once the GPU has finished.
    ///
    /// # Safety
    /// `call` must run the same container each time, on `inputs`, which are on the GPU.
    pub unsafe fn run(
        &mut self,
        (gpu, account): (&Gpu, &Account),
        inputs: &[&Tensor],
        call: impl Fn() -> Result<Vec<Tensor>, Error>,
    ) -> Result<Vec<Tensor>, Error> {
        let inputs = Vec::from_iter(inputs.iter().map(|it| (it.data().addr(), View::of(it))));
        let known = self.kinds.iter().position(|kind| kind.inputs == inputs);
        let Some(kind) = known.and_then(|at| self.kinds.remove(at)) else {
            let (outputs, host_work) = watch_for_host_work(call);
            if let Some(what) = host_work {
                self.report.refusal = Some(what.into());
            } else if outputs.is_ok() {
                self.kinds.truncate(MOST_KINDS - 1);
                self.kinds.push_front(Kind { inputs, captured: Vec::new(), failed_captures: 0 });
            }
            return outputs;
        };
        self.kinds.push_front(kind);
        let (kind, report) = (&mut self.kinds[0], &mut self.report);
        kind.captured.retain(|it| !it.graph.is_stale());
        // SAFETY: the inputs are where they were, and so are the constants since `clear`.
        let launch = |kind: &Kind| unsafe { kind.launch(account) };
        let mut outputs = launch(kind)?;
        if outputs.is_none() && gpu.pool.reclaim()? {
            outputs = launch(kind)?;
        }
        if outputs.is_none() && kind.captured.len() + kind.failed_captures < MOST_CAPTURES {
            match Captured::of(gpu, &call) {
                Ok(captured) => {
                    kind.captured.push(captured);
                    (report.captures, report.refusal) = (report.captures + 1, None);
                    outputs = launch(kind)?;
                }
                // Nothing has been carried out, so the call can be made in the usual way.
                Err(error) => {
                    kind.failed_captures += 1;
                    report.refusal = Some(error.to_string());
                }
            }
        }
        let Some(outputs) = outputs else { return call() };
        gpu.finish()?;
        report.launches += 1;
        Ok(outputs)
    }
}

impl Kind {
    /// Queues the first of its graphs whose memory is free.
    ///
    /// # Safety
    /// As for [`Graph::launch`].
    unsafe fn launch(&self, account: &Account) -> Result<Option<Vec<Tensor>>, Error> {
        for Captured { graph, result_bytes, outputs } in &self.captured {
            // SAFETY: the caller's promise.
            let Some(blocks) = unsafe { graph.launch() }? else { continue };
            let results =
                Vec::from_iter(blocks.into_iter().zip(result_bytes).map(|(block, &len)| {
                    let storage = Storage::in_block(block, len, account);
                    Tensor::over(storage, DType::U8, [len][..].into(), [1][..].into(), 0)
                }));
            let output = |output: &Option<(usize, usize, View)>| match output {
                Some((at, skip, View { dtype, sizes, strides })) => {
                    results[*at].retype(*dtype, sizes.clone(), strides.clone(), *skip)
                }
                None => Ok(Tensor::none()),
            };
            return Ok(Some(outputs.iter().map(output).collect::<Result<_, _>>()?));
        }
        Ok(None)
    }
}

impl Captured {
    fn of(gpu: &Gpu, call: impl Fn() -> Result<Vec<Tensor>, Error>) -> Result<Self, Error> {
        let (mut result_bytes, mut outputs) = (Vec::new(), Vec::new());
        let graph = gpu.capture(|| {
            let mut places: Vec<Place> = Vec::new();
            (result_bytes, outputs) = (Vec::new(), Vec::new());
            for output in call()? {
                if output.is_none() {
                    outputs.push(None);
                    continue;
                }
                let not_new = || Error::Invalid("an output is a view of an input".into());
                let place = output.storage().block().ok_or_else(not_new)?.place();
                let at = places.iter().position(|known| *known == place).unwrap_or(places.len());
                if at == places.len() {
                    places.push(place);
                    result_bytes.push(output.storage().size());
                }
                outputs.push(Some((
                    at,
                    output.offset() * output.dtype().size(),
                    View::of(&output),
                )));
            }
            Ok::<_, Error>(places)
        })?;
        Ok(Self { graph, result_bytes, outputs })
    }
}
