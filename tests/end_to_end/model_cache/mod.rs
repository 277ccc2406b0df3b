//! Names and checkpoints in an artifact's place, `aotload cache`, and what comes before an export.

mod machine;

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use machine::{Hub, MAIN, Machine, OTHER};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use simgpu::harness::Simulator;

use crate::command::{self, assert_refused, succeed, typed};
use crate::fixtures::{self, EXPORTED};

fn cached(machine: &Machine) -> Vec<Value> {
    command::json(&mut machine.aotload("cache list"))["models"].as_array().unwrap().clone()
}

#[track_caller]
fn wait_until(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Its exporter has started, and waits until the file `pause` is deleted.
fn paused_export(machine: &Machine) -> Child {
    machine.write("pause", "");
    let before = machine.lines("jobs").len();
    let mut command = machine.generate("us/tiny");
    // Tests that run as a background job would hand down an ignored SIGINT.
    let heed = || {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `signal` may be called between fork and exec.
    let child =
        unsafe { command.pre_exec(heed) }.stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    wait_until(|| machine.lines("jobs").len() > before);
    child.unwrap()
}

#[test]
fn a_name_is_exported_once_and_then_needs_neither_the_hub_nor_python() {
    let machine = Machine::new();
    let expected = succeed(&mut machine.generate(fixtures::path(EXPORTED).to_str().unwrap())).0;
    let (text, notes) = succeed(&mut machine.generate("us/tiny"));
    assert!(text == expected && notes.contains("the exporter's progress"), "{text}{notes}");
    let [entry] = &cached(&machine)[..] else { panic!() };
    let job = json!({"model": "us/tiny", "revision": MAIN, "output": entry["path"], "device": "cpu",
        "version": 1, "dtype": "bf16", "quantize": null, "context": null, "quiet_output": true});
    assert_eq!(machine.jobs(), [job]);
    assert!(entry["path"].as_str().unwrap().ends_with("/tiny.pt2"));

    fs::remove_dir_all(machine.path("bin")).unwrap();
    for model in ["us/tiny", "hf://US/Tiny", &format!("us/tiny --revision {MAIN} --dtype bfloat16")]
    {
        assert_eq!(succeed(&mut machine.generate(model)).0, expected);
    }
    let mut chat = machine.aotload("chat us/tiny --max-new-tokens 2");
    assert_eq!(succeed(chat.stdin(typed("a"))).0.lines().count(), 1);
    let mut serve =
        machine.aotload("serve us/tiny --port 0").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(serve.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("http://")));
    serve.kill().and_then(|()| serve.wait()).unwrap();
    assert_eq!(machine.hub.requests().len(), 1);
}

#[test]
fn each_revision_option_and_cpu_has_its_own_package() {
    let machine = Machine::new();
    let variants =
        ["", "--revision refs/pr/1", "--quantize int4", "--dtype fp32", "--max-seq-length 64"];
    for flags in variants.iter().chain(&variants) {
        succeed(&mut machine.generate(&format!("us/tiny {flags}")));
    }
    let jobs = machine.jobs();
    let asked = [(1, "revision"), (2, "quantize"), (3, "dtype"), (4, "context")];
    assert_eq!(json!(asked.map(|(at, name)| &jobs[at][name])), json!([OTHER, "int4", "fp32", 64]));
    assert_eq!((jobs.len(), cached(&machine).len()), (5, 5));

    // As if the home folder were shared with another machine.
    let folder = Path::new(jobs[0]["output"].as_str().unwrap()).parent().unwrap();
    let record = fs::read_to_string(folder.join("entry.json")).unwrap();
    fs::write(folder.join("entry.json"), record.replace("\"sse2\"", "\"sse9\"")).unwrap();
    fs::rename(folder, folder.with_file_name("tiny-0123456789abcdef")).unwrap();
    succeed(&mut machine.generate("us/tiny"));
    assert_eq!(machine.jobs().len(), 6);
    assert_eq!(succeed(&mut machine.aotload("cache list")).0.matches("another CPU").count(), 1);
}

#[test]
fn a_folders_package_follows_its_files() {
    let machine = Machine::new();
    let exports_after = |name, text| {
        machine.write(name, text);
        succeed(&mut machine.generate("./mine/"));
        machine.jobs().len()
    };
    assert_eq!(exports_after("mine/config.json", "{}"), 1);
    assert_eq!(exports_after("mine/answers.json", "{}"), 1);
    assert_eq!(exports_after("mine/model.safetensors", "a"), 2);
    assert_eq!(exports_after("mine/model.safetensors", "b"), 3);
    assert_eq!(exports_after("mine/chat_template.jinja", "a"), 4);
    assert_eq!(cached(&machine).len(), 1, "the outdated ones are deleted");
    assert_refused(&mut machine.generate("mine --revision a"), &["is a folder"]);

    fs::remove_dir_all(machine.path("mine")).unwrap();
    assert!(succeed(&mut machine.aotload("cache clear mine")).0.starts_with("deleted 1 package,"));
    assert!(machine.hub.requests().is_empty());
}

#[test]
fn an_adapter_alone_is_a_model_whose_package_follows_its_base() {
    let machine = Machine::new();
    machine.write("lora/adapter_config.json", r#"{"base_model_name_or_path": "base"}"#);
    for weights in ["a", "b"] {
        machine.write("base/model.safetensors", weights);
        succeed(&mut machine.generate("lora"));
    }
    succeed(&mut machine.generate("us/lora"));
    succeed(&mut machine.aotload("export us/tiny -o m.pt2 --adapter lora"));
    assert_eq!(machine.jobs()[3]["adapter"], "lora");
}

/// Makes the only entry one of a release whose records had no exporter's version.
fn make_old(machine: &Machine) {
    let folder = fs::read_dir(machine.path(".cache/aotload/models")).unwrap().next().unwrap();
    let folder = folder.unwrap().path();
    let record =
        fs::read_to_string(folder.join("entry.json")).unwrap().replace(",\"exporter\":1", "");
    let key = format!("{}}}", record.split(",\"refs\"").next().unwrap());
    let digest = ring::digest::digest(&ring::digest::SHA256, key.as_bytes());
    let hash = String::from_iter(digest.as_ref()[..8].iter().map(|it| format!("{it:02x}")));
    fs::write(folder.join("entry.json"), record).unwrap();
    fs::rename(&folder, folder.with_file_name(format!("tiny-{hash}"))).unwrap();
}

#[test]
fn a_package_of_an_older_exporter_is_replaced_once_that_is_possible() {
    for model in ["us/tiny", "./tiny"] {
        let machine = Machine::new();
        machine.write("tiny/config.json", "{}");
        let expected = succeed(&mut machine.generate(model)).0;
        make_old(&machine);
        machine.write("fail", "");
        for torch in ["", "2.16.0"] {
            let (text, notes) = succeed(machine.generate(model).env("TORCH", torch));
            assert!(text == expected && notes.contains("an older export"), "{notes}");
        }
        fs::remove_file(machine.path("fail")).unwrap();
        (0..2).for_each(|_| _ = succeed(&mut machine.generate(model)));
        let [entry] = &cached(&machine)[..] else { panic!() };
        assert_eq!((&entry["exporter"], machine.jobs().len()), (&json!(1), 3));
        assert!(machine.lines("uv").is_empty());
    }
}

#[test]
fn an_artifact_is_never_exported() {
    let machine = Machine::new();
    machine.write("unzipped/config.json", "{}");
    let package = fs::File::open(fixtures::path(EXPORTED)).unwrap();
    zip::ZipArchive::new(package).unwrap().extract(machine.path("unzipped")).unwrap();
    fs::copy(fixtures::path(EXPORTED), machine.path("llama3")).unwrap();
    for model in ["unzipped", "llama3", "us/tiny --dso-path llama3"] {
        let notes = succeed(&mut machine.generate(&format!("{model} --quantize {{}}"))).1;
        assert_eq!(notes.matches("--quantize only matters at export").count(), 1, "{notes}");
    }
    assert_refused(&mut machine.generate("--dso-path us/tiny"), &["No such file"]);
    assert!(machine.jobs().is_empty() && machine.hub.requests().is_empty());
}

#[test]
fn a_mistyped_path_is_not_taken_for_a_name() {
    let machine = Machine::new();
    machine.write("us/other/config.json", "{}");
    for path in ["./a/b", "../a", "/absent/a", "a/b/c", "a/b/", "a/b.pt2", "b.so", "~/a"] {
        assert_refused(&mut machine.generate(path), &[path, "No such file"]);
        assert_refused(&mut machine.aotload(&format!("export {path} -o m.pt2")), &["No such file"]);
    }
    assert_refused(
        &mut machine.aotload("export tiny -o m.pt2"),
        &["No such file", "write hf://tiny"],
    );
    assert_refused(&mut machine.generate("us/tiny"), &["write hf://us/tiny"]);
    assert_refused(&mut machine.aotload("export us/tiny -o m.pt2"), &["write hf://us/tiny"]);
    assert!(machine.hub.requests().is_empty());
    succeed(&mut machine.generate("hf://us/tiny"));
}

#[test]
fn torchchats_aliases_are_names() {
    let machine = Machine::new();
    succeed(&mut machine.generate("llama3.2-1b"));
    succeed(&mut machine.aotload("export llama3.2-1B -o m.pt2"));
    let models = Vec::from_iter(machine.jobs().iter().map(|job| job["model"].clone()));
    assert_eq!(models, ["meta-llama/Llama-3.2-1B-Instruct"; 2]);
    assert_refused(&mut machine.generate("stories15M"), &["--dso-path"]);
    succeed(&mut machine.aotload("cache clear llama3.2-1b"));
    assert!(cached(&machine).is_empty());
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_installed() {
    let machine = Machine::new();
    let access = format!("ask for access at {}/us/gated, then set HF_TOKEN", machine.hub.url);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent_url = format!("http://{}", silent.local_addr().unwrap());
    for (words, variables, phrase) in [
        ("us/tinny", &[][..], "check the spelling"),
        ("us/gated", &[], &*access),
        ("us/gguf", &[], "has no config.json"),
        ("us/down", &[], "503"),
        ("us/tiny --revision v9", &[], "has no revision v9"),
        ("us/tiny", &[("HF_TOKEN", "stale")], "does not accept your token"),
        ("us/tiny", &[("HF_HUB_OFFLINE", "1")], "unset HF_HUB_OFFLINE"),
        ("us/tiny", &[("HF_ENDPOINT", &*silent_url), ("HF_HUB_ETAG_TIMEOUT", "1")], "timeout"),
        ("us/tiny", &[("CXX", "absent++")], "absent++, which is not installed"),
    ] {
        for mut command in
            [machine.generate(words), machine.aotload(&format!("export {words} -o m.pt2"))]
        {
            let output = command.envs(variables.iter().copied()).env("TORCH", "").output().unwrap();
            let notes = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(1) && notes.contains(phrase), "{words}: {notes}");
        }
    }
    assert_refused(&mut machine.generate("us/tiny --quantize {}"), &["int8 or int4"]);
    let no_gpu = &mut machine.on_gpu(&Simulator::new("--driver none"), "us/tiny --device cuda");
    assert_refused(no_gpu, &["no working CUDA driver"]);
    assert!(machine.lines("uv").is_empty() && machine.jobs().is_empty());
}

#[test]
fn each_kind_of_gpu_gets_an_export_of_its_own() {
    let (machine, card) = (Machine::new(), Simulator::new("--kernels skip"));
    for device in ["cuda:1", "cuda"] {
        succeed(&mut machine.on_gpu(&card, &format!("us/tiny --device {device}")));
    }
    succeed(&mut machine.generate("us/tiny"));
    // The stand-in for the exporter gives the same package, which this card refuses.
    let older = &mut machine.on_gpu(&Simulator::new("--architecture 89"), "us/tiny --device cuda");
    assert!(String::from_utf8(older.output().unwrap().stderr).unwrap().contains("built for sm_90"));
    let devices = Vec::from_iter(machine.jobs().iter().map(|it| it["device"].clone()));
    assert_eq!(devices, ["cuda:1", "cpu", "cuda:0"]);
    let listed = succeed(&mut machine.aotload("cache list")).0;
    assert!(listed.contains("bf16, sm_90") && listed.contains("bf16, sm_89"), "{listed}");
}

#[test]
fn the_token_and_the_proxy_are_used() {
    let (machine, proxy) = (Machine::new(), Hub::start());
    succeed(machine.generate("us/gated").env("HF_TOKEN", "good"));
    machine.write(".cache/huggingface/token", "good\n");
    succeed(machine.generate("us/gated --quantize int8").env("HTTP_PROXY", &proxy.url));
    assert_eq!(machine.hub.requests().len(), 1);
    assert!(proxy.requests().last().unwrap().contains("/us/gated/"));
}

#[test]
fn a_checkpoint_that_was_downloaded_is_exported_offline() {
    let machine = Machine::new();
    let downloads = ".cache/huggingface/hub/models--us--tiny";
    succeed(&mut machine.generate("us/tiny"));
    machine.write(&format!("{downloads}/snapshots/{MAIN}/config.json"), "{}");
    succeed(machine.generate("us/tiny --quantize int8").env("HF_HUB_OFFLINE", "1"));
    machine.write(&format!("{downloads}/refs/main"), MAIN);
    succeed(machine.aotload("export us/tiny -o m.pt2").env("HF_HUB_OFFLINE", "1"));
    assert_eq!((&machine.jobs()[1]["revision"], machine.hub.requests().len()), (&json!(MAIN), 1));
}

#[test]
fn two_processes_share_one_export_and_clearing_leaves_it_alone() {
    let machine = Machine::new();
    let first = paused_export(&machine);
    let mut second = machine.generate("us/tiny");
    let mut second = second.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(second.stderr.take().unwrap()).lines();
    assert!(notes.next().unwrap().unwrap().contains("another aotload is exporting us/tiny"));
    assert!(succeed(&mut machine.aotload("cache clear")).1.contains("stays"));
    fs::remove_file(machine.path("pause")).unwrap();
    let [first, second] = [first, second].map(|child| child.wait_with_output().unwrap());
    assert!(first.status.success() && second.status.success() && first.stdout == second.stdout);
    assert_eq!(machine.jobs().len(), 1);
}

#[test]
fn an_export_that_fails_or_is_stopped_leaves_no_package_and_no_process() {
    let machine = Machine::new();
    machine.write("fail", "");
    let output = machine.generate("us/tiny").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("error: us/tiny was not exported"));
    assert_eq!(fs::read_dir(machine.path(".cache/aotload/models")).unwrap().count(), 0);
    fs::remove_file(machine.path("fail")).unwrap();

    let mut child = paused_export(&machine);
    kill_process(Pid::from_child(&child), Signal::KILL).and(Ok(child.wait().unwrap())).unwrap();
    let state = format!("/proc/{}/stat", machine.lines("pid")[0]);
    wait_until(|| fs::read_to_string(&state).ok().is_none_or(|it| it.contains(") Z ")));
    assert!(cached(&machine).is_empty());

    fs::remove_file(machine.path("pause")).unwrap();
    succeed(&mut machine.generate("us/tiny"));
    fs::write(cached(&machine)[0]["path"].as_str().unwrap(), "cut short").unwrap();
    assert!(succeed(&mut machine.generate("us/tiny")).1.contains("size has changed"));
    assert_eq!(machine.jobs().len(), 4);
}

#[test]
fn an_interruption_ends_an_exporter_that_swallows_a_signal() {
    let machine = Machine::new();
    machine.write("stubborn", "");
    let mut child = paused_export(&machine);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(cached(&machine).is_empty());
}

#[test]
fn the_cache_is_listed_and_cleared() {
    let machine = Machine::new();
    machine.write(".cache/aotload/models/the-users-own/config.json", "{}");
    for model in ["us/tiny", "us/tiny --quantize int4", "llama3.2-1b"] {
        succeed(&mut machine.generate(model));
    }
    let table = succeed(&mut machine.aotload("cache list")).0;
    assert!(table.lines().count() == 4 && table.contains("11111111 main  bf16, int4"), "{table}");
    assert_refused(&mut machine.aotload("cache clear us/tin"), &["no package of us/tin"]);
    assert!(
        succeed(&mut machine.aotload("cache clear us/tiny")).0.starts_with("deleted 2 packages")
    );
    assert_eq!(cached(&machine).len(), 1);
    succeed(&mut machine.aotload("cache clear"));
    let left = fs::read_dir(machine.path(".cache/aotload/models")).unwrap();
    assert_eq!(Vec::from_iter(left.map(|it| it.unwrap().file_name())), ["the-users-own"]);
}

#[test]
fn clearing_deletes_only_what_an_export_wrote() {
    let machine = Machine::new();
    succeed(&mut machine.generate("us/tiny"));
    let models = machine.path(".cache/aotload/models");
    let ours = fs::read_dir(&models).unwrap().next().unwrap().unwrap().path();
    let theirs = [ours.join("notes.txt"), models.join("finetune-1767175245123456/tiny.pt2")];
    let copy = models.join("backup-0123456789abcdef/entry.json");
    for file in theirs.iter().chain([&copy]) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::copy(ours.join("entry.json"), file).unwrap();
    }
    assert!(succeed(&mut machine.aotload("cache clear")).0.starts_with("deleted 1 package,"));
    assert!(theirs.iter().chain([&copy]).all(|it| it.exists()) && !ours.join("tiny.pt2").exists());
}

#[test]
fn export_hands_over_its_flags_and_every_file_of_the_exporter() {
    let machine = Machine::new();
    succeed(&mut machine.aotload("export hf://tiny -o m.pt2"));
    succeed(&mut machine.aotload("export us/tiny -o m.pt2 --format 2 --revision refs/pr/1"));
    let asked = Vec::from_iter(machine.jobs().iter().map(|job| job["revision"].clone()));
    assert_eq!(asked, [json!(null), json!("refs/pr/1")]);
    succeed(&mut machine.aotload("export us/tiny -o m.pt2 --device cuda --quantize int4"));
    assert_eq!(machine.jobs()[2]["quantize"], "int4");

    let mut zip =
        zip::ZipArchive::new(fs::File::open(machine.path("exporter.zip")).unwrap()).unwrap();
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("export/aotload_export");
    let paths = fs::read_dir(sources).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.is_file()) {
        let (name, mut text) = (path.file_name().unwrap().display(), String::new());
        zip.by_name(&format!("aotload_export/{name}")).unwrap().read_to_string(&mut text).unwrap();
        assert_eq!(text, fs::read_to_string(&path).unwrap());
    }
}

#[test]
fn what_python_lacks_is_installed_once_and_beside_the_users_environment() {
    let machine = Machine::new();
    let export =
        |variable, value| succeed(machine.aotload("export us/tiny -o m.pt2").env(variable, value));
    export("TRANSFORMERS", "5.30.0");
    assert!(machine.lines("uv").is_empty());

    export("TRANSFORMERS", "4.57.1");
    export("TRANSFORMERS", "6.0.0");
    let (supplement, calls) = (&machine.lines("supplement")[0], machine.lines("uv"));
    assert!(Path::new(supplement).starts_with(machine.path(".cache/aotload")));
    let wanted = format!("--target {supplement} transformers==5.27.* numpy==1.26.4");
    assert!(calls.len() == 1 && calls[0].ends_with(&wanted), "{calls:?}");

    export("TORCH", "");
    export("TORCH", "2.7.1");
    let calls = machine.lines("uv");
    assert!(calls.len() == 4 && calls[2].ends_with("/whl/cpu torch==2.16.*"), "{calls:?}");
    assert!(calls[3].contains("torch==2.16.* transformers==5.27.*"), "{calls:?}");
}

#[test]
fn pypis_torch_is_installed_only_for_a_gpu_or_if_the_cpu_build_cannot_be_had() {
    let export = |machine: &Machine, flags: &str| {
        let before = machine.lines("uv").len();
        let (_, notes) =
            succeed(machine.aotload(&format!("export us/tiny -o m.pt2 {flags}")).env("TORCH", ""));
        (machine.lines("uv").len() - before, notes.contains("6 GB"))
    };
    let machine = &Machine::new();
    let outcomes = ["", "--device cuda", "", "--device cuda"].map(|flags| export(machine, flags));
    assert_eq!(outcomes, [(3, false), (2, true), (0, false), (0, false)]);
    let machine = &Machine::new();
    machine.write("unreachable", "");
    assert_eq!(export(machine, ""), (3, true));
}

#[test]
fn a_saved_token_that_has_expired_is_renewed_or_left_out() {
    let machine = Machine::new();
    machine.write(".cache/huggingface/token", "stale");
    succeed(&mut machine.generate("us/tiny"));
    assert_refused(&mut machine.generate("us/gated"), &["does not accept your token"]);
    machine.write("renewed", "good");
    succeed(&mut machine.generate("us/gated"));
}
