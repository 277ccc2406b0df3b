//! Ways to use the engine that step it until the caller's own requests have ended.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter;

use crate::{Completion, Engine, Event, Request, RequestId, Result};

/// The events of some requests, as they come. Dropping it cancels what is left of them.
pub struct Stream<'a> {
    engine: &'a mut Engine,
    requests: BTreeSet<RequestId>,
    unfinished: usize,
    ready: VecDeque<Event>,
}

impl Engine {
    /// Runs the requests side by side, and gives the samples of one after another's. If any fails,
    /// the others are cancelled.
    pub fn generate(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<Vec<Completion>> {
        let mut ended = BTreeMap::new();
        for event in self.stream(requests)? {
            if let Event::Ended { request, sample, outcome } = event {
                ended.insert((request, sample), outcome?);
            }
        }
        Ok(ended.into_values().collect())
    }

    /// The same, a token at a time. If one request is refused, none is added.
    ///
    /// ```
    /// use aotload_engine::{EngineOptions, Event, Request};
    ///
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
    /// # let mut engine = unsafe { EngineOptions::new().load("fixtures/demo/stories.pt2") }?;
    /// for event in engine.stream([Request::new("Once upon a")])?.take(20) {
    ///     match event {
    ///         Event::Piece { piece, .. } => print!("{}", piece.text),
    ///         Event::Ended { outcome, .. } => println!(" ({:?})", outcome?.stop_reason),
    ///         _ => {}
    ///     }
    /// }
    /// assert!(engine.is_idle());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stream(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Stream<'_>> {
        let mut stream = Stream::of(self);
        requests.into_iter().try_for_each(|request| stream.add(request, false))?;
        Ok(stream)
    }

    /// For each token but the first, the logprobs of the whole vocabulary in its place.
    #[doc(hidden)]
    pub fn distributions(
        &mut self,
        tokens: Vec<u32>,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>>> {
        let mut stream = Stream::of(self);
        stream.add(Request { max_new_tokens: 0, ..Request::new(tokens) }, true)?;
        Ok(iter::from_fn(move || {
            while stream.engine.outbox.distributions.is_empty()
                && stream.ready.is_empty()
                && stream.unfinished > 0
            {
                stream.step();
            }
            stream.engine.outbox.distributions.pop_front().map(Ok).or_else(|| {
                match stream.next()? {
                    Event::Ended { outcome: Err(error), .. } => Some(Err(error)),
                    _ => None,
                }
            })
        }))
    }
}

impl<'a> Stream<'a> {
    fn of(engine: &'a mut Engine) -> Self {
        Self { engine, requests: BTreeSet::new(), unfinished: 0, ready: VecDeque::new() }
    }

    fn add(&mut self, request: Request, keeps_distributions: bool) -> Result<()> {
        let samples = request.samples;
        self.requests.insert(self.engine.accept(request, keeps_distributions)?);
        self.unfinished += samples;
        Ok(())
    }

    /// The requests in the order in which they were given.
    pub fn requests(&self) -> impl Iterator<Item = RequestId> {
        self.requests.iter().copied()
    }

    /// Calls the model once and gives what came of it, which is nothing in the middle of a long
    /// prompt. It is for a caller that wants to look up between calls. `None` is the end.
    pub fn next_step(&mut self) -> Option<Vec<Event>> {
        if self.ready.is_empty() && self.unfinished == 0 {
            return None;
        } else if self.ready.is_empty() {
            self.step();
        }
        Some(self.ready.drain(..).collect())
    }

    #[doc(hidden)]
    pub fn engine(&self) -> &Engine {
        self.engine
    }

    /// Ends the texts where they are. Their last events still come.
    pub fn cancel(&mut self) {
        self.requests.iter().rev().for_each(|&request| self.engine.cancel(request));
    }

    /// The events of other requests stay with the engine.
    fn step(&mut self) {
        self.engine.advance();
        for event in std::mem::take(&mut self.engine.outbox.events) {
            if self.requests.contains(&event.request()) {
                self.unfinished -= usize::from(matches!(event, Event::Ended { .. }));
                self.ready.push_back(event);
            } else {
                self.engine.outbox.events.push_back(event);
            }
        }
    }
}

impl Iterator for Stream<'_> {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        while self.ready.is_empty() && self.unfinished > 0 {
            self.step();
        }
        self.ready.pop_front()
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.cancel();
        self.engine.outbox.events.retain(|event| !self.requests.contains(&event.request()));
        self.engine.outbox.distributions.clear();
    }
}
