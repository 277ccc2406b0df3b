//! Describes an artifact without loading it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aotload_abi::{Gpu, System, needs_libgomp};
use memchr::memmem;

use crate::check::{self, Instructions, Runnable};
use crate::link::Linker;
use crate::open::{self, Artifact, Choice, Package, while_unchanged};
use crate::plan::{Budget, Room};
use crate::{
    Backend, Constant, Device, Error, ErrorKind, Input, LoadOptions, Manifest, MemoryPlan,
    Packaging, WeightLayout, place, plan, survey, threads, weights,
};

/// How Inductor's message starts, on the CPU and on a GPU.
const INDEX_ASSERTION: &str = "index out of bounds";

/// What an artifact's bytes say, from [`LoadOptions::inspect`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// What kind of thing the path names.
    pub packaging: Packaging,
    /// The names of all models in a package.
    pub models: Vec<String>,
    /// The one that the rest is about.
    pub model: Option<String>,
    /// The versions of torch that can have exported it, such as "2.10 to 2.12".
    pub torch_versions: String,
    /// Where it would compute.
    pub device: Device,
    /// Those that its GPU kernels were built for, such as 90 for `sm_90`.
    pub gpu_architectures: Vec<u32>,
    /// The extensions of x86-64 that its code uses, by Rust's names for them, such as `avx2`.
    pub instruction_extensions: Vec<String>,
    /// Where its weights lie.
    pub weight_layout: WeightLayout,
    /// Their size, buffers and padding included.
    pub weight_bytes: u64,
    /// What a load inflates into the temporary folder.
    pub inflated_bytes: u64,
    /// What torch and the exporting program have noted in the package.
    pub metadata: BTreeMap<String, String>,
    /// Whether it can check its inputs.
    pub has_input_checks: bool,
    /// Whether its own kernels assert that an index is in range.
    #[doc(hidden)]
    pub asserts_indices: bool,
    /// Whether its kernels would run on libgomp, where a failed assertion ends the process.
    #[doc(hidden)]
    pub uses_libgomp: bool,
    /// The one that it needs.
    pub backend: Backend,
    /// What it imports that the native backend lacks.
    pub unsupported_imports: Vec<String>,
    /// The operators and other things behind those imports.
    pub needs_libtorch_for: Vec<String>,
    /// The folder of the libtorch that a load would use.
    pub libtorch: Option<PathBuf>,
    /// Why a load with these options would fail here. Some faults show only when its code runs.
    pub problems: Vec<Error>,
}

/// What an artifact's code says of itself, from [`LoadOptions::survey`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Survey {
    /// As [`Model::constants`](crate::Model::constants).
    pub constants: Vec<Constant>,
    /// As [`Model::input_names`](crate::Model::input_names).
    pub input_names: Vec<String>,
    /// As [`Model::output_names`](crate::Model::output_names).
    pub output_names: Vec<String>,
    /// As [`Model::inputs`](crate::Model::inputs).
    pub inputs: Vec<Input>,
    #[doc(hidden)]
    pub manifest: Manifest,
    #[doc(hidden)]
    pub call: crate::CallDescription,
    /// Where a load would put the constants, or why it could not. With no GPU to measure, that is
    /// for one as large as [`LoadOptions::device_memory`], or else large enough.
    pub plan: Result<MemoryPlan, Error>,
}

impl LoadOptions {
    /// Describes an artifact, and checks it against this machine and these options. It runs none
    /// of its code, and none of libtorch's.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// let found = aotload::LoadOptions::new().inspect("fixtures/demo/stories.pt2")?;
    /// assert_eq!((found.backend, found.problems.len()), (aotload::Backend::Native, 0));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<Inspection, Error> {
        self.with_artifact(path.as_ref(), |artifact| self.inspection(path.as_ref(), artifact))
    }

    /// Has an artifact list its constants and inputs, and plans a load. It reads no weights, and
    /// needs neither a GPU nor libtorch.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// // SAFETY: we trust this artifact.
    /// let survey = unsafe { aotload::LoadOptions::new().survey("fixtures/cuda/2.11-bf16.pt2") }?;
    /// assert_eq!(survey.input_names.len(), 2);
    /// assert!(survey.plan?.resident_bytes > 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// It runs the artifact's code, though no kernel. The file must be what AOTInductor compiled.
    pub unsafe fn survey(&self, path: impl AsRef<Path>) -> Result<Survey, Error> {
        self.with_artifact(path.as_ref(), |artifact| {
            let runnable = Runnable::check(artifact, self)?;
            let linker = Linker::new(artifact, &runnable, self);
            // SAFETY: the caller vouches for the code, and the package outlives the image.
            let found = survey::survey(unsafe { survey::link(&linker) }?, artifact, self)?;
            let plan = self
                .trial_plan(artifact, &found)
                .map_err(|kind| Error::of_opening(path.as_ref(), self.model.as_deref(), kind));
            let call = found.signature.describe(&found.call_spec, artifact);
            let survey::Description {
                constants,
                input_names,
                output_names,
                signature,
                manifest,
                ..
            } = found;
            Ok(Survey {
                constants,
                input_names,
                output_names,
                inputs: signature.inputs,
                manifest,
                call,
                plan,
            })
        })
    }

    /// For the command: whether libtorch can call each operator that it would get through the proxy
    /// executor. Only libtorch knows their parameters.
    ///
    /// # Safety
    /// It runs libtorch and the operator libraries, though none of the artifact's code.
    #[doc(hidden)]
    pub unsafe fn check_operators(&self, path: &Path) -> Result<(), Error> {
        self.with_artifact(path, |artifact| {
            let lacking = check::beyond_native(artifact, System::get()?);
            match (Runnable::check(artifact, self), check::choose_backend(artifact, &lacking, self))
            {
                (Ok(runnable), Ok(chosen @ check::Chosen::Libtorch { nodes: Some(_), .. })) => {
                    // SAFETY: the caller's promise.
                    unsafe { Linker::new(artifact, &runnable, self).backend(&chosen) }.map(drop)
                }
                _ => Ok(()),
            }
        })
    }

    /// For the server: a package's models, if a load would have to be told which one it is.
    #[doc(hidden)]
    pub fn models_to_choose_from(&self, path: &Path) -> Vec<String> {
        match Package::open(path, self.choice(Choice::Obvious)) {
            Err(ErrorKind::ModelNotChosen(models)) if self.model.is_none() => models,
            _ => Vec::new(),
        }
    }

    /// For the command: the bytes a second at which an artifact's own weights would be streamed.
    #[doc(hidden)]
    pub fn storage_rate(&self, path: &Path) -> Result<f64, Error> {
        self.with_artifact(path, |artifact| place::storage_rate(&artifact.weights, self))
    }

    /// For the command: the files that a load of `path` reads, apart from other libraries.
    #[doc(hidden)]
    pub fn files_of(&self, path: &Path) -> Result<Vec<PathBuf>, Error> {
        self.with_artifact(path, |artifact| {
            let mut files = weights::files_in(&self.weights)?;
            files.extend(artifact.package.other_paths.iter().map(PathBuf::from));
            let cubins = artifact.is_cuda().then(|| open::cubins(artifact)).transpose()?;
            files.extend(cubins.iter().flatten().map(|it| path.with_file_name(&it.name)));
            files.push(path.into());
            Ok(files)
        })
    }

    fn with_artifact<T>(
        &self,
        path: &Path,
        work: impl FnOnce(&Artifact) -> Result<T, ErrorKind>,
    ) -> Result<T, Error> {
        let outcome = Package::open(path, self.choice(Choice::Any)).and_then(|package| {
            while_unchanged(&package.files(), || work(&Artifact::of(&package)?))
        });
        outcome.map_err(|kind| Error::of_opening(path, self.model.as_deref(), kind))
    }

    fn trial_plan(
        &self,
        artifact: &Artifact,
        found: &survey::Description,
    ) -> Result<MemoryPlan, ErrorKind> {
        if !self.weights.is_empty() {
            weights::for_load(&found.constants, artifact, found.holds_weights, self)?;
        }
        check::found_lacking(&found.constants)
            .map(|it| check::choose_backend(artifact, &it, self))
            .transpose()?;
        let system = System::get()?;
        let threads = threads::Threads::choose(self, artifact, system)?.team;
        let (model, runners) =
            ((&found.constants[..], &found.manifest), self.runners_for(&found.constants)?);
        let budget = Budget::measure(artifact, model, (runners, threads), self);
        let is_native = check::beyond_native(artifact, system).is_empty();
        let backend =
            self.backend.unwrap_or(if is_native { Backend::Native } else { Backend::Libtorch });
        let room = match check::device_for(artifact, self.device)? {
            Device::Cpu => Room::measure(None, budget, self)?,
            device @ Device::Cuda(index) => match Gpu::open(index) {
                Ok(gpu) => Room::measure(Some(&gpu), budget, self)?
                    .with_storage(check::can_use_storage(Some(&gpu), backend)),
                Err(_) => {
                    Room::imagine(device, budget, self)?.with_storage(backend == Backend::Native)
                }
            },
        };
        Ok(plan::plan(&found.constants, &room)?.memory)
    }

    fn inspection(&self, path: &Path, artifact: &Artifact) -> Result<Inspection, ErrorKind> {
        let (package, system) = (artifact.package, System::get()?);
        let (instructions, lacking) =
            (Instructions::of(&artifact.elf), check::beyond_native(artifact, system));
        let backend = if lacking.is_empty() { Backend::Native } else { Backend::Libtorch };
        let mut problems = Vec::new();
        if self.model.is_none() && !package.has_obvious_model() {
            problems.push(ErrorKind::ModelNotChosen(package.models.clone()));
        }
        let own = if artifact.is_cuda() { Device::Cuda(0) } else { Device::Cpu };
        let device = noted(check::device_for(artifact, self.device), &mut problems).unwrap_or(own);
        noted(instructions.check(), &mut problems);
        noted(
            check::check_libraries(&artifact.elf, system, &self.operator_libraries),
            &mut problems,
        );
        noted(check::check_weights(artifact, self), &mut problems);
        let chosen = noted(check::choose_backend(artifact, &lacking, self), &mut problems);
        noted(threads::Threads::choose(self, artifact, system), &mut problems);
        let would_run_on = chosen.as_ref().map_or(backend, check::Chosen::backend);
        let mut gpu_architectures = Vec::new();
        let mut asserts_indices = artifact.elf.mentions(INDEX_ASSERTION);
        if let Device::Cuda(index) = device {
            let cubins = noted(open::cubins(artifact), &mut problems);
            let all = cubins.iter().flatten().filter_map(|cubin| cubin.architecture());
            gpu_architectures.extend(all.map(u32::from));
            gpu_architectures.sort_unstable();
            gpu_architectures.dedup();
            let asserts = |code: &[u8]| memmem::find(code, INDEX_ASSERTION.as_bytes()).is_some();
            asserts_indices |= cubins.iter().flatten().any(|cubin| asserts(&cubin.bytes));
            let gpu = match cubins {
                Some(_) => check::ready_gpu(artifact, would_run_on, index),
                None => Gpu::open(index).map_err(ErrorKind::from),
            };
            noted(gpu, &mut problems);
        }
        Ok(Inspection {
            packaging: package.packaging,
            models: package.models.clone(),
            model: package.model.clone(),
            torch_versions: artifact.versions.to_string(),
            device,
            gpu_architectures,
            instruction_extensions: instructions.names().map(String::from).collect(),
            weight_layout: artifact.layout,
            weight_bytes: match artifact.layout {
                WeightLayout::Pickled => {
                    package.pickled.values().map(|it| it.part.range.len() as u64).sum()
                }
                _ if artifact.holds_weights() => artifact.weights.range.len() as u64,
                _ => 0,
            },
            inflated_bytes: package.inflated_bytes(),
            metadata: artifact.metadata.clone(),
            has_input_checks: artifact.has_input_checks(),
            asserts_indices,
            uses_libgomp: needs_libgomp(artifact.elf.imports().map(|it| it.name)),
            backend,
            needs_libtorch_for: check::summary(artifact, &lacking),
            unsupported_imports: lacking,
            libtorch: chosen.and_then(|chosen| chosen.libtorch_folder()),
            problems: problems.into_iter().map(|kind| Error::with_path(path, kind)).collect(),
        })
    }
}

fn noted<T>(outcome: Result<T, ErrorKind>, problems: &mut Vec<ErrorKind>) -> Option<T> {
    outcome.map_err(|problem| problems.push(problem)).ok()
}
