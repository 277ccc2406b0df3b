//! Finds a cuBLAS that suits the driver and the card.

use std::env;
use std::ffi::c_int;
use std::path::PathBuf;

use super::Api;
use crate::{Error, GpuProblem, site_packages};

/// Names the library's file, which ends the search.
const OVERRIDE: &str = "AOTLOAD_CUBLAS";

pub(super) fn library(driver_version: c_int, architecture: u32) -> Result<Api, Error> {
    let suits = |version| suits(version, driver_version, architecture);
    let majors = || [13, 12].into_iter().filter(|&major| suits((major, c_int::MAX)));
    let names: Vec<String> = majors().map(|major| format!("libcublas.so.{major}")).collect();
    let chosen = env::var_os(OVERRIDE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let folders = if chosen.is_some() { Vec::new() } else { folders() };
    let found = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));

    let mut rejected = Vec::new();
    for path in chosen.clone().into_iter().chain(found) {
        match Api::open(&path) {
            Ok(api) if suits(api.version) => return Ok(api),
            Ok(Api { version: (major, minor), .. }) => rejected.push(format!(
                "{} is version {major}.{minor}, which does not suit this driver and GPU",
                path.display()
            )),
            Err(Error::Link(_)) if chosen.is_none() && !path.exists() => {}
            Err(error @ Error::Link(_)) => rejected.push(error.to_string()),
            Err(error) => return Err(error),
        }
    }
    if rejected.is_empty() {
        rejected.push(format!("{} was not found", names.join(" or ")));
    }
    Err(GpuProblem::NoCublas(rejected.join("; ")).into())
}

/// A library needs a driver of its own major version. 13 dropped the GPUs before Turing, and 12.8
/// added Blackwell.
fn suits(version: (c_int, c_int), driver_version: c_int, architecture: u32) -> bool {
    match version {
        (13, _) => driver_version >= 13_000 && architecture >= 75,
        (12, minor) => minor >= 8 || architecture < 100,
        _ => false,
    }
}

/// Where to look, in order. The first is empty, which leaves the search to the dynamic linker.
fn folders() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let toolkit = variable("CUDA_HOME").or(variable("CUDA_PATH"));
    let mut folders =
        vec![PathBuf::new(), toolkit.unwrap_or("/usr/local/cuda".into()).join("lib64")];
    folders.extend(variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")));
    for site in site_packages().into_iter().filter(|site| site.join("nvidia").is_dir()) {
        folders.extend(["nvidia/cu13/lib", "nvidia/cublas/lib"].map(|folder| site.join(folder)));
    }
    folders
}

#[cfg(test)]
mod tests {
    use super::suits;

    #[test]
    fn the_version_must_suit_both_the_driver_and_the_card() {
        let usable = |driver, card| [(13, 0), (12, 8), (12, 4)].map(|it| suits(it, driver, card));
        assert_eq!(usable(13_000, 89), [true, true, true]);
        assert_eq!(usable(12_040, 89), [false, true, true]);
        assert_eq!(usable(13_000, 70), [false, true, true]);
        assert_eq!(usable(13_000, 120), [true, true, false]);
    }
}
