//! Reads an artifact's shared library: its segments, symbols, dependencies and weights.

use std::collections::HashMap;
use std::ops::Range;

use memchr::memmem;
use object::LittleEndian as Le;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

use super::limits;
use crate::ErrorKind;

pub(crate) const WEIGHTS_SYMBOL: &str = "_binary_constants_bin_start";
const WEIGHTS_END_SYMBOL: &str = "_binary_constants_bin_end";
const ENTRY_POINT: &str = "AOTInductorModelContainerRun";

/// An entry of the dynamic symbol table.
pub(crate) struct Symbol<'a> {
    pub name: &'a str,
    pub entry: &'a Sym64<Le>,
    /// The version that it asks for, and the library that must have that.
    pub version: Option<(&'a str, &'a str)>,
}

impl Symbol<'_> {
    pub fn is_import(&self) -> bool {
        self.entry.is_undefined(Le) && !self.name.is_empty()
    }
}

/// An entry of the dynamic section.
pub(crate) struct Dynamic<'a> {
    pub entry: &'a Dyn64<Le>,
    /// The name of a library, or folders to look in, if the entry has that.
    text: Option<&'a str>,
}

impl<'a> Dynamic<'a> {
    /// The library that it asks for, if it does.
    pub fn needed(&self) -> Option<&'a str> {
        self.text.filter(|_| self.entry.d_tag.get(Le) == elf::DT_NEEDED)
    }

    pub fn search_path(&self) -> Option<&'a str> {
        self.text.filter(|_| self.needed().is_none())
    }
}

/// The parts of the library that linking needs. Each is a reference into `bytes`.
pub(crate) struct Elf<'a> {
    pub bytes: &'a [u8],
    pub segments: &'a [ProgramHeader64<Le>],
    pub symbols: Vec<Symbol<'a>>,
    /// The whole section, with its terminator and any spare entries.
    pub dynamics: Vec<Dynamic<'a>>,
    /// The sections that hold instructions.
    pub instructions: Vec<&'a [u8]>,
    definitions: HashMap<&'a str, &'a Sym64<Le>>,
    /// The end of what the dynamic linker reads.
    loaded_len: usize,
    pub weights: Range<usize>,
    /// Whether the weights follow the library, which maps them itself.
    pub weights_appended: bool,
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ErrorKind> {
        let header = parse_header(bytes)?;
        let mut elf = Self::parse_tables(header, bytes)?;
        elf.loaded_len = elf.check_segments()?;
        if !elf.defines(ENTRY_POINT) {
            return Err(ErrorKind::NotAnArtifact(format!(
                "a program or library without {ENTRY_POINT}"
            )));
        }
        elf.find_weights()?;
        Ok(elf)
    }

    fn parse_tables(header: &'a FileHeader64<Le>, bytes: &'a [u8]) -> Result<Self, ErrorKind> {
        let damaged = ErrorKind::damaged::<object::Error>;
        let sections = header.sections(Le, bytes).map_err(damaged)?;
        let table = sections.symbols(Le, bytes, elf::SHT_DYNSYM).map_err(damaged)?;
        let dynamic = sections.dynamic(Le, bytes).map_err(damaged)?;
        let entries = dynamic.map_or(&[][..], |(entries, _)| entries);
        if table.len().max(entries.len()) > limits::SYMBOLS {
            return Err(limits::too_many("symbols", limits::SYMBOLS));
        }
        let strings = sections.section(table.string_section()).and_then(|it| it.data(Le, bytes));
        let strings = strings.unwrap_or_default();
        let string = |offset: u64| {
            let rest = strings.get(offset as usize..).unwrap_or_default();
            let len = memchr::memchr(0, &rest[..rest.len().min(limits::NAME_BYTES)]);
            let len = len.ok_or_else(|| ErrorKind::damaged("a name in it has no end"))?;
            Ok::<_, ErrorKind>(text(&rest[..len]))
        };
        let versions = sections.versions(Le, bytes).map_err(damaged)?.unwrap_or_default();
        let (mut symbols, mut definitions) = (Vec::new(), HashMap::with_capacity(table.len()));
        for (index, entry) in table.enumerate() {
            let name = string(entry.st_name.get(Le).into())?;
            let version =
                versions.version(versions.version_index(Le, index).index()).map_err(damaged)?;
            let version = version.map(|it| (text(it.name()), text(it.file().unwrap_or_default())));
            definitions.extend((!entry.is_undefined(Le)).then_some((name, entry)));
            symbols.push(Symbol { name, entry, version });
        }
        let dynamic = |entry: &'a Dyn64<Le>| {
            let has_text =
                [elf::DT_NEEDED, elf::DT_RUNPATH, elf::DT_RPATH].contains(&entry.d_tag.get(Le));
            Ok(Dynamic { entry, text: has_text.then(|| string(entry.d_val.get(Le))).transpose()? })
        };
        let code = sections.iter().filter(|it| it.sh_flags(Le).contains(elf::SHF_EXECINSTR));
        let instructions: Vec<&[u8]> =
            code.map(|it| it.data(Le, bytes)).collect::<Result<_, _>>().map_err(damaged)?;
        if instructions.iter().map(|it| it.len()).sum::<usize>() > bytes.len() {
            return Err(ErrorKind::damaged("its sections overlap"));
        }
        Ok(Self {
            bytes,
            segments: header.program_headers(Le, bytes).map_err(damaged)?,
            symbols,
            dynamics: entries.iter().map(dynamic).collect::<Result<_, ErrorKind>>()?,
            instructions,
            definitions,
            loaded_len: 0,
            weights: 0..0,
            weights_appended: false,
        })
    }

    fn loaded_segments(&self) -> impl Iterator<Item = &ProgramHeader64<Le>> {
        self.segments.iter().filter(|segment| segment.p_type(Le) == elf::PT_LOAD)
    }

    /// Gives where the segments end in the file. glibc reserves addresses from the first segment
    /// to the last, so it would map one that is out of order over something else in the process.
    fn check_segments(&self) -> Result<usize, ErrorKind> {
        let (mut file_end, mut memory_end) = (0, 0);
        for segment in self.loaded_segments() {
            let (start, stored, size) =
                (segment.p_vaddr(Le), segment.p_filesz(Le), segment.p_memsz(Le));
            let end = start.checked_add(size).filter(|_| start >= memory_end && stored <= size);
            memory_end = end.ok_or_else(|| ErrorKind::damaged("its segments overlap"))?;
            file_end = file_end.max(segment.p_offset(Le).saturating_add(stored) as usize);
        }
        match self.bytes.len() {
            len if len < file_end => Err(ErrorKind::Damaged(format!(
                "its segments take {file_end} bytes, and it has {len}"
            ))),
            _ => Ok(file_end),
        }
    }

    pub fn imports(&self) -> impl Iterator<Item = &Symbol<'a>> {
        self.symbols.iter().filter(|symbol| symbol.is_import())
    }

    pub fn has_import(&self, name: &str) -> bool {
        self.imports().any(|symbol| symbol.name == name)
    }

    pub fn defines(&self, name: &str) -> bool {
        self.definitions.contains_key(name)
    }

    /// What the dynamic linker reads, without the weights.
    pub fn code(&self) -> [&'a [u8]; 2] {
        let [start, end] = [self.weights.start, self.weights.end].map(|at| at.min(self.loaded_len));
        [&self.bytes[..start], &self.bytes[end..self.loaded_len]]
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.code().iter().any(|code| memmem::find(code, text.as_bytes()).is_some())
    }

    /// The C strings in the code that end in `suffix`, each from its first `/`.
    pub fn paths_ending(&self, suffix: &str) -> Vec<&'a [u8]> {
        self.code().into_iter().flat_map(|code| paths_ending(code, suffix)).collect()
    }

    /// The name of the source that it was compiled from, without `.cpp`.
    pub fn source_stem(&self) -> Option<&'a str> {
        let path = str::from_utf8(self.paths_ending(".wrapper.cpp").first()?).ok()?;
        path.rsplit('/').next()?.strip_suffix(".cpp")
    }

    /// How long its weights are, if it must be handed them as a blob.
    pub fn blob_len(&self) -> Option<u64> {
        let header =
            self.between(WEIGHTS_SYMBOL, WEIGHTS_END_SYMBOL).filter(|it| it.len() <= 16)?;
        let len = u64::from_le_bytes(*self.bytes[header].first_chunk()?);
        self.mentions("Constants are not mmap'd").then_some(len)
    }

    /// Whether it has constants and no bytes for them. Only its table of constants asks for the
    /// strided layout, and the operators that make a tensor out of nothing.
    pub fn lacks_weights(&self) -> bool {
        let makers = ["_rand", "_window", "zerotensor", "sparse", "aoti_torch_aten_"];
        let makes =
            |name: &str| !name.ends_with("_out") && makers.iter().any(|it| name.contains(it));
        self.weights.len() <= if self.weights_appended { 8 } else { 0 }
            && self.has_import("aoti_torch_layout_strided")
            && !self.imports().any(|it| it.name.starts_with("aoti_torch_") && makes(it.name))
    }

    /// The bytes that two symbols frame.
    pub fn between(&self, start: &str, end: &str) -> Option<Range<usize>> {
        self.file_range(self.definition(start)?.st_value(Le)..self.definition(end)?.st_value(Le))
    }

    fn definition(&self, name: &str) -> Option<&Sym64<Le>> {
        self.definitions.get(name).copied()
    }

    /// Two symbols frame the weights, or else a size and a magic number that the file's last
    /// eight bytes repeat. Weights that are linked in are padded to 64 bytes, so never that short.
    fn find_weights(&mut self) -> Result<(), ErrorKind> {
        let address = |name| self.definition(name).map(|symbol| symbol.st_value(Le));
        let (Some(start), Some(end)) = (address(WEIGHTS_SYMBOL), address(WEIGHTS_END_SYMBOL))
        else {
            return Ok(());
        };
        // With no weights, there is one byte of padding.
        if end.wrapping_sub(start) <= 1 {
            return Ok(());
        }
        let framed = self
            .file_range(start..end)
            .ok_or_else(|| ErrorKind::damaged("its weights lie in no segment"))?;
        let maps_itself = self.has_import("dladdr");
        let (([size, magic], []), true) = (self.bytes[framed.clone()].as_chunks(), maps_itself)
        else {
            // The header of a blob stays in the code, which reads it.
            self.weights = if self.blob_len().is_some() { 0..0 } else { framed };
            return Ok(());
        };
        let size = u64::from_le_bytes(*size) as usize;
        match self.bytes.len().checked_sub(size) {
            Some(start) if start >= self.loaded_len && self.bytes.ends_with(magic) => {
                (self.weights, self.weights_appended) = (start..self.bytes.len(), true);
                Ok(())
            }
            _ => {
                Err(ErrorKind::Damaged(format!("it does not end with its {size} bytes of weights")))
            }
        }
    }

    fn file_range(&self, addresses: Range<u64>) -> Option<Range<usize>> {
        let len = addresses.end.checked_sub(addresses.start)?;
        self.loaded_segments().find_map(|segment| {
            let skip = addresses.start.checked_sub(segment.p_vaddr(Le))?;
            let start = segment.p_offset(Le).checked_add(skip)?;
            (skip.checked_add(len)? <= segment.p_filesz(Le))
                .then(|| start as usize..(start + len) as usize)
        })
    }
}

fn text(name: &[u8]) -> &str {
    str::from_utf8(name).unwrap_or("(not UTF-8)")
}

fn paths_ending<'a>(code: &'a [u8], suffix: &str) -> Vec<&'a [u8]> {
    const PATH_MAX: usize = 4096;
    let terminated = format!("{suffix}\0");
    let path = |found: usize| {
        // What lies before a string need not end in a NUL.
        let before = &code[found.saturating_sub(PATH_MAX)..found + suffix.len()];
        let text = before.rsplit(u8::is_ascii_control).next()?;
        text.get(memchr::memchr(b'/', text)?..)
    };
    memmem::find_iter(code, terminated.as_bytes()).filter_map(path).collect()
}

/// The names that any library exports, or none if it cannot be read.
pub(crate) fn defined_symbols(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let table = || {
        parse_header(bytes).ok()?.sections(Le, bytes).ok()?.symbols(Le, bytes, elf::SHT_DYNSYM).ok()
    };
    table().into_iter().flat_map(|table| {
        let defined = table.iter().filter(|symbol| !symbol.is_undefined(Le));
        defined.filter_map(move |symbol| table.symbol_name(Le, symbol).ok())
    })
}

fn parse_header(bytes: &[u8]) -> Result<&FileHeader64<Le>, ErrorKind> {
    let Ok((header, _)) = object::from_bytes::<FileHeader64<Le>>(bytes) else {
        return Err(ErrorKind::damaged("it ends inside its ELF header"));
    };
    if header.e_ident.magic != elf::ELFMAG {
        return Err(ErrorKind::NotAnArtifact(
            "a package whose library is not in Linux's format".into(),
        ));
    }
    if header.e_ident.class != elf::ELFCLASS64 || header.e_machine(Le) != elf::EM_X86_64 {
        return Err(ErrorKind::Unsupported(
            "it was compiled for another processor than x86-64".into(),
        ));
    }
    Ok(header)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_is_found_whatever_lies_before_it() {
        let code = b"\x01\x80?/tmp/my dir/b.cubin\0.cubin\0/x/a.fatbin\0/y/b.cubin\0/c.cubins\0";
        assert_eq!(
            super::paths_ending(code, ".cubin"),
            [&b"/tmp/my dir/b.cubin"[..], b"/y/b.cubin"]
        );
    }
}
