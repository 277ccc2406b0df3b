//! Lets a command take a name on Hugging Face, or a checkpoint's folder, in place of an artifact.
//! The first use exports it into the cache.

mod key;
pub mod store;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aotload::{Device, GpuFacts};
use clap::Args;

use self::key::Key;
use self::store::{Entry, Store};
use crate::export::checkpoint::Checkpoint;
use crate::export::exporter::{self, ExportJob, Interrupted, Options};
use crate::export::hub;
use crate::export::python::Search;
use crate::terminal::logging::log;

// torchchat has the first three too, with other values, which an artifact ignores. So the values
// are checked only when there is something to export.
#[derive(Args, Clone)]
#[command(next_help_heading = "Exporting a name or a checkpoint")]
pub struct ExportArguments {
    /// Keep the weights in fewer bits
    #[arg(long, value_name = "int8|int4", overrides_with = "quantize")]
    quantize: Option<String>,

    /// The type of a language model's weights and KV cache [default: bf16]
    #[arg(long, value_name = "bf16|fp16|fp32", overrides_with = "dtype")]
    dtype: Option<String>,

    /// The context, in tokens [default: the model's own]
    #[arg(long, value_name = "N", overrides_with = "max_seq_length")]
    max_seq_length: Option<String>,

    /// A branch, tag or commit on Hugging Face [default: main]
    #[arg(long, value_name = "R", value_parser = hub::revision)]
    revision: Option<String>,

    /// A Python that has PyTorch [default: the active one, or else one that is set up with uv]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
}

impl ExportArguments {
    /// The cache's package for `model`, which is exported now if it is not there. `None` if `model`
    /// is an artifact, or is `None` because a flag gives one. `device` is the value of `--device`.
    pub fn package_for(&self, model: Option<&Path>, device: &str) -> Result<Option<PathBuf>> {
        let Some(source) = model.map(Checkpoint::to_run).transpose()?.flatten() else {
            self.note_ignored();
            return Ok(None);
        };
        let gpu = match device.parse() {
            Ok(Device::Cuda(index)) => Some(GpuFacts::of(index)?),
            _ => None,
        };
        source.check(self.revision.as_deref())?;
        let (store, options) = (Store::open()?, self.options(gpu.as_ref())?);
        let exporter = OnDemand {
            arguments: self,
            device: gpu.map_or(Device::Cpu, |it| Device::Cuda(it.index)),
        };
        let entry = match &source {
            Checkpoint::Hub(name) => exporter.of_name(&store, name, options),
            Checkpoint::Folder(path) => exporter.of_folder(&store, path, options),
        };
        Ok(Some(entry?.path))
    }

    fn note_ignored(&self) {
        let flags = [
            ("dtype", self.dtype.is_some()),
            ("quantize", self.quantize.is_some()),
            ("max-seq-length", self.max_seq_length.is_some()),
            ("revision", self.revision.is_some()),
            ("python", self.python.is_some()),
        ];
        for (name, _) in flags.iter().filter(|(_, is_given)| *is_given) {
            log(format_args!("note: --{name} only matters at export, and is ignored"));
        }
    }

    fn options(&self, gpu: Option<&GpuFacts>) -> Result<Options> {
        let dtype = exporter::dtype(self.dtype.as_deref().unwrap_or("bf16"));
        let context = self.max_seq_length.as_deref().map(exporter::context).transpose();
        ensure!(
            self.quantize.as_deref().is_none_or(|it| exporter::QUANTIZATIONS.contains(&it)),
            "--quantize: expected int8 or int4"
        );
        Ok(Options {
            format: 2,
            gpu: gpu.map(|it| format!("sm_{}", it.architecture)),
            dtype: dtype.map_err(|problem| anyhow!("--dtype: {problem}"))?.into(),
            quantize: self.quantize.clone(),
            context: context.map_err(|problem| anyhow!("--max-seq-length: {problem}"))?,
        })
    }
}

struct OnDemand<'a> {
    arguments: &'a ExportArguments,
    device: Device,
}

impl OnDemand<'_> {
    /// The hub is asked only if the package is not there.
    fn of_name(&self, store: &Store, name: &str, options: Options) -> Result<Entry> {
        let revision = self.arguments.revision.as_deref().unwrap_or(hub::MAIN);
        let mut known = store.entries()?;
        known.retain(|it| it.key.model.eq_ignore_ascii_case(name) && it.is_of(revision));
        let key = Key::new(name, String::new(), options)?;
        let variants = known.iter().filter(|it| it.key.is_variant_of(&key));
        if let Some(entry) = variants.max_by_key(|it| it.key.exporter) {
            return self.renewed(store, entry, Some(&entry.key.revision));
        }
        let (commit, is_offline) = match hub::commit_of(name, revision) {
            Ok(commit) => (commit, false),
            Err(failure) => {
                // A download by commit, as ours are, does not record the branch.
                let commits = known.iter().map(|it| &*it.key.revision);
                let found = commits.chain([revision]).find_map(|it| hub::downloaded(name, it));
                let commit = found.ok_or(failure)?;
                log(format_args!(
                    "note: the hub does not give {name}, so the downloaded files are used"
                ));
                (commit, true)
            }
        };
        let key = Key { revision: commit, ..key };
        store.obtain(&key, Some(revision), |output| {
            self.export(&key, Some(&key.revision), output, is_offline)
        })
    }

    fn of_folder(&self, store: &Store, path: &str, options: Options) -> Result<Entry> {
        let key = Key::new(path, key::fingerprint(path.as_ref())?, options)?;
        let mut known = store.entries()?;
        known.retain(|it| (&it.key.model, &it.key.revision) == (&key.model, &key.revision));
        // The first exporter left an adapter out.
        let has_adapter = Path::new(path).join(hub::ADAPTER_CONFIG).exists();
        known
            .retain(|it| it.key.is_variant_of(&key) && (it.key.exporter.is_some() || !has_adapter));
        if let Some(entry) = known.iter().max_by_key(|it| it.key.exporter) {
            return self.renewed(store, entry, None);
        }
        store.obtain(&key, None, |output| {
            self.export(&key, None, output, false)?;
            ensure!(
                key::fingerprint(path.as_ref())? == key.revision,
                "the files in {path} changed during the export; run this again"
            );
            // The files that these were made from are gone.
            let mut outdated = store.entries()?;
            outdated.retain(|it| it.key.model == key.model && it.key.revision != key.revision);
            outdated.iter().try_for_each(|it| store.remove(it.folder()).map(drop))
        })
    }

    /// Exports the same files again if the exporter has been fixed since, and if it can.
    fn renewed(&self, store: &Store, old: &Entry, commit: Option<&str>) -> Result<Entry> {
        if !old.key.is_outdated() {
            return Ok(old.clone());
        }
        let key = Key { exporter: Some(exporter::VERSION), ..old.key.clone() };
        let renew = || {
            let python = Search::start(self.arguments.python.as_deref(), self.device)?;
            ensure!(!python.would_install_torch(), "there is no PyTorch; give --python");
            let mut entry =
                store.obtain(&key, None, |output| self.export(&key, commit, output, false))?;
            for name in &old.refs {
                entry = store.obtain(&key, Some(name), |_| bail!("its package is gone"))?;
            }
            store.remove(old.folder()).map(|_| entry)
        };
        renew().or_else(|error| {
            ensure!(!error.is::<Interrupted>(), error);
            let model = &key.model;
            log(format_args!(
                "note: an older export of {model} is used, which may lack fixes: {error:#}"
            ));
            Ok(old.clone())
        })
    }

    fn export(
        &self,
        key: &Key,
        revision: Option<&str>,
        output: &Path,
        is_offline: bool,
    ) -> Result<()> {
        let python = Search::start(self.arguments.python.as_deref(), self.device)?;
        log(format_args!("exporting {} into the cache; later runs start at once", key.model));
        let job = ExportJob {
            model: &key.model,
            revision,
            adapter: None,
            output,
            device: self.device.to_string(),
            cpu: None,
            options: &key.options,
            quiet_output: true,
        };
        let mut command = job.command(&python.finish()?)?;
        command.envs(is_offline.then_some(("HF_HUB_OFFLINE", "1")));
        exporter::run(command).with_context(|| format!("{} was not exported", key.model))
    }
}
