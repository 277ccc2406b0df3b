//! Finds the GPU code of a CUDA artifact: a cubin for each kernel.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use super::package::{CUBIN_SUFFIXES, is_cubin};
use super::{Artifact, Elf, limits};
use crate::ErrorKind;

const OPERAND_BYTES: usize = 8;
const FATBIN_MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

/// A kernel's code, known to be as long as its headers say.
pub(crate) struct Cubin<'a> {
    /// The name of its file, or of its kernel if it is embedded.
    pub name: Cow<'a, OsStr>,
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
///
/// A compiler may spread such a path over the operands of several instructions. So all of a
/// package's cubins count, and those beside a library if it has the pieces of their names.
pub(crate) fn cubins<'a>(artifact: &Artifact<'a>) -> Result<Vec<Cubin<'a>>, ErrorKind> {
    let path = &artifact.package.path;
    let links_resolved = path.canonicalize().unwrap_or_default();
    let packaged = artifact.package.companions.iter().filter(|(name, _)| is_cubin(name.as_ref()));
    let mut files: BTreeMap<Cow<OsStr>, Cow<[u8]>> =
        packaged.map(|(name, bytes)| (OsStr::new(name).into(), bytes.into())).collect();
    let mut wanted = Vec::from_iter(export_paths(&artifact.elf).map(PathBuf::from));
    if files.is_empty() {
        let absolute = path::absolute(path).unwrap_or_default();
        let folders = [absolute.parent(), links_resolved.parent()];
        let entries = folders.into_iter().flatten().flat_map(fs::read_dir).flatten().flatten();
        let beside = entries.map(|entry| entry.path()).filter(|it| is_cubin(it));
        let pieces = LazyCell::new(|| pieces_of_text(artifact.elf.code()));
        let named = BTreeSet::from_iter(wanted.iter().map(|it| it.file_name().map(OsString::from)));
        let unnamed = beside.filter(|it| !named.contains(&it.file_name().map(OsString::from)));
        wanted.extend(unnamed.filter(|it| it.file_stem().is_some_and(|it| is_among(&pieces, it))));
    }
    let mut missing = BTreeSet::new();
    for export_path in wanted {
        let Some(name) = export_path.file_name().filter(|it| !files.contains_key(*it)) else {
            continue;
        };
        let places =
            [&path.with_file_name(name), &links_resolved.with_file_name(name), &export_path];
        match places.into_iter().find_map(|it| read(it)) {
            Some(bytes) => _ = files.insert(name.to_owned().into(), bytes.into()),
            None => _ = missing.insert(name.to_string_lossy().into_owned()),
        }
    }
    missing.retain(|name| !files.keys().any(|found| is_garbled(name, found)));
    let mut cubins = embedded(&artifact.elf);
    cubins.extend(files.into_iter().map(|(name, bytes)| Cubin { name, embedded: false, bytes }));
    if !missing.is_empty() {
        return Err(ErrorKind::CubinsMissing(missing.into_iter().collect()));
    }
    match cubins.iter().find(|cubin| !is_whole(&cubin.bytes)) {
        Some(Cubin { name, .. }) => {
            Err(ErrorKind::Damaged(format!("{} is not a whole cubin", name.display())))
        }
        None => Ok(cubins),
    }
}

/// A compiler may copy a path as vectors, the last of which overlaps the one before. Side by side in
/// the file, they spell a name that nothing has, though its end is right.
fn is_garbled(name: &str, real: &OsStr) -> bool {
    const LAST_VECTOR_BYTES: usize = 15;
    name.as_bytes()
        .last_chunk::<LAST_VECTOR_BYTES>()
        .is_some_and(|end| real.as_bytes().ends_with(end))
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let is_one = |file: fs::Metadata| file.is_file() && file.len() <= limits::COMPANION_BYTES;
    fs::metadata(path).is_ok_and(is_one).then(|| fs::read(path).ok())?
}

fn export_paths<'a>(elf: &Elf<'a>) -> impl Iterator<Item = &'a OsStr> {
    CUBIN_SUFFIXES.into_iter().flat_map(|suffix| elf.paths_ending(suffix)).map(OsStr::from_bytes)
}

/// Every stretch of printable characters that is as long as an instruction's operand.
fn pieces_of_text<'a>(code: impl IntoIterator<Item = &'a [u8]>) -> HashSet<&'a [u8]> {
    let texts = code.into_iter().flat_map(|code| code.split(|byte| !byte.is_ascii_graphic()));
    texts.flat_map(|text| text.windows(OPERAND_BYTES)).collect()
}

/// Whether `name` can be cut into such pieces, apart from its two ends.
fn is_among(pieces: &HashSet<&[u8]>, name: &OsStr) -> bool {
    let is_cut_at = |start| {
        name.as_bytes()[start..].chunks_exact(OPERAND_BYTES).all(|piece| pieces.contains(piece))
    };
    name.len() >= 2 * OPERAND_BYTES && (0..OPERAND_BYTES).any(is_cut_at)
}

/// Those that `embed_kernel_binary` links in, between `__NAME_start` and `__NAME_end`.
fn embedded<'a>(elf: &Elf<'a>) -> Vec<Cubin<'a>> {
    let names =
        elf.symbols.iter().filter_map(|it| it.name.strip_prefix("__")?.strip_suffix("_start"));
    let cubin = |name: &'a str| {
        let range = elf.between(&format!("__{name}_start"), &format!("__{name}_end"))?;
        Some(Cubin {
            name: OsStr::new(name).into(),
            embedded: true,
            bytes: elf.bytes[range].into(),
        })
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
    fn a_name_is_found_in_the_operands_of_instructions_wherever_its_path_is_cut() {
        let name = "cjavxrg5mtay2jtef27qj4ki3udstrx4gru2kkrgki44ma2i5hkh";
        for folder_len in 1..20 {
            let path = format!("{}/{name}.cubin", "f".repeat(folder_len));
            let moves = path.as_bytes().chunks(8).map(|operand| [b"\x48\xb8", operand].concat());
            let code = Vec::from_iter(moves.flatten());
            let pieces = pieces_of_text([&code[..]]);
            assert!(is_among(&pieces, name.as_ref()));
            assert!(!is_among(&pieces, name.replace("ki3u", "ki4u").as_ref()));
            assert!(!is_among(&pieces, "other".as_ref()));
        }
    }

    #[test]
    fn a_fatbin_must_hold_what_its_header_says() {
        let fatbin = [FATBIN_MAGIC, &[1, 0, 16, 0], &5u64.to_le_bytes(), b"12345"].concat();
        assert!(is_whole(&fatbin));
        assert!((0..fatbin.len()).all(|len| !is_whole(&fatbin[..len])));
    }
}

#[test]
fn a_name_that_overlapping_vectors_spell_is_not_missing() {
    let real = "cs4gl2xmcpblooz4ha77wpg6bc4d2gmdg7l4ecctgnj5tirpbmdh.cubin".as_ref();
    assert!(is_garbled("cs4gl2xmcpblooz4ha77wpg6bc4d2g4d2gmdg7l4ecctgnj5tirpbmdh.cubin", real));
    assert!(!is_garbled("ctdq5hfal5clgkljxz7vufganakpxndkx4p7jcysgjqhljo2fhyo.cubin", real));
}
