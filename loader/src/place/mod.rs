//! The place step: the container that will run, with each constant at its planned address.

use std::fs::File;

use aotload_abi::Container;

use crate::ErrorKind;
use crate::link::Linked;
use crate::open::MappedFile;
use crate::plan::{Home, Plan};

pub(crate) struct Instance {
    pub container: Container,
    _image: File,
}

/// # Safety
/// `plan` must be for the survey of `linked`, which came from `file`, and `file` must outlive the
/// instance.
pub(crate) unsafe fn place(
    linked: Linked,
    plan: &Plan,
    file: &MappedFile,
) -> Result<Instance, ErrorKind> {
    let addresses = plan.homes.iter().map(|home| match home {
        Home::Mapped(range) => file.writable(range.clone()).cast(),
    });
    // SAFETY: the survey found each constant's bytes there, and the mapping is writable.
    let container = unsafe { Container::create(linked.library, addresses.collect()) };
    Ok(Instance { container: container.map_err(ErrorKind::of_abi)?, _image: linked.image })
}
