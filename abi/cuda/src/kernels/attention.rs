//! The arguments of `attention.cu`.

use super::{Float, Kernel, KernelFile};

/// The queries of a block.
pub const ROWS: usize = 4;
/// The keys that a block takes at a time.
pub const TILE_KEYS: usize = 128;
/// What a part has after its sums.
pub const PART_TAIL: usize = 4;
pub const MOST_WIDTH: usize = 512;
pub const PAGE_TOKENS: usize = 16;
/// The kernel counts positions in 32 bits.
pub const MOST_POSITIONS: usize = 1 << 29;
/// A window that hides nothing.
pub const NO_WINDOW: usize = 1 << 30;

pub const ATTENTION: Kernel<Attention> = Kernel::new(KernelFile::Attention, c"attention", 128);
pub const MERGE_SPLITS: Kernel<Attention> =
    Kernel::new(KernelFile::Attention, c"merge_splits", 256);
pub const SOFTMAX: Kernel<Softmax> = Kernel::new(KernelFile::Attention, c"softmax", 256);
pub const WRITE_KV_CACHE: Kernel<Attention> =
    Kernel::new(KernelFile::Attention, c"write_kv_cache", 256);
pub const GATHER_PAGES: Kernel<Gather> = Kernel::new(KernelFile::Attention, c"gather_pages", 256);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Heads {
    pub start: u64,
    pub float: Float,
    pub batch: usize,
    pub head: usize,
    pub position: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Paging {
    pub positions: u64,
    pub sequences: u64,
    pub page_table: u64,
    pub table_rows: usize,
    pub table_width: usize,
    pub page_count: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Attention {
    pub queries: Heads,
    pub keys: Heads,
    pub values: Heads,
    pub output: Heads,
    pub mask: Heads,
    pub log_sums: Heads,
    pub mask_key_stride: usize,
    pub sinks: u64,
    pub paging: Paging,
    pub new_keys: Heads,
    pub new_values: Heads,
    pub batches: usize,
    pub kv_heads: usize,
    pub group: usize,
    pub query_count: usize,
    pub key_count: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub diagonal: isize,
    pub window: usize,
    pub scale: f64,
    pub soft_cap: f64,
    pub is_aligned: u64,
    pub splits: usize,
    pub parts: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Softmax {
    pub attention: Attention,
    pub dots: u64,
    pub weights: u64,
    pub pitch: usize,
    pub first_key: usize,
    pub keys: usize,
    pub is_first: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Gather {
    pub attention: Attention,
    pub target: u64,
    pub token: usize,
    pub first_key: usize,
    pub keys: usize,
    pub size: usize,
}
