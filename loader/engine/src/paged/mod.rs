//! Runs a package of format 2: many sequences in each call, over a KV cache in pages.

mod pages;
mod scheduler;

use std::collections::VecDeque;
use std::time::Instant;

use aotload::{DType, Device, Tensor};
pub use pages::PAGE_TOKENS;
use scheduler::{Running, Scheduler};

use crate::language_model::LanguageModel;
use crate::sequence::{Outbox, Sequence};
use crate::{EngineOptions, Error, Result};

const LEAST_GPU_TABLE_WIDTH: usize = 32;

pub(crate) struct Paged {
    scheduler: Scheduler,
    /// On the model's device.
    cache: Tensor,
    chunk: usize,
    /// A smaller one that has fitted the memory. It holds until no sequence is running.
    reduced_chunk: Option<usize>,
}

impl Paged {
    pub fn new(model: &LanguageModel, options: &EngineOptions) -> Result<Self> {
        let elements: usize =
            model.setting("kv_elements", |it| it.parse().ok().filter(|&it| it > 0))?;
        let (dtype, size) = model.setting("kv_dtype", |name| match name {
            "bf16" => Some((DType::Bf16, 2)),
            "fp16" => Some((DType::F16, 2)),
            "fp32" => Some((DType::F32, 4)),
            _ => None,
        })?;
        let page_bytes = (elements as u64).saturating_mul(size * PAGE_TOKENS as u64);
        // A GPU gives the memory at once, where Linux supplies it as it is written.
        let spare = model.model.spare_device_bytes()?;
        let affordable = match spare {
            Some(spare) => spare / 2,
            None => aotload::available_host_memory().map_or(u64::MAX, |it| it / 4),
        };
        let usual = || {
            let enough = model.context.div_ceil(PAGE_TOKENS).saturating_mul(options.parallel);
            (affordable / page_bytes).clamp(1, enough as u64)
        };
        let pages = options.kv_memory.map_or_else(usual, |bytes| bytes / page_bytes);
        if pages == 0 {
            return Err(Error::CacheTooSmall { model: model.shown_path(), page_bytes });
        }
        let cache_bytes = pages * page_bytes;
        if let Some(spare_bytes) = spare.filter(|&spare| spare < cache_bytes) {
            return Err(Error::CacheTooLarge {
                model: model.shown_path(),
                cache_bytes,
                spare_bytes,
            });
        }
        let pages = pages.min(i32::MAX as u64) as usize;
        let cache = model.model.allocate(dtype, &[pages, PAGE_TOKENS, elements])?;
        Ok(Self {
            scheduler: Scheduler::new(pages, options.parallel),
            cache,
            chunk: options.prefill_chunk,
            reduced_chunk: None,
        })
    }

    /// The tokens that the cache has room for.
    pub fn capacity(&self) -> usize {
        self.cache.shape()[0] * PAGE_TOKENS
    }

    pub fn cache_bytes(&self) -> u64 {
        (self.cache.shape().iter().product::<usize>() * self.cache.dtype().size()) as u64
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty()
    }

    pub fn remove(&mut self, is_chosen: impl Fn(&Sequence) -> bool) -> Vec<Sequence> {
        self.scheduler.remove(is_chosen)
    }

    pub fn step(
        &mut self,
        model: &mut LanguageModel,
        waiting: &mut VecDeque<Sequence>,
        outbox: &mut Outbox,
    ) {
        let started = Instant::now();
        self.reduced_chunk.take_if(|_| self.scheduler.running.is_empty());
        let outcome = loop {
            self.scheduler.plan(waiting, self.reduced_chunk.unwrap_or(self.chunk));
            let Some(longest) = self.scheduler.running.iter().map(|it| it.planned).max() else {
                return;
            };
            match self.call(model) {
                Err(error) if longest > 1 && error.is_out_of_memory() => {
                    let chunk = *self.reduced_chunk.insert(longest / 2);
                    log::warn!("{error}; trying a prefill chunk of {chunk}");
                }
                outcome => break outcome,
            }
        };
        let running = &mut self.scheduler.running;
        let (mut logits, vocabulary) = match outcome {
            Ok(logits) => logits,
            Err(error) => {
                let involved = running.iter_mut().filter(|it| it.planned > 0);
                return involved.for_each(|it| it.sequence.fail(error.clone()));
            }
        };
        let total: usize = running.iter().map(|it| it.planned).sum();
        let (elapsed, mut rows) = (started.elapsed(), logits.chunks_exact_mut(vocabulary));
        for each in running {
            each.sequence.add_time(elapsed.mul_f64(each.planned as f64 / total as f64));
            let count = each.sequence.rows_among(each.positions()).len();
            rows.by_ref().take(count).for_each(|row| each.sequence.take_logits(row, outbox));
        }
        self.scheduler.advance();
    }

    /// The logits that the planned tokens' sequences need, and the length of a row.
    fn call(&self, model: &mut LanguageModel) -> Result<(Vec<f32>, usize)> {
        let running = &self.scheduler.running;
        let mut width = running.iter().map(|it| it.table.len()).max().unwrap_or(1);
        if self.cache.device() != Device::Cpu {
            // A CUDA graph is for one shape, so the table keeps its width for many steps.
            width = width.next_power_of_two().max(LEAST_GPU_TABLE_WIDTH);
        }
        let [mut tokens, mut positions, mut rows, mut sequences, mut table] =
            [const { Vec::new() }; 5];
        for (number, each @ Running { sequence, .. }) in running.iter().enumerate() {
            let first = tokens.len();
            rows.extend(
                sequence.rows_among(each.positions()).map(|it| (first + it - each.cached) as i32),
            );
            tokens.extend(sequence.tokens[each.positions()].iter().map(|it| it.cast_signed()));
            positions.extend(each.positions().map(|it| it as i32));
            sequences.resize(tokens.len(), number as i32);
            table.extend(each.table.iter().map(|it| it.cast_signed()));
            table.resize((number + 1) * width, 0);
        }
        if rows.is_empty() {
            // The package takes at least one.
            rows.push(0);
        }
        let list = |values: &[i32]| Tensor::from_slice(&[values.len()], values);
        let table = Tensor::from_slice(&[running.len(), width], &table)?;
        let inputs = [
            list(&tokens)?,
            list(&positions)?,
            list(&rows)?,
            list(&sequences)?,
            table,
            self.cache.clone(),
        ];
        let outputs = model.model.run(&inputs)?;
        match outputs.first().map(Tensor::shape) {
            Some(&[count, vocabulary @ (1..)]) if count == rows.len() => {
                Ok((outputs[0].to_f32_vec()?, vocabulary))
            }
            _ => Err(model.no_logits(&outputs, format!("{}", rows.len()))),
        }
    }
}
