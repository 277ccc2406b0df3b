//! What kind of model an artifact is, and what its parts will take in memory.

use std::path::PathBuf;

use aotload::{Constant, DType, Device, Inspection, Survey};
use aotload_engine::{EngineOptions, MemoryEstimate};

use super::ModelSettings;
use super::source::Snapshot;
use crate::failure::Failure;
use crate::loader::Examination;

/// A stack, and the kernels' scratch space.
const THREAD_BYTES: u64 = 1 << 20;

pub struct Profile {
    pub path: PathBuf,
    /// Set if it is one of several in that package.
    pub model: Option<String>,
    /// What `aotload export` called it.
    pub exported_name: Option<String>,
    pub is_on_gpu: bool,
    /// With a KV cache that the artifact holds itself.
    pub weight_bytes: u64,
    pub largest_weight_bytes: u64,
    /// On the host: its code, its tokenizer, its threads and the buffers of its load.
    pub overhead_bytes: u64,
    /// On the host, with every matrix read from storage and the least reserve, but no KV cache.
    pub least_bytes: Option<u64>,
    /// What it starts with for the tensors of its calls.
    pub working_bytes: u64,
    /// Set for a language model.
    pub context: Option<usize>,
    /// Set if its KV cache is the engine's.
    pub engine_memory: Option<MemoryEstimate>,
}

impl Profile {
    pub fn of(
        found: &Examination,
        snapshot: &Snapshot,
        settings: &ModelSettings,
    ) -> Result<Self, Failure> {
        let Examination { inspection, survey, .. } = found;
        let context = survey.manifest.generation().map(|it| it.context);
        if let (None, false, Some(hazard)) =
            (context, settings.trusts_inputs, hazard(inspection, survey))
        {
            return Err(Failure::new(format!("{} {hazard}", snapshot.path.display()))
                .with_help("serve it with --trust-inputs, if every client can be trusted"));
        }

        let sizes = || survey.constants.iter().map(aotload::padded_bytes);
        let weight_bytes = inspection.weight_bytes.max(sizes().sum());
        let is_on_gpu = inspection.device != Device::Cpu;
        // It is mapped, and copied for the survey and again to run.
        let code = (snapshot.file_bytes() + inspection.inflated_bytes).saturating_sub(weight_bytes);
        let tokenizer = EngineOptions::tokenizer_memory(found.tokenizer_bytes);
        let ring = if is_on_gpu { found.ring_bytes.min(2 * weight_bytes) } else { 0 };
        let logits = found.engine_memory.map_or(0, |it| it.logits_bytes);
        // A GPU's buffers are put back from the host before each call.
        let buffers =
            survey.constants.iter().filter(|it| is_on_gpu && context.is_none() && it.is_buffer());
        let buffers: u64 = buffers.map(Constant::bytes).sum();
        let threads = (settings.threads as u64 + 1) * THREAD_BYTES;
        Ok(Self {
            path: snapshot.path.clone(),
            model: snapshot.model.clone(),
            exported_name: survey.manifest.name.clone(),
            is_on_gpu,
            weight_bytes,
            largest_weight_bytes: sizes().max().unwrap_or(0),
            overhead_bytes: 3 * code + tokenizer + ring + logits + buffers + threads,
            least_bytes: found.least_bytes.map(|it| it + tokenizer),
            working_bytes: settings.reserve.unwrap_or(aotload::default_reserve(weight_bytes)),
            context,
            engine_memory: found.engine_memory,
        })
    }
}

/// How one client's bad tensor could harm the others.
fn hazard(inspection: &Inspection, survey: &Survey) -> Option<&'static str> {
    let is_integer = |dtype: DType| !dtype.is_inexact() && dtype != DType::Bool;
    // An operator that the artifact calls may take indices too, and assert them itself.
    let may_index =
        inspection.asserts_indices || survey.inputs.iter().any(|it| is_integer(it.dtype()));
    if !inspection.has_input_checks {
        Some("cannot check its inputs, so a wrong shape could crash the server")
    } else if may_index && inspection.device != Device::Cpu {
        Some("may use indices on a GPU, where one out of range would stop every model")
    } else if may_index && inspection.uses_libgomp {
        Some("may use indices on libgomp's threads, where one out of range would end the server")
    } else {
        None
    }
}
