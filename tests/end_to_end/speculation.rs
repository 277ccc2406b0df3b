//! Guessed tokens change nothing but the speed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use aotload_engine::{Completion, EngineOptions, Request};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::engine::{PAGE_BYTES, request, try_load, watch};
use crate::fixtures::{self, DEMO, PAGED};

/// The length of the prompt's period and of the answer, the temperature, and what else it asks for.
type Text = (u32, usize, f64, [bool; 3]);

/// Its mask mostly leads it to go on with its prompt, and leaves some tokens to the sampler.
fn repeating(
    &(period, new_tokens, temperature, asks): &Text,
    seed: usize,
) -> (Request, impl Fn() -> Vec<Vec<u32>> + use<>) {
    let mut request = request((0..3 * period).map(|at| 5 + at % period), new_tokens);
    (request.sampling.temperature, request.sampling.seed) = (Some(temperature), Some(seed as u64));
    request.sampling.repetition_penalty = asks[0].then_some(1.3);
    request.logprobs = asks[1].then_some(2);
    request.stop_tokens.extend(asks[2].then_some(5));
    (request.min_new_tokens, request.ignores_eos) = (new_tokens / 2, true);
    let seen = watch(&mut request);
    let watcher = request.mask.take().unwrap();
    request.mask = Some(Arc::new(move |sample, new, logits| {
        watcher(sample, new, logits)?;
        if new.len() % (17 + seed) != 13 {
            logits[5 + new.len() % period as usize] += 1e3;
        }
        Ok(())
    }));
    (request, move || seen.lock().unwrap().clone())
}

/// `least_cache` gives the bytes that hold a text of so many tokens.
pub fn assert_it_changes_nothing(artifact: &Path, cases: u32, least_cache: impl Fn(usize) -> u64) {
    let texts = prop::collection::vec(
        (2..12u32, 1..90usize, prop_oneof![Just(0.0), 0.3..2.0], any::<[bool; 3]>()),
        1..4,
    );
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    };
    let [accepted, rejected] = [0, 0].map(AtomicUsize::new);
    let same = |(texts, doublings): (Vec<Text>, u32)| {
        let longest = texts.iter().map(|it| 3 * it.0 as usize + it.1).max().unwrap();
        let [plain, speculated] = [false, true].map(|is_on| {
            let options = EngineOptions::new().kv_memory(least_cache(longest) << doublings);
            let mut engine = try_load(artifact, options.speculation(is_on)).unwrap();
            let (requests, mut logits): (Vec<_>, Vec<_>) =
                (0..).zip(&texts).map(|(seed, it)| repeating(it, seed)).unzip();
            let mut done = engine.generate(requests).unwrap();
            // This one takes its start from what the first has left in the cache.
            let mut sequel = request(
                (0..3 * texts[0].0).map(|at| 5 + at % texts[0].0).chain(done[0].tokens.clone()),
                1,
            );
            let seen = watch(&mut sequel);
            done.extend(engine.generate([sequel]).unwrap());
            let mut logits = Vec::from_iter(logits.drain(..).map(|it| it()));
            logits.push(seen.lock().unwrap().clone());
            let result = |it: Completion| {
                assert!(is_on || it.drafted_len == 0);
                accepted.fetch_add(it.accepted_len, Relaxed);
                rejected.fetch_add(it.drafted_len - it.accepted_len, Relaxed);
                (it.tokens, it.text, it.logprobs, it.stop_reason)
            };
            (Vec::from_iter(done.into_iter().map(result)), logits)
        });
        prop_assert!(plain == speculated);
        Ok(())
    };
    TestRunner::new(config).run(&(texts, 0..5u32), same).unwrap();
    assert!(accepted.into_inner() > 0 && rejected.into_inner() > 0, "{artifact:?} met no draft");
}

#[test]
fn tokens_and_logits_are_those_of_plain_decoding() {
    assert_it_changes_nothing(&fixtures::path(PAGED), 24, |tokens| {
        tokens.div_ceil(16) as u64 * PAGE_BYTES
    });
}

#[test]
fn a_file_whose_bits_depend_on_the_batch_gets_no_draft() {
    let mut engine = try_load(&fixtures::path(DEMO), EngineOptions::new()).unwrap();
    let done = engine.generate([repeating(&(4, 40, 0.0, [false; 3]), 0).0]).unwrap();
    assert_eq!((done[0].tokens.len(), done[0].drafted_len), (40, 0));
}
