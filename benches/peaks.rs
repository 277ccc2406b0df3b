//! `peaks memory` prints this machine's bandwidth in bytes a second. `peaks arithmetic` prints its
//! multiply-adds a second, by type, with the instruction that the kernels use. Both use all CPUs.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::thread;
use std::time::Instant;

use aotload_kernels::Isa;
use memmap2::{Advice, MmapMut};

/// Far more than any cache holds.
const BYTES: usize = 1 << 30;
const STEPS: usize = 3_000_000;
/// Enough independent sums to hide the latency of a multiply-add.
const CHAINS: usize = 12;

/// Of the best of some tries. `work` gets its thread's number, and gives how much it has done.
fn rate(threads: usize, work: &(dyn Fn(usize) -> usize + Sync)) -> f64 {
    let once = |_| {
        let started = Instant::now();
        let done: usize = thread::scope(|scope| {
            let workers = Vec::from_iter((0..threads).map(|at| scope.spawn(move || work(at))));
            workers.into_iter().map(|worker| worker.join().unwrap_or(0)).sum()
        });
        done as f64 / started.elapsed().as_secs_f64()
    };
    (0..3).map(once).fold(0.0, f64::max)
}

/// Touches each cache line, in several places at once: one stream may not keep a core's bus full.
/// It prefetches so many bytes ahead, to the cache that `HINT` names.
fn read<const HINT: i32>(bytes: &[u8], streams: usize, lead: usize) -> usize {
    let (len, mut sum) = (bytes.len() / streams, 0);
    for at in (0..len).step_by(64) {
        for stream in bytes.chunks_exact(len) {
            if lead > 0 {
                // SAFETY: a prefetch never faults.
                unsafe { _mm_prefetch::<HINT>(stream.as_ptr().wrapping_add(at + lead).cast()) };
            }
            sum ^= stream[at];
        }
    }
    black_box(sum);
    bytes.len()
}

/// The function for an instruction that does `$count` multiply-adds.
macro_rules! multiply_adds {
    ($features:literal, $count:literal, $start:expr, |$sum:ident, $factor:ident| $step:expr) => {{
        #[target_feature(enable = $features)]
        fn run() -> usize {
            let ($factor, mut sums) = black_box(($start, [$start; CHAINS]));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    let $sum = *sum;
                    *sum = $step;
                }
            }
            black_box(sums);
            STEPS * CHAINS * $count
        }
        run as unsafe fn() -> usize
    }};
}

fn arithmetic(threads: usize) -> String {
    let isa = Isa::best().unwrap_or_else(|error| panic!("{error}"));
    assert!(isa.lanes() >= 8, "it needs AVX2");
    let is_wide = isa.lanes() == 16;
    let floats = match is_wide {
        true => {
            multiply_adds!("avx512f", 16, _mm512_set1_ps(0.5), |sum, x| _mm512_fmadd_ps(sum, x, x))
        }
        false => {
            multiply_adds!("avx2,fma", 8, _mm256_set1_ps(0.5), |sum, x| _mm256_fmadd_ps(sum, x, x))
        }
    };
    let pairs = multiply_adds!("avx512f,avx512bf16", 32, _mm512_set1_ps(0.5), |sum, x| {
        _mm512_dpbf16_ps(sum, _mm512_cvtne2ps_pbh(x, x), _mm512_cvtne2ps_pbh(x, x))
    });
    let integers = match (is_wide, isa.has_vnni()) {
        (true, true) => multiply_adds!("avx512f,avx512vnni", 64, _mm512_set1_epi8(1), |sum, x| {
            _mm512_dpbusd_epi32(sum, x, x)
        }),
        (false, true) => multiply_adds!("avx2,avxvnni", 32, _mm256_set1_epi8(1), |sum, x| {
            _mm256_dpbusd_avx_epi32(sum, x, x)
        }),
        (true, false) => {
            multiply_adds!("avx512f,avx512bw", 32, _mm512_set1_epi8(1), |sum, x| _mm512_add_epi32(
                _mm512_madd_epi16(sum, x),
                x
            ))
        }
        (false, false) => {
            multiply_adds!("avx2", 16, _mm256_set1_epi8(1), |sum, x| _mm256_add_epi32(
                _mm256_madd_epi16(sum, x),
                x
            ))
        }
    };
    // SAFETY: `isa` proves the features of each function that is called.
    let peak = |run: unsafe fn() -> usize| rate(threads, &|_| unsafe { run() });
    let single = peak(floats);
    let (double, int8) = (single / 2.0, peak(integers));
    let bf16 = if isa.has_bf16() { peak(pairs) } else { single };
    format!(r#"{{"f32": {single:.0}, "f64": {double:.0}, "bf16": {bf16:.0}, "int8": {int8:.0}}}"#)
}

/// The best of many loops, on large pages if Linux gives them, as it may for a file of weights.
fn bandwidth(threads: usize) -> f64 {
    let mut memory = MmapMut::map_anon(BYTES).unwrap_or_else(|error| panic!("{error}"));
    drop(memory.advise(Advice::HugePage));
    memory.fill(1);
    // An odd length keeps the streams out of each other's cache sets.
    let shares = Vec::from_iter(memory.chunks_exact(BYTES / threads - 41 * 1024));
    let (near, far) = (read::<_MM_HINT_T0> as fn(&[u8], _, _) -> _, read::<_MM_HINT_T1>);
    let ways = [(near, 0), (near, 1024), (far, 1024), (far, 4096)];
    let loops = [1, 4, 8, 16].into_iter().flat_map(|streams| ways.map(|way| (streams, way)));
    let rates =
        loops.map(|(streams, (read, lead))| rate(threads, &|at| read(shares[at], streams, lead)));
    rates.fold(0.0, f64::max)
}

fn main() {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    match std::env::args().nth(1).as_deref() {
        Some("memory") => println!("{:.0}", bandwidth(threads)),
        Some("arithmetic") => println!("{}", arithmetic(threads)),
        _ => panic!("usage: peaks memory|arithmetic"),
    }
}
