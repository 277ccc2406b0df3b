//! The plan step: where each constant will live. It is a pure function.

use std::ops::Range;

use aotload_abi::DEVICE_ALIGNMENT;

use crate::Constant;

pub(crate) enum Home {
    /// These bytes of the file's mapping are the constant's storage.
    Mapped(Range<usize>),
    /// Its first element lies at `offset` of the weights on the GPU. Its storage starts `skipped`
    /// bytes before that, where other constants lie.
    Device { offset: usize, skipped: usize },
}

/// Bytes of the file, and their offset in the weights on the GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub source: Range<usize>,
    pub target: usize,
}

impl Span {
    pub fn target_end(&self) -> usize {
        self.target + self.source.len()
    }
}

#[derive(Default)]
pub(crate) struct Plan {
    /// One for each constant, in order.
    pub homes: Vec<Home>,
    /// What goes to the GPU, in the order of its targets.
    pub uploads: Vec<Span>,
    pub device_bytes: usize,
    pub misaligned_bytes: u64,
}

pub(crate) fn plan(constants: &[Constant]) -> Plan {
    let mut plan = Plan::default();
    for constant in constants {
        let home = if constant.on_gpu { plan.upload(constant) } else { plan.map(constant) };
        plan.homes.push(home);
    }
    plan
}

impl Plan {
    /// Misaligned constants stay in the mapping too. Our kernels take any address, Inductor's use
    /// only unaligned loads, and a copy would be as large as the model.
    fn map(&mut self, constant: &Constant) -> Home {
        // A mapping starts on a page, so offsets in the file are as aligned as addresses.
        if !constant.storage_offset.is_multiple_of(constant.dtype().size()) {
            self.misaligned_bytes += constant.bytes();
        }
        Home::Mapped(constant.storage_offset..constant.storage_offset + constant.view.end)
    }

    /// The file does not pad these, yet GPU kernels fault on a misaligned pointer.
    fn upload(&mut self, constant: &Constant) -> Home {
        let (storage, view) = (constant.storage_offset, &constant.view);
        let offset = self.device_bytes.next_multiple_of(DEVICE_ALIGNMENT);
        self.device_bytes = offset + view.len();
        if !view.is_empty() {
            let source = storage + view.start..storage + view.end;
            self.uploads.push(Span { source, target: offset });
        }
        Home::Device { offset, skipped: view.start }
    }
}
