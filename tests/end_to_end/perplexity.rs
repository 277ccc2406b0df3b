//! `aotload perplexity`

use aotload_engine::{EngineOptions, Request};

use crate::command::{self, aotload, assert_refused};
use crate::fixtures::{self, *};

const STORY: &str = "Once upon a time, there was a little girl. She liked to play in the garden.";

fn score(artifact: &str, against: Option<&str>, text: &str, flags: &str) -> std::process::Command {
    let mut command = aotload("perplexity", &fixtures::path(artifact), flags);
    command.args(["--prompt-file", "-"]).stdin(command::typed(text));
    command.args(against.into_iter().flat_map(|it| ["--against".into(), fixtures::path(it)]));
    command
}

#[test]
fn it_is_that_of_the_prompts_logprobs() {
    let mut request = Request::new(STORY);
    (request.prompt_logprobs, request.max_new_tokens) = (Some(0), 0);
    // SAFETY: it is our own fixture.
    let mut engine = unsafe { EngineOptions::new().load(fixtures::path(DEMO)) }.unwrap();
    let logprobs = engine.generate([request]).unwrap().remove(0).prompt_logprobs;
    let mean = logprobs.iter().map(|it| f64::from(it.logprob)).sum::<f64>() / logprobs.len() as f64;

    let report = command::json(&mut score(DEMO, None, STORY, ""));
    assert!((report["perplexity"].as_f64().unwrap().ln() + mean).abs() < 1e-6, "{report}");
    let in_windows = command::json(&mut score(DEMO, None, STORY, "--window 5"));
    assert_eq!([&report["tokens"], &in_windows["tokens"]], [logprobs.len(); 2]);
    assert!(in_windows["perplexity"] != report["perplexity"] && report["kl_divergence"].is_null());
}

#[test]
fn only_another_model_diverges() {
    let same = command::json(&mut score(PAGED, Some(PAGED), STORY, ""));
    assert_eq!([&same["kl_divergence"], &same["same_top"]], [0.0, 1.0]);
    let other = command::json(&mut score(PAGED, Some(DEMO), STORY, ""));
    assert!(other["kl_divergence"].as_f64() > Some(1.0) && other["same_top"].as_f64() < Some(0.5));
    assert!(other["against_perplexity"].as_f64() < other["perplexity"].as_f64());
}

#[test]
fn what_cannot_be_scored_is_refused() {
    assert_refused(&mut score(PAGED, None, "", ""), &["at least two tokens"]);
    let too_long = "a".repeat((16 << 20) + 1);
    assert_refused(
        &mut score(PAGED, None, &too_long, ""),
        &["16777217 bytes", "the limit is 16.0 MiB"],
    );
    assert_refused(&mut score(STATIC, None, STORY, ""), &["has no tokenizer", "--tokenizer-path"]);
    assert_refused(&mut score(PAGED, Some(STATIC), STORY, ""), &["different vocabularies"]);
}
