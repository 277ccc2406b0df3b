//! Reads an artifact's shared library: its segments, symbols, dependencies and weights.

use std::ops::Range;

use object::LittleEndian as Le;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, Sym};

use crate::ErrorKind;

pub(crate) const WEIGHTS_SYMBOL: &str = "_binary_constants_bin_start";
const WEIGHTS_END_SYMBOL: &str = "_binary_constants_bin_end";
const ENTRY_POINT: &str = "AOTInductorModelContainerRun";

/// An entry of the dynamic symbol table.
pub(crate) struct Symbol<'a> {
    pub name: &'a str,
    pub entry: &'a Sym64<Le>,
    /// Whether it names a version, and so the library that it comes from.
    pub versioned: bool,
}

impl Symbol<'_> {
    pub fn is_import(&self) -> bool {
        self.entry.is_undefined(Le) && !self.name.is_empty()
    }
}

/// An entry of the dynamic section.
pub(crate) struct Dynamic<'a> {
    pub entry: &'a Dyn64<Le>,
    /// The library that it asks for, if it does.
    pub needed: Option<&'a [u8]>,
}

/// The parts of the library that linking needs. Each is a reference into `bytes`.
pub(crate) struct Elf<'a> {
    pub bytes: &'a [u8],
    pub segments: &'a [ProgramHeader64<Le>],
    pub symbols: Vec<Symbol<'a>>,
    /// The whole section, with its terminator and any spare entries.
    pub dynamics: Vec<Dynamic<'a>>,
    /// The end of what the dynamic linker reads.
    loaded_len: usize,
    pub weights: Range<usize>,
    /// Whether the weights follow the library, which maps them itself.
    pub weights_appended: bool,
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ErrorKind> {
        let header = parse_header(bytes)?;
        let mut elf = Self::parse_tables(header, bytes).map_err(ErrorKind::damaged)?;
        elf.loaded_len = elf.check_segments()?;
        if elf.definition(ENTRY_POINT).is_none() {
            return Err(ErrorKind::NotAnArtifact(format!(
                "a program or library without {ENTRY_POINT}"
            )));
        }
        elf.find_weights()?;
        Ok(elf)
    }

    fn parse_tables(header: &'a FileHeader64<Le>, bytes: &'a [u8]) -> object::Result<Self> {
        let sections = header.sections(Le, bytes)?;
        let table = sections.symbols(Le, bytes, elf::SHT_DYNSYM)?;
        let versions = sections.versions(Le, bytes)?.unwrap_or_default();
        let mut symbols = Vec::new();
        for (index, entry) in table.enumerate() {
            let name = str::from_utf8(table.symbol_name(Le, entry)?).unwrap_or("(not UTF-8)");
            let versioned = versions.version(versions.version_index(Le, index).index())?.is_some();
            symbols.push(Symbol { name, entry, versioned });
        }
        let mut dynamics = Vec::new();
        if let Some((entries, strings)) = sections.dynamic(Le, bytes)? {
            let strings = sections.strings(Le, bytes, strings)?;
            for entry in entries {
                let name = || strings.get(entry.d_val.get(Le) as u32).ok();
                let needed = (entry.d_tag.get(Le) == elf::DT_NEEDED).then(name).flatten();
                dynamics.push(Dynamic { entry, needed });
            }
        }
        let segments = header.program_headers(Le, bytes)?;
        Ok(Self {
            bytes,
            segments,
            symbols,
            dynamics,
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

    /// What the dynamic linker reads, without the weights.
    pub fn code(&self) -> [Range<usize>; 2] {
        let [start, end] = [self.weights.start, self.weights.end].map(|at| at.min(self.loaded_len));
        [0..start, end..self.loaded_len]
    }

    /// The bytes that two symbols frame.
    pub fn between(&self, start: &str, end: &str) -> Option<Range<usize>> {
        self.file_range(self.definition(start)?.st_value(Le)..self.definition(end)?.st_value(Le))
    }

    fn definition(&self, name: &str) -> Option<&Sym64<Le>> {
        self.symbols
            .iter()
            .find(|symbol| symbol.name == name && !symbol.is_import())
            .map(|symbol| symbol.entry)
    }

    /// Two symbols frame the weights, or else a size and a magic number that the file's last
    /// eight bytes repeat. Weights that are linked in are padded to 64 bytes, so never that short.
    fn find_weights(&mut self) -> Result<(), ErrorKind> {
        let address = |name| self.definition(name).map(|symbol| symbol.st_value(Le));
        let (Some(start), Some(end)) = (address(WEIGHTS_SYMBOL), address(WEIGHTS_END_SYMBOL))
        else {
            return Ok(());
        };
        if start == end {
            return Ok(());
        }
        let framed = self
            .file_range(start..end)
            .ok_or_else(|| ErrorKind::damaged("its weights lie in no segment"))?;
        let maps_itself = self.imports().any(|symbol| symbol.name == "dladdr");
        let (([size, magic], []), true) = (self.bytes[framed.clone()].as_chunks(), maps_itself)
        else {
            self.weights = framed;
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
