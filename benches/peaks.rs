//! Prints this machine's memory bandwidth and its peak of multiply-adds, on all CPUs, as JSON.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::thread;
use std::time::Instant;

/// Far more than any cache holds.
const BYTES: usize = 1 << 30;
const STEPS: usize = 20_000_000;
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

/// Touches each cache line, in several places at once: one stream does not keep a core's bus full.
fn read(words: &[u64], streams: usize, lead: usize) -> usize {
    let (len, mut sum) = (words.len() / streams, 0);
    for at in (0..len).step_by(8) {
        for stream in words.chunks_exact(len) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch(stream.as_ptr().wrapping_add(at + lead).cast(), _MM_HINT_T1) };
            sum ^= stream[at];
        }
    }
    black_box(sum);
    size_of_val(words)
}

macro_rules! multiply_adds {
    ($name:ident, $features:literal, $lanes:literal, $splat:ident, $mul_add:ident) => {
        #[target_feature(enable = $features)]
        fn $name() -> usize {
            let (factor, mut sums) = black_box(($splat(0.5), [$splat(1.0); CHAINS]));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = $mul_add(*sum, factor, factor);
                }
            }
            black_box(sums);
            STEPS * CHAINS * $lanes
        }
    };
}

multiply_adds!(narrow, "avx2,fma", 8, _mm256_set1_ps, _mm256_fmadd_ps);
multiply_adds!(wide, "avx512f", 16, _mm512_set1_ps, _mm512_fmadd_ps);

fn main() {
    assert!(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"), "it needs AVX2");
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let memory = vec![1u64; BYTES / 8];
    let shares = Vec::from_iter(memory.chunks_exact(memory.len() / threads));
    let ways = [(1, 512), (4, 128), (8, 64)];
    let rates = ways.map(|(streams, lead)| rate(threads, &|at| read(shares[at], streams, lead)));
    // SAFETY: the CPU has the features of whichever is called.
    let peak = rate(threads, &|_| unsafe {
        if is_x86_feature_detected!("avx512f") { wide() } else { narrow() }
    });
    let bandwidth = rates.into_iter().fold(0.0, f64::max);
    println!(r#"{{"bytes_per_second": {bandwidth:.0}, "multiply_adds_per_second": {peak:.0}}}"#);
}
