//! Finds the GPU code of a CUDA artifact: a cubin for each kernel.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memchr::memmem;
use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use super::{Artifact, Elf};
use crate::ErrorKind;

const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

/// A kernel's code, known to be as long as its headers say.
pub(crate) struct Cubin<'a> {
    /// The name of its file, or of its kernel if it is embedded.
    pub name: &'a OsStr,
    pub embedded: bool,
    pub bytes: Cow<'a, [u8]>,
}

/// The artifact knows each by a path of the exporting machine, which is tried last.
pub(crate) fn cubins<'a>(
    artifact: &Artifact<'a>,
    path: &Path,
) -> Result<Vec<Cubin<'a>>, ErrorKind> {
    let links_resolved = path.canonicalize().unwrap_or_default();
    let (mut cubins, mut missing) = (embedded(&artifact.elf), Vec::new());
    for export_path in export_paths(artifact.elf.code().map(|part| &artifact.elf.bytes[part])) {
        let Some(name) = export_path.file_name() else { continue };
        let packaged = artifact.packaged_cubins.iter().find(|(member, _)| name == &**member);
        let places = [path.with_file_name(name), links_resolved.with_file_name(name)];
        let on_disk = || places.into_iter().chain([export_path.into()]).find_map(read);
        match packaged.map(|(_, bytes)| Cow::from(*bytes)).or_else(|| on_disk().map(Cow::from)) {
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
    path.is_file().then(|| fs::read(path).ok())?
}

/// The C strings of the code that are paths of such files.
fn export_paths<'a>(code: impl IntoIterator<Item = &'a [u8]>) -> Vec<&'a Path> {
    let mut paths = Vec::new();
    for code in code {
        for suffix in [&b".cubin\0"[..], b".fatbin\0"] {
            for found in memmem::find_iter(code, suffix) {
                // What lies before a string need not end in a NUL.
                let text = code[..found + suffix.len() - 1].rsplit(u8::is_ascii_control).next();
                let path = text.and_then(|text| text.get(memchr::memchr(b'/', text)?..));
                paths.extend(path.map(|path| Path::new(OsStr::from_bytes(path))));
            }
        }
    }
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
    fn a_path_is_found_once_whatever_lies_before_it() {
        let code = b"\x01\x80?/tmp/my dir/b.cubin\0.cubin\0/x/a.fatbin\0/y/b.cubin\0/c.cubins\0";
        assert_eq!(
            export_paths([&code[..]]),
            ["/x/a.fatbin", "/tmp/my dir/b.cubin"].map(Path::new)
        );
    }

    #[test]
    fn a_fatbin_must_hold_what_its_header_says() {
        let fatbin = [FATBIN_MAGIC, &[1, 0, 16, 0], &5u64.to_le_bytes(), b"12345"].concat();
        assert!(is_whole(&fatbin));
        assert!((0..fatbin.len()).all(|len| !is_whole(&fatbin[..len])));
    }
}
