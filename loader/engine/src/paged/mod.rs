//! Runs a package of format 2: many sequences in each call, over a KV cache in pages.

mod drafter;
mod host_share;
mod pages;
mod scheduler;
mod slots;
mod speculation;
mod state;

use std::collections::VecDeque;
use std::time::Instant;

use aotload::manifest::{self, Operand};
use aotload::{DType, Device, HostBuffer, Tensor};
use host_share::HostShare;
use scheduler::{Running, Scheduler};
use speculation::Speculation;

use crate::language_model::LanguageModel;
use crate::memory::{MemoryEstimate, PAGE_TOKENS};
use crate::sequence::{Outbox, Sequence};
use crate::{EngineOptions, Error, Result};

const LEAST_GPU_TABLE_WIDTH: usize = 32;
/// On a GPU each chunk unpacks every quantized matrix, so it is as large as the memory allows.
const MOST_GPU_CHUNK: u64 = 2048;
/// Where weights are read from storage, each chunk reads them again.
const MOST_STREAMED_CHUNK: usize = 1024;
/// A generous estimate for Llama 8B. If it is too little, the chunk is halved.
const WORKING_BYTES_PER_TOKEN: u64 = 1 << 20;

pub(crate) struct Paged {
    layout: manifest::Paged,
    scheduler: Scheduler,
    /// `None` on a GPU, where a row's bits depend on its batch.
    pub speculation: Option<Speculation>,
    /// On the model's device.
    cache: Tensor,
    /// It has no slot unless the model's layers have a state.
    state: Tensor,
    estimate: MemoryEstimate,
    pinned_logits: HostBuffer,
    host_share: HostShare,
    chunk: usize,
    /// For prompts that are not scored, and so need no logits for each token.
    large_chunk: usize,
    /// The same while weights are read from storage. It is halved until it fits.
    streamed_chunk: usize,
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
        let host_share =
            HostShare::new(options, manifest::Paged::LEAST_SLOTS * estimate.slot_bytes);
        let affordable = match spare {
            Some(spare) => spare / 2,
            None => host_share.affordable_kv_bytes(&model.model, options),
        };
        let (pages, slots) =
            estimate.divide(options.kv_memory.unwrap_or(estimate.kv_bytes_within(affordable)));
        if pages == 0 {
            let page_bytes = estimate.least_kv_bytes();
            return Err(Error::CacheTooSmall { model: model.shown_path(), page_bytes });
        }
        let cache_bytes = pages * estimate.page_bytes + slots * estimate.slot_bytes;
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
            scheduler: Scheduler::new(pages, slots as usize, options.parallel),
            speculation: (options.speculates && cache.device() == Device::Cpu)
                .then(Speculation::default),
            cache,
            state: model.model.allocate(DType::F32, &[slots as usize, layout.state_elements])?,
            estimate,
            pinned_logits: HostBuffer::default(),
            chunk: options.usual_chunk(),
            large_chunk,
            streamed_chunk: options.prefill_chunk.unwrap_or(MOST_STREAMED_CHUNK),
            host_share,
            reduced_chunk: None,
        })
    }

    /// The tokens that the cache has room for.
    pub fn capacity(&self) -> usize {
        self.cache.shape()[0] * PAGE_TOKENS
    }

    pub fn cache_bytes(&self) -> u64 {
        self.bytes_of([self.cache.shape()[0], self.state.shape()[0]])
    }

    fn bytes_of(&self, [pages, slots]: [usize; 2]) -> u64 {
        pages as u64 * self.estimate.page_bytes + slots as u64 * self.estimate.slot_bytes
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
        if self.is_idle() {
            self.reduced_chunk = None;
            self.speculation.iter_mut().for_each(|it| it.has_failed = false);
        }
        let mut sequences = self.scheduler.running.iter().map(|it| &it.sequence).chain(&*waiting);
        let reserve = model.model.streaming_reserve();
        let large_chunk = reserve.map_or(0, |_| self.streamed_chunk).max(self.large_chunk);
        let is_large = large_chunk > self.chunk
            && sequences.all(|it| it.job.request.prompt_logprobs.is_none());
        let mut chunk = if is_large { large_chunk } else { self.chunk };
        // The weights have the rest of the memory, even if the budget is only our estimate.
        reserve.inspect(|&bytes| model.model.limit_working_memory(bytes));
        let outcome = loop {
            let most = self.reduced_chunk.map_or(chunk, |it| it.min(chunk));
            self.scheduler.plan(waiting, most);
            self.speculation.iter_mut().for_each(|it| it.draft(&mut self.scheduler, most));
            let Some(longest) = self.scheduler.running.iter().map(|it| it.planned).max() else {
                return;
            };
            match self.make_room(model).and_then(|()| self.call(model)) {
                Err(_) if self.scheduler.running.iter().any(|it| !it.draft.is_empty()) => {
                    self.speculation.iter_mut().for_each(|it| it.has_failed = true);
                }
                Err(error)
                    if chunk > self.chunk.max(self.large_chunk) && error.is_out_of_memory() =>
                {
                    chunk = (chunk / 2).max(self.chunk);
                    self.streamed_chunk = chunk;
                }
                Err(error) if longest > 1 && error.is_out_of_memory() => {
                    let chunk = *self.reduced_chunk.insert(longest / 2);
                    log::warn!("{error}; trying a prefill chunk of {chunk}");
                }
                outcome => break outcome,
            }
            self.scheduler.undo_states(waiting);
        };
        let (is_decoding, mut plain) = (self.scheduler.is_decoding(), Vec::new());
        let running = &mut self.scheduler.running;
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
        if let Some(speculation) = self.speculation.as_mut().filter(|_| is_decoding) {
            speculation.note(running.len(), total - running.len(), elapsed);
        }
        for each in running {
            each.sequence.add_time(elapsed.mul_f64(each.planned as f64 / total as f64));
            each.take_rows(&mut rows, outbox);
        }
        self.scheduler.advance();
    }

    /// On the host, for the planned tokens.
    fn make_room(&mut self, LanguageModel { model, generation }: &mut LanguageModel) -> Result<()> {
        let running = self.scheduler.running.iter();
        let rows: usize = running.map(|it| it.sequence.rows_among(it.positions()).len()).sum();
        let logits_bytes = rows * generation.vocabulary.unwrap_or(0) * size_of::<f32>();
        let touched =
            if self.cache.device() == Device::Cpu { self.scheduler.touched() } else { [0; 2] };
        self.host_share.cover(model, [self.bytes_of(touched), logits_bytes as u64])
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
            tokens.extend(each.planned_tokens().map(|it| it.cast_signed()));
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
            Operand::Slots => {
                let slots =
                    running.iter().filter_map(|it| it.state.as_ref()).flat_map(|it| it.slots());
                Tensor::from_slice(&[running.len(), 2], &Vec::from_iter(slots))
            }
            Operand::State => Ok(self.state.clone()),
        };
        let inputs: Vec<_> = self.layout.inputs.iter().map(input).collect::<Result<_, _>>()?;
        let (outputs, logits) = (model.model.run(&inputs)?, self.layout.logits);
        match outputs.get(logits).map(Tensor::shape) {
            Some(&[count, (1..)]) if count == rows.len() => Ok(outputs[logits].clone()),
            _ => Err(model.no_logits(&outputs, format!("{}", rows.len()))),
        }
    }
}
