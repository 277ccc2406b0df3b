//! Where operators get weights that are not kept in memory.

use std::time::Duration;

use aotload_kernels::Arrived;
use aotload_tensor::Error;

/// Has a weight's bytes in a buffer for as long as an operator needs them. Its own address is
/// always valid too, but a read of that waits for storage a few pages at a time.
pub trait WeightStore: Send {
    /// The next read is the first of a call.
    fn begin_call(&mut self);

    /// Whether these bytes are among a weight's that it reads. It does not touch them.
    fn has(&self, bytes: &[u8]) -> bool;

    /// For how long operators have stood still for its reads.
    fn waited(&self) -> Duration;

    /// How many experts a layer has, if it reads any.
    fn expert_count(&self) -> Option<usize>;

    /// Guesses the experts of the layer after the one that is read next, the likeliest first.
    fn foresee(&mut self, experts: Vec<usize>);

    /// Calls `work` until that has had each of `wanted` once. They are parts of one weight.
    fn read(
        &mut self,
        wanted: &[&[u8]],
        work: &mut dyn FnMut(&Arrived) -> Result<(), Error>,
    ) -> Result<(), Error>;
}
