//! Prompts, tokenizers and flags that do not suit a good artifact.

use serde_json::{Value, json};

use crate::command::{assert_refused, generate, prompt_ids, succeed};
use crate::fixtures::{self, *};

#[test]
fn a_token_out_of_range() {
    for token in ["96", "-1", "4294967297"] {
        let mut command = generate(&fixtures::path(DYNAMIC), &format!("--prompt-ids {token},1"));
        assert_refused(
            &mut command,
            &[&format!("token {token} is out of range"), "vocabulary of 96"],
        );
    }
}

#[test]
fn an_instruction_set_that_is_unknown() {
    let held_to = |isa| {
        let mut command = generate(&fixtures::path(STATIC), "--prompt-ids 1,2 --temperature 0");
        command.env("AOTLOAD_MAX_ISA", isa);
        command
    };
    assert_refused(&mut held_to("avx3"), &["AOTLOAD_MAX_ISA is `avx3`", "avx2, avx512"]);
    assert_eq!(succeed(&mut held_to("AVX2")).0, succeed(&mut held_to("")).0);
}

#[test]
fn a_token_out_of_range_when_no_name_tells_the_vocabulary() {
    let mut bytes = read(STATIC);
    replace(&mut bytes, "embed_tokens.weight", "table_of_all.weight");
    let artifact = scratch("model.so", bytes);
    assert_refused(&mut generate(&artifact.path, "--prompt-ids 96"), &["vocabulary of 96"]);
    let run = |path| succeed(&mut generate(path, "--prompt-ids 95,3 --seed 1")).0;
    assert_eq!(run(&artifact.path), run(&fixtures::path(STATIC)));
}

#[test]
fn a_prompt_longer_than_the_context() {
    for artifact in [STATIC, DYNAMIC] {
        let mut command = generate(&fixtures::path(artifact), &prompt_ids(&[1; CONTEXT + 1]));
        assert_refused(&mut command, &["161 tokens", "holds 160"]);
    }
}

#[test]
fn a_prompt_of_no_tokens() {
    let mut file: Value = serde_json::from_slice(&read(DEMO_TOKENIZER)).unwrap();
    file["post_processor"] = Value::Null;
    let tokenizer = scratch("tokenizer.json", file.to_string());
    let mut command = generate(&fixtures::path(DEMO), "--prompt= --tokenizer-path");
    assert_refused(command.arg(&tokenizer.path), &["the prompt is empty"]);
}

#[test]
fn a_tokenizer_larger_than_the_model() {
    let mut command = generate(&fixtures::path(STATIC), "--tokenizer-path");
    assert_refused(
        command.arg(fixtures::path(DEMO_TOKENIZER)),
        &["does not fit", "768 tokens", "the model 96"],
    );
}

#[test]
fn a_tokenizer_far_smaller_than_the_model() {
    let file = json!({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}});
    let tokenizer = scratch("tokenizer.json", file.to_string());
    let mut command = generate(&fixtures::path(DEMO), "--tokenizer-path");
    assert_refused(command.arg(&tokenizer.path), &["does not fit", "2 tokens", "the model 768"]);
}

#[test]
fn a_tokenizer_that_is_missing_or_is_none() {
    assert_refused(
        &mut generate(&fixtures::path(STATIC), ""),
        &["has no tokenizer, and none lies beside it", "--tokenizer-path"],
    );
    for (bytes, phrase) in [
        (&read(DEMO_TOKENIZER)[..999], "not a valid tokenizer.json"),
        (b"{}", "not a valid tokenizer.json"),
        (b"IQ== 0\nIg== 1\n", "some bytes have no token"),
        (b"IQ== 0\nIQ== 1\n", "line 2 repeats"),
        (b"IQ== 0\nIg=", "see line 2"),
        (b"", "is no tokenizer.json, tiktoken file or SentencePiece model"),
        (b"\n\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "SentencePiece"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ] {
        let tokenizer = scratch("tokenizer.model", bytes);
        let mut command = generate(&fixtures::path(DEMO), "--tokenizer-path");
        assert_refused(command.arg(&tokenizer.path), &["tokenizer.model", phrase]);
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for flags in [
        "--temperature -1",
        "--temperature nan",
        "--top-p 1.5",
        "--threads 0",
        "--prompt-ids 1,x",
        "--prompt a --prompt-ids 1",
        "--prompt a --prompt-file b",
        "--min-p 2",
        "--repetition-penalty 0",
        "--stop=",
        "--device tpu",
        "--unknown",
    ] {
        let output = generate(&fixtures::path(DEMO), flags).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{flags}");
    }
}
