//! The command on a GPU. Kernels are skipped here, so the tokens mean nothing.

use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::{Child, Stdio};
use std::ptr;

use super::*;
use crate::command::{json, succeed};
use crate::fixtures::{self, VOCABULARY};

#[test]
fn steady_decoding_allocates_nothing_and_fetches_only_the_sampled_logits() {
    for (artifact, logit_bytes) in LANGUAGE_MODELS.into_iter().zip([4, 2, 4]) {
        let [short, long] = [4, 40].map(|tokens| {
            let simulator = Simulator::new("--kernels skip");
            let flags = format!("--prompt-ids 1,2,3,4,5,6,7 --max-new-tokens {tokens}");
            let report = json(&mut generate(&simulator, &fixtures::path(artifact), &flags));
            let seen = simulator.report();
            seen.assert_clean();
            assert_eq!(seen.downloaded_bytes, tokens * VOCABULARY * logit_bytes);
            assert_eq!(report["run"]["peak_device_bytes"], seen.peak_allocated_bytes);
            seen
        });
        assert!(long.kernels > 4 * short.kernels);
        for call in ["cuMemAlloc_v2", "cuMemHostRegister_v2", "cuEventCreate", "cuModuleLoadData"] {
            assert_eq!(short.count(call), long.count(call), "{call}");
        }
    }
}

#[test]
fn the_report_names_the_device_and_says_that_it_is_simulated() {
    let simulator = Simulator::new("--driver 12.4 --cublas 12.4");
    let flags = "--prompt-ids 1 --max-new-tokens 0 --device cuda:1";
    let flags = format!("{flags} --load-mode direct --chunk-size 16KiB --readers 3");
    let command = || generate(&simulator, &fixtures::path(PACKAGE), &flags);
    let (_, text) = succeed(&mut command());
    assert!(text.contains("on cuda:1, Simulated GPU 1 (no real hardware), CUDA 12.4, cuBLAS 12.4"));
    assert!(
        text.contains("on the GPU (our ledger); the driver's free memory fell by 32."),
        "{text}"
    );
    assert!(!text.contains("loading weights"), "a pipe got the progress bar");

    let report = json(&mut command());
    let (load, gpu) = (&report["load"], &report["load"]["gpu"]);
    assert_eq!((&report["device"], &load["mode"]), (&"cuda:1".into(), &"direct".into()));
    assert_eq!((&gpu["readers"], &gpu["chunk_bytes"]), (&3.into(), &16384.into()));
    assert_eq!(gpu["upload_bytes"], simulator.report().uploaded_bytes);
}

#[test]
fn on_the_cpu_a_load_mode_for_gpus_is_noted_and_the_weights_stay_mapped() {
    let flags = "--load-mode direct --max-new-tokens 0 --json";
    let (report, text) = succeed(&mut command::generate(&fixtures::path(fixtures::DEMO), flags));
    assert!(text.contains("note: --load-mode is for a GPU"), "{text}");
    assert!(report.contains(r#""mode":"mmap""#) && report.contains(r#""gpu":null"#), "{report}");
}

/// Starts the command with a terminal as its stderr, and gives the other end of that.
fn spawn_on_terminal(mut command: Command) -> (Child, fs::File) {
    let (mut ours, mut theirs) = (0, 0);
    let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: it writes two new descriptors, which have no other owner.
    let (ours, theirs) = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, ptr::null_mut(), ptr::null(), &size), 0);
        (fs::File::from_raw_fd(ours), Stdio::from_raw_fd(theirs))
    };
    // A test run in the background inherits an ignored SIGINT.
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    (command.env("TERM", "xterm").stderr(theirs).spawn().unwrap(), ours)
}

fn read_until(terminal: &mut fs::File, phrase: &str) {
    let (mut text, mut byte) = (Vec::new(), [0]);
    while !text.ends_with(phrase.as_bytes()) {
        let outcome = terminal.read_exact(&mut byte);
        assert!(outcome.is_ok(), "{phrase:?} is not in: {}", String::from_utf8_lossy(&text));
        text.extend(byte);
    }
}

#[test]
fn a_terminal_shows_progress_and_ctrl_c_ends_a_load_that_would_take_minutes() {
    let simulator = Simulator::new("--bus 500");
    let command =
        generate(&simulator, &fixtures::path(PACKAGE), "--prompt-ids 1 --chunk-size 4KiB");
    let (mut child, mut terminal) = spawn_on_terminal(command);
    read_until(&mut terminal, "loading weights");
    // SAFETY: the process is our child, which has not been waited for.
    unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
    read_until(&mut terminal, "error: interrupted");
    assert_eq!(child.wait().unwrap().code(), Some(1));
}
