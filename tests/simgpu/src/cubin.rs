//! What the driver learns from a cubin or from PTX: its architecture, and its kernels' parameters.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::slice;

use object::LittleEndian as Le;
use object::elf::{EM_CUDA, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader};

type Header = FileHeader64<Le>;

pub struct Cubin {
    pub architecture: u32,
    pub kernels: HashMap<String, Kernel>,
    pub len: usize,
    /// Only aotload's own kernels come so.
    pub ptx: Option<String>,
}

#[derive(Clone)]
pub struct Kernel {
    /// The size of each parameter.
    pub parameters: Vec<usize>,
}

impl Cubin {
    /// # Safety
    /// As for `cuModuleLoadData`: if it starts like an ELF file, all of that must be readable,
    /// and otherwise it must be a C string.
    pub unsafe fn read(image: *const u8) -> Option<Self> {
        // SAFETY: the caller's promise. Each length comes from what has been read before.
        let first = |len| unsafe { slice::from_raw_parts(image, len) };
        if first(1) == b"." {
            // SAFETY: the caller's promise.
            return Self::of_ptx(unsafe { CStr::from_ptr(image.cast()) }.to_str().ok()?);
        } else if first(4) != b"\x7fELF" {
            return None;
        }
        let header = Header::parse(first(size_of::<Header>())).ok()?;
        let sections_end = header.e_shoff(Le) as usize + usize::from(header.e_shnum(Le)) * 64;
        let segments_end = header.e_phoff(Le) as usize + usize::from(header.e_phnum(Le)) * 56;
        let bytes = first(sections_end.max(segments_end));
        let sections = header.sections(Le, bytes).ok()?;
        let mut kernels = HashMap::new();
        for section in sections.iter() {
            let name = str::from_utf8(sections.section_name(Le, section).ok()?).ok()?;
            if let Some(name) = name.strip_prefix(".nv.info.") {
                let parameters = parameters(section.data(Le, bytes).ok()?)?;
                kernels.insert(name.into(), Kernel { parameters });
            }
        }
        let flags = &bytes[48..52];
        let architecture = flags[usize::from(header.e_ident.abi_version >= 8)].into();
        (header.e_machine(Le) == EM_CUDA).then_some(Self {
            architecture,
            kernels,
            len: bytes.len(),
            ptx: None,
        })
    }

    /// Each of its kernels must take one struct.
    fn of_ptx(text: &str) -> Option<Self> {
        let number_after = |text: &str, start: &str| -> Option<usize> {
            text.split_once(start)?.1.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
        };
        let kernel = |entry: &str| {
            let parameters = vec![number_after(entry, "_param_0[")?];
            Some((entry.split_once('(')?.0.into(), Kernel { parameters }))
        };
        Some(Self {
            architecture: number_after(text, ".target sm_")? as u32,
            kernels: text.split(".entry ").skip(1).map(kernel).collect::<Option<_>>()?,
            len: text.len(),
            ptx: Some(text.into()),
        })
    }

    /// Code runs on later minor versions of its own major one, and PTX on anything later.
    pub fn runs_on(&self, architecture: u32) -> bool {
        (self.ptx.is_some() || self.architecture / 10 == architecture / 10)
            && self.architecture <= architecture
    }
}

/// A record is a format, an attribute and 16 bits, which in format 4 count the bytes that follow.
/// `EIATTR_KPARAM_INFO` has a parameter's position at byte 4, and its size in the last 14 bits.
fn parameters(mut records: &[u8]) -> Option<Vec<usize>> {
    const KPARAM_INFO: u8 = 0x17;
    let mut sizes = BTreeMap::new();
    while let [format, attribute, low, high, rest @ ..] = records {
        let len = if *format == 4 { u16::from_le_bytes([*low, *high]).into() } else { 0 };
        let (payload, rest) = rest.split_at_checked(len)?;
        if let (KPARAM_INFO, &[_, _, _, _, p0, p1, _, _, _, _, s0, s1]) = (*attribute, payload) {
            sizes.insert(
                u16::from_le_bytes([p0, p1]),
                usize::from(u16::from_le_bytes([s0, s1]) >> 2),
            );
        }
        records = rest;
    }
    Some(sizes.into_values().collect())
}
