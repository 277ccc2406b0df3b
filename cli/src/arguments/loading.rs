//! The flags that say how any artifact is loaded.

#![expect(unsafe_code, reason = "here the command line becomes consent to run an artifact's code")]

use std::path::{Path, PathBuf};

use aotload::{Backend, ByteSize, Device, LoadMode, LoadOptions, LoadReport, Model};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::process::crash::{self, Suspect};
use crate::terminal::logging::log;
use crate::terminal::progress;

// What holds for every load of a command.
#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Loading")]
pub struct Loading {
    /// Which of a package's models [default: its only one, or the one called model]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,

    /// Weights to use in place of the artifact's, if it has any: a file or a folder; repeatable
    #[arg(long, value_name = "FILE.safetensors")]
    pub weights: Vec<PathBuf>,

    /// Where to compute: auto, cpu, cuda or cuda:N
    #[arg(long, default_value = AUTO, value_parser = device)]
    pub device: String,

    /// Who supplies the operators
    #[arg(long, value_enum, default_value_t)]
    backend: BackendChoice,

    /// A Python environment, its torch folder, or a libtorch [default: $AOTLOAD_LIBTORCH, or the active environment]
    #[arg(long, value_name = "DIR")]
    libtorch: Option<PathBuf>,

    /// A library of custom operators for libtorch; repeatable
    #[arg(long, value_name = "FILE.so")]
    pub op_library: Vec<PathBuf>,

    /// Threads to compute on [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// The cores of the machine that exported a bare .so, which its kernels have room for [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    exporter_cores: Option<u16>,

    /// The most that the model may allocate on its GPU [default: all that is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub device_memory: Option<u64>,

    /// What the weights must leave for working memory [default: on a GPU 1/32 of them, at least 64MiB; on the CPU 1/8 of --memory, 16MiB to 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub reserve: Option<u64>,

    /// Keep weights that do not fit on the GPU in host memory or in storage, at a lower speed
    #[arg(long)]
    pub offload: bool,

    /// Make each call that repeats one launch of a CUDA graph [default: for language models]
    #[arg(long, overrides_with = "no_cuda_graphs")]
    cuda_graphs: bool,

    /// Launch each kernel by itself
    #[arg(long)]
    no_cuda_graphs: bool,

    /// The most that goes to a GPU in one copy [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = chunk_size)]
    chunk_size: Option<usize>,

    /// Threads that read weights [default: one for each CPU, up to 12; at least 4 from storage]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    readers: Option<u16>,
}

const AUTO: &str = "auto";

fn device(text: &str) -> Result<String, aotload::Error> {
    // The other is torchchat's word for it.
    if [AUTO, "fast"].contains(&text) {
        Ok(AUTO.into())
    } else {
        text.parse().map(|it: Device| it.to_string())
    }
}

pub fn size(text: &str) -> Result<u64, aotload::Error> {
    text.parse().map(|aotload::ByteSize(bytes)| bytes)
}

fn chunk_size(text: &str) -> Result<usize, String> {
    match size(text).map_err(|error| error.to_string())? {
        bytes @ 0x1000..=0x4000_0000 => Ok(bytes as usize),
        _ => Err("a chunk is from 4KiB to 1GiB".into()),
    }
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// read if the file is mostly cached, and otherwise direct
    #[default]
    Auto,
    /// Copy out of a mapping, releasing its pages on the way
    Mmap,
    /// Read through the page cache
    Read,
    /// Read with O_DIRECT, which leaves the page cache alone
    Direct,
}

impl Mode {
    fn chosen(self) -> Option<LoadMode> {
        match self {
            Self::Auto => None,
            Self::Mmap => Some(LoadMode::Mmap),
            Self::Read => Some(LoadMode::Read),
            Self::Direct => Some(LoadMode::Direct),
        }
    }

    pub fn name(self) -> String {
        self.chosen().map_or(AUTO.into(), |mode| mode.to_string())
    }
}

/// The mode that a load really used.
pub fn mode_used(report: &LoadReport) -> LoadMode {
    report.gpu.as_ref().map_or(LoadMode::Mmap, |gpu| gpu.upload.mode)
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum BackendChoice {
    /// native if it has all that the artifact needs, and otherwise libtorch
    #[default]
    Auto,
    /// aotload's own
    Native,
    /// PyTorch's
    Libtorch,
}

impl Loading {
    /// Loads `artifact` with these arguments on top of `options`.
    pub fn load(
        &self,
        artifact: &Path,
        mode: Mode,
        options: LoadOptions,
    ) -> Result<Model, aotload::Error> {
        let options = self.apply(options, mode)?;
        let has_budget = options.stated_memory().is_some();
        crash::suspect(Suspect::Artifact);
        // SAFETY: the user asked us to run this file, and vouches for the inputs that they bring.
        // Each command checks those that it makes against the model.
        let model = unsafe { options.load(artifact) }?;
        self.remark_on(model.report(), mode, has_budget);
        Ok(model)
    }

    pub(super) fn apply(
        &self,
        options: LoadOptions,
        mode: Mode,
    ) -> Result<LoadOptions, aotload::Error> {
        let mut options = options
            .threads(self.threads.map_or(0, usize::from))
            .chunk_bytes(self.chunk_size.unwrap_or(0))
            .readers(self.readers.map_or(0, usize::from))
            .offload(self.offload)
            .on_progress(progress::upload_observer());
        options = self
            .exporter_cores
            .map(usize::from)
            .into_iter()
            .fold(options, LoadOptions::exporter_cores);
        if self.cuda_graphs || self.no_cuda_graphs {
            options = options.cuda_graphs(self.cuda_graphs);
        }
        options = self.model.iter().fold(options, LoadOptions::model);
        options = self.weights.iter().fold(options, LoadOptions::weights);
        options = self.libtorch.iter().fold(options, LoadOptions::libtorch);
        options = self.op_library.iter().fold(options, LoadOptions::operator_library);
        options = match self.backend {
            BackendChoice::Auto => options,
            BackendChoice::Native => options.backend(Backend::Native),
            BackendChoice::Libtorch => options.backend(Backend::Libtorch),
        };
        if self.device != AUTO {
            options = options.device(self.device.parse()?);
        }
        if let Some(mode) = mode.chosen() {
            options = options.load_mode(mode);
        }
        if let Some(bytes) = self.device_memory {
            options = options.device_memory(bytes);
        }
        if let Some(bytes) = self.reserve {
            options = options.reserve(bytes);
        }
        Ok(options)
    }

    pub(super) fn remark_on(&self, report: &LoadReport, mode: Mode, has_budget: bool) {
        warn_of_costs(report);
        let fits = report.paged_bytes == 0;
        let for_gpus = [
            (matches!(mode, Mode::Read | Mode::Direct) && fits, "--load-mode"),
            (self.device_memory.is_some(), "--device-memory"),
            (self.reserve.is_some() && fits && !has_budget, "--reserve"),
            (self.offload, "--offload"),
        ];
        for (_, flag) in for_gpus.iter().filter(|(is_given, _)| *is_given && report.gpu.is_none()) {
            log(format_args!("note: {flag} is for a GPU; on the CPU, weights stay mapped"));
        }
    }
}

pub fn warn_of_costs(report: &LoadReport) {
    if report.call_read_bytes > 0 {
        log(format_args!(
            "note: {} of the weights do not fit in memory, so each call reads about {} from storage",
            ByteSize(report.paged_bytes),
            ByteSize(report.call_read_bytes)
        ));
    }
    if report.kernel_threads < report.threads {
        log(format_args!(
            "note: the artifact's own kernels get {} of the {} threads, which is all that they are known to have room for; for a bare .so, give --exporter-cores",
            report.kernel_threads, report.threads
        ));
    }
    if report.inflated_bytes > 0 {
        log(format_args!(
            "warning: the package is compressed, so each load inflates {} into the temporary folder; unzip it and give the folder",
            ByteSize(report.inflated_bytes)
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_read_in_every_form() {
        let sizes = ["512MiB", "24GB", "24g", "1.5 GiB", "4096"].map(|text| size(text).unwrap());
        assert_eq!(sizes, [512 << 20, 24_000_000_000, 24 << 30, 3 << 29, 4096]);
        assert!(["", "-1", "12 cards", "1e30"].iter().all(|text| size(text).is_err()));
    }
}
