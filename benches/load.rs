//! The steps of a load, by the load's own clock, and the pipeline that streams weights to a GPU.
//!
//! The pipeline needs a driver: `tests/simgpu/run --bus free -- cargo bench --bench load`.
//! `AOTLOAD_BENCH_CUDA` names an artifact for it that is larger than the fixture.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aotload::{LoadMode, LoadOptions, LoadReport};
use criterion::{Bencher, Criterion, SamplingMode, Throughput};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn load(options: &LoadOptions, artifact: &Path) -> Result<LoadReport, aotload::Error> {
    // SAFETY: it is a fixture or the user's own choice, and is never run.
    unsafe { options.load(artifact) }.map(|model| model.report().clone())
}

/// Loads over and over, and counts the time that `part` picks out of each report.
fn measure(
    bencher: &mut Bencher,
    options: &LoadOptions,
    artifact: &Path,
    part: impl Fn(LoadReport) -> Duration,
) {
    bencher.iter_custom(|loads| (0..loads).map(|_| part(load(options, artifact).unwrap())).sum());
}

fn steps(criterion: &mut Criterion) {
    for step in ["open", "link"] {
        let mut group = criterion.benchmark_group(step);
        // criterion plans by the time that we report, which is a small part of each load.
        group.sampling_mode(SamplingMode::Flat).sample_size(20);
        group.warm_up_time(Duration::from_millis(20)).measurement_time(Duration::from_millis(100));
        for (kind, name) in [("so", "artifacts/2.16-f32-biased.so"), ("pt2", "demo/stories.pt2")] {
            let of_step =
                |it: LoadReport| it.steps.iter().find(|it| it.name == step).unwrap().duration;
            group.bench_function(kind, |it| {
                measure(it, &LoadOptions::new(), &fixture(name), of_step)
            });
        }
    }
}

fn streaming(criterion: &mut Criterion) {
    let artifact =
        env::var_os("AOTLOAD_BENCH_CUDA").map_or(fixture("cuda/2.11-bf16.pt2"), PathBuf::from);
    let gpu = match load(&LoadOptions::new(), &artifact) {
        Ok(report) => report.gpu.expect("it must be a CUDA artifact"),
        Err(error) => return eprintln!("skipping the streaming benchmarks: {error}"),
    };
    let mut group = criterion.benchmark_group(format!("stream to {}", gpu.name));
    group
        .sampling_mode(SamplingMode::Flat)
        .sample_size(10)
        .throughput(Throughput::Bytes(gpu.upload.bytes));
    group.warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(3));
    for mode in [LoadMode::Read, LoadMode::Mmap, LoadMode::Direct] {
        let (options, of_upload) =
            (LoadOptions::new().load_mode(mode), |it: LoadReport| it.gpu.unwrap().upload.duration);
        group.bench_function(mode.to_string(), |it| measure(it, &options, &artifact, of_upload));
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    steps(&mut criterion);
    streaming(&mut criterion);
    criterion.final_summary();
}
