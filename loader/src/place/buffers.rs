//! Undoes what calls have written to a model's buffers. The compiled code never writes a parameter.

use std::sync::Arc;

use aotload_abi::Tensor;

use super::Instance;
use crate::open::Part;
use crate::{Constant, ErrorKind};

/// One look at the pages between two buffers costs less than a second system call.
const MOST_GAP_BYTES: usize = 256 << 10;

/// For the server: a model's buffers as they were loaded.
#[doc(hidden)]
pub struct InitialBuffers {
    /// Those on the host are mapped from a file, so a write shows in their pages.
    mapped: Vec<Part>,
    /// Nothing shows a write on a GPU, so those are kept on the host, each with its index.
    copies: Vec<(usize, Tensor)>,
}

impl InitialBuffers {
    /// Whether the model has no buffer.
    pub fn is_empty(&self) -> bool {
        self.mapped.is_empty() && self.copies.is_empty()
    }

    /// Whether a call may have written to one.
    pub fn may_differ(&self) -> bool {
        !self.copies.is_empty() || self.mapped.iter().any(Part::is_written)
    }
}

impl Instance {
    /// No constant may have been written or shared since the load.
    pub fn initial_buffers(&self, constants: &[Constant]) -> Result<InitialBuffers, ErrorKind> {
        let (mut mapped, mut copies) = (Vec::new(), Vec::new());
        for at in (0..constants.len()).filter(|&at| constants[at].is_buffer()) {
            match &self.places.mapped[at] {
                Some(part) => mapped.push(part.clone()),
                None => copies.push((at, self.read(constants, at)?)),
            }
        }
        mapped.sort_by_key(|it| (Arc::as_ptr(&it.file), it.range.start));
        mapped.dedup_by(|next, run| {
            let is_near = Arc::ptr_eq(&next.file, &run.file)
                && next.range.start <= run.range.end + MOST_GAP_BYTES;
            if is_near {
                run.range.end = run.range.end.max(next.range.end);
            }
            is_near
        });
        Ok(InitialBuffers { mapped, copies })
    }

    /// `initial` must be its own.
    pub fn restore_buffers(
        &mut self,
        constants: &[Constant],
        initial: &InitialBuffers,
    ) -> Result<(), ErrorKind> {
        for part in initial.mapped.iter().filter(|it| it.is_written()) {
            // SAFETY: no call is under way, and no output borrows from a constant.
            unsafe { part.revert() }.map_err(ErrorKind::Io)?;
        }
        for (at, values) in &initial.copies {
            let Some(first) = self.places.own_address(*at) else { continue };
            // SAFETY: the constant lies there, and only parameters are shared with other models.
            unsafe { self.runners.first().write_at(&constants[*at].record, first, values) }?;
        }
        Ok(())
    }
}
