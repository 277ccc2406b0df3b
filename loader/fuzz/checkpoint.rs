//! The safetensors file that fills a weightless artifact.

#![no_main]

use std::cell::RefCell;

use aotload::{LoadOptions, Model};

fn load() -> Model {
    let stem = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/artifacts/2.6-weightless");
    let options = LoadOptions::new().weights(format!("{stem}.weights.safetensors"));
    // SAFETY: the artifact is the project's own, and is never run.
    unsafe { options.load(format!("{stem}.so")) }.unwrap()
}

thread_local!(static MODEL: RefCell<&'static mut Model> = RefCell::new(Box::leak(load().into())));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    MODEL.with_borrow_mut(|model| {
        let _ = model.replace_weights(&[&file]);
        assert_eq!(model.read_constant("view").unwrap().shape(), [11, 16]);
    });
});
