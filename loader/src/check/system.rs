//! Whether this machine has the libraries that an artifact names, found without opening any.

use std::path::{Path, PathBuf};
use std::{env, fs};

use aotload_abi::System;
use memchr::memmem;
use object::elf::STB_WEAK;

use crate::ErrorKind;
use crate::open::{Elf, Symbol};

/// The starts of the names of those that we stand in for, or open ourselves.
const REPLACED: [&str; 4] = ["libtorch", "libc10", "libcuda.so", "libcudart.so"];
/// Those that [`System`] has opened.
const OPEN: [&str; 6] = [
    "libc.so.6",
    "libm.so.6",
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "libgomp.so.1",
    "ld-linux-x86-64.so.2",
];

pub(crate) fn is_replaced(library: &str, operator_libraries: &[PathBuf]) -> bool {
    let is_given = |path: &PathBuf| path.file_name() == Path::new(library).file_name();
    REPLACED.iter().any(|start| library.starts_with(start))
        || operator_libraries.iter().any(is_given)
}

/// Whether the backend must supply an import. libtorch gives no symbol a version.
pub(crate) fn is_torchs(import: &Symbol, system: &System) -> bool {
    import.version.is_none()
        && import.entry.st_info.st_bind() != STB_WEAK
        && !system.defines(import.name, None)
}

pub(crate) fn check_libraries(
    elf: &Elf,
    system: &System,
    operator_libraries: &[PathBuf],
) -> Result<(), ErrorKind> {
    let mut needed =
        elf.dynamics.iter().filter_map(|it| it.needed()).filter(|it| !OPEN.contains(it));
    if let Some(name) =
        needed.find(|it| !is_replaced(it, operator_libraries) && !is_installed(it, elf))
    {
        return Err(ErrorKind::LibraryMissing(name.into()));
    }
    for import in elf.imports().filter(|import| import.entry.st_info.st_bind() != STB_WEAK) {
        if let Some((version, library)) = import.version
            && OPEN.contains(&library)
            && !system.defines(import.name, Some(version))
        {
            return Err(ErrorKind::Link(format!(
                "it needs a {library} with {version}, and this machine's is older"
            )));
        }
    }
    Ok(())
}

/// Looks where the dynamic linker would.
fn is_installed(name: &str, elf: &Elf) -> bool {
    const USUAL: &str = "/lib64:/usr/lib64:/lib:/usr/lib:/usr/lib/x86_64-linux-gnu";
    let variable = env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let lists = elf.dynamics.iter().filter_map(|it| it.search_path()).chain([&*variable, USUAL]);
    let is_cached =
        |cache: Vec<u8>| memmem::find(&cache, format!("/{name}\0").as_bytes()).is_some();
    lists.flat_map(|list| list.split(':')).any(|folder| Path::new(folder).join(name).is_file())
        || fs::read("/etc/ld.so.cache").is_ok_and(is_cached)
}
