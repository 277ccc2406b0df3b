//! Where pip has put the libraries that we can use.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The package folders of the Python environment that this program was started from, of the active
/// one, and then of others on `PATH`.
pub(crate) fn site_packages() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let list = |name| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let on_path = list("PATH").into_iter().filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = own_prefix()
        .into_iter()
        .chain(environments)
        .chain(on_path)
        .chain(variable("HOME").map(|home| home.join(".local")));
    let mut sites = Vec::new();
    for site in list("PYTHONPATH").into_iter().chain(prefixes.flat_map(|it| sites_under(&it))) {
        // A relative folder would run a library from wherever the user happens to be.
        if site.is_absolute() && !sites.contains(&site) {
            sites.push(site);
        }
    }
    sites
}

/// A virtual environment's Python is a link, so only the name that it was started by shows which.
fn own_prefix() -> Option<PathBuf> {
    let program = std::path::absolute(env::args_os().next()?).ok()?;
    let is_this_one = program.canonicalize().ok()? == env::current_exe().ok()?;
    Some(program.ancestors().nth(2).filter(|_| is_this_one)?.into())
}

/// The package folders of one installation or virtual environment.
pub(super) fn sites_under(prefix: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    let sites =
        pythons.flat_map(|it| ["site-packages", "dist-packages"].map(|site| it.path().join(site)));
    sites.filter(|site| site.is_dir()).collect()
}
