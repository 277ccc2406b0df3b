//! Each test plants a fault in a kernel's PTX, and shows that the kernel's test then fails.

use std::panic;

use super::*;

/// `symptom` is a part of the failure's message.
fn assert_caught(fault: &str, check: fn(&mut Maker), symptom: &str) {
    inside(&format!("{SANITIZED} --miscompile {fault}"), || {
        let failure = panic::catch_unwind(|| with_seeds(&open_gpu(), 50, check)).unwrap_err();
        let message = format!("{:?} {:?}", failure.downcast_ref::<String>(), report().violations);
        assert!(message.contains(symptom), "{message}");
    });
}

#[test]
fn a_wrong_instruction() {
    assert_caught("matvec_of_one/add.f32/sub.f32", quantized::check_int8, "wrong result");
}

#[test]
fn removed_barriers() {
    assert_caught("attention/bar.sync~0;/", attention::check, "wrong result");
}

/// The weights that it reads too many change no result.
#[test]
fn a_bound_that_is_lost() {
    assert_caught("matvec_of_one/min.u32/max.u32", quantized::check_int8, "out of bounds");
}
