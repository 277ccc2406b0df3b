//! A linear layer on one thread, with weights that come from memory and not from cache.

use aotload_kernels::{Batch, BatchMut, Cpu, Float, Isa, Layout, Matmul, Serial, matmul};
use criterion::{BenchmarkId, Criterion, Throughput};

/// The feed-forward layer of SmolLM2-135M.
const INPUTS: usize = 576;
const OUTPUTS: usize = 1536;
/// More than the caches hold.
const WEIGHT_BYTES: usize = 512 << 20;

fn layout(float: Float, [rows, cols]: [usize; 2], strides: [usize; 2]) -> Layout {
    Layout { float, shape: [1, 1, rows, cols], strides: [0, 0, strides[0], strides[1]] }
}

fn linear(criterion: &mut Criterion, name: &str, float: Float, misalignment: usize) {
    // As any of the types, these bytes are an ordinary number.
    let memory = vec![0x3c; WEIGHT_BYTES];
    let start = memory.as_ptr().align_offset(64) + misalignment;
    let mut layers = memory[start..].chunks_exact(INPUTS * OUTPUTS * float.size()).cycle();
    let mut group = criterion.benchmark_group(name);
    for tokens in [1, 2, 5, 12, 16, 128] {
        let left = Batch::new(&memory, layout(float, [tokens, INPUTS], [INPUTS, 1])).unwrap();
        let mut output = vec![0; tokens * OUTPUTS * float.size()];
        group.throughput(Throughput::Elements((tokens * INPUTS * OUTPUTS) as u64));
        group.bench_function(BenchmarkId::new("tokens", tokens), |bencher| {
            bencher.iter(|| {
                let weights = layout(float, [INPUTS, OUTPUTS], [1, INPUTS]);
                let right = Batch::new(layers.next().unwrap(), weights).unwrap();
                let operands = Matmul { left, right, alpha: 1.0, scales: None, addend: None };
                let output =
                    BatchMut::new(&mut output, layout(float, [tokens, OUTPUTS], [OUTPUTS, 1]));
                matmul(Cpu { isa: Isa::best().unwrap(), pool: &Serial }, operands, output.unwrap())
                    .unwrap();
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    linear(&mut criterion, "bf16", Float::Bf16, 0);
    linear(&mut criterion, "bf16 misaligned", Float::Bf16, 1);
    linear(&mut criterion, "f16", Float::F16, 0);
    linear(&mut criterion, "f32", Float::F32, 0);
    criterion.final_summary();
}
