//! Runs a package of format 2: many sequences in each call, over a KV cache in pages.

mod pages;
mod scheduler;

use std::collections::VecDeque;
use std::time::Instant;

use aotload::manifest::{self, Operand};
use aotload::{Device, HostBuffer, Tensor};
use scheduler::{Running, Scheduler};

use crate::language_model::LanguageModel;
use crate::memory::{MemoryEstimate, PAGE_TOKENS};
use crate::sequence::{Outbox, Sequence};
use crate::{EngineOptions, Error, Result};

const LEAST_GPU_TABLE_WIDTH: usize = 32;
/// On a GPU each chunk unpacks every quantized matrix, so it is as large as the memory allows.
const MOST_GPU_CHUNK: u64 = 2048;
/// A generous estimate for Llama 8B. If it is too little, the chunk is halved.
const WORKING_BYTES_PER_TOKEN: u64 = 1 << 20;

pub(crate) struct Paged {
    layout: manifest::Paged,
    scheduler: Scheduler,
    /// On the model's device.
    cache: Tensor,
    pinned_logits: HostBuffer,
    chunk: usize,
    /// For prompts that are not scored, and so need no logits for each token.
    large_chunk: usize,
    /// A smaller one that has fitted the memory. It holds until no sequence is running.
    reduced_chunk: Option<usize>,
}

impl Paged {
    pub fn new(
        model: &LanguageModel,
        layout: &manifest::Paged,
        options: &EngineOptions,
    ) -> Result<Self> {
        let estimate = MemoryEstimate::of_paged(&model.generation, layout, options);
        // A GPU gives the memory at once, where Linux supplies it as it is written.
        let spare = model.model.spare_device_bytes()?;
        let affordable = match spare {
            Some(spare) => spare / 2,
            None => aotload::available_host_memory().map_or(u64::MAX, |it| it / 4),
        };
        let page_bytes = estimate.page_bytes;
        let pages = options.kv_memory.unwrap_or(estimate.kv_bytes_within(affordable)) / page_bytes;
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
        let cache =
            model.model.allocate(layout.kv_dtype, &[pages, PAGE_TOKENS, layout.kv_elements])?;
        let left =
            spare.filter(|_| options.prefill_chunk.is_none()).map_or(0, |it| it - cache_bytes);
        let large_chunk = (left / WORKING_BYTES_PER_TOKEN).min(MOST_GPU_CHUNK) as usize;
        Ok(Self {
            layout: layout.clone(),
            scheduler: Scheduler::new(pages, options.parallel),
            cache,
            pinned_logits: HostBuffer::default(),
            chunk: options.usual_chunk(),
            large_chunk,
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
        let mut sequences = self.scheduler.running.iter().map(|it| &it.sequence).chain(&*waiting);
        let is_large = self.large_chunk > self.chunk
            && sequences.all(|it| it.job.request.prompt_logprobs.is_none());
        let chunk = if is_large { self.large_chunk } else { self.chunk };
        let outcome = loop {
            self.scheduler.plan(waiting, self.reduced_chunk.map_or(chunk, |it| it.min(chunk)));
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
        let (running, mut plain) = (&mut self.scheduler.running, Vec::new());
        let outcome = outcome
            .and_then(|it| Ok((it.read_f32(&mut self.pinned_logits, &mut plain)?, it.shape()[1])));
        let (logits, vocabulary) = match outcome {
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

    /// The logits that the planned tokens' sequences need.
    fn call(&self, model: &mut LanguageModel) -> Result<Tensor> {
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
        let input = |operand: &Operand| match operand {
            Operand::Tokens => list(&tokens),
            Operand::Positions => list(&positions),
            Operand::Rows => list(&rows),
            Operand::Sequences => list(&sequences),
            Operand::PageTable => Tensor::from_slice(&[running.len(), width], &table),
            Operand::Cache => Ok(self.cache.clone()),
        };
        let inputs: Vec<_> = self.layout.inputs.iter().map(input).collect::<Result<_, _>>()?;
        let (outputs, logits) = (model.model.run(&inputs)?, self.layout.logits);
        match outputs.get(logits).map(Tensor::shape) {
            Some(&[count, (1..)]) if count == rows.len() => Ok(outputs[logits].clone()),
            _ => Err(model.no_logits(&outputs, format!("{}", rows.len()))),
        }
    }
}
