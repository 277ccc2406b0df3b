//! The arguments of every command that loads a model.

use std::path::{Path, PathBuf};

use aotload::{LoadOptions, Model};
use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct LoadArguments {
    #[command(flatten)]
    source: Source,

    /// Where to compute
    #[arg(long, value_enum, default_value_t, help_heading = "Loading")]
    device: DeviceChoice,

    /// Who supplies the operators
    #[arg(long, value_enum, default_value_t, help_heading = "Loading")]
    backend: BackendChoice,

    /// Threads to compute on [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Loading")]
    threads: Option<u16>,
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

#[derive(Clone, Copy, Default, ValueEnum)]
enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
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
        let options = options.threads(self.threads.map_or(0, usize::from));
        // SAFETY: the user asked us to run this file, and each command checks the inputs that it
        // makes against the model.
        unsafe { options.load(self.artifact()) }
    }
}
