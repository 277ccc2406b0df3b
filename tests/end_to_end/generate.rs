//! What `aotload generate` does with good input.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use serde_json::{Value, json};

use crate::answers::Answers;
use crate::command::{self, generate, prompt_ids, succeed, tokens};
use crate::fixtures::{self, *};

fn story(flags: &str) -> Command {
    let mut command = generate(&fixtures::path(DEMO), flags);
    command.args(["--prompt", "Once upon a time"]);
    command
}

/// The demo's `</s>`.
const END_TOKEN: i32 = 1;

#[test]
fn the_demo_tells_a_whole_story_and_stops_at_its_end() {
    let report = command::json(&mut story("--temperature 0"));
    let text = report["text"].as_str().unwrap();
    assert!(
        text.starts_with(", ") && text.contains(" named ") && text.ends_with(". The end."),
        "{text}"
    );
    assert_eq!((&report["stop_reason"], tokens(&report).last()), (&json!("eos"), Some(&END_TOKEN)));
}

#[test]
fn a_text_prompt_is_encoded_as_in_python() {
    let prompt = prompt_ids(&Answers::of(&fixtures::path(DEMO)).tokens("prompt"));
    let from_ids = command::json(&mut generate(
        &fixtures::path(DEMO),
        &format!("{prompt} --seed 3 --ignore-eos"),
    ));
    let from_text = command::json(&mut story("--seed 3 --ignore-eos"));
    assert_eq!((tokens(&from_ids), &from_ids["text"]), (tokens(&from_text), &Value::Null));
}

#[test]
fn it_gives_exactly_the_tokens_asked_for() {
    for (flags, count) in [("--max-new-tokens 1", 1), ("--max-new-tokens 7", 7), ("", 200)] {
        let report = command::json(&mut story(&format!("--ignore-eos {flags}")));
        assert_eq!((tokens(&report).len(), &report["stop_reason"]), (count, &json!("length")));
    }
}

#[test]
fn zero_tokens_loads_and_reports_without_running() {
    let report = command::json(&mut story("--max-new-tokens 0"));
    assert_eq!((tokens(&report), &report["text"]), (vec![], &json!("")));
    assert_eq!(report["run"]["first_token_seconds"], 0.0);
    let (stdout, stderr) = succeed(&mut story("--max-new-tokens 0"));
    assert!(stdout.is_empty() && stderr.contains("load peak") && !stderr.contains("first token"));
}

#[test]
fn it_uses_the_whole_context_and_then_names_the_limit() {
    for (artifact, prompt_len) in [(STATIC, 3), (DYNAMIC, 3), (DYNAMIC, CONTEXT)] {
        let mut command = generate(&fixtures::path(artifact), &prompt_ids(&vec![5; prompt_len]));
        assert!(succeed(&mut command).1.contains("context limit of 160 tokens"));
        let report = command::json(&mut command);
        // The last token is never fed back, so it needs no position.
        assert_eq!(
            (tokens(&report).len(), &report["stop_reason"]),
            (CONTEXT - prompt_len + 1, &json!("context"))
        );
    }
}

#[test]
fn a_prompt_of_any_length_continues_as_it_does_token_by_token() {
    for artifact in [STATIC, DYNAMIC].map(fixtures::path) {
        for len in [1, 2, 128, 129, 150] {
            let mut sequence: Vec<i32> =
                (0..len).map(|index| index * 37 % VOCABULARY as i32).collect();
            let flags = format!("{} --temperature 0 --max-new-tokens 8", prompt_ids(&sequence));
            sequence.extend(tokens(&command::json(&mut generate(&artifact, &flags))));
            let mut model = load(&artifact);
            for (position, pair) in (0..).zip(sequence.windows(2)) {
                let logits = logits(&mut model, &pair[..1], position).unwrap();
                let likeliest = logits.iter().all(|&logit| logit <= logits[pair[1] as usize]);
                assert!(
                    position + 1 < len || likeliest,
                    "{artifact:?}, {len} tokens, at {position}"
                );
            }
        }
    }
}

#[test]
fn the_reported_seed_repeats_a_run_and_another_does_not() {
    let run = |flags: &str| command::json(&mut story(&format!("--ignore-eos {flags}")));
    let first = run("");
    let seed = first["seed"].as_u64().unwrap();
    assert_eq!(
        tokens(&run(&format!("--seed {seed} --temperature 0.8 --top-k 200"))),
        tokens(&first)
    );
    assert_ne!(tokens(&run(&format!("--seed {}", seed + 1))), tokens(&first));
}

#[test]
fn the_narrowest_top_k_and_top_p_are_greedy() {
    let greedy = tokens(&command::json(&mut story("--temperature 0")));
    for flags in ["--top-k 1 --temperature 5", "--top-p 0.0001 --temperature 5"] {
        assert_eq!(tokens(&command::json(&mut story(flags))), greedy);
    }
}

#[test]
fn the_stream_is_the_text_of_the_tokens_even_when_they_are_stray_bytes() {
    let tokenizer = tokenizers::Tokenizer::from_file(fixtures::path(DEMO_TOKENIZER)).unwrap();
    for temperature in [0.8, 50.0] {
        let flags = format!("--seed 1 --top-k 0 --ignore-eos --temperature {temperature}");
        let report = command::json(&mut story(&flags));
        let ids: Vec<u32> = tokens(&report).into_iter().map(i32::cast_unsigned).collect();
        let whole = tokenizer.decode(&ids, true).unwrap();
        assert_eq!(report["text"], whole);
        assert_eq!(succeed(&mut story(&flags)).0, whole + "\n");
    }
}

#[test]
fn without_a_tokenizer_it_streams_ids() {
    let mut command =
        generate(&fixtures::path(STATIC), "--prompt-ids 1,2 --seed 1 --max-new-tokens 5");
    let streamed = succeed(&mut command).0;
    assert_eq!(
        format!("--prompt-ids {streamed}"),
        prompt_ids(&tokens(&command::json(&mut command))) + "\n"
    );
}

#[test]
fn the_report_has_every_figure() {
    let report =
        command::json(&mut story("--max-new-tokens 5 --threads 3 --device cpu --backend native"));
    let choices = ["backend", "device", "threads", "context_length", "prompt_tokens"]
        .map(|field| &report[field]);
    assert_eq!(json!(choices), json!(["native", "cpu", 3, 256, 5]));
    let figure = |part: &str, field: &str| report[part][field].as_f64().unwrap();
    assert!(figure("load", "seconds") > 0.0);
    assert!((1e6..read(DEMO).len() as f64).contains(&figure("load", "weight_bytes")));
    for field in [
        "first_token_seconds",
        "prefill_tokens_per_second",
        "decode_tokens_per_second",
        "decode_bytes_per_second",
    ] {
        assert!(figure("run", field) > 0.0, "{field}");
    }
    for part in ["load", "run"] {
        let private = figure(part, "peak_host_private_bytes");
        assert!(0.0 < private && private < figure(part, "peak_host_bytes"));
        assert_eq!(figure(part, "peak_device_bytes"), 0.0);
    }
}

#[test]
fn misaligned_weights_are_reported() {
    for (artifact, misaligned) in [(MISALIGNED, true), (DYNAMIC, false)] {
        let mut command = generate(&fixtures::path(artifact), "--prompt-ids 1 --max-new-tokens 0");
        assert_eq!(succeed(&mut command).1.contains("misaligned"), misaligned);
        assert_eq!(command::json(&mut command)["load"]["misaligned_weight_bytes"] != 0, misaligned);
    }
}

#[test]
fn torchchats_flags_name_the_artifact_and_its_name_does_not_matter() {
    let disguised = scratch("a package.so", read(DYNAMIC));
    let flags = "--prompt-ids 1 --temperature 0";
    let expected = tokens(&command::json(&mut generate(&fixtures::path(DYNAMIC), flags)));
    for flag in ["--dso-path", "--aoti-package-path"] {
        let mut command = generate(Path::new(flag), "");
        command.arg(&disguised.path).args(flags.split(' '));
        assert_eq!(tokens(&command::json(&mut command)), expected);
    }
}

#[test]
fn it_needs_no_environment_writes_no_file_and_leaves_the_artifact_alone() {
    let copy = scratch("model.pt2", read(DYNAMIC));
    let folder = copy.path.parent().unwrap();
    succeed(
        generate(&copy.path, "--prompt-ids 1,2,3")
            .env_clear()
            .env("TMPDIR", folder.join("absent"))
            .current_dir(folder),
    );
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
    assert!(fs::read(&copy.path).unwrap() == read(DYNAMIC));
}

#[test]
fn a_reader_that_leaves_ends_it_quietly() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    assert_eq!(succeed(story("").stdout(Stdio::from(writer))).1, "");
}

#[test]
fn a_tokenizer_with_a_byte_order_mark_or_training_limits_encodes_the_same() {
    let mut file: Value = serde_json::from_slice(&read(DEMO_TOKENIZER)).unwrap();
    file["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let tokenizer = scratch("any name", format!("\u{feff}{file:#}").replace('\n', "\r\n"));
    let report = command::json(story("--seed 1").arg("--tokenizer-path").arg(&tokenizer.path));
    assert_eq!(report["text"], command::json(&mut story("--seed 1"))["text"]);
}

#[test]
fn configuration_files_beside_the_tokenizer_name_more_end_tokens() {
    let tokenizer = tokenizers::Tokenizer::from_file(fixtures::path(DEMO_TOKENIZER)).unwrap();
    let stop = tokenizer.token_to_id(".").unwrap();
    for (name, config) in [
        ("generation_config.json", json!({"eos_token_id": stop})),
        ("generation_config.json", json!({"eos_token_id": [0, stop]})),
        ("tokenizer_config.json", json!({"eos_token": "."})),
        ("tokenizer_config.json", json!({"eos_token": {"content": "."}})),
    ] {
        let config = scratch(name, config.to_string());
        let folder = config.path.parent().unwrap();
        fs::write(folder.join("tokenizer.json"), read(DEMO_TOKENIZER)).unwrap();
        let report = command::json(story("--temperature 0").arg("--tokenizer-path").arg(folder));
        assert_eq!(tokens(&report).last(), Some(&stop.cast_signed()));
        assert!(!report["text"].as_str().unwrap().contains('.'));
    }
}

#[test]
fn the_report_names_a_tokenizer_that_was_found() {
    let (artifact, tokenizer) = (fixtures::path(DEMO), fixtures::path(DEMO_TOKENIZER));
    let command = || generate(&artifact, "--prompt Once --max-new-tokens 1");
    assert_eq!(crate::command::json(&mut command())["tokenizer"], tokenizer.to_str().unwrap());
    assert!(succeed(&mut command()).1.contains(&format!("tokenizer     {}", tokenizer.display())));
}

#[test]
fn a_well_known_end_token_counts_only_if_the_checkpoint_lists_none() {
    let mut json: serde_json::Value = serde_json::from_slice(&read(DEMO_TOKENIZER)).unwrap();
    let added = json["added_tokens"].as_array_mut().unwrap();
    let mut end = added[0].clone();
    (end["id"], end["content"]) = (768.into(), "<|end|>".into());
    added.push(end);
    let file = scratch("tokenizer.json", json.to_string());
    let ends = || {
        let files = aotload_text::TokenizerFiles::read(&file.path).unwrap();
        aotload_text::Tokenizer::new(files).unwrap().end_tokens().to_vec()
    };
    assert!(ends().contains(&768));
    std::fs::write(
        file.path.with_file_name("generation_config.json"),
        r#"{"eos_token_id": [5, 6]}"#,
    )
    .unwrap();
    assert_eq!(ends(), [5, 6]);
}
