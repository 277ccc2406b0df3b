//! A package of format 2 on a GPU, where the engine keeps the KV cache on the device.

use aotload::LoadOptions;
use aotload_engine::{Engine, EngineOptions, Error, Request};
use simgpu::harness::{fail_call, inside, report};

use super::*;
use crate::answers::Answers;
use crate::fixtures;

/// Of the fixture: 16 tokens of 128 floats.
const PAGE_BYTES: u64 = 16 * 128 * 4;

fn try_engine(options: EngineOptions, artifact: &Path) -> Result<Engine, Error> {
    // SAFETY: it is our own export.
    unsafe { options.load(artifact) }
}

fn greedy(prompt: Vec<i32>, new_tokens: usize) -> Request {
    let mut request = Request::new(Vec::from_iter(prompt.into_iter().map(i32::cast_unsigned)));
    (request.max_new_tokens, request.sampling.temperature) = (new_tokens, Some(0.0));
    request
}

/// Three sequences at once, in chunks that end in the middle of pages.
pub fn assert_transformers_tokens(artifact: &Path) {
    let answers = Answers::of(artifact);
    let mut engine = try_engine(EngineOptions::new().prefill_chunk(40), artifact).unwrap();
    let requests = [0, 1, 2].map(|at| greedy(answers.tokens(&format!("prompt{at}")), 5));
    for (at, completion) in engine.generate(requests).unwrap().iter().enumerate() {
        let tokens = Vec::from_iter(completion.tokens.iter().map(|it| it.cast_signed()));
        assert_eq!(tokens, answers.tokens(&format!("greedy{at}")), "sequence {at}");
    }
    assert!(engine.model().cuda_graphs().unwrap().launches > 0);
}

#[test]
fn its_pages_count_against_the_limit_on_device_memory() {
    inside("--kernels skip", || {
        let (limit, artifact) = (2 << 20, fixtures::path(PAGED));
        let limited = LoadOptions::new().device_memory(limit).reserve(1 << 20);
        let options = || EngineOptions::new().load_options(limited.clone());
        let mut engine = try_engine(options(), &artifact).unwrap();
        let allocated = report().peak_allocated_bytes as u64;
        assert!(allocated > 50 * PAGE_BYTES, "{allocated}");
        engine.generate((0..4).map(|at| greedy(vec![at; 150], 4))).unwrap();
        assert!(report().peak_allocated_bytes as u64 <= limit);
        drop(engine);

        let refusal = try_engine(options().kv_memory(limit), &artifact).err().unwrap();
        assert!(matches!(refusal, Error::CacheTooLarge { .. }), "{refusal}");
        report().assert_clean();
    });
}

#[test]
fn the_default_chunk_grows_with_the_free_memory_and_logits_land_in_pinned_memory() {
    inside("--kernels skip", || {
        let steps = |options: EngineOptions, prompt_logprobs| {
            let mut engine = try_engine(options, &fixtures::path(PAGED)).unwrap();
            let mut request = greedy(vec![1; 400], 1);
            request.prompt_logprobs = prompt_logprobs;
            let before = report();
            engine.generate([request]).unwrap();
            let calls = |name| report().count(name) - before.count(name);
            assert_eq!(calls("cuMemHostRegister_v2"), 1);
            // A step sends its lists in one copy.
            calls("cuMemcpyHtoDAsync_v2")
        };
        let within =
            |bytes| EngineOptions::new().load_options(LoadOptions::new().device_memory(bytes));
        assert_eq!(steps(EngineOptions::new(), None), 1);
        assert_eq!(steps(within(300 << 20), None), 2);
        assert_eq!(steps(within(100 << 20), None), 4);
        assert_eq!(steps(EngineOptions::new().prefill_chunk(50), None), 8);
        assert_eq!(steps(EngineOptions::new(), Some(0)), 4);
    });
}

#[test]
fn a_failure_at_any_call_fails_at_most_the_running_requests_and_leaves_nothing() {
    inside("--kernels skip", || {
        let requests = || [greedy(vec![1; 20], 4), greedy(vec![2; 3], 4)];
        let options = || EngineOptions::new().kv_memory(8 * PAGE_BYTES);
        // The calls repeat in short cycles, which a prime step goes through at every phase.
        for number in (1..).step_by(7) {
            fail_call(number);
            let mut engine = try_engine(options(), &fixtures::path(PAGED));
            let _ = engine.as_mut().map(|engine| engine.generate(requests()));
            let failed_call = report().failed_call;
            fail_call(0);
            if let Ok(mut engine) = engine {
                engine.generate(requests()).unwrap();
            }
            report().assert_clean();
            if failed_call.is_none() {
                assert!(number > 300);
                break;
            }
        }
    });
}
