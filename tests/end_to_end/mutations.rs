//! Seeded property tests: whatever is done to a file, reading it ends in a value or an error.

use aotload::LoadOptions;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use zip::CompressionMethod::{Deflated, Stored};
use zip::write::SimpleFileOptions;

use crate::fixtures::{self, *};

type Edit = (Index, bool, Vec<u8>);

/// Headers and tables lie at the two ends of a file, and break at the edges of integers.
fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let edge =
        prop::sample::select(vec![0, 1, 0x7fff_ffff, u32::MAX.into(), i64::MAX as u64, u64::MAX]);
    let word = (edge, 1..=8usize).prop_map(|(word, len)| word.to_le_bytes()[..len].to_vec());
    let bytes = prop_oneof![word, prop::collection::vec(any::<u8>(), 1..4)];
    prop::collection::vec((any::<Index>(), any::<bool>(), bytes), 1..12)
}

fn edited(mut file: Vec<u8>, reach: usize, edits: Vec<Edit>) -> Vec<u8> {
    for (place, from_end, bytes) in edits {
        let distance = place.index(reach.min(file.len()));
        let start = if from_end { file.len() - 1 - distance } else { distance };
        file[start..].iter_mut().zip(bytes).for_each(|(old, new)| *old = new);
    }
    file
}

fn inspect(file: &[u8]) {
    let path = scratch("model", file);
    let outcome = LoadOptions::new().libtorch("/absent").inspect(&path.path);
    match outcome {
        Ok(found) => assert!(found.weight_bytes <= file.len() as u64 + found.inflated_bytes),
        Err(error) => assert!(error.to_string().starts_with(path.path.to_str().unwrap())),
    }
}

fn any_of(choices: &'static [&'static str]) -> impl Strategy<Value = &'static str> {
    prop::sample::select(choices)
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_library(name in any_of(&[WEIGHTLESS, APPENDED, "cuda/2.16-f32-embedded.so"]), reach in prop_oneof![Just(2500), Just(60_000)], edits in edits()) {
        inspect(&edited(read(name), reach, edits));
    }

    #[test]
    fn a_package(name in any_of(&[BLOB, MISALIGNED, "cuda/2.11-bf16.pt2"]), edits in edits()) {
        inspect(&edited(read(name), 2000, edits));
    }

    #[test]
    fn a_compressed_package(edits in edits()) {
        let members = [("data/aotinductor/model/m.so", &read(STATIC)[..4000]), ("data/aotinductor/model/m_metadata.json", b"{}")];
        inspect(&edited(zip(&members, Deflated), usize::MAX, edits));
    }

    #[test]
    fn a_member_of_a_package(member in any::<Index>(), edits in edits()) {
        let mut members = members_of(BLOB);
        let (_, bytes) = member.get_mut(&mut members);
        *bytes = edited(bytes.clone(), 2500, edits);
        inspect(&zip_with(&members, SimpleFileOptions::default().compression_method(Stored)));
    }

    #[test]
    fn a_checkpoint(edits in edits()) {
        let file = scratch("weights", edited(std::fs::read(weights_of(WEIGHTLESS)).unwrap(), 250, edits));
        match try_load(LoadOptions::new().weights(&file.path), &fixtures::path(WEIGHTLESS)) {
            Ok(model) => assert_eq!(model.read_constant("view").unwrap().shape(), [11, 16]),
            Err(error) => assert!(matches!(error.kind(), aotload::ErrorKind::WrongWeights(_)), "{error}"),
        }
    }
}
