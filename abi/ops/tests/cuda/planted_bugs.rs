//! Each test breaks one line of a kernel's source, and shows that its test then fails.

use std::path::Path;
use std::{fs, panic};

use super::*;

/// `symptom` is a part of the failure's message.
fn assert_caught((file, right, wrong): (&str, &str, &str), check: fn(&mut Maker), symptom: &str) {
    let (broken, kernels) = (
        tempfile::tempdir().unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../cuda/kernels"),
    );
    for entry in fs::read_dir(&kernels).unwrap().flatten().filter(|it| it.path().is_file()) {
        fs::copy(entry.path(), broken.path().join(entry.file_name())).unwrap();
    }
    let source = fs::read_to_string(kernels.join(file)).unwrap();
    assert_eq!(source.matches(right).count(), 1, "{file} has changed");
    fs::write(broken.path().join(file), source.replace(right, wrong)).unwrap();
    inside(&format!("{SANITIZED} --sources {}", broken.path().display()), || {
        let failure = panic::catch_unwind(|| with_seeds(&open_gpu(), 50, check)).unwrap_err();
        let message = format!("{:?} {:?}", failure.downcast_ref::<String>(), report().violations);
        assert!(message.contains(symptom), "{message}");
    });
}

#[test]
fn a_removed_barrier() {
    let right = "shared.rescale[warp] = rescale;\n    __syncthreads();";
    let bug = ("attention.cu", right, "shared.rescale[warp] = rescale;");
    assert_caught(bug, attention::check, "wrong result");
}

/// The weights that it reads too many change no result.
#[test]
fn a_bound_that_is_off_by_one() {
    let bug = ("quantized.cu", "PIECES, pieces - 1)", "PIECES, pieces)");
    assert_caught(bug, quantized::check_int8, "AddressSanitizer");
}
