//! An engine that Python's threads share. Whichever of them waits for an event takes the next step.

use std::collections::BTreeMap;
use std::path::PathBuf;

use aotload_bindings::options::of_engine;
use aotload_engine::{Error, Event, RequestId};
use pyo3::prelude::*;

use crate::errors::engine_exception;
use crate::events::Delivery;
use crate::options::Options;
use crate::profile::{self, Parts};
use crate::request::{GivenPrompt, Settings};
use crate::shared::Shared;

#[pyclass(frozen, module = "aotload._native")]
pub struct Engine(Shared<State>);

struct State {
    engine: aotload_engine::Engine,
    /// By the number of the batch that they were added in.
    batches: BTreeMap<u64, Batch>,
}

/// Requests that were added together, and their events that Python has not taken yet.
struct Batch {
    requests: Vec<RequestId>,
    events: Vec<(usize, Event)>,
}

impl State {
    fn cancel(&mut self, batch: u64) {
        let requests = self.batches.get(&batch).into_iter().flat_map(|it| it.requests.iter().rev());
        requests.for_each(|&request| self.engine.cancel(request));
    }

    fn forget(&mut self, batches: &[u64]) {
        for batch in batches {
            self.cancel(*batch);
            self.batches.remove(batch);
        }
    }

    fn step(&mut self) {
        for event in self.engine.step() {
            // A batch has the number of its first request.
            let nearest = self.batches.range_mut(..=u64::from(event.request())).next_back();
            if let Some((_, batch)) = nearest
                && let Ok(index) = batch.requests.binary_search(&event.request())
            {
                batch.events.push((index, event));
            }
        }
    }
}

impl Engine {
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut State) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.0.write(py, |state| Ok(work(state)))?.map_err(|error| engine_exception(py, &error))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        options: Options,
        parallel: usize,
        profile: bool,
    ) -> PyResult<Self> {
        let options =
            options.read(of_engine)?.parallel(parallel).map_load_options(|it| it.profile(profile));
        // SAFETY: Python has no `unsafe`. As with torch's loader, the caller trusts the file.
        let engine =
            py.detach(|| unsafe { options.load(path) }).map_err(|it| engine_exception(py, &it))?;
        Ok(Self(Shared::new(State { engine, batches: BTreeMap::new() })))
    }

    /// Adds all of the prompts or none, and gives the number of their batch.
    fn add(&self, py: Python, prompts: Vec<GivenPrompt>, settings: Settings) -> PyResult<u64> {
        let requests = settings.requests(prompts)?;
        self.with(py, |State { engine, batches }| {
            let mut added = Vec::new();
            for request in requests {
                let outcome = engine.add(request);
                added.push(
                    outcome
                        .inspect_err(|_| added.iter().rev().for_each(|&it| engine.cancel(it)))?,
                );
            }
            let number = added.first().map_or(0, |&first| first.into());
            batches.insert(number, Batch { requests: added, events: Vec::new() });
            Ok(number)
        })
    }

    /// The batch's events, after one more step if it has none. `abandoned` batches end first.
    fn poll(&self, py: Python, batch: u64, abandoned: Vec<u64>) -> PyResult<Vec<Delivery>> {
        let events = self.with(py, |state| {
            state.forget(&abandoned);
            if state.batches.get(&batch).is_some_and(|it| it.events.is_empty()) {
                state.step();
            }
            Ok(state.batches.get_mut(&batch).map(|it| std::mem::take(&mut it.events)))
        })?;
        Ok(events
            .into_iter()
            .flatten()
            .filter_map(|(index, it)| Delivery::of(py, index, it))
            .collect())
    }

    fn cancel(&self, py: Python, batch: u64) -> PyResult<()> {
        self.with(py, |state| {
            state.cancel(batch);
            Ok(())
        })
    }

    fn encode(&self, py: Python, prompt: GivenPrompt, variables: &str) -> PyResult<Vec<u32>> {
        let prompt = prompt.into_prompt(variables)?;
        self.with(py, |state| state.engine.encode(&prompt))
    }

    fn decode(&self, py: Python, tokens: Vec<u32>) -> PyResult<String> {
        self.with(py, |state| state.engine.decode(&tokens))
    }

    /// Its name, its context and its tokenizer's name.
    fn describe(&self, py: Python) -> PyResult<(String, usize, Option<String>)> {
        self.with(py, |State { engine, .. }| {
            Ok((engine.name(), engine.context(), engine.tokenizer_name().map(String::from)))
        })
    }

    fn take_profile(&self, py: Python) -> PyResult<Option<Parts>> {
        self.with(py, |State { engine, .. }| Ok(profile::take(engine.model())))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.0.close(py)
    }
}
