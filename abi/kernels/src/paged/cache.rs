//! Where keys and values lie in a page.
//!
//! Each layer has a stretch of every page. There each head has its keys, with the tokens
//! innermost so that they are a vector's lanes, and then its values, token after token.

use super::PagedAttention;
use crate::float::specialize;
use crate::simd::dispatch;
use crate::{Error, Float, Isa};

/// The tokens in a page.
pub const PAGE_TOKENS: usize = 16;

/// One layer's part of a KV cache.
pub struct PagedCache<'a> {
    /// All the pages.
    pub bytes: &'a mut [u8],
    /// The type of their elements.
    pub float: Float,
    /// The elements that one token takes in all layers.
    pub token_elements: usize,
    /// How many of those belong to earlier layers.
    pub offset: usize,
}

#[derive(Clone, Copy)]
struct Layout {
    page_bytes: usize,
    layer_start: usize,
    key_bytes: usize,
    value_bytes: usize,
}

impl Layout {
    #[inline(always)]
    fn keys(self, page: u32, head: usize) -> usize {
        page as usize * self.page_bytes
            + self.layer_start
            + head * (self.key_bytes + self.value_bytes)
    }
}

/// A cache that holds all of a call's tokens.
#[derive(Clone, Copy)]
pub(super) struct Pages<'a> {
    bytes: &'a [u8],
    pub float: Float,
    layout: Layout,
}

impl<'a> Pages<'a> {
    #[inline(always)]
    pub fn distance(self, from: u32, to: u32) -> isize {
        (to as isize - from as isize) * self.layout.page_bytes as isize
    }

    /// `[width, token]`
    #[inline(always)]
    pub fn keys(self, page: u32, head: usize) -> &'a [u8] {
        &self.bytes[self.layout.keys(page, head)..][..self.layout.key_bytes]
    }

    /// `[token, width]`
    #[inline(always)]
    pub fn values(self, page: u32, head: usize) -> &'a [u8] {
        &self.bytes[self.layout.keys(page, head) + self.layout.key_bytes..]
            [..self.layout.value_bytes]
    }
}

impl<'a> PagedCache<'a> {
    fn page_bytes(&self) -> usize {
        self.token_elements.saturating_mul(PAGE_TOKENS * self.float.size())
    }

    pub(super) fn page_count(&self) -> usize {
        self.bytes.len().checked_div(self.page_bytes()).unwrap_or(0)
    }

    /// `attention` has been checked.
    pub(super) fn store(self, isa: Isa, attention: &PagedAttention) -> Result<Pages<'a>, Error> {
        let (elements, step) = (
            attention.keys.heads.saturating_mul(attention.keys.width + attention.values.width),
            PAGE_TOKENS * self.float.size(),
        );
        if self.offset.saturating_add(elements) > self.token_elements {
            return Err(Error::Shapes(vec![[self.offset, elements, self.token_elements, 1]]));
        }
        let layout = Layout {
            page_bytes: self.page_bytes(),
            layer_start: self.offset.saturating_mul(step),
            key_bytes: attention.keys.width * step,
            value_bytes: attention.values.width * step,
        };
        store(isa, attention, self.float, layout, self.bytes);
        Ok(Pages { bytes: self.bytes, float: self.float, layout })
    }
}

dispatch! {
    fn store<S>(simd, attention: &PagedAttention, float: Float, layout: Layout, bytes: &mut [u8]) {
        let value_width = attention.values.width;
        specialize!(float = float => for (token, &position) in attention.positions.iter().enumerate() {
            let (size, slot) = (float.size(), position as usize % PAGE_TOKENS);
            let page = attention.pages_of(token)[position as usize / PAGE_TOKENS];
            for head in 0..attention.keys.heads {
                let (key, value) = (attention.keys.head(token, head), attention.values.head(token, head));
                let (all_keys, all_values) = bytes[layout.keys(page, head)..].split_at_mut(layout.key_bytes);
                for (&element, line) in key.iter().zip(all_keys.chunks_exact_mut(PAGE_TOKENS * size)) {
                    float.write(element, &mut line[slot * size..]);
                }
                let target = &mut all_values[slot * value_width * size..];
                let whole = value_width - value_width % S::LANES;
                for at in (0..whole).step_by(S::LANES) {
                    simd.narrow(float, simd.load(&value[at..]), &mut target[at * size..]);
                }
                for at in whole..value_width {
                    float.write(value[at], &mut target[at * size..]);
                }
            }
        })
    }
}
