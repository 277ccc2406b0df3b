//! Someone else changes the artifact while it is loaded.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use aotload::{ErrorKind, Model};

use crate::fixtures::*;

/// A copy that is older than any tick of the file system's clock, and the model in it.
fn loaded_copy(artifact: &str) -> (Scratch, File, Model) {
    let copy = scratch("model", read(artifact));
    let file = File::options().write(true).open(&copy.path).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    let model = load(&copy.path);
    (copy, file, model)
}

#[track_caller]
fn assert_noticed(outcome: Result<Vec<f32>, aotload::Error>) {
    let error = outcome.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::FileChanged), "{error}");
}

#[test]
fn overwriting_it_is_an_error() {
    for artifact in [STATIC, DYNAMIC] {
        let (_copy, file, mut model) = loaded_copy(artifact);
        logits(&mut model, &[1], 0).unwrap();
        file.write_all_at(&[0; 64], file.metadata().unwrap().len() - 50_000).unwrap();
        assert_noticed(logits(&mut model, &[1], 1));
    }
}

#[test]
fn truncating_it_in_the_middle_of_a_run_is_an_error() {
    for artifact in [DEMO, DYNAMIC].repeat(10) {
        let (_copy, file, mut model) = loaded_copy(artifact);
        let expected = logits(&mut model, &[1; 64], 0).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(5));
                file.set_len(0).unwrap();
            });
            loop {
                match logits(&mut model, &[1; 64], 0) {
                    Ok(found) => assert!(found == expected),
                    outcome => break assert_noticed(outcome),
                }
            }
        });
        assert_noticed(logits(&mut model, &[1], 0));
    }
}

#[test]
fn renaming_another_over_it_or_deleting_it_is_harmless() {
    let (copy, _, mut model) = loaded_copy(DYNAMIC);
    let other = copy.path.with_file_name("other");
    fs::write(&other, read(STATIC)).unwrap();
    fs::rename(&other, &copy.path).unwrap();
    fs::remove_file(&copy.path).unwrap();
    let expected = logits(&mut load(&path(DYNAMIC)), &[1, 2], 0).unwrap();
    assert_eq!(logits(&mut model, &[1, 2], 0).unwrap(), expected);
}

#[test]
fn a_write_that_puts_the_time_back_is_noticed_and_a_rename_is_not_taken_for_one() {
    let (_copy, file, mut model) = loaded_copy(STATIC);
    let before = file.metadata().unwrap();
    thread::sleep(Duration::from_millis(20));
    file.write_all_at(&[0; 64], before.len() - 50_000).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    assert_noticed(logits(&mut model, &[1], 0));

    let (copy, _, mut model) = loaded_copy(STATIC);
    thread::sleep(Duration::from_millis(20));
    fs::rename(&copy.path, copy.path.with_file_name("moved")).unwrap();
    logits(&mut model, &[1], 0).unwrap();
}

#[test]
fn overwriting_it_during_a_load_never_reaches_the_dynamic_linker() {
    let (bytes, copy) = (read(BIASED), scratch("model", read(BIASED)));
    let started = Instant::now();
    drop(load(&copy.path));
    let whole_load = started.elapsed();
    for step in 0..60 {
        fs::write(&copy.path, &bytes).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(whole_load * step / 60);
                fs::write(&copy.path, &bytes[..bytes.len() / 16]).unwrap();
            });
            if let Err(error) = try_load(aotload::LoadOptions::new(), &copy.path) {
                assert!(
                    !matches!(error.kind(), ErrorKind::Link(_) | ErrorKind::Execution(_)),
                    "{error}"
                );
            }
        });
    }
}
