//! What the attention of package format 2 is told about its KV cache, on any device.

use aotload_kernels::PAGE_TOKENS;
use aotload_tensor::{Error, Tensor, row_major};

use crate::shapes::mismatch;

/// The arguments of paged attention beside the queries, keys and values.
pub struct Paging<'a> {
    pub sinks: Option<&'a Tensor>,
    pub positions: &'a Tensor,
    pub sequences: &'a Tensor,
    pub page_table: &'a Tensor,
    pub cache: &'a Tensor,
    /// The elements of a token that earlier layers take.
    pub offset: usize,
    pub scale: f64,
    /// 0 is none.
    pub window: usize,
    /// 0 is none.
    pub soft_cap: f64,
}

impl Paging<'_> {
    /// Gives the page table's width, and the elements of a token in all layers.
    pub(crate) fn check(
        &self,
        [queries, keys, values]: [&Tensor; 3],
    ) -> Result<(usize, usize), Error> {
        let &Self { sinks, positions, sequences, page_table, cache, .. } = self;
        let read = [queries, keys, values, positions, sequences, page_table];
        let wrong = || mismatch(&[&read[..], &[cache]].concat());
        let (&[_, table_width], &[_, PAGE_TOKENS, token_elements]) =
            (page_table.sizes(), cache.sizes())
        else {
            return Err(wrong());
        };
        if !cache.has_strides(&row_major(cache.sizes())?) {
            return Err(wrong());
        }
        for tensor in read.into_iter().chain(sinks) {
            if tensor.overlaps(cache)? {
                return Err(Error::Invalid("the KV cache shares memory with another input".into()));
            }
        }
        Ok((table_width, token_elements))
    }
}
