//! The 16 GB artifact.

use std::env;
use std::path::PathBuf;

use aotload::{ErrorKind, LoadOptions};
use simgpu::harness::{inside, report};

use super::*;
use crate::fixtures::{load, try_load};

fn artifact() -> PathBuf {
    env::var_os("AOTLOAD_16GB").expect("benches/check_gpu_load.py sets AOTLOAD_16GB").into()
}

#[test]
#[ignore = "needs a 16 GB artifact: benches/check_gpu_load.py"]
fn every_byte_arrives_on_a_24_gib_card_and_a_second_copy_is_refused_up_front() {
    inside("--memory 24GiB", || {
        let model = load(&artifact());
        let uploaded = report().uploaded_bytes;
        assert!(uploaded > 16_000_000_000);

        let refusal = try_load(LoadOptions::new(), &artifact()).unwrap_err();
        assert!(matches!(refusal.kind(), ErrorKind::DoesNotFit { .. }), "{refusal}");
        assert_eq!(report().uploaded_bytes, uploaded);
        eprintln!("the second copy: {refusal}");

        assert_every_byte_arrived(&model, &artifact());
        eprintln!("{} of {uploaded} bytes were read back and agree", report().downloaded_bytes);
        drop(model);
        report().assert_clean();
    });
}
