//! The engine as a library, above all on a package of format 2, which every later release must run.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aotload::LoadOptions;
use aotload_engine::{Completion, Engine, EngineOptions, Error, Event, Message, Request, Role};
use aotload_engine::{Reuse, StopReason};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::answers::Answers;
use crate::fixtures::{self, DEMO, EXPORTED, PAGED};

/// Of the fixture: 16 tokens of 64 floats.
pub const PAGE_BYTES: u64 = 16 * 64 * 4;

fn load(name: &str, options: EngineOptions) -> Engine {
    try_load(&fixtures::path(name), options).unwrap()
}

pub fn try_load(artifact: &Path, options: EngineOptions) -> Result<Engine, Error> {
    // SAFETY: it is our own export.
    unsafe { options.load(artifact) }
}

fn paged(pages: u64) -> Engine {
    load(PAGED, EngineOptions::new().kv_memory(pages * PAGE_BYTES))
}

pub fn request(prompt: impl IntoIterator<Item = u32>, new_tokens: usize) -> Request {
    let mut request = Request::new(Vec::from_iter(prompt));
    (request.max_new_tokens, request.sampling.temperature) = (new_tokens, Some(0.0));
    request
}

pub fn one(engine: &mut Engine, request: Request) -> Completion {
    engine.generate([request]).unwrap().remove(0)
}

fn recorded(name: &str, key: &str) -> Vec<u32> {
    Answers::of(&fixtures::path(name)).tokens(key).into_iter().map(i32::cast_unsigned).collect()
}

/// The bits of the logits of each step.
pub type Seen = Arc<Mutex<Vec<Vec<u32>>>>;

pub fn watch(request: &mut Request) -> Seen {
    let seen = Seen::default();
    let own = Arc::clone(&seen);
    request.mask = Some(Arc::new(move |_, _, logits| {
        own.lock().unwrap().push(logits.iter().map(|it| it.to_bits()).collect());
        Ok(())
    }));
    seen
}

fn outcomes(engine: &mut Engine) -> Vec<Result<Completion, Error>> {
    let mut ended = BTreeMap::new();
    while !engine.is_idle() {
        for event in engine.step() {
            if let Event::Ended { request, sample, outcome } = event {
                ended.insert((request, sample), outcome);
            }
        }
    }
    ended.into_values().collect()
}

#[test]
fn format_2_gives_transformers_tokens_and_logits() {
    let greedy = recorded(PAGED, "greedy");
    let mut request = request(recorded(PAGED, "prompt"), greedy.len());
    let seen = watch(&mut request);
    assert_eq!(one(&mut paged(9), request).tokens, greedy);
    let expected =
        Answers::of(&fixtures::path(PAGED)).tensor("logits").unwrap().to_f32_vec().unwrap();
    let found = seen.lock().unwrap().concat();
    assert!(expected.iter().zip(found).all(|(a, b)| (a - f32::from_bits(b)).abs() < 1e-4));
}

/// One of a few texts, so that starts are shared; the prompt's length; the new tokens; the steps
/// before the next request comes; and whether this one is cancelled then.
pub type Arrival = (u32, usize, usize, usize, bool);

fn sampled(&(text, len, new_tokens, ..): &Arrival, seed: usize) -> (Request, Seen) {
    let token = |at: u32| if at < 20 * text { at + 1 } else { (at * (7 + text) + text) % 768 };
    let mut request = request((0..len as u32).map(token), new_tokens);
    (request.sampling.temperature, request.sampling.seed) = (Some(1.0), Some(seed as u64));
    request.prompt_logprobs = seed.is_multiple_of(3).then_some(1);
    request.client = seed as u64 / 3;
    let seen = watch(&mut request);
    (request, seen)
}

pub fn arrivals() -> impl Strategy<Value = Vec<Arrival>> {
    let len = prop_oneof![6 => 1..70usize, 1 => 245..290usize];
    prop::collection::vec((0..3u32, len, 1..40usize, 0..6usize, prop::bool::weighted(0.1)), 2..9)
}

/// Each text gets the bits in an engine with these options that it gets alone.
pub fn check_same_bits(
    arrivals: &[Arrival],
    artifact: &Path,
    options: EngineOptions,
) -> Result<(), TestCaseError> {
    let mut crowded = try_load(artifact, options).unwrap();
    let (mut watched, mut events) = (Vec::new(), Vec::new());
    for (seed, arrival) in arrivals.iter().enumerate() {
        let (request, seen) = sampled(arrival, seed);
        let id = crowded.add(request).unwrap();
        watched.push((id, seen));
        (0..arrival.3).for_each(|_| events.extend(crowded.step()));
        if arrival.4 {
            crowded.cancel(id);
        }
    }
    while !crowded.is_idle() {
        events.extend(crowded.step());
    }
    let mut quiet =
        try_load(artifact, EngineOptions::new().prefill_chunk(1024).speculation(false)).unwrap();
    for (seed, (arrival, (id, seen))) in arrivals.iter().zip(watched).enumerate() {
        let (mut request, seen_alone) = sampled(arrival, seed);
        request.reuse = Reuse::Nothing;
        let alone = one(&mut quiet, request);
        let Some(Event::Ended { outcome: Ok(found), .. }) =
            events.iter().rfind(|it| it.request() == id)
        else {
            panic!("request {seed} has not ended well");
        };
        let (seen, seen_alone) = (seen.lock().unwrap(), seen_alone.lock().unwrap());
        prop_assert!(
            seen_alone.starts_with(&seen)
                && alone.prompt_logprobs.starts_with(&found.prompt_logprobs)
        );
        prop_assert!(arrival.4 || (seen.len(), &found.text) == (arrival.2, &alone.text));
    }
    Ok(())
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Config::default() })]

    #[test]
    fn logits_have_the_same_bits_whatever_the_batch_the_chunk_and_the_cache(
        arrivals in arrivals(), chunk in 1..150usize, parallel in 1..9usize, spare_pages in 0..5u64, threads in 1..4usize,
    ) {
        // So few pages that sequences wait, are preempted, and evict each other's.
        let longest = arrivals.iter().map(|it| it.1 + it.2).max().unwrap();
        let options = EngineOptions::new().load_options(LoadOptions::new().threads(threads));
        let options = options.kv_memory((longest.div_ceil(16) as u64 + spare_pages) * PAGE_BYTES);
        check_same_bits(&arrivals, &fixtures::path(PAGED), options.prefill_chunk(chunk).parallel(parallel))?;
    }
}

#[test]
fn a_short_request_overtakes_a_long_prompt_and_cannot_starve_it() {
    let steps_until_end =
        |engine: &mut Engine, id, mut before_each: Box<dyn FnMut(&mut Engine)>| {
            let ends = |it: &Event| matches!(it, Event::Ended { request, .. } if *request == id);
            (1..).find(|_| (before_each(engine), engine.step().iter().any(ends)).1).unwrap()
        };
    let engine = &mut load(PAGED, EngineOptions::new().prefill_chunk(32));
    let long = engine.add(request((0..960).map(|it| it % 768), 1)).unwrap();
    engine.step();
    let short = engine.add(request(500..520, 4)).unwrap();
    assert_eq!(steps_until_end(engine, short, Box::new(|_| ())), 4);
    // It sits out 3 more steps, and then has at least half of each chunk.
    let crowd = |engine: &mut Engine| _ = engine.add(request(600..615, 1));
    assert!(steps_until_end(engine, long, Box::new(crowd)) <= 3 + 928 / 16);
}

#[test]
fn the_youngest_gives_way_when_pages_run_out_and_ends_as_it_would_alone() {
    let requests = [request(1..15, 45), request(101..115, 45)];
    let alone = requests.clone().map(|it| one(&mut paged(9), it).tokens);
    let mut engine = load(PAGED, EngineOptions::new().kv_memory(5 * PAGE_BYTES).speculation(false));
    let events = Vec::from_iter(engine.stream(requests).unwrap());
    let (first, mut tokens) = (events[0].request(), [vec![], vec![]]);
    for event in &events {
        if let Event::Piece { request, piece, .. } = event {
            tokens[usize::from(*request != first)].push(piece.token);
        }
    }
    assert_eq!(tokens, alone);
    // They take turns up to their 32nd token, and then the first goes on alone.
    let turns =
        String::from_iter(events.iter().map(|it| if it.request() == first { 'a' } else { 'b' }));
    assert_eq!(turns, "ab".repeat(19) + &"a".repeat(27) + &"b".repeat(27));
}

#[test]
fn users_who_take_turns_keep_their_pages_and_samples_share_a_prompts() {
    let mut engine = paged(12);
    let turns = [1..40, 101..140, 7..9, 1..60, 101..160]
        .map(|it| one(&mut engine, request(it, 2)).reused_len);
    assert_eq!(turns, [0, 0, 0, 32, 32]);

    let mut several = request(300..400, 5);
    (several.samples, several.sampling.temperature, several.sampling.seed) =
        (4, Some(1.0), Some(5));
    let samples = engine.generate([several.clone()]).unwrap();
    let facts = Vec::from_iter(samples.iter().map(|it| (it.seed, it.reused_len)));
    assert_eq!(facts, [(5, 0), (6, 96), (7, 96), (8, 96)]);
    (several.samples, several.sampling.seed) = (1, Some(7));
    assert_eq!(one(&mut engine, several).tokens, samples[2].tokens);
    assert_ne!(samples[0].tokens, samples[1].tokens);
}

#[test]
fn a_refusal_or_a_failure_touches_no_other_sequence() {
    let mut engine = paged(3);
    let alone = one(&mut engine, request(1..9, 12)).tokens;
    engine.add(request(1..9, 12)).unwrap();
    engine.step();
    let too_long = engine.add(request(0..49, 1));
    assert!(matches!(too_long, Err(Error::PromptExceedsCache { len: 49, capacity: 48, .. })));
    assert!(matches!(engine.add(request([768], 1)), Err(Error::TokenOutOfRange { .. })));
    let mut wrong = [(); 3].map(|()| request(1..9, 3));
    wrong[0].mask = Some(Arc::new(|_, _, _| Err("no grammar".into())));
    wrong[1].mask = Some(Arc::new(|_, _, logits| {
        logits.fill(f32::NEG_INFINITY);
        Ok(())
    }));
    wrong[2].sampling.top_p = Some(f64::NAN);
    assert_eq!(wrong.map(|it| engine.add(it).is_ok()), [true, true, false]);
    let ended = outcomes(&mut engine);
    assert!(
        matches!(&ended[..], [Ok(it), Err(Error::Mask(_)), Err(Error::NoTokenAllowed)] if it.tokens == alone)
    );
    let full = one(&mut engine, request(0..40, 99));
    assert_eq!((full.tokens.len(), full.stop_reason), (9, StopReason::Context));
}

#[test]
fn every_kind_of_file_scores_a_prompt_as_it_scored_those_tokens_when_new() {
    for name in [PAGED, EXPORTED, DEMO, fixtures::STATIC] {
        let mut engine = load(name, EngineOptions::new().prefill_chunk(5));
        let mut writing = request([5, 9], 11);
        (writing.logprobs, writing.ignores_eos) = (Some(3), true);
        let written = one(&mut engine, writing);
        let mut scoring = request([5, 9].into_iter().chain(written.tokens), 0);
        scoring.prompt_logprobs = Some(0);
        let scored = one(&mut engine, scoring).prompt_logprobs;
        assert_eq!((scored.len(), written.logprobs.len()), (12, 11), "{name}");
        for (new, old) in written.logprobs.iter().zip(&scored[1..]) {
            assert_eq!(
                (new.top[0], new.top.len(), old.token),
                ((new.token, new.logprob), 3, new.token)
            );
            assert!((new.logprob - old.logprob).abs() < 0.1, "{name}: {new:?} {old:?}");
        }
    }
    let mut all = request([5], 1);
    all.logprobs = Some(768);
    let top = one(&mut paged(1), all).logprobs.remove(0).top;
    assert!((top.iter().map(|it| it.1.exp()).sum::<f32>() - 1.0).abs() < 1e-4);
}

#[test]
fn stop_tokens_wait_for_the_least_number_of_tokens() {
    let (mut engine, mut request) = (paged(9), request(recorded(PAGED, "prompt"), 20));
    let greedy = recorded(PAGED, "greedy");
    request.stop_tokens = vec![greedy[0]];
    let stopped = one(&mut engine, request.clone());
    assert_eq!(
        (&stopped.tokens[..], &*stopped.text, stopped.stop_reason),
        (&greedy[..1], "", StopReason::Stop)
    );
    request.min_new_tokens = 20;
    let long = one(&mut engine, request);
    assert!(long.tokens.len() == 20 && !long.tokens.contains(&greedy[0]));
}

#[test]
fn a_stop_text_that_is_a_special_token_stops() {
    let (mut engine, mut request) = (load(DEMO, EngineOptions::new()), request([48, 79], 9));
    let file = tokenizers::Tokenizer::from_file(fixtures::path(fixtures::DEMO_TOKENIZER)).unwrap();
    let special = file.get_added_tokens_decoder()[&0].clone();
    assert!(special.special);
    (request.ignores_eos, request.stop_texts) = (true, vec![special.content]);
    request.mask = Some(Arc::new(|_, tokens, logits| {
        logits[0] = if tokens.len() == 2 { 99.0 } else { -99.0 };
        Ok(())
    }));
    let found = one(&mut engine, request);
    assert_eq!((found.tokens.len(), found.stop_reason), (3, StopReason::Stop));
    assert_eq!(found.text, engine.decode(&found.tokens).unwrap());
}

#[test]
fn a_dropped_stream_ends_its_own_requests_alone() {
    let mut engine = paged(20);
    engine.add(request(1..9, 30)).unwrap();
    let mut chat = Request::new(vec![Message::new(Role::User, "Hello")]);
    chat.samples = 9;
    assert_eq!(engine.stream([chat]).unwrap().take(3).count(), 3);
    assert!(engine.stream([request(1..3, 1), request([], 1)]).is_err());
    assert!(matches!(&outcomes(&mut engine)[..], [Ok(it)] if it.tokens.len() == 30));
}
