//! Files that cannot be run: each gets one clear error.

use std::path::Path;
use std::process::Command;

use aotload::{ErrorKind, LoadOptions};
use zip::CompressionMethod::Stored;

use crate::command::{assert_refused, generate, succeed};
use crate::fixtures::{self, *};

#[track_caller]
fn assert_path_refused(path: &Path, phrases: &[&str]) {
    assert_refused(
        &mut generate(path, "--prompt-ids 1"),
        &[phrases, &[path.to_str().unwrap()]].concat(),
    );
}

#[track_caller]
fn assert_bytes_refused(bytes: impl AsRef<[u8]>, phrases: &[&str]) {
    assert_path_refused(&scratch("model.so", bytes).path, phrases);
}

#[test]
fn a_missing_file() {
    assert_path_refused(&fixtures::path("absent.so"), &["No such file"]);
}

#[test]
fn an_empty_file() {
    assert_bytes_refused("", &["it is empty", "help: copy, download"]);
}

#[test]
fn a_folder_or_a_pipe() {
    let beside = scratch("other", "");
    assert_path_refused(beside.path.parent().unwrap(), &["it is a folder", "`aotload export`"]);
    let pipe = beside.path.with_file_name("pipe");
    succeed(Command::new("mkfifo").arg(&pipe));
    assert_path_refused(&pipe, &["it is a pipe", "help: save it"]);
}

#[test]
fn a_file_of_another_kind() {
    assert_bytes_refused(read(DEMO_TOKENIZER), &["not an AOTInductor artifact"]);
    assert_bytes_refused(zip(&[("notes.txt", b".")], Stored), &["no compiled model"]);
    assert_bytes_refused(
        zip(&[("data/aotinductor/model/m.so", &[7; 99])], Stored),
        &["not in Linux's format"],
    );
    assert_path_refused(
        Path::new(env!("CARGO_BIN_EXE_aotload")),
        &["without AOTInductorModelContainerRun"],
    );
}

#[test]
fn a_file_given_by_mistake_is_named() {
    let zipped = |member| zip(&[(member, b".")], Stored);
    let lfs = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n";
    let sources = zipped("data/aotinductor/model/m_compile_flags.json");
    let mistakes = [
        (lfs.into(), "Git LFS", "git lfs pull"),
        (b"\n<!DOCTYPE html>".into(), "a web page", "download"),
        (b"GGUF\x03\0\0\0".into(), "GGUF", "`aotload export OWNER/NAME"),
        (b"\x1c\0\0\0ET12".into(), ".pte", "`aotload export`"),
        (b"\x1f\x8b\x08".into(), "compressed", "unpack it"),
        (b"MZ".into(), "Windows", "on x86-64 Linux"),
        (read("demo/stories.answers.safetensors"), "a checkpoint", "`aotload export`"),
        (sources, "package_cpp_only", "without aot_inductor.package_cpp_only"),
        (zipped("archive/data.pkl"), "a checkpoint", "`aotload export`"),
        (zipped("archive/constants.pkl"), "TorchScript", "torch.export.export"),
        (zipped("program/models/model.json"), "has not been compiled", "torch.export.load"),
    ];
    for (bytes, what, help) in mistakes {
        assert_bytes_refused(bytes, &[what, help]);
    }
}

#[test]
fn an_artifact_cut_short_anywhere() {
    for artifact in LANGUAGE_MODELS.into_iter().chain([BLOB, CXX_ABI]) {
        let bytes = read(artifact);
        let sparse = (100..bytes.len()).step_by(bytes.len() / 40);
        for len in sparse.chain([4, 63, bytes.len() - 8, bytes.len() - 1]) {
            let error =
                try_load(LoadOptions::new(), &scratch("cut", &bytes[..len]).path).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Damaged(_)), "{artifact} at {len}: {error}");
        }
        assert_bytes_refused(&bytes[..bytes.len() - 100], &["truncated", "help:"]);
    }
}

#[test]
fn appended_weights_with_something_after_them() {
    assert_bytes_refused([read(APPENDED), vec![0; 4096]].concat(), &["does not end with its"]);
}

#[test]
fn segments_out_of_order() {
    let mut bytes = read(STATIC);
    bytes[64 + 56 + 16 + 3] = 0x7f; // the second program header's address
    assert_bytes_refused(bytes, &["segments overlap"]);
}

#[test]
fn missing_imports_are_all_named() {
    let mut bytes = read(STATIC);
    replace(&mut bytes, "aoti_torch_cpu_mm_out\0", "aoti_torch_cpu_qr_out\0");
    replace(&mut bytes, "Sleef_expf8_u10\0", "Sleef_abcf8_u10\0");
    assert_bytes_refused(bytes, &["Sleef_abcf8_u10, aoti_torch_cpu_qr_out"]);
}

#[test]
fn a_missing_system_library() {
    let mut bytes = read(STATIC);
    replace(&mut bytes, "libgcc_s.so.1\0", "libnone0.so.1\0");
    assert_bytes_refused(defused(bytes), &["needs the library libnone0.so.1", "LD_LIBRARY_PATH"]);
}

#[test]
fn an_artifact_for_another_processor() {
    let mut arm = read(STATIC);
    arm[18] = 183; // e_machine
    assert_bytes_refused(arm, &["another processor"]);
}

#[test]
fn a_system_library_that_is_too_old() {
    let mut bytes = read(STATIC);
    replace(&mut bytes, "GLIBCXX_3.4.15\0", "GLIBCXX_3.4.99\0");
    assert_bytes_refused(bytes, &["a libstdc++.so.6 with GLIBCXX_3.4.99", "help:"]);
}

#[test]
fn instructions_that_this_cpu_lacks() {
    // No processor has both AMD's `vprotb` and the Xeon Phi's `vexp2ps`.
    let both = [0x8f, 0xe8, 0x78, 0xc0, 0xc0, 0x01, 0x62, 0xf2, 0x7d, 0x48, 0xc8, 0xc0];
    let mut bytes = read(STATIC);
    let code = code_of(&mut bytes);
    code.fill(0x90);
    code[..both.len()].copy_from_slice(&both);
    assert_bytes_refused(bytes, &["uses instructions that this CPU lacks: ", "export it on this"]);
}

#[test]
fn weights_that_are_absent() {
    for library in [read(WEIGHTLESS), read(WEIGHTLESS_FOLDED), library_of(BLOB)] {
        assert_bytes_refused(defused(library), &["does not hold its weights", "--weights"]);
    }
}

#[test]
fn a_model_that_is_no_language_model() {
    assert_path_refused(&fixtures::path(OPERATORS), &["not a language model", "takes 4 inputs"]);
    let mut stateless = read(STATIC);
    replace(&mut stateless, "_cache\0", "_other\0");
    assert_bytes_refused(stateless, &["has no KV cache"]);
}

#[test]
fn code_that_crashes_still_ends_in_an_error() {
    let mut bytes = read(STATIC);
    for (instruction, phrase) in
        [(0x06, "an instruction that this CPU lacks"), (0xf4, "help: the file may be damaged")]
    {
        code_of(&mut bytes).fill(instruction);
        assert_refused(
            &mut generate(&scratch("model.so", &bytes).path, "--prompt-ids 1"),
            &[phrase],
        );
    }
}
