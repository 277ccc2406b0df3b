//! Finds a cuBLAS that suits the driver and the card.

use std::env;
use std::ffi::c_int;
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::api::{Api, Rejection};
use crate::{Error, GpuFacts, GpuProblem};

/// Names the library's file, which ends the search.
const OVERRIDE: &str = "AOTLOAD_CUBLAS";

pub(crate) fn library(facts: &GpuFacts, site_packages: &[PathBuf]) -> Result<Api, Error> {
    let suits = |version| suits(version, facts.driver_version, facts.architecture);
    let majors = || [13, 12].into_iter().filter(|&major| suits((major, c_int::MAX)));
    let names: Vec<String> = majors().map(|major| format!("libcublas.so.{major}")).collect();
    let chosen = env::var_os(OVERRIDE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let folders = if chosen.is_some() { Vec::new() } else { folders(site_packages) };
    let found = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    // The process's own comes first, since its cuBLASLt is the only one that can be linked to.
    let loaded = names.iter().filter(|name| chosen.is_none() && is_loaded(name)).map(PathBuf::from);

    let mut rejected = Vec::new();
    for path in chosen.clone().into_iter().chain(loaded).chain(found) {
        match Api::open(&path, suits) {
            Ok(api) => return Ok(api),
            Err(Rejection::Failed(error)) => return Err(error),
            Err(Rejection::Unlinkable(_)) if chosen.is_none() && !path.is_file() => {}
            Err(rejection) => rejected.push(rejection.to_string()),
        }
    }
    if rejected.is_empty() {
        rejected.push(format!("{} was not found", names.join(" or ")));
    }
    Err(GpuProblem::NoCublas(rejected.join("; ")).into())
}

fn is_loaded(name: &str) -> bool {
    // SAFETY: with this flag nothing is loaded.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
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

/// Where to look, in order. The empty one leaves the search to the dynamic linker, which would not
/// say in which folder of `LD_LIBRARY_PATH` it will find the library, and so its cuBLASLt.
fn folders(site_packages: &[PathBuf]) -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let toolkit = variable("CUDA_HOME").or(variable("CUDA_PATH"));
    let mut folders = Vec::from_iter(variable("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
    folders.extend([PathBuf::new(), toolkit.unwrap_or("/usr/local/cuda".into()).join("lib64")]);
    folders.extend(variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")));
    for site in site_packages.iter().filter(|site| site.join("nvidia").is_dir()) {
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
