//! Runs a model that keeps its own KV cache, and so holds one sequence at a time.

mod kv_cache;

use std::collections::VecDeque;
use std::time::Instant;

use aotload::{DType, Tensor};
use kv_cache::KvCache;

use crate::language_model::LanguageModel;
use crate::sequence::{Outbox, Sequence};
use crate::{Result, Reuse};

pub(crate) struct Single {
    index_types: [DType; 2],
    gives_last_only: bool,
    cache: KvCache,
    /// That of the last sequence.
    cache_salt: u64,
    running: Option<Sequence>,
}

impl Single {
    pub fn new(
        LanguageModel { model, .. }: &LanguageModel,
        index_types: [DType; 2],
        gives_last_only: bool,
        prefill_chunk: usize,
    ) -> Self {
        let lengths = model.inputs().iter().filter_map(|input| input.shape().last());
        let chunk = lengths.map(|it| *it.end()).fold(prefill_chunk, usize::min).max(1);
        Self {
            index_types,
            gives_last_only,
            cache: KvCache::new(chunk),
            cache_salt: 0,
            running: None,
        }
    }

    /// Reads the vocabulary off the logits of token 0, which is always valid.
    pub fn find_vocabulary(&mut self, model: &mut LanguageModel) -> Result<usize> {
        self.cache.rewind_for(&[], Reuse::Nothing);
        Ok(self.call(model, &[0])?.shape()[2])
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_none()
    }

    pub fn remove(&mut self, is_chosen: impl Fn(&Sequence) -> bool) -> Vec<Sequence> {
        self.running.take_if(|it| is_chosen(it)).into_iter().collect()
    }

    pub fn step(
        &mut self,
        model: &mut LanguageModel,
        waiting: &mut VecDeque<Sequence>,
        outbox: &mut Outbox,
    ) {
        let Some(mut sequence) = self.running.take().or_else(|| waiting.pop_front()) else {
            return;
        };
        if !sequence.has_begun() {
            let salt = sequence.job.cache_salt;
            let is_same = std::mem::replace(&mut self.cache_salt, salt) == salt;
            let reuse = if is_same { sequence.job.request.reuse } else { Reuse::Nothing };
            self.cache.rewind_for(sequence.reusable(), reuse);
            sequence.begin(self.cache.len());
        }
        if let Err(error) = self.advance(model, &mut sequence, outbox) {
            sequence.fail(error);
        }
        self.running = Some(sequence);
    }

    /// Feeds the sequence's next chunk.
    fn advance(
        &mut self,
        model: &mut LanguageModel,
        sequence: &mut Sequence,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let (started, start) = (Instant::now(), self.cache.len());
        let gives_last_only = self.gives_last_only;
        let end = match gives_last_only {
            true => sequence.rows_among(start..sequence.tokens.len()).start + 1,
            false => sequence.tokens.len(),
        };
        let (logits, offered) = self.call_within_memory(model, &sequence.tokens[..end])?;
        let rows = logits.shape()[1];
        // A static export reads the first token and ignores the rest.
        let read = if gives_last_only { offered } else { &offered[..rows] };
        if read.len() < offered.len() {
            self.cache.feed_singly();
        }
        self.cache.push(read);
        let end = self.cache.len();
        sequence.add_time(started.elapsed());
        for position in sequence.rows_among(start..end) {
            let started = Instant::now();
            let mut row = logits.select(0, 0)?.select(0, rows + position - end)?.to_f32_vec()?;
            sequence.add_time(started.elapsed());
            sequence.take_logits(&mut row, outbox);
        }
        Ok(())
    }

    /// Halves the call until it fits. A repeat overwrites whatever the failed call had cached.
    fn call_within_memory<'a>(
        &mut self,
        model: &mut LanguageModel,
        tokens: &'a [u32],
    ) -> Result<(Tensor, &'a [u32])> {
        loop {
            let offered = self.cache.next_call(tokens);
            match self.call(model, offered) {
                Err(error) if offered.len() > 1 && error.is_out_of_memory() => {
                    let half = offered.len() / 2;
                    log::warn!("{error}; trying a prefill chunk of {half}");
                    self.cache.limit_calls(half);
                }
                outcome => return Ok((outcome?, offered)),
            }
        }
    }

    /// For tokens that follow the cached ones, within the context.
    fn call(&self, model: &mut LanguageModel, tokens: &[u32]) -> Result<Tensor> {
        let (start, len) = (self.cache.len(), tokens.len());
        let tokens: Vec<i32> = tokens
            .iter()
            .map(|&token| Ok(model.check_token(token.into())?.cast_signed()))
            .collect::<Result<_>>()?;
        let positions = Vec::from_iter(start as i32..(start + len) as i32);
        let [token_type, position_type] = self.index_types;
        let inputs =
            [indices(token_type, &[1, len], &tokens)?, indices(position_type, &[len], &positions)?];
        let mut outputs = model.model.run(&inputs)?;
        match outputs.first().map(Tensor::shape) {
            Some(&[1, rows, (1..)]) if rows == len || rows == 1 => Ok(outputs.swap_remove(0)),
            _ => Err(model.no_logits(&outputs, format!("1, {len}"))),
        }
    }
}

fn indices(dtype: DType, shape: &[usize], values: &[i32]) -> Result<Tensor, aotload::Error> {
    match dtype {
        DType::I64 => {
            Tensor::from_slice(shape, &Vec::from_iter(values.iter().map(|&it| i64::from(it))))
        }
        _ => Tensor::from_slice(shape, values),
    }
}
