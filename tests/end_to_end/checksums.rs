//! A package whose bytes differ from its checksums.

use std::fs;
use std::path::Path;

use aotload::{ErrorKind, LoadOptions};
use simgpu::harness::Simulator;
use zip::CompressionMethod::Stored;
use zip::write::SimpleFileOptions;

use crate::command::{assert_refused, generate, succeed};
use crate::fixtures::*;

const FLAGS: &str = "--prompt-ids 1,2 --temperature 0 --max-new-tokens 2";

/// With its library padded beyond the size that a load checks at once, and where that lies.
fn enlarged(package: &str) -> (Vec<u8>, std::ops::Range<usize>) {
    let mut members = members_of(package);
    let library = &mut members.iter_mut().find(|it| it.0.ends_with(".so")).unwrap().1;
    let (head, len) = (library[..256].to_vec(), library.len());
    library.resize(20 << 20, 7);
    let bytes = zip_with(&members, SimpleFileOptions::default().compression_method(Stored));
    let start = bytes.windows(256).position(|it| it == head).unwrap();
    (bytes, start..start + len)
}

fn notes_in(cache: &Path) -> usize {
    fs::read_dir(cache.join("checked")).map_or(0, Iterator::count)
}

#[test]
fn zeroed_weights_are_an_error_and_a_file_that_has_passed_is_noted() {
    let (mut bytes, library) = enlarged(DEMO);
    let file = scratch("model.pt2", &bytes);
    let cache = file.path.with_file_name("cache");
    let command = || {
        let mut command = generate(&file.path, FLAGS);
        command.env("AOTLOAD_CACHE", &cache);
        command
    };
    let expected = succeed(&mut generate(&path(DEMO), FLAGS)).0;
    for _ in 0..2 {
        assert_eq!((succeed(&mut command()).0, notes_in(&cache)), (expected.clone(), 1));
    }
    let middle = library.start + library.len() / 2;
    bytes[middle..middle + (64 << 10)].fill(0);
    fs::write(&file.path, &bytes).unwrap();
    assert_refused(&mut command(), &[".so differs from its checksum"]);
    let mut lazy = try_load(LoadOptions::new(), &file.path).unwrap();
    assert!(matches!(logits(&mut lazy, &[1, 2], 0).unwrap_err().kind(), ErrorKind::Damaged(_)));
    assert!(lazy.read_constant("norm.weight").is_err());
}

#[test]
fn a_gpus_weights_are_checked_on_their_way() {
    let ((mut bytes, library), simulator) = (enlarged("cuda/2.11-bf16.pt2"), Simulator::new(""));
    for is_damaged in [false, true] {
        bytes[library.end + 99] ^= u8::from(is_damaged);
        let file = scratch("model.pt2", &bytes);
        let mut command = simulator.command(env!("CARGO_BIN_EXE_aotload"));
        command.arg("generate").arg(&file.path).args(["--prompt-ids=1", "--max-new-tokens=0"]);
        command.env("AOTLOAD_CACHE", file.path.with_file_name("cache"));
        match is_damaged {
            true => assert_refused(&mut command, &["differs from its checksum"]),
            false => drop(succeed(&mut command)),
        }
    }
}

#[test]
fn a_small_package_is_checked_by_the_load_unless_it_has_no_checksums() {
    let mut bytes = read(DEMO);
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    let error = try_load(LoadOptions::new(), &scratch("model.pt2", &bytes).path).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Damaged(_)), "{error}");
    let records =
        Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"PK\x01\x02")));
    records.into_iter().for_each(|at| bytes[at + 16..at + 20].fill(0));
    logits(&mut load(&scratch("model.pt2", bytes).path), &[1, 2], 0).unwrap();
}
