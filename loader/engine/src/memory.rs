//! What an engine takes in memory beyond its model, which can be known before the load.

use std::path::Path;

use aotload::LoadOptions;
use aotload::manifest::{Convention, Generation, Paged};

use crate::EngineOptions;

/// The tokens in a page of the KV cache.
pub(crate) const PAGE_TOKENS: usize = 16;

/// For each text: its own, and snapshots where prompts part, near its prompt's end and near its own.
const SLOTS_PER_TEXT: u64 = 4;
/// As a multiple of its file: a tokenizer while it is parsed, or later with the trie for grammars.
const TOKENIZER_GROWTH: u64 = 16;
/// A row of logits, and the sampler's work on it, with the largest vocabularies.
const SEQUENCE_BYTES: u64 = 4 << 20;
/// What a KV cache is sure of, however small the budget is.
const LEAST_KV_BYTES: u64 = 4 << 20;

#[doc(hidden)]
impl EngineOptions {
    /// What a tokenizer takes whose files have this size.
    pub fn tokenizer_memory(file_bytes: u64) -> u64 {
        file_bytes * TOKENIZER_GROWTH
    }

    /// What the load sets aside of a stated budget for the KV cache. It takes more as it grows.
    pub(crate) fn first_kv_bytes(&self) -> u64 {
        self.load.stated_memory().map_or(0, |_| self.kv_memory.unwrap_or(LEAST_KV_BYTES))
    }

    /// The same for logits.
    pub fn first_logits_bytes(&self) -> u64 {
        SEQUENCE_BYTES.saturating_mul(self.parallel as u64)
    }

    /// Those with which an engine loads its model.
    pub fn model_options(&self, artifact: &Path) -> LoadOptions {
        let options = self.load.clone().check_inputs(false).set_aside(self.first_logits_bytes());
        // The default budget has a margin for it. If it cannot be read, the load says so.
        let tokenizer =
            options.stated_memory().and_then(|_| self.tokenizer_files(artifact).ok()?);
        let tokenizer = Self::tokenizer_memory(tokenizer.map_or(0, |it| it.bytes() as u64));
        options.set_aside(tokenizer).set_aside(self.first_kv_bytes())
    }
}

/// For a model whose KV cache is the engine's.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct MemoryEstimate {
    /// A step's logits, which are copied out of the model's tensors.
    pub logits_bytes: u64,
    pub(crate) page_bytes: u64,
    /// 0 unless its layers have a state.
    pub(crate) slot_bytes: u64,
    context: usize,
    parallel: usize,
}

impl MemoryEstimate {
    /// `None` for a model that keeps its own cache.
    pub fn of(generation: &Generation, options: &EngineOptions) -> Option<Self> {
        let Convention::Paged(paged) = &generation.convention else { return None };
        Some(Self::of_paged(generation, paged, options))
    }

    pub(crate) fn of_paged(
        generation: &Generation,
        paged: &Paged,
        options: &EngineOptions,
    ) -> Self {
        let rows = options.usual_chunk().saturating_add(options.parallel) as u64;
        let row_bytes = generation.vocabulary.unwrap_or(0) * size_of::<f32>();
        Self {
            logits_bytes: rows.saturating_mul(row_bytes as u64),
            page_bytes: (paged.kv_elements * paged.kv_dtype.size() * PAGE_TOKENS) as u64,
            slot_bytes: paged.slot_bytes(),
            context: generation.context,
            parallel: options.parallel,
        }
    }

    fn page_bytes_for(&self, tokens: usize) -> u64 {
        self.page_bytes.saturating_mul(tokens.min(self.context).div_ceil(PAGE_TOKENS) as u64)
    }

    /// A cache for one text of so many tokens, or of the whole context if that is less.
    pub fn kv_bytes_for(&self, tokens: usize) -> u64 {
        let pages = self.page_bytes_for(tokens);
        pages.saturating_add(if self.slot_bytes > 0 {
            pages.max(SLOTS_PER_TEXT * self.slot_bytes)
        } else {
            0
        })
    }

    /// One page, and the slots that a text needs.
    pub(crate) fn least_kv_bytes(&self) -> u64 {
        self.page_bytes + Paged::LEAST_SLOTS * self.slot_bytes
    }

    /// The most bytes of pages that are of any use, and the most slots.
    fn useful(&self) -> (u64, u64) {
        let parallel = self.parallel as u64;
        (
            self.page_bytes_for(self.context).saturating_mul(parallel),
            parallel.saturating_mul(SLOTS_PER_TEXT),
        )
    }

    /// The largest cache of any use that fits `room`, or else the least.
    pub fn kv_bytes_within(&self, room: u64) -> u64 {
        let (page_bytes, slots) = self.useful();
        let useful = page_bytes.saturating_add(slots.saturating_mul(self.slot_bytes));
        let (pages, slots) = self.divide(room.min(useful).max(self.least_kv_bytes()));
        pages * self.page_bytes + slots * self.slot_bytes
    }

    /// The pages and the slots in a cache of this size. The slots get half, or what pages cannot use.
    pub(crate) fn divide(&self, kv_bytes: u64) -> (u64, u64) {
        let (useful_page_bytes, most_slots) = self.useful();
        let share = kv_bytes.saturating_sub(useful_page_bytes).max(kv_bytes / 2);
        let slots = share
            .checked_div(self.slot_bytes)
            .map_or(0, |it| it.clamp(Paged::LEAST_SLOTS, most_slots));
        (kv_bytes.saturating_sub(slots * self.slot_bytes) / self.page_bytes, slots)
    }

    /// The most tokens in a text, with a cache of this size.
    pub fn context_with(&self, kv_bytes: u64) -> usize {
        self.context.min((self.divide(kv_bytes).0 as usize).saturating_mul(PAGE_TOKENS))
    }
}
