//! `aotload bench`

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use simgpu::harness::Simulator;

use crate::command::{self, assert_refused, succeed};
use crate::fixtures::{self, *};

const AOTLOAD: &str = env!("CARGO_BIN_EXE_aotload");
const STORED_VERSION_1: &str = include_str!("../stored/bench-version-1.json");

fn bench(artifact: &Path, flags: &str) -> Command {
    let mut command = Command::new(AOTLOAD);
    command.arg("bench").arg(artifact).args(flags.split_whitespace());
    if !flags.contains("--samples") {
        command.args(["--samples", "1"]);
    }
    command
}

fn median(row: &Value, metric: &str) -> f64 {
    row["metrics"][metric]["median"].as_f64().unwrap_or_else(|| panic!("no {metric} in {row:#}"))
}

/// Stdout and stderr of a command that must exit with 1.
fn fail(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    (stdout, stderr)
}

#[test]
fn each_artifact_and_cache_state_gets_its_samples_and_their_spread() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [demo, other] = [DEMO, OPERATORS].map(|name| {
        let copy = folder.path().join(Path::new(name).file_name().unwrap());
        fs::write(&copy, read(name)).map(|()| copy).unwrap()
    });
    let mut command = bench(&demo, "--samples 3 --cache warm,cold --json");
    let (stdout, stderr) = succeed(command.arg(&other));
    assert!(stderr.contains("so it is only loaded") && !stderr.contains("warning"), "{stderr}");
    let results: Value = serde_json::from_str(&stdout).unwrap();
    let rows = results["results"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| &row["cache"])),
        ["warm", "cold", "warm", "cold"]
    );
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["new_tokens"])), [32, 32, 0, 0]);

    let (row, file_len) = (&rows[0], read(DEMO).len() as f64);
    let samples = |name: &str| -> Vec<f64> {
        serde_json::from_value(row["metrics"][name]["samples"].clone()).unwrap()
    };
    let steps = ["open", "check", "link", "survey", "plan", "place"]
        .map(|it| samples(&format!("{it}_seconds"))[2]);
    assert!((steps.iter().sum::<f64>() - samples("load_seconds")[2]).abs() < 1e-6);
    assert_eq!(samples("decode_tokens_per_second").len(), 3);
    assert_eq!(median(row, "load_page_cache_bytes"), file_len);
    assert!(median(row, "run_peak_host_bytes") > median(row, "load_peak_host_bytes"));
    assert!(median(row, "load_peak_host_bytes") > median(row, "load_peak_host_private_bytes"));
    assert!(median(row, "start_to_first_token_seconds") > median(row, "first_token_seconds"));
}

#[test]
fn on_a_gpu_it_compares_load_modes_and_names_the_device() {
    let simulator = Simulator::new("--kernels skip");
    let plain =
        bench(&fixtures::path("cuda/2.11-bf16.pt2"), "--load-mode mmap,read --max-new-tokens 2");
    let on_gpu = || {
        let mut command = simulator.command(AOTLOAD);
        command.args(plain.get_args());
        command
    };
    let results = command::json(&mut on_gpu());
    for (row, mode) in results["results"].as_array().unwrap().iter().zip(["mmap", "read"]) {
        assert_eq!((&row["mode"], &row["mode_used"]), (&mode.into(), &mode.into()));
        assert_eq!(
            median(row, "run_peak_device_bytes") as usize,
            simulator.report().peak_allocated_bytes
        );
        assert!(median(row, "load_device_change_bytes") > median(row, "load_peak_device_bytes"));
    }
    assert!(succeed(&mut on_gpu()).0.contains("cuda:0, Simulated GPU 0 (no real hardware)"));
}

#[test]
fn a_file_name_stays_text_in_every_format() {
    let name = "=1+1,\"a\"|<b>&*\n\u{1b}.so";
    let copy = scratch(name, read(STATIC));
    let output = |flags: &str| {
        let mut command = bench(Path::new(name), &format!("--max-new-tokens 2 {flags}"));
        succeed(command.current_dir(copy.path.parent().unwrap())).0
    };
    assert!(
        output("--format csv").contains(
            "\n\"./=1+1,\"\"a\"\"|<b>&*\n\u{1b}.so\",aotload,auto,warm,cpu,load_seconds,0."
        )
    );
    assert!(output("--format markdown").starts_with(r#"|  | =1+1,"a"\|\<b\>\&\*\\n\\u{1b}.so |"#));
    assert!(
        output("--plot memory.svg")
            .lines()
            .next()
            .unwrap()
            .ends_with(r#"=1+1,"a"|<b>&*\n\u{1b}.so"#)
    );
    assert_eq!(
        serde_json::from_str::<Value>(&output("--json")).unwrap()["results"][0]["artifact"],
        name
    );
    let plot = fs::read_to_string(copy.path.with_file_name("memory.svg")).unwrap();
    assert!(plot.contains(r"|&lt;b&gt;&amp;*\n\u{1b}.so") && !plot.contains('\u{1b}'), "{plot}");
    assert!(["start-up", "survey", "first token", "<polyline"].iter().all(|it| plot.contains(it)));
}

#[test]
fn a_case_that_fails_is_reported_and_the_others_are_kept() {
    let broken = scratch("broken.so", "no artifact");
    let mut command =
        bench(&fixtures::path(STATIC), "--json --against-torch false --max-new-tokens 0");
    let (stdout, stderr) = fail(command.arg(&broken.path));
    assert!(stderr.contains("(torch, warm) failed: it ended with exit status: 1"), "{stderr}");
    assert!(
        stderr.contains("is not an AOTInductor artifact") && stderr.contains("help: "),
        "{stderr}"
    );
    let results: Value = serde_json::from_str(&stdout).unwrap();
    let rows = results["results"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row["error"].is_null())),
        [true, false, false, false]
    );
    assert!(median(&rows[0], "load_seconds") > 0.0);
}

/// The stored results of the demo, with each median made easy to beat, and then `change`.
fn baseline(change: impl FnOnce(&mut Value)) -> String {
    let mut stored: Value = serde_json::from_str(STORED_VERSION_1).unwrap();
    for (name, spread) in stored["results"][0]["metrics"].as_object_mut().unwrap() {
        spread["median"] = json!(if name.ends_with("per_second") { 1e-3 } else { 1e12 });
    }
    change(&mut stored);
    stored.to_string()
}

fn against(baseline: impl AsRef<[u8]>, flags: &str) -> (Command, Scratch) {
    let (file, mut command) = (scratch("old.json", baseline), bench(&fixtures::path(DEMO), flags));
    command.arg("--baseline").arg(&file.path);
    (command, file)
}

#[test]
fn a_baseline_of_version_1_passes_or_fails_by_the_threshold() {
    let easy = baseline(|_| ());
    let utf16 = format!("\u{feff}{easy}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [easy.clone().into_bytes(), format!("\u{feff}{easy}\r\n").into_bytes(), utf16] {
        succeed(&mut against(bytes, "").0);
    }
    let hard = baseline(|stored| {
        let metrics = &mut stored["results"][0]["metrics"];
        metrics["decode_tokens_per_second"]["median"] = json!(1e9);
        metrics["load_peak_host_bytes"]["median"] = json!(1 << 20);
    });
    let (table, errors) = fail(&mut against(&hard, "").0);
    assert!(table.contains("Decode, tokens/s"));
    assert_eq!(errors.matches("error: regression in").count(), 2, "{errors}");
    assert!(errors.contains("Load peak, resident: 1.00 to "), "{errors}");
    succeed(&mut against(&hard, "--threshold 10000").0);
}

#[test]
fn a_baseline_that_cannot_judge_is_an_error() {
    let unusable = [
        (baseline(|stored| stored["version"] = json!(2)), "format version 2"),
        (baseline(|stored| stored["results"][0]["cache"] = json!("cold")), "none of these cases"),
        ("{}".into(), "not the output of aotload bench"),
        (String::new(), "cannot read the baseline"),
    ];
    for (text, phrase) in unusable {
        assert_refused(&mut against(text, "").0, &[phrase]);
    }
    let (_, errors) = fail(&mut against(baseline(|_| ()), "--max-new-tokens 3").0);
    assert!(errors.contains("has 16 + 3 prompt and new tokens, and 16 + 32 in"), "{errors}");
}

#[test]
fn a_bad_path_is_refused_before_anything_is_measured_or_overwritten() {
    let copy = scratch("model.svg", read(STATIC));
    let plots = [
        (copy.path.clone(), "overwrite"),
        ("old.json".into(), ".svg"),
        ("/absent/a.svg".into(), "folder"),
    ];
    for (plot, phrase) in plots {
        assert_refused(bench(&copy.path, "").arg("--plot").arg(plot), &[phrase]);
    }
    assert!(fs::read(&copy.path).unwrap() == read(STATIC));
    assert_refused(bench(&copy.path, "").arg("absent.so"), &["absent.so cannot be read"]);
}

#[test]
#[ignore = "needs PyTorch: tests/torch/run"]
fn torchs_own_loader_is_measured_beside_ours() {
    let python = std::env::var("AOTLOAD_PYTHON").expect("tests/torch/run sets AOTLOAD_PYTHON");
    let small = crate::against_torch::exports().join("small");
    let mut command = bench(&small.join("bf16.pt2"), "--max-new-tokens 4");
    let results =
        command::json(command.arg(small.join("f32-static.so")).args(["--against-torch", &python]));
    for pair in results["results"].as_array().unwrap().chunks(2) {
        let [ours, torchs] = pair else { panic!("{pair:?}") };
        assert!(torchs["loader_version"].as_str().unwrap().starts_with("torch 2."));
        assert_eq!((&torchs["prompt_tokens"], &torchs["new_tokens"]), (&16.into(), &4.into()));
        assert!(
            median(torchs, "load_peak_host_bytes") > 3.0 * median(ours, "load_peak_host_bytes")
        );
        assert!(median(torchs, "decode_tokens_per_second") > 0.0);
    }
}

#[test]
fn only_format_2_runs_several_sequences() {
    let bench =
        |name| command::aotload("bench", &fixtures::path(name), "--sequences 1,3 --samples 1");
    let results = &command::json(&mut bench(PAGED))["results"];
    assert_eq!([&results[0]["sequences"], &results[1]["sequences"]], [1, 3]);
    assert!(results[1]["metrics"]["decode_tokens_per_second"]["median"].as_f64() > Some(0.0));
    let refused = bench(EXPORTED).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("only a package of format 2"));
}
