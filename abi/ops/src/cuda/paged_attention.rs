//! The attention of package format 2, over the pages of its KV cache.

use std::ops::Range;

use aotload_cuda::kernels::attention::{
    self as kernels, Attention, GATHER_PAGES, Gather, MOST_POSITIONS, MOST_WIDTH, NO_WINDOW,
    PAGE_TOKENS, TILE_KEYS, WRITE_KV_CACHE,
};
use aotload_tensor::{Account, DType, Error, Number, Tensor};

use super::attention_kernel::{Operands, attend, heads_of, with_dense_lines};
use super::attention_tiles::{attend_in_tiles, is_long};
use super::{Context, address_of};
use crate::Paging;
use crate::shapes::mismatch;

// `Paging::check` holds the cache to the CPU kernels' page.
const _: () = assert!(PAGE_TOKENS == aotload_kernels::PAGE_TOKENS);

/// Up to so many tokens beyond one for each sequence, a call counts as decoding. Its blocks then
/// write the cache themselves, and it never waits for the GPU, so it can be a graph.
const MOST_EXTRA_TOKENS: usize = 16;

/// Stores the keys and the values in the cache, and attends within each token's sequence.
///
/// A layer has a stretch of every page. There each head has its keys and then its values, both
/// token after token.
///
/// # Safety
/// No other stream may use the cache.
pub unsafe fn attention(
    cx: Context,
    new @ [queries, keys, values]: [&Tensor; 3],
    paging: &Paging,
) -> Result<Tensor, Error> {
    let (table_width, token_elements) = paging.check(new)?;
    let &Paging { cache, page_table, offset, scale, window, soft_cap, .. } = paging;
    let refusal = || mismatch(&[queries, keys, values, cache]);
    let (&[tokens, heads, key_width], &[_, kv_heads @ (1..), value_width]) =
        (queries.sizes(), values.sizes())
    else {
        return Err(refusal());
    };
    let head_elements = key_width + value_width;
    if keys.sizes() != [tokens, kv_heads, key_width]
        || values.sizes()[0] != tokens
        || !heads.is_multiple_of(kv_heads)
        || offset.saturating_add(kv_heads * head_elements) > token_elements
        || table_width > MOST_POSITIONS / PAGE_TOKENS
    {
        return Err(refusal());
    } else if key_width.max(value_width) > MOST_WIDTH {
        return Err(Error::Unsupported(format!("a head wider than {MOST_WIDTH} on a GPU")));
    }
    let output = cx.allocate(DType::F32, &[tokens, heads, value_width])?;
    if output.numel() == 0 {
        return Ok(output);
    }
    // Each token is a batch with one query.
    let as_batches = |tensor: &Tensor| {
        let tensor = with_dense_lines(cx, tensor)?;
        let (sizes, strides) = (tensor.sizes(), tensor.strides());
        tensor.reinterpret(
            [sizes[0], sizes[1], 1, sizes[2]].into(),
            [strides[0], strides[1], 0, 1].into(),
            0,
        )
    };
    let (page_count, page_elements) = (cache.sizes()[0], PAGE_TOKENS * token_elements);
    let in_cache = |start: usize, width| {
        let strides = [page_elements, PAGE_TOKENS * head_elements, width, 1];
        let skip = (PAGE_TOKENS * start) as isize;
        cache.reinterpret([page_count, kv_heads, PAGE_TOKENS, width].into(), strides.into(), skip)
    };
    let operands = Operands {
        queries: as_batches(queries)?,
        keys: in_cache(offset, key_width)?,
        values: in_cache(offset + key_width, value_width)?,
        output: as_batches(&output)?,
        mask: None,
        log_sums: None,
    };
    let positions = cx.dense(paging.positions, DType::I32, &[tokens])?;
    let sequences = cx.dense(paging.sequences, DType::I32, &[tokens])?;
    let page_table = cx.dense(page_table, DType::I32, page_table.sizes())?;
    let sinks = paging.sinks.map(|it| cx.dense(it, DType::F32, &[heads])).transpose()?;
    let attention = Attention {
        paging: kernels::Paging {
            positions: positions.device_address()?,
            sequences: sequences.device_address()?,
            page_table: page_table.device_address()?,
            table_rows: page_table.sizes()[0],
            table_width,
            page_count,
        },
        sinks: address_of(sinks.as_ref())?,
        key_count: table_width * PAGE_TOKENS,
        window: if window == 0 { NO_WINDOW } else { window.min(NO_WINDOW) },
        scale,
        soft_cap,
        ..operands.describe()?
    };
    let (keys, values) = (as_batches(keys)?, as_batches(values)?);
    let writing =
        Attention { new_keys: heads_of(&keys)?, new_values: heads_of(&values)?, ..attention };
    let extra_tokens = tokens.saturating_sub(page_table.sizes()[0]);
    let is_decoding = extra_tokens <= MOST_EXTRA_TOKENS;
    // SAFETY: every view lies in its storage, the kernels check each index, and the caller vouches
    // for the cache.
    unsafe {
        if is_decoding && tokens <= TILE_KEYS {
            return attend(cx, writing).map(|()| output);
        }
        let elements = tokens * kv_heads * head_elements;
        cx.launch(&WRITE_KV_CACHE, WRITE_KV_CACHE.grid_for(elements), &writing)?;
        let mut runs = Vec::new();
        if !is_decoding && is_long(cx, &attention, extra_tokens + 1, attention.key_count) {
            runs = runs_in(&sequences, &positions)?;
        }
        runs.retain(|it| {
            is_long(cx, &attention, it.tokens.len(), it.first_position + it.tokens.len())
        });
        let mut done = 0;
        for run in runs {
            attend_singly(cx, &operands, attention, done..run.tokens.start)?;
            done = run.tokens.end;
            attend_to_run(cx, &operands, attention, run)?;
        }
        attend_singly(cx, &operands, attention, done..tokens)?;
    }
    Ok(output)
}

/// Tokens that follow each other both in the call and in their sequence.
struct Run {
    tokens: Range<usize>,
    first_position: usize,
}

/// It waits for the GPU, and so for the checks of the kernel that has written the cache.
fn runs_in(sequences: &Tensor, positions: &Tensor) -> Result<Vec<Run>, Error> {
    let read = |it: &Tensor| -> Result<Vec<i64>, Error> {
        Ok(it.on_host(Account::NONE)?.numbers()?.map(Number::int).collect())
    };
    let (places, mut end) = (Vec::from_iter(read(sequences)?.into_iter().zip(read(positions)?)), 0);
    let runs = places.chunk_by(|a, b| (a.0, a.1 + 1) == *b).map(|run| {
        end += run.len();
        Run { tokens: end - run.len()..end, first_position: run[0].1 as usize }
    });
    Ok(runs.collect())
}

/// # Safety
/// `whole` must describe the operands, and live pages.
unsafe fn attend_singly(
    cx: Context,
    operands: &Operands,
    mut whole: Attention,
    tokens: Range<usize>,
) -> Result<(), Error> {
    if tokens.is_empty() {
        return Ok(());
    }
    let skipped = (tokens.start * size_of::<i32>()) as u64;
    whole.paging.positions += skipped;
    whole.paging.sequences += skipped;
    // SAFETY: the caller's promise, and these are some of its tokens.
    unsafe { attend(cx, operands.of_queries(0, tokens)?.within(whole)?) }
}

/// # Safety
/// As for [`attend_singly`].
unsafe fn attend_to_run(
    cx: Context,
    operands: &Operands,
    whole: Attention,
    Run { tokens, first_position }: Run,
) -> Result<(), Error> {
    let Attention { kv_heads, key_width, value_width, .. } = whole;
    let (dtype, token) = (operands.keys.dtype(), tokens.start);
    let run = if whole.is_aligned == 0 { 1 } else { 16 / dtype.size() };
    let keys_in = |keys: Range<usize>| {
        let both = cx.allocate(dtype, &[kv_heads, keys.len(), key_width + value_width])?;
        let gather = Gather {
            attention: whole,
            target: both.device_address()?,
            token,
            first_key: keys.start,
            keys: keys.len(),
            size: run * dtype.size(),
        };
        // SAFETY: the caller's promise. The target is new, and the kernel checks each page.
        unsafe { cx.launch(&GATHER_PAGES, GATHER_PAGES.grid_for(both.numel() / run), &gather) }?;
        Ok([both.narrow(2, 0, key_width)?, both.narrow(2, key_width, value_width)?])
    };
    let (diagonal, key_count) = (first_position as isize, first_position + tokens.len());
    let mut own = operands.of_queries(0, tokens)?;
    // Its tokens become the queries of one batch.
    (own.queries, own.output) =
        (own.queries.permute([2, 1, 0, 3]), own.output.permute([2, 1, 0, 3]));
    attend_in_tiles(cx, &own, Attention { diagonal, key_count, ..whole }, keys_in)
}
