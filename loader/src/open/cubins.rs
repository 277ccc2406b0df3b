//! Finds the GPU code of a CUDA artifact: a cubin for each kernel.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use super::{Artifact, Elf, limits};
use crate::ErrorKind;

const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

/// A kernel's code, known to be as long as its headers say.
pub(crate) struct Cubin<'a> {
    /// The name of its file, or of its kernel if it is embedded.
    pub name: &'a OsStr,
    pub embedded: bool,
    pub bytes: Cow<'a, [u8]>,
}

impl Cubin<'_> {
    /// Such as 90 for `sm_90`. Which byte of `e_flags` holds it depends on the ELF ABI version.
    pub fn architecture(&self) -> Option<u8> {
        const FLAGS: usize = 48;
        match self.bytes.strip_prefix(b"\x7fELF")?.get(4)? {
            7 => self.bytes.get(FLAGS).copied(),
            8 => self.bytes.get(FLAGS + 1).copied(),
            _ => None,
        }
    }
}

/// The artifact knows each by a path of the exporting machine, which is tried last.
pub(crate) fn cubins<'a>(artifact: &Artifact<'a>) -> Result<Vec<Cubin<'a>>, ErrorKind> {
    let path = &artifact.package.path;
    let links_resolved = path.canonicalize().unwrap_or_default();
    let (mut cubins, mut missing) = (embedded(&artifact.elf), Vec::new());
    for export_path in export_paths(&artifact.elf) {
        let Some(name) = export_path.file_name() else { continue };
        let packaged = name.to_str().and_then(|name| artifact.companion(name));
        let places = [path.with_file_name(name), links_resolved.with_file_name(name)];
        let on_disk = || places.into_iter().chain([export_path.into()]).find_map(read);
        match packaged.map(Cow::from).or_else(|| on_disk().map(Cow::from)) {
            Some(bytes) => cubins.push(Cubin { name, embedded: false, bytes }),
            None => missing.push(name.to_string_lossy().into()),
        }
    }
    if !missing.is_empty() {
        return Err(ErrorKind::CubinsMissing(missing));
    }
    match cubins.iter().find(|cubin| !is_whole(&cubin.bytes)) {
        Some(Cubin { name, .. }) => {
            Err(ErrorKind::Damaged(format!("{} is not a whole cubin", name.display())))
        }
        None => Ok(cubins),
    }
}

fn read(path: PathBuf) -> Option<Vec<u8>> {
    let is_one = |file: fs::Metadata| file.is_file() && file.len() <= limits::COMPANION_BYTES;
    fs::metadata(&path).is_ok_and(is_one).then(|| fs::read(path).ok())?
}

fn export_paths<'a>(elf: &Elf<'a>) -> Vec<&'a Path> {
    let found = [".cubin", ".fatbin"].into_iter().flat_map(|suffix| elf.paths_ending(suffix));
    let mut paths = Vec::from_iter(found.map(|path| Path::new(OsStr::from_bytes(path))));
    paths.sort_by_key(|path| path.file_name());
    paths.dedup_by_key(|path| path.file_name());
    paths
}

/// Those that `embed_kernel_binary` links in, between `__NAME_start` and `__NAME_end`.
fn embedded<'a>(elf: &Elf<'a>) -> Vec<Cubin<'a>> {
    let names =
        elf.symbols.iter().filter_map(|it| it.name.strip_prefix("__")?.strip_suffix("_start"));
    let cubin = |name: &'a str| {
        let range = elf.between(&format!("__{name}_start"), &format!("__{name}_end"))?;
        Some(Cubin { name: name.as_ref(), embedded: true, bytes: elf.bytes[range].into() })
    };
    names.filter_map(cubin).filter(|cubin| !cubin.bytes.is_empty()).collect()
}

/// The driver is given no length, and would read past the end of a truncated file.
fn is_whole(bytes: &[u8]) -> bool {
    if bytes.starts_with(FATBIN_MAGIC) {
        let len = bytes.get(8..16).and_then(|len| len.try_into().ok()).map(u64::from_le_bytes);
        return len.is_some_and(|len| len <= bytes.len() as u64 - 16);
    }
    let check = || -> object::Result<()> {
        let header = FileHeader64::<Le>::parse(bytes)?;
        for section in header.section_headers(Le, bytes)? {
            section.data(Le, bytes)?;
        }
        header.program_headers(Le, bytes).map(drop)
    };
    check().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fatbin_must_hold_what_its_header_says() {
        let fatbin = [FATBIN_MAGIC, &[1, 0, 16, 0], &5u64.to_le_bytes(), b"12345"].concat();
        assert!(is_whole(&fatbin));
        assert!((0..fatbin.len()).all(|len| !is_whole(&fatbin[..len])));
    }
}
