//! What kind of model an artifact is, and what its parts will take in memory.

use std::path::PathBuf;
use std::sync::Arc;

use aotload::manifest::Encoding;
use aotload::{Constant, DType, Device, Inspection, Survey};
use aotload_engine::{EngineOptions, MemoryEstimate};

use super::ModelSettings;
use super::source::Snapshot;
use crate::failure::Failure;
use crate::kind::Kind;
use crate::loader::Examination;
use crate::signature::Signature;
use crate::triton_config::Config;

/// A stack, and the kernels' scratch space.
const THREAD_BYTES: u64 = 1 << 20;

pub struct Profile {
    pub path: PathBuf,
    /// Set if it is one of several in that package.
    pub model: Option<String>,
    /// What `aotload export` called it.
    pub exported_name: Option<String>,
    pub kind: Kind,
    pub config: Arc<Config>,
    /// Those of the configuration that have no effect.
    pub ignored_settings: Vec<String>,
    /// Set if it is called on tensors.
    pub signature: Option<Arc<Signature>>,
    /// Set if it embeds or ranks texts.
    pub encoding: Option<Encoding>,
    /// How many copies answer side by side. The sizes are for all of them.
    pub instances: usize,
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
        let (kind, config) = (Kind::of(&survey.manifest.task), &snapshot.config);
        if let (Kind::Tensors, false, Some(hazard)) =
            (kind, settings.trusts_inputs, hazard(inspection, survey))
        {
            return Err(Failure::new(format!("{} {hazard}", snapshot.path.display()))
                .with_help("serve it with --trust-inputs, if every client can be trusted"));
        }

        let contradiction = |problem| Failure::contradiction(&snapshot.path, problem);
        let signature = (kind == Kind::Tensors)
            .then(|| Signature::new(survey.inputs.clone(), survey.call.clone(), config));
        let signature = signature.transpose().map_err(contradiction)?;

        let sizes = || survey.constants.iter().map(aotload::padded_bytes);
        let weight_bytes = inspection.weight_bytes.max(sizes().sum());
        let is_on_gpu = inspection.device != Device::Cpu;
        let buffers = survey.constants.iter().filter(|it| kind == Kind::Tensors && it.is_buffer());
        let buffers: u64 = buffers.map(Constant::bytes).sum();
        // A state is in one copy, and must see each call once.
        let is_plain = kind == Kind::Tensors && !(settings.is_stateful && buffers > 0);
        let instances = if is_plain { config.instances() } else { 1 };
        let mut ignored_settings = config.ignored(is_on_gpu);
        let unused = [
            ("instance_group.count", instances < config.instances()),
            (
                "dynamic_batching",
                config.dynamic_batching.is_some() && !(is_plain && config.max_batch_size > 0),
            ),
            ("input", kind != Kind::Tensors && !config.input.is_empty()),
            ("output", kind != Kind::Tensors && !config.output.is_empty()),
        ];
        ignored_settings.extend(unused.into_iter().filter(|it| it.1).map(|it| it.0.into()));
        let signature = signature.map(|mut it| {
            it.batching.take_if(|_| !is_plain);
            it
        });
        let copies = instances as u64;
        // It is mapped, and copied for the survey and again to run.
        let code = (snapshot.file_bytes() + inspection.inflated_bytes).saturating_sub(weight_bytes);
        let tokenizer = EngineOptions::tokenizer_memory(found.tokenizer_bytes);
        let ring = if is_on_gpu { found.ring_bytes.min(2 * weight_bytes) } else { 0 };
        let logits = found.engine_memory.map_or(0, |it| it.logits_bytes);
        // A GPU's buffers are put back from the host before each call. On the CPU, a written one
        // takes the place of its part of the file.
        let buffers = buffers * if is_on_gpu { copies } else { copies - 1 };
        let threads = (settings.threads as u64 + copies) * THREAD_BYTES;
        Ok(Self {
            path: snapshot.path.clone(),
            model: snapshot.model.clone(),
            exported_name: survey.manifest.name.clone(),
            kind,
            config: Arc::clone(config),
            ignored_settings,
            signature: signature.map(Arc::new),
            encoding: survey.manifest.encoding().cloned(),
            instances,
            is_on_gpu,
            weight_bytes: weight_bytes * if is_on_gpu { copies } else { 1 },
            largest_weight_bytes: sizes().max().unwrap_or(0),
            overhead_bytes: 3 * code * copies + tokenizer + ring + logits + buffers + threads,
            least_bytes: found.least_bytes.map(|it| it + tokenizer),
            working_bytes: copies
                .saturating_mul(settings.reserve.unwrap_or(aotload::default_reserve(weight_bytes))),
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
