//! Models whose layers keep a state: n-grams, convolutions, both delta rules, Mamba-2 and Mamba.

use std::iter::successors;
use std::path::{Path, PathBuf};

use aotload::LoadOptions;
use aotload_engine::{EngineOptions, Event, Reuse};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::against_torch::exports;
use crate::answers::Answers;
use crate::engine::{arrivals, check_same_bits, one, request, try_load, watch};

const FAMILIES: [&str; 4] = ["qwen4_moe_text", "kimi_linear", "falcon_h1", "mamba"];

fn package(family: &str) -> PathBuf {
    exports().join(format!("state/{family}.pt2"))
}

/// About the least cache that holds a text of so many tokens.
fn least_cache(artifact: &Path, options: &EngineOptions, tokens: usize) -> u64 {
    let holds = |&bytes: &u64| {
        try_load(artifact, options.clone().kv_memory(bytes)).is_ok_and(|it| it.context() >= tokens)
    };
    successors(Some(4096), |it| Some(it * 5 / 4)).take(60).find(holds).unwrap()
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn each_gives_transformers_tokens() {
    for artifact in FAMILIES.map(package) {
        let answers = Answers::of(&artifact);
        let tokens = |name: &str, at| {
            Vec::from_iter(
                answers.tokens(&format!("{name}{at}")).into_iter().map(i32::cast_unsigned),
            )
        };
        let mut engine = try_load(&artifact, EngineOptions::new().prefill_chunk(40)).unwrap();
        let found = engine.generate([0, 1, 2].map(|at| request(tokens("prompt", at), 5))).unwrap();
        assert_eq!(
            Vec::from_iter(found.into_iter().map(|it| it.tokens)),
            [0, 1, 2].map(|at| tokens("greedy", at)),
            "{artifact:?}"
        );
    }
}

proptest! {
    #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(29), failure_persistence: None, ..Config::default() })]

    /// Little room preempts texts and evicts snapshots, and more lets texts go on from them.
    #[test]
    #[ignore = "needs PyTorch: tests/torch/run"]
    fn logits_have_the_same_bits_with_preemption_and_snapshots(
        arrivals in arrivals(), chunk in 1..150usize, parallel in 1..9usize, doublings in 0..5, threads in 1..4usize,
    ) {
        let longest = arrivals.iter().map(|it| it.1 + it.2).max().unwrap();
        let options = EngineOptions::new().load_options(LoadOptions::new().threads(threads));
        let options = options.prefill_chunk(chunk).parallel(parallel);
        for artifact in &FAMILIES.map(package) {
            let bytes = least_cache(artifact, &options, longest) << doublings;
            check_same_bits(&arrivals, artifact, options.clone().kv_memory(bytes))?;
        }
    }
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn a_chats_second_turn_computes_only_what_is_new() {
    for artifact in FAMILIES.map(package) {
        let mut engine = try_load(&artifact, EngineOptions::new()).unwrap();
        let mut turn = |prompt: &[u32], reuse| {
            let mut request = request(prompt.iter().copied(), 40);
            (request.reuse, request.min_new_tokens) = (reuse, 40);
            let seen = watch(&mut request);
            let completion = one(&mut engine, request);
            let bits = seen.lock().unwrap().clone();
            (completion, bits)
        };
        let first = Vec::from_iter(100..230);
        let answer = turn(&first, Reuse::Everything).0.tokens;
        // The second drops the reasoning, with the three tokens of the prompt that opened it.
        let whole = [&first[..], &answer, &[7; 20]].concat();
        let shortened = [&first[..127], &answer[30..], &[7; 20]].concat();
        // Two more prompts part from it after its system prompt.
        let [other, third] = [8, 9].map(|it| [&first[..50], &[it; 60]].concat());
        for (prompt, reused) in [(whole, 160), (shortened, 112), (other, 0), (third, 48)] {
            let (completion, bits) = turn(&prompt, Reuse::Everything);
            assert_eq!(completion.reused_len, reused, "{artifact:?}");
            assert!(bits == turn(&prompt, Reuse::Nothing).1);
        }
    }
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn a_text_that_was_preempted_ends_as_it_would_alone() {
    let (artifact, options) =
        (&package("kimi_linear"), EngineOptions::new().parallel(2).speculation(false));
    let bytes = least_cache(artifact, &options, 300);
    let mut engine = try_load(artifact, options.kv_memory(bytes)).unwrap();
    let requests = || {
        [1, 2].map(|it| {
            let mut request = request([it; 9], 280);
            request.min_new_tokens = 280;
            request
        })
    };
    let ids = requests().map(|it| engine.add(it).unwrap());
    let (mut together, mut youngest_steps) = (Vec::new(), Vec::new());
    while !engine.is_idle() {
        let events = engine.step();
        youngest_steps.push(events.iter().any(|it| it.request() == ids[1]));
        together.extend(events.into_iter().filter_map(|it| match it {
            Event::Ended { outcome, .. } => Some(outcome.unwrap().tokens),
            _ => None,
        }));
    }
    assert!(youngest_steps.windows(2).any(|it| it == [true, false]), "it was not preempted");
    assert_eq!(together, requests().map(|it| one(&mut engine, it).tokens));
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn speculation_changes_nothing() {
    for artifact in FAMILIES.map(package) {
        let least = least_cache(&artifact, &EngineOptions::new(), 128);
        crate::speculation::assert_it_changes_nothing(&artifact, 6, |_| least);
    }
}
