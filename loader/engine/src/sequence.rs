//! One text on its way: it turns logits into tokens and text, and knows when to stop.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aotload_text::{TextStream, Tokenizer};

use crate::generation_config::GenerationConfig;
use crate::logprobs::Distribution;
use crate::sampler::Sampler;
use crate::stop_filter::StopFilter;
use crate::{Completion, Error, Event, Piece, Request, RequestId, Result, Reuse, StopReason};

/// What the samples of a request share.
pub(crate) struct AcceptedRequest {
    pub id: RequestId,
    /// Its sampling is complete, and its prompt has been taken out.
    pub request: Request,
    pub prompt: Vec<u32>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub config: Arc<GenerationConfig>,
    pub context: usize,
    /// A hash of the request's.
    pub cache_salt: u64,
    /// Whether to keep the whole distribution after each token of the prompt.
    pub keeps_distributions: bool,
}

impl AcceptedRequest {
    fn end_tokens(&self) -> &[u32] {
        let tokenizer = self.tokenizer.as_ref().filter(|_| !self.request.ignores_eos);
        tokenizer.map_or(&[], |it| it.end_tokens())
    }
}

/// What steps have made, and the caller has not taken yet.
#[derive(Default)]
pub(crate) struct Outbox {
    pub events: VecDeque<Event>,
    pub distributions: VecDeque<Vec<f32>>,
}

pub(crate) struct Sequence {
    pub job: Arc<AcceptedRequest>,
    sample: usize,
    /// The prompt, and then the new ones.
    pub tokens: Vec<u32>,
    /// The first position whose logits are still needed.
    next_row: usize,
    has_begun: bool,
    sampler: Sampler,
    stream: Option<TextStream>,
    filter: StopFilter,
    so_far: Completion,
    end: Option<Result<StopReason>>,
}

impl Sequence {
    pub fn new(job: Arc<AcceptedRequest>, sample: usize, seed: u64) -> Self {
        let (request, prompt_len) = (&job.request, job.prompt.len());
        let scores_prompt = request.prompt_logprobs.is_some() || job.keeps_distributions;
        let so_far = Completion {
            text: String::new(),
            tokens: Vec::new(),
            stop_reason: StopReason::Cancelled,
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            prompt_len,
            reused_len: 0,
            drafted_len: 0,
            accepted_len: 0,
            seed,
            prefill: Duration::ZERO,
            decode: Duration::ZERO,
        };
        let mut sequence = Self {
            sample,
            tokens: job.prompt.clone(),
            next_row: if scores_prompt { 0 } else { prompt_len - 1 },
            has_begun: false,
            sampler: Sampler::new(&request.sampling, seed),
            stream: None,
            filter: StopFilter::new(
                &request.stop_texts,
                job.tokenizer.as_deref(),
                request.reasoning,
            ),
            so_far,
            end: None,
            job,
        };
        sequence.end = sequence.limit_reached().map(Ok);
        sequence
    }

    /// Its place in the queue.
    pub fn rank(&self) -> (RequestId, usize) {
        (self.job.id, self.sample)
    }

    fn new_tokens(&self) -> &[u32] {
        &self.tokens[self.job.prompt.len()..]
    }

    /// The tokens that may come from the cache, since their logits are not needed.
    pub fn reusable(&self) -> &[u32] {
        let is_fresh = self.job.request.reuse == Reuse::Nothing && !self.has_begun;
        &self.tokens[..if is_fresh { 0 } else { self.next_row }]
    }

    /// Notes how many tokens came from the cache, unless it is being computed again.
    pub fn begin(&mut self, reused_len: usize) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.so_far.reused_len = reused_len;
        }
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Those of `positions` whose logits it needs.
    pub fn rows_among(&self, positions: Range<usize>) -> Range<usize> {
        self.next_row.clamp(positions.start, positions.end)..positions.end
    }

    /// The most that its limits still allow.
    pub fn tokens_to_come(&self) -> usize {
        let allowed = self.job.request.max_new_tokens - self.new_tokens().len();
        allowed.min((self.job.context + 1).saturating_sub(self.tokens.len()))
    }

    pub fn note_draft(&mut self, len: usize, accepted: usize) {
        self.so_far.drafted_len += len;
        self.so_far.accepted_len += accepted;
    }

    pub fn add_time(&mut self, time: Duration) {
        let is_first = self.new_tokens().is_empty();
        *(if is_first { &mut self.so_far.prefill } else { &mut self.so_far.decode }) += time;
    }

    /// Takes the logits of the next position that it needs.
    pub fn take_logits(&mut self, logits: &mut [f32], outbox: &mut Outbox) {
        if self.has_ended() {
            return;
        }
        self.next_row += 1;
        let outcome = match self.tokens.get(self.next_row) {
            Some(&known) => self.score(known, logits, outbox).map(|()| self.limit_reached()),
            None => self.extend(logits, outbox),
        };
        self.end = outcome.transpose();
    }

    fn score(&mut self, token: u32, logits: &[f32], outbox: &mut Outbox) -> Result<()> {
        let distribution = Distribution::of(logits)?;
        let asked = self.job.request.prompt_logprobs;
        self.so_far.prompt_logprobs.extend(asked.map(|top| distribution.describe(token, top)));
        if self.job.keeps_distributions {
            outbox.distributions.push_back(distribution.into_logprobs());
        }
        Ok(())
    }

    fn extend(&mut self, logits: &mut [f32], outbox: &mut Outbox) -> Result<Option<StopReason>> {
        let (job, started) = (Arc::clone(&self.job), Instant::now());
        let distribution = job.request.logprobs.map(|_| Distribution::of(logits)).transpose()?;
        let may_stop = self.new_tokens().len() >= job.request.min_new_tokens;
        let token = self.pick(logits, may_stop)?;
        self.add_time(started.elapsed());
        self.tokens.push(token);
        let logprob =
            distribution.zip(job.request.logprobs).map(|(all, top)| all.describe(token, top));
        self.so_far.logprobs.extend(logprob.clone());

        let (mut text, mut reason) = if job.end_tokens().contains(&token) {
            (String::new(), Some(StopReason::Eos))
        } else if job.request.stop_tokens.contains(&token) {
            (String::new(), Some(StopReason::Stop))
        } else {
            let text = self.text_of(token)?;
            let is_special = job.tokenizer.as_ref().is_some_and(|it| it.is_special(token));
            let (reasoning, rest) = self.filter.skip_reasoning(token, text, is_special);
            let rest = match rest {
                Some(rest) if may_stop => self.filter.push_token(token, &rest, is_special),
                rest => rest.unwrap_or_default(),
            };
            (reasoning + &rest, self.limit_reached())
        };
        if reason.is_some() {
            text += &self.held_text()?;
        }
        if self.filter.has_stopped() {
            reason = Some(StopReason::Stop);
        }
        self.so_far.text += &text;
        let piece = Piece { token, text, logprob };
        outbox.events.push_back(Event::Piece { request: job.id, sample: self.sample, piece });
        Ok(reason)
    }

    fn pick(&mut self, logits: &mut [f32], may_stop: bool) -> Result<u32> {
        let AcceptedRequest { request, prompt, config, .. } = &*self.job;
        config.steer(logits, &self.tokens, prompt.len());
        self.sampler.penalize(logits, &self.tokens, prompt.len());
        for &token in self.job.end_tokens().iter().chain(&request.stop_tokens).filter(|_| !may_stop)
        {
            logits.get_mut(token as usize).into_iter().for_each(|it| *it = f32::NEG_INFINITY);
        }
        if let Some(mask) = &request.mask {
            mask(self.sample, self.new_tokens(), logits).map_err(|it| Error::Mask(it.into()))?;
            if logits.iter().all(|&logit| logit == f32::NEG_INFINITY) {
                return Err(Error::NoTokenAllowed);
            }
        }
        self.sampler.draw(logits)
    }

    fn text_of(&mut self, token: u32) -> Result<String> {
        let Some(tokenizer) = &self.job.tokenizer else {
            let comma = if self.new_tokens().len() > 1 { "," } else { "" };
            return Ok(format!("{comma}{token}"));
        };
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(TextStream::after(tokenizer, &self.job.prompt)?),
        };
        Ok(stream.push(tokenizer, token)?)
    }

    /// What was held back in case more came.
    fn held_text(&mut self) -> Result<String> {
        let rest = match self.stream.take().zip(self.job.tokenizer.as_ref()) {
            Some((stream, tokenizer)) => stream.finish(tokenizer)?,
            None => String::new(),
        };
        Ok(self.filter.push(&rest) + &self.filter.finish())
    }

    fn limit_reached(&self) -> Option<StopReason> {
        if self.next_row + 1 < self.tokens.len() {
            None
        } else if self.new_tokens().len() == self.job.request.max_new_tokens {
            Some(StopReason::Length)
        } else {
            (self.tokens.len() > self.job.context).then_some(StopReason::Context)
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.end = Some(Err(error));
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// One that has not ended counts as cancelled.
    pub fn into_last_event(mut self) -> Event {
        let end = self.end.take().unwrap_or_else(|| {
            let held = self.held_text()?;
            self.so_far.text += &held;
            Ok(StopReason::Cancelled)
        });
        let tokens = self.new_tokens().to_vec();
        let outcome = end.map(|stop_reason| Completion { tokens, stop_reason, ..self.so_far });
        Event::Ended { request: self.job.id, sample: self.sample, outcome }
    }
}
