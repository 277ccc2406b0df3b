//! The checked-in artifacts, and the rules that they keep to.

use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use aotload::{LoadOptions, Model, Tensor};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

pub const DEMO: &str = "demo/stories.pt2";
pub const DEMO_TOKENIZER: &str = "demo/tokenizer.json";
pub const STATIC: &str = "artifacts/2.6-f32-static.so";
pub const MISALIGNED: &str = "artifacts/2.6-bf16.pt2";
pub const APPENDED: &str = "artifacts/2.8-f16-appended.so";
pub const DYNAMIC: &str = "artifacts/2.11-f32-appended.pt2";
pub const BIASED: &str = "artifacts/2.16-f32-biased.so";
pub const OPERATORS: &str = "artifacts/2.11-operators.so";
pub const STRIDED: &str = "artifacts/2.8-strided.so";
pub const CXX_ABI: &str = "artifacts/2.5-linked.so";
pub const BLOB: &str = "artifacts/2.16-blob.pt2";
pub const WEIGHTLESS: &str = "artifacts/2.6-weightless.so";
pub const WEIGHTLESS_FOLDED: &str = "artifacts/2.8-weightless-folded.so";
/// What `aotload export` writes, with the demo's tokenizer.
pub const EXPORTED: &str = "artifacts/2.16-format-1.pt2";
pub const PAGED: &str = "artifacts/2.16-format-2.pt2";
/// Its embedding does not give the logits too.
pub const WITH_MANIFEST: &str = "artifacts/2.16-format-2-manifest.pt2";
pub const LANGUAGE_MODELS: [&str; 6] = [DEMO, STATIC, MISALIGNED, APPENDED, DYNAMIC, BIASED];

/// Of every language model but the demo.
pub const CONTEXT: usize = 160;
pub const VOCABULARY: usize = 96;

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

/// A package of `tests/stored`, and the answers of the library that it was exported from.
pub fn stored(name: &str) -> (PathBuf, serde_json::Value) {
    let file = path("../tests/stored").join(name);
    let answers = serde_json::from_slice(&fs::read(file.with_extension("json")).unwrap()).unwrap();
    (file.with_extension("pt2"), answers)
}

pub fn read(name: &str) -> Vec<u8> {
    fs::read(path(name)).unwrap()
}

pub fn try_load(options: LoadOptions, path: &Path) -> Result<Model, aotload::Error> {
    // SAFETY: the tests load the project's own artifacts, and spoil only what is checked.
    unsafe { options.load(path) }
}

pub fn load(path: &Path) -> Model {
    try_load(LoadOptions::new().check_inputs(false), path).unwrap()
}

/// The logits of `tokens` from `position` on.
pub fn logits(
    model: &mut Model,
    tokens: &[i32],
    position: i32,
) -> Result<Vec<f32>, aotload::Error> {
    let positions: Vec<i32> = (position..).take(tokens.len()).collect();
    let tokens = Tensor::from_slice(&[1, tokens.len()], tokens)?;
    model.run(&[tokens, Tensor::from_slice(&[positions.len()], &positions)?])?[0].to_f32_vec()
}

/// A file in a folder of its own, which is deleted with it.
pub struct Scratch {
    pub path: PathBuf,
    _folder: TempDir,
}

pub fn scratch(name: &str, bytes: impl AsRef<[u8]>) -> Scratch {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    Scratch { path, _folder: folder }
}

/// Overwrites each `old` with `new`, which is as long.
pub fn replace(bytes: &mut [u8], old: &str, new: &str) {
    let starts: Vec<usize> =
        (0..bytes.len()).filter(|&at| bytes[at..].starts_with(old.as_bytes())).collect();
    assert!(!starts.is_empty(), "{old} is not there");
    for start in starts {
        bytes[start..][..old.len()].copy_from_slice(new.as_bytes());
    }
}

/// A library's instructions, which its second program header describes.
pub fn code_of(library: &mut [u8]) -> &mut [u8] {
    let word = |at: usize| u64::from_le_bytes(library[at..][..8].try_into().unwrap()) as usize;
    let (start, len) = (word(64 + 56 + 8), word(64 + 56 + 32));
    &mut library[start..][..len]
}

/// The library with code that crashes at once, to show that none of it runs.
pub fn defused(mut library: Vec<u8>) -> Vec<u8> {
    code_of(&mut library).fill(0xf4);
    library
}

pub fn members_of(package: &str) -> Vec<(String, Vec<u8>)> {
    let mut archive = ZipArchive::new(Cursor::new(read(package))).unwrap();
    let names = Vec::from_iter(archive.file_names().flatten().map(String::from));
    let member = |name: String| {
        let mut bytes = Vec::new();
        archive.by_name(&name).unwrap().read_to_end(&mut bytes).unwrap();
        (name, bytes)
    };
    names.into_iter().map(member).collect()
}

/// The shared library in a package.
pub fn library_of(package: &str) -> Vec<u8> {
    members_of(package).into_iter().find(|(name, _)| name.ends_with(".so")).unwrap().1
}

pub fn weights_of(artifact: &str) -> PathBuf {
    path(artifact).with_extension("weights.safetensors")
}

pub fn zip(members: &[(&str, &[u8])], method: zip::CompressionMethod) -> Vec<u8> {
    zip_with(members, SimpleFileOptions::default().compression_method(method))
}

pub fn zip_with(
    members: &[(impl AsRef<str>, impl AsRef<[u8]>)],
    options: SimpleFileOptions,
) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        writer.start_file(name.as_ref(), options).unwrap();
        writer.write_all(bytes.as_ref()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn all_files() -> Vec<Vec<u8>> {
    let entries = ["artifacts", "cuda", "demo"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(path(folder)).unwrap());
    entries.map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect()
}

#[test]
fn they_stay_within_their_budget() {
    assert!(all_files().iter().map(Vec::len).sum::<usize>() <= 17_000_000);
    assert!(read(DEMO).len() + read(DEMO_TOKENIZER).len() <= 4_000_000);
}

#[test]
fn they_carry_no_path_of_a_build_machine() {
    for file in all_files() {
        let text = String::from_utf8_lossy(&file);
        for folder in ["/home/", "/root/", "/tmp/", "/Users/", "/fixtures/"] {
            assert!(!text.contains(folder), "a fixture mentions {folder}");
        }
    }
}
