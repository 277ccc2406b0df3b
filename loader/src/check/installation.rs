//! Finds a libtorch, and tells its version, from its files alone.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs, iter};

use aotload_abi::backends::Libtorch;

use super::python::{site_packages, sites_under};
use crate::open::TorchVersions;

/// Names the installation, which ends the search.
const VARIABLE: &str = "AOTLOAD_LIBTORCH";

pub(crate) struct Installation {
    /// The one that holds the libraries, with no links in its path.
    pub folder: PathBuf,
    /// Such as `2.11.0+cu130`.
    pub version: Option<String>,
}

impl Installation {
    /// `path` is the libraries' folder, or one above it up to a Python environment's.
    fn at(path: &Path) -> Option<Self> {
        let roots = [path.into(), path.join("torch")].into_iter();
        let roots = roots.chain(sites_under(path).into_iter().map(|site| site.join("torch")));
        let mut folders = roots.rev().flat_map(|root: PathBuf| [root.join("lib"), root]);
        let folder = folders.find(|folder| folder.join("libtorch_cpu.so").is_file())?;
        let version = version_in(&folder.join(".."));
        // conda's package has links to the libraries.
        let folder = folder.join("libtorch_cpu.so").canonicalize().ok()?.parent()?.into();
        Some(Self { folder, version })
    }

    /// Those to try, in order. An error says why there can be none.
    pub fn candidates(given: Option<&Path>) -> Result<Box<dyn Iterator<Item = Self>>, String> {
        let variable = env::var_os(VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from);
        let loaded = Libtorch::loaded();
        let Some(path) = given.map(Path::to_owned).or(variable).or(loaded.clone()) else {
            let sites = site_packages().into_iter().chain(iter::once_with(pythons_own).flatten());
            return Ok(Box::new(sites.filter_map(|site| Self::at(&site.join("torch")))));
        };
        match (Self::at(&path), loaded) {
            (None, _) => Err(format!("{} has no libtorch_cpu.so", path.display())),
            (Some(found), Some(loaded)) if found.folder != loaded => {
                Err(format!("this process has already loaded the one in {}", loaded.display()))
            }
            (Some(found), _) => Ok(Box::new(iter::once(found))),
        }
    }

    /// Its C interface only grows. All else changes with each version, so `is_exact` asks for the
    /// exporter's own.
    pub fn suits(&self, exporter: TorchVersions, is_exact: bool) -> bool {
        let Some(version) = &self.version else { return !is_exact };
        let mut numbers = version.split('.').map(|it| it.parse::<u32>().unwrap_or(0));
        let minor = match (numbers.next(), numbers.next()) {
            (Some(2), Some(minor)) => minor,
            (major, _) => {
                if major < Some(2) {
                    0
                } else {
                    u32::MAX
                }
            }
        };
        // A nightly build is numbered after the release to come, and may export like the last.
        let is_nightly = version.contains("dev") || version.contains("a0");
        let is_too_new = exporter.last.is_some_and(|last| minor > last + u32::from(is_nightly));
        minor >= exporter.first && !(is_exact && is_too_new)
    }
}

impl fmt::Display for Installation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let version = self.version.as_deref().unwrap_or("of an unknown version");
        write!(formatter, "the libtorch {version} in {}", self.folder.display())
    }
}

fn version_in(root: &Path) -> Option<String> {
    let places = [
        ("version.py", "__version__ = "),
        ("build-version", ""),
        ("share/cmake/Torch/TorchConfigVersion.cmake", "set(PACKAGE_VERSION "),
    ];
    places.into_iter().find_map(|(file, start)| {
        let text = fs::read_to_string(root.join(file)).ok()?;
        let version = text.lines().find_map(|line| line.strip_prefix(start))?;
        Some(version.trim_matches(['\'', '"', ')', ' ']).into())
    })
}

/// Behind a shim such as pyenv's, only Python knows its folder. This does not import torch.
fn pythons_own() -> Option<PathBuf> {
    let script = "import sysconfig; print(sysconfig.get_path('platlib'), end='')";
    let output = Command::new("python3").args(["-I", "-c", script]).stdin(Stdio::null()).output();
    Some(PathBuf::from(String::from_utf8(output.ok()?.stdout).ok()?)).filter(|it| it.is_absolute())
}
