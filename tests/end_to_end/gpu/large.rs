//! The 16 GB artifact.

use std::env;
use std::path::PathBuf;

use aotload::{ErrorKind, LoadOptions};
use simgpu::harness::{inside, report};

use super::*;
use crate::fixtures::{load, logits, try_load};

fn artifact() -> PathBuf {
    env::var_os("AOTLOAD_16GB").expect("tests/large/run sets AOTLOAD_16GB").into()
}

#[test]
#[ignore = "needs a 16 GB artifact: tests/large/run"]
fn every_byte_arrives_on_a_24_gib_card_and_a_second_copy_fits_only_after_the_first() {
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

        let second = load(&artifact());
        assert_eq!(report().uploaded_bytes, 2 * uploaded);
        drop(second);
        report().assert_clean();
    });
}

#[test]
#[ignore = "needs a 16 GB artifact: tests/large/run"]
fn on_a_12_gib_card_it_is_refused_and_loads_with_offload() {
    inside("--memory 12GiB", || {
        let refusal = try_load(LoadOptions::new(), &artifact()).unwrap_err();
        eprintln!("{refusal}\n  help: {}", refusal.help().unwrap());
        let ErrorKind::DoesNotFit(shortfall) = refusal.kind() else { panic!("{refusal}") };
        // 8,030,261,248 parameters, 64 caches and the rotary table.
        let weights = 2 * 8_030_261_248 + 64 * 622_592 + 155_648;
        assert_eq!((shortfall.weight_bytes, shortfall.total_bytes), (weights, 12 << 30));
        assert_eq!(shortfall.free_bytes as usize, (12 << 30) - report().peak_bytes[0]);
        assert_eq!(shortfall.missing_bytes, weights + weights / 32 - shortfall.free_bytes);

        let model = try_load(LoadOptions::new().offload(true), &artifact()).unwrap();
        let gpu = model.report().gpu.as_ref().unwrap();
        eprintln!(
            "{} bytes are on the device, and {} offloaded",
            gpu.resident_bytes, gpu.offloaded_bytes
        );
        // The room in which the largest of them are multiplied is taken from the card too.
        assert!(gpu.offloaded_bytes - shortfall.missing_bytes < 512 << 20);
        assert_every_byte_arrived(&model, &artifact());
        drop(model);
        report().assert_clean();
    });
}

#[test]
#[ignore = "needs a 16 GB artifact: tests/large/run"]
fn on_a_12_gib_card_with_2_gib_of_host_memory_each_absent_byte_crosses_the_bus_once_a_call() {
    inside("--memory 12GiB --kernels skip --bus free", || {
        let mut model = try_load(
            LoadOptions::new().check_inputs(false).offload(true).memory(2 << 30),
            &artifact(),
        )
        .unwrap();
        let gpu = model.report().gpu.clone().unwrap();
        eprintln!("{gpu:?}");
        for position in 0..3 {
            let (before, read) = (report(), model.storage_reads().unwrap().bytes);
            logits(&mut model, &[1], position).unwrap();
            let (after, read) = (report(), model.storage_reads().unwrap().bytes - read);
            let crossed = (after.uploaded_bytes - before.uploaded_bytes) as u64;
            eprintln!("a call sends {crossed} bytes over the bus, and reads {read} from storage");
            assert_eq!(after.multiplied_on_host_bytes, 0);
            assert!(
                read > 0
                    && (gpu.mapped_bytes..=gpu.offloaded_bytes + gpu.mapped_bytes)
                        .contains(&crossed)
            );
        }
        let peak = aotload::MemoryUse::now().peak_host_bytes;
        eprintln!("the host's peak is {peak} bytes");
        assert!(peak <= 2 << 30);
    });
}
