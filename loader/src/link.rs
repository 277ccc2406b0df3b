//! The link step: a private image of the artifact's code, with its imports bound to us.
//!
//! The image is a sparse copy in memory, with a hole where the weights were. Binding happens in
//! its symbol table, so it holds before any constructor runs, it is per artifact, and this
//! process exports nothing.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use aotload_abi::{Host, Library};
use object::elf::{self, Dyn64, SymbolInfo};
use object::{I64, LittleEndian as Le, Pod, U64};

use crate::ErrorKind;
use crate::open::{Artifact, Elf, WEIGHTS_SYMBOL};

/// The libraries that we stand in for.
const REPLACED_LIBRARIES: [&[u8]; 4] = [b"libtorch", b"libc10", b"libcuda.so", b"libcudart.so"];

pub(crate) struct Linked {
    pub library: Library,
    /// An artifact with appended weights opens its own image again for each container.
    pub image: File,
}

/// # Safety
/// The artifact must be sound, and `weights` must be those in the host's settings and stay mapped
/// until the library is dropped.
pub(crate) unsafe fn link(
    artifact: &Artifact,
    host: Host,
    weights: *mut [u8],
) -> Result<Linked, ErrorKind> {
    let image = build_image(&artifact.elf, &host, weights.expose_provenance())
        .map_err(|error| ErrorKind::Link(format!("making an image of its code failed: {error}")))?;
    let path = unique_path(&image);
    // SAFETY: the image is the caller's artifact, bound to this host.
    match unsafe { Library::open(&path, host) } {
        Ok(library) => Ok(Linked { library, image }),
        Err(error) => Err(ErrorKind::Link(error.to_string().replace(&path, "its code"))),
    }
}

fn build_image(elf: &Elf, host: &Host, weights_address: usize) -> io::Result<File> {
    let image = Image::copy_of(elf)?;
    image.bind_symbols(host, weights_address)?;
    image.drop_torch_dependencies()?;
    image.forgo_executable_stack()?;
    Ok(image.file)
}

struct Image<'a> {
    elf: &'a Elf<'a>,
    file: File,
}

impl<'a> Image<'a> {
    fn copy_of(elf: &'a Elf) -> io::Result<Self> {
        // SAFETY: the name is a C string, and a new descriptor has no other owner.
        let file = unsafe {
            match libc::memfd_create(c"aotload-image".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => File::from_raw_fd(descriptor),
            }
        };
        // The artifact finds appended weights by counting back from the end.
        file.set_len(elf.bytes.len() as u64)?;
        for part in elf.code() {
            file.write_all_at(&elf.bytes[part.clone()], part.start as u64)?;
        }
        Ok(Self { elf, file })
    }

    /// Overwrites the image from where `original`, a reference into the artifact, lies.
    fn patch<T: Pod>(&self, original: &T, replacement: &[T]) -> io::Result<()> {
        let offset = (&raw const *original).addr() - self.elf.bytes.as_ptr().addr();
        self.file.write_all_at(object::bytes_of_slice(replacement), offset as u64)
    }

    fn bind_symbols(&self, host: &Host, weights_address: usize) -> io::Result<()> {
        for symbol in &self.elf.symbols {
            let address = if symbol.is_import() {
                host.binding(symbol.name)
            } else {
                (symbol.name == WEIGHTS_SYMBOL && !self.elf.weights_appended)
                    .then_some(weights_address)
            };
            let mut entry = *symbol.entry;
            if let Some(address) = address {
                // glibc takes the value of such a symbol as it is, without a lookup.
                entry.st_info = SymbolInfo::new(elf::STB_LOCAL, elf::STT_NOTYPE);
                entry.st_other = entry.st_other.with_visibility(elf::STV_HIDDEN);
                entry.st_shndx.set(Le, elf::SHN_ABS);
                entry.st_value.set(Le, address as u64);
            } else if entry.st_info.st_bind() == elf::STB_GNU_UNIQUE {
                // It would be shared between artifacts, and keep the first one loaded for ever.
                entry.st_info = SymbolInfo::new(elf::STB_WEAK, entry.st_info.st_type());
            } else {
                continue;
            }
            self.patch(symbol.entry, &[entry])?;
        }
        Ok(())
    }

    fn drop_torch_dependencies(&self) -> io::Result<()> {
        let dynamics = &self.elf.dynamics;
        let is_replaced =
            |name: &[u8]| REPLACED_LIBRARIES.iter().any(|prefix| name.starts_with(prefix));
        let mut kept: Vec<Dyn64<Le>> = (dynamics.iter())
            .filter(|dynamic| !dynamic.needed.is_some_and(is_replaced))
            .map(|dynamic| *dynamic.entry)
            .take_while(|entry| entry.d_tag.get(Le) != elf::DT_NULL)
            .collect();
        let flag = |tag| Dyn64 { d_tag: I64::new(Le, tag), d_val: U64::new(Le, 0) };
        // Without DT_SYMBOLIC, the image's C++ symbols would bind to any global library's.
        kept.extend([flag(elf::DT_SYMBOLIC), flag(elf::DT_NULL)]);
        if kept.len() > dynamics.len() {
            return Err(io::Error::other("its dynamic section has no room for one more entry"));
        }
        self.patch(dynamics[0].entry, &kept)
    }

    /// Every artifact asks for one by accident, and glibc 2.41 refuses to open it for that.
    fn forgo_executable_stack(&self) -> io::Result<()> {
        for segment in self.elf.segments {
            if segment.p_type.get(Le) == elf::PT_GNU_STACK {
                let mut patched = *segment;
                patched.p_flags.set(Le, elf::PF_R | elf::PF_W);
                self.patch(segment, &[patched])?;
            }
        }
        Ok(())
    }
}

/// A path to `image` that has never been used. Descriptors are reused, and for a name that it has
/// seen, glibc returns the old library if anything has kept that loaded.
fn unique_path(image: &File) -> String {
    static IMAGES: AtomicU64 = AtomicU64::new(0);
    let serial = format!("{:b}", IMAGES.fetch_add(1, Ordering::Relaxed));
    let detour = serial.replace('0', "./").replace('1', ".//");
    format!("/proc/self/fd/{detour}{}", image.as_raw_fd())
}
