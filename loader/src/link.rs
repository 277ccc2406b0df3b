//! The link step: a private image of the artifact's code, with its imports bound to us.
//!
//! The image is a sparse copy in memory, with a hole where the weights were. Binding happens in
//! its symbol table, so it holds before any constructor runs, it is per artifact, and this
//! process exports nothing.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use aotload_abi::backends::{Libtorch, Native};
use aotload_abi::{Backend, Gpu, Host, Library, ProfileKind, Settings, System, needs_libgomp};
use object::elf::{self, Dyn64, SymbolInfo};
use object::{I64, LittleEndian as Le, Pod, U64};

use crate::check::{self, Chosen, Instructions, Runnable};
use crate::open::{Artifact, Elf, Symbol, WEIGHTS_SYMBOL, memory_file, while_unchanged};
use crate::threads::Threads;
use crate::{ErrorKind, LoadOptions, WeightLayout};

/// What each image of one artifact is made from.
pub(crate) struct Linker<'a> {
    pub artifact: &'a Artifact<'a>,
    instructions: &'a Instructions,
    system: &'static System,
    operator_libraries: &'a [PathBuf],
    profile: bool,
}

pub(crate) struct Linked {
    pub library: Library,
    /// An artifact with appended weights opens its own image again for each container.
    pub image: File,
}

impl<'a> Linker<'a> {
    pub fn new(artifact: &'a Artifact, runnable: &'a Runnable, options: &'a LoadOptions) -> Self {
        let Runnable { system, instructions } = runnable;
        Self {
            artifact,
            instructions,
            system,
            operator_libraries: &options.operator_libraries,
            profile: options.profile,
        }
    }

    /// # Safety
    /// It runs libtorch and the operator libraries, if that is the backend.
    pub unsafe fn backend(&self, chosen: &Chosen) -> Result<Box<dyn Backend>, ErrorKind> {
        let imports = self.artifact.elf.imports().map(|it| it.name);
        let (installation, nodes) = match chosen {
            Chosen::Native { nodes } => return Ok(Box::new(Native::new(imports, nodes.clone()))),
            Chosen::Libtorch { installation, nodes } => (installation, nodes),
        };
        // Without a slash, the dynamic linker would look elsewhere.
        let libraries =
            Vec::from_iter(self.operator_libraries.iter().map(|it| Path::new(".").join(it)));
        let with_cuda = self.artifact.is_cuda();
        // SAFETY: the caller's promise.
        let libtorch = unsafe {
            Libtorch::open(
                &installation.folder,
                with_cuda,
                &libraries,
                nodes.as_ref(),
                needs_libgomp(imports),
            )
        }?;
        Ok(Box::new(libtorch))
    }

    /// # Safety
    /// The artifact must be sound, and its weights must stay mapped until the library is dropped.
    pub unsafe fn link(
        &self,
        backend: Box<dyn Backend>,
        gpu: Option<Gpu>,
        threads: Threads,
        seed: Option<u64>,
        check_inputs: bool,
    ) -> Result<Linked, ErrorKind> {
        let Self { artifact, system, .. } = *self;
        let weights = artifact.weights.writable();
        let settings = Settings {
            backend,
            weights,
            weights_are_blob: artifact.layout == WeightLayout::Blob && artifact.holds_weights(),
            int4_packing: self.instructions.int4_packing(artifact),
            has_old_strings: !artifact.elf.imports().any(|import| import.name.contains("__cxx11")),
            threads: threads.team,
            kernel_threads: threads.kernels,
            seed,
            check_inputs: check_inputs && artifact.has_input_checks(),
            profile: self.profile,
            is_cuda: artifact.is_cuda(),
            gpu,
        };
        let host = Host::new(system, settings);
        let build = || -> io::Result<File> {
            let image = Image::copy_of(&artifact.elf)?;
            image.bind_symbols(&host, system, weights.expose_provenance())?;
            image.drop_dependencies(|it| {
                check::is_replaced(it, self.operator_libraries)
                    && !host.backend().keeps_dependency(it)
            })?;
            image.forgo_executable_stack().map(|()| image.file)
        };
        // Code from a file that was being overwritten would crash the dynamic linker.
        let image = while_unchanged(&artifact.package.files(), || {
            build().map_err(|error| {
                ErrorKind::Link(format!("making an image of its code failed: {error}"))
            })
        })?;
        let path = unique_path(&image);
        // SAFETY: the image is the caller's artifact, bound to this host.
        match unsafe { Library::open(&path, host) } {
            Ok(library) => Ok(Linked { library, image }),
            Err(error) => Err(ErrorKind::Link(error.to_string().replace(&path, "its code"))),
        }
    }
}

struct Image<'a> {
    elf: &'a Elf<'a>,
    file: File,
}

impl<'a> Image<'a> {
    fn copy_of(elf: &'a Elf) -> io::Result<Self> {
        // The artifact finds appended weights by counting back from the end.
        let file = memory_file(c"aotload-image", elf.bytes.len() as u64)?;
        let image = Self { elf, file };
        elf.code().into_iter().try_for_each(|part| image.patch(part.as_ptr(), part))?;
        Ok(image)
    }

    /// Overwrites the image from where `original`, an address in the artifact, lies.
    fn patch<T: Pod>(&self, original: *const T, replacement: &[T]) -> io::Result<()> {
        let offset = original.addr() - self.elf.bytes.as_ptr().addr();
        self.file.write_all_at(object::bytes_of_slice(replacement), offset as u64)
    }

    fn bind_symbols(&self, host: &Host, system: &System, weights_address: usize) -> io::Result<()> {
        for symbol in &self.elf.symbols {
            let mut entry = *symbol.entry;
            let is_torchs = symbol.is_import() && check::is_torchs(symbol, system);
            let is_thread_local = entry.st_info.st_type() == elf::STT_TLS;
            let is_linked_in = !self.elf.weights_appended && !self.elf.weights.is_empty();
            let address = match symbol.is_import() {
                _ if is_thread_local => None,
                true => host.binding(symbol.name, is_torchs),
                false if is_generated_kernel(symbol) => {
                    host.hook(ProfileKind::Kernel, symbol.name, entry.st_value.get(Le) as usize)
                }
                false => (symbol.name == WEIGHTS_SYMBOL && is_linked_in).then_some(weights_address),
            };
            if let Some(address) = address {
                // glibc takes the value of such a symbol as it is, without a lookup.
                entry.st_info = SymbolInfo::new(elf::STB_LOCAL, elf::STT_NOTYPE);
                entry.st_other = entry.st_other.with_visibility(elf::STV_HIDDEN);
                entry.st_shndx.set(Le, elf::SHN_ABS);
                entry.st_value.set(Le, address as u64);
            } else if entry.st_info.st_bind() == elf::STB_GNU_UNIQUE
                || (is_torchs && is_thread_local)
            {
                // The one would be shared between artifacts, and keep the first one loaded for
                // ever. The other does not exist in a survey.
                entry.st_info = SymbolInfo::new(elf::STB_WEAK, entry.st_info.st_type());
            } else {
                continue;
            }
            self.patch(symbol.entry, &[entry])?;
        }
        Ok(())
    }

    fn drop_dependencies(&self, is_replaced: impl Fn(&str) -> bool) -> io::Result<()> {
        let dynamics = &self.elf.dynamics;
        let mut kept: Vec<Dyn64<Le>> = (dynamics.iter())
            .filter(|dynamic| !dynamic.needed().is_some_and(&is_replaced))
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

/// Inductor calls them `cpp_…`, or with a prefix such as `graph_1_`.
fn is_generated_kernel(symbol: &Symbol) -> bool {
    symbol.entry.st_info.st_type() == elf::STT_FUNC
        && !symbol.name.starts_with("_Z")
        && symbol.name.contains("cpp_")
}

/// A path to `image` that has never been used. Descriptors are reused, and for a name that it has
/// seen, glibc returns the old library if anything has kept that loaded.
fn unique_path(image: &File) -> String {
    static IMAGES: AtomicU64 = AtomicU64::new(0);
    let serial = format!("{:b}", IMAGES.fetch_add(1, Ordering::Relaxed));
    let detour = serial.replace('0', "./").replace('1', ".//");
    format!("/proc/self/fd/{detour}{}", image.as_raw_fd())
}
