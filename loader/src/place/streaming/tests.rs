use std::{env, fs};

use aotload_abi::TensorError;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::NamedTempFile;

use super::*;
use crate::LoadMode;
use crate::open::{MappedFile, PAGE, Part};

const DENSE: [(usize, usize); 3] = [(7, 50_000), (50_007, 9), (60_000, 123_456)];
const EXPERTS: usize = 6;
/// Of each layer, where its two weights start, and how long one expert's matrix is in each.
const LAYERS: [[(usize, usize); 2]; 2] =
    [[(200_001, 9000), (260_000, 5000)], [(300_000, 9000), (370_000, 5000)]];
const LEN: usize = 400_000;

struct Rig {
    file: NamedTempFile,
    whole: Part,
    store: Store,
    meter: Arc<Meter>,
}

fn contents() -> Vec<u8> {
    (0..LEN).map(|at| (at % 251 + at / 4099) as u8).collect()
}

/// On the build's file system, since the temporary folder may live in the page cache.
fn rig(buffer_len: usize, ring_len: usize, options: LoadOptions) -> Rig {
    let file = NamedTempFile::new_in(env::current_exe().unwrap().with_file_name("")).unwrap();
    fs::write(&file, contents()).unwrap();
    file.as_file().sync_all().unwrap();
    let whole = Part::whole(MappedFile::open(file.path()).unwrap());
    whole.file.uncache(0..LEN.next_multiple_of(2 << 20));
    let weight =
        |start: usize, len| Weight { part: whole.part(start..start + len), may_differ: true };
    let mut catalog = Catalog::default();
    DENSE.iter().for_each(|&(start, len)| catalog.add_dense(weight(start, len)));
    for layer in LAYERS {
        catalog.add_experts(layer.map(|(start, len)| weight(start, EXPERTS * len)).into(), EXPERTS);
    }
    let reading = Reading::of(&options.chunk_bytes(2 * PAGE), catalog.files()).unwrap();
    let (sizes, meter) = (Sizes { buffer_len, ring_len, keeps_available: None }, Arc::default());
    Rig {
        store: Store::new(catalog.into(), sizes, reading, Arc::clone(&meter)),
        file,
        whole,
        meter,
    }
}

impl Rig {
    /// A copy of what the store gives for each start and length, and how many came out of its buffer.
    fn read(&mut self, wanted: &[(usize, usize)]) -> Result<(Vec<Vec<u8>>, usize), TensorError> {
        let wanted =
            Vec::from_iter(wanted.iter().map(|&(start, len)| &self.whole.bytes()[start..][..len]));
        let (mut copies, mut buffered) = (vec![Vec::new(); wanted.len()], 0);
        self.store.read(&wanted, &mut |arrived| {
            for &(at, bytes) in arrived {
                assert_eq!(bytes.as_ptr().addr() % PAGE, wanted[at].as_ptr().addr() % PAGE);
                buffered += usize::from(bytes.as_ptr() != wanted[at].as_ptr());
                copies[at].extend(bytes);
            }
            Ok(())
        })?;
        Ok((copies, buffered))
    }

    #[track_caller]
    fn assert_reads(&mut self, wanted: &[(usize, usize)]) -> usize {
        let ((copies, buffered), all) = (self.read(wanted).unwrap(), contents());
        assert!(wanted.iter().zip(copies).all(|(&(start, len), copy)| all[start..][..len] == copy));
        buffered
    }

    fn choose(&mut self, layer: usize, experts: &[usize]) {
        for (start, len) in LAYERS[layer] {
            self.assert_reads(&Vec::from_iter(experts.iter().map(|it| (start + it * len, len))));
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(28), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_buffer_gives_the_files_bytes_in_any_order(
        pages in 0..90usize, ring_share in 0..5usize, steps in prop::collection::vec((0..6usize, 1..64u8), 1..40),
    ) {
        let rig = &mut rig(pages * PAGE, pages * ring_share / 4 * PAGE, LoadOptions::new());
        for (kind, bits) in steps {
            match DENSE.get(kind) {
                Some(&(start, len)) => {
                    let skip = usize::from(bits) % len;
                    let buffered = rig.assert_reads(&[(start + skip, len - skip)]);
                    prop_assert_eq!(buffered == 1, len.div_ceil(PAGE) < pages);
                }
                None if kind == 5 => rig.store.begin_call(),
                None => rig.choose(kind - 3, &Vec::from_iter((0..EXPERTS).filter(|it| bits >> it & 1 == 1))),
            }
        }
    }
}

#[test]
fn an_expert_is_read_once_for_all_its_matrices_and_then_is_a_hit() {
    let rig = &mut rig(100 * PAGE, 0, LoadOptions::new());
    rig.choose(0, &[1, 4]);
    rig.choose(1, &[1]);
    rig.store.begin_call();
    rig.choose(0, &[0, 4]);
    let reads = rig.meter.reads();
    assert_eq!((reads.bytes, reads.expert_hits, reads.expert_misses), (4 * 14_000, 1, 4));
}

#[test]
fn the_likeliest_expert_of_the_next_layer_is_read_early_and_is_no_hit() {
    let rig = &mut rig(100 * PAGE, 0, LoadOptions::new());
    rig.choose(1, &[5]);
    rig.store.foresee(vec![5, 2, 3]);
    rig.choose(0, &[0, 1]);
    assert_eq!(rig.meter.reads().bytes, 4 * 14_000);
    rig.choose(1, &[2, 5]);
    assert_eq!((rig.meter.reads().bytes, rig.meter.reads().expert_hits), (4 * 14_000, 1));
}

#[test]
fn the_next_dense_weights_are_requested_before_their_use() {
    let rig = &mut rig(20 * PAGE, 20 * PAGE, LoadOptions::new());
    rig.assert_reads(&[DENSE[0]]);
    assert!(rig.meter.reads().bytes >= 50_009);
}

#[test]
fn pages_that_were_written_count_and_not_the_files() {
    let rig = &mut rig(100 * PAGE, 100 * PAGE, LoadOptions::new());
    let (start, len) = DENSE[2];
    for (skip, value) in [(0, 1), (70_000, 2), (len - 1, 3), (70_000, 4)] {
        // SAFETY: nothing else uses the mapping.
        unsafe { (*rig.whole.writable())[start + skip] = value };
        let (copies, buffered) = rig.read(&[DENSE[2]]).unwrap();
        assert!(buffered == 1 && copies[0] == rig.whole.bytes()[start..][..len]);
    }
}

#[test]
fn a_read_that_comes_short_is_an_error_and_a_later_one_can_work() {
    for mode in [LoadMode::Direct, LoadMode::Read] {
        let rig = &mut rig(40 * PAGE, 0, LoadOptions::new().load_mode(mode));
        rig.file.as_file().set_len(100_001).unwrap();
        assert!(rig.read(&[DENSE[2]]).is_err());
        assert!(rig.meter.take_failure().is_some());
        fs::write(&rig.file, contents()).unwrap();
        assert_eq!(rig.assert_reads(&[DENSE[2]]), 1);
    }
}

#[test]
fn direct_reads_leave_nothing_in_the_page_cache() {
    let rig = &mut rig(100 * PAGE, 40 * PAGE, LoadOptions::new());
    DENSE.iter().for_each(|&weight| assert_eq!(rig.assert_reads(&[weight]), 1));
    rig.choose(1, &[0, 5]);
    assert!((0..LEN).step_by(PAGE).all(|at| !rig.whole.file.is_mostly_cached(at..at + 1)));
}
