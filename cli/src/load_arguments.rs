//! The arguments of every command that loads a model.

use std::path::{Path, PathBuf};

use aotload::{Device, LoadMode, LoadOptions, Model};
use clap::{Args, ValueEnum};

use crate::failure::tell;
use crate::progress::LoadBar;

#[derive(Args)]
pub struct LoadArguments {
    #[command(flatten)]
    source: Source,

    /// Where to compute: auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = device_choice, help_heading = "Loading")]
    device: DeviceChoice,

    /// Who supplies the operators
    #[arg(long, value_enum, default_value_t, help_heading = "Loading")]
    backend: BackendChoice,

    /// Threads to compute on [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Loading")]
    threads: Option<u16>,

    /// How weights are read on their way to a GPU
    #[arg(long, value_enum, value_name = "MODE", default_value_t, help_heading = "Loading")]
    load_mode: ModeChoice,

    /// The most that goes to a GPU in one copy [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = chunk_size, help_heading = "Loading")]
    chunk_size: Option<usize>,

    /// Threads that read weights for a GPU [default: one for each CPU, from 4 to 12]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256), help_heading = "Loading")]
    readers: Option<u16>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Source {
    /// The .so or .pt2 file
    artifact: Option<PathBuf>,

    /// torchchat's way to give the artifact
    #[arg(long, visible_alias = "aoti-package-path", value_name = "ARTIFACT")]
    dso_path: Option<PathBuf>,
}

/// `None` is `auto`.
#[derive(Clone, Copy)]
struct DeviceChoice(Option<Device>);

fn device_choice(text: &str) -> Result<DeviceChoice, aotload::Error> {
    (text != "auto").then(|| text.parse()).transpose().map(DeviceChoice)
}

/// `512MiB`, `24GB`, `24g` or bytes. A unit with no `B` is binary, as it is for docker.
pub fn size(text: &str) -> Result<u64, parse_size::Error> {
    let config = parse_size::Config::new();
    if text.ends_with(['b', 'B']) { config } else { config.with_binary() }.parse_size(text)
}

fn chunk_size(text: &str) -> Result<usize, String> {
    match size(text).map_err(|error| error.to_string())? {
        bytes @ 0x1000..=0x4000_0000 => Ok(bytes as usize),
        _ => Err("a chunk is from 4KiB to 1GiB".into()),
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum ModeChoice {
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

impl ModeChoice {
    fn mode(self) -> Option<LoadMode> {
        match self {
            Self::Auto => None,
            Self::Mmap => Some(LoadMode::Mmap),
            Self::Read => Some(LoadMode::Read),
            Self::Direct => Some(LoadMode::Direct),
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum BackendChoice {
    #[default]
    Auto,
    Native,
}

impl LoadArguments {
    pub fn artifact(&self) -> &Path {
        let Source { artifact, dso_path } = &self.source;
        artifact.as_deref().or(dso_path.as_deref()).unwrap_or(Path::new(""))
    }

    /// Loads the artifact with these arguments on top of `options`.
    pub fn load(&self, options: LoadOptions) -> Result<Model, aotload::Error> {
        let bar = LoadBar::new();
        let mut options = options
            .threads(self.threads.map_or(0, usize::from))
            .chunk_bytes(self.chunk_size.unwrap_or(0))
            .readers(self.readers.map_or(0, usize::from))
            .on_progress(bar.observer());
        if let DeviceChoice(Some(device)) = self.device {
            options = options.device(device);
        }
        if let Some(mode) = self.load_mode.mode() {
            options = options.load_mode(mode);
        }
        // SAFETY: the user asked us to run this file, and each command checks the inputs that it
        // makes against the model.
        let model = unsafe { options.load(self.artifact()) }?;
        if let (Some(mode @ (LoadMode::Read | LoadMode::Direct)), None) =
            (self.load_mode.mode(), &model.report().gpu)
        {
            tell(format_args!(
                "note: --load-mode {mode} is for a GPU; on the CPU, weights stay mapped"
            ));
        }
        Ok(model)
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
