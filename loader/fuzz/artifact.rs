//! Everything that reads a `.so` or a `.pt2` before its code runs.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    if let Ok(found) = aotload::LoadOptions::new().libtorch("/absent").inspect(&file) {
        assert!(found.weight_bytes <= bytes.len() as u64 + found.inflated_bytes);
    }
});
