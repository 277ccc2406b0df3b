//! What a step launches and moves, by the simulator's count.

use aotload_kernels::Packing;
use aotload_ops::cuda::decoder::linear;

use super::*;

/// The launches of products with these int4 matrices, and their bytes as multiples of the weights'.
fn traffic(gpu: &Gpu, matrices: &[[usize; 3]], rows: usize) -> (u64, [f64; 2]) {
    let make = Maker { cx: Context::new(gpu, Account::NONE), rng: SmallRng::seed_from_u64(0) };
    let zeros =
        |dtype, sizes: &[usize]| make.upload(&Tensor::zeros(dtype, sizes, Account::NONE).unwrap());
    let counts = || {
        let it = report();
        [it.kernels + gemms(), it.read_bytes, it.written_bytes]
    };
    let (before, mut weight_bytes) = (counts(), 0);
    for &[experts, outputs, inputs] in matrices {
        let sizes = [experts, outputs / 16, inputs / 32, Packing::Int4.block_bytes()];
        let weights = zeros(DType::U8, &sizes[usize::from(experts == 1)..]);
        let choices = make.of_integers(DType::I64, &[rows], (0..rows).map(|it| it % experts));
        let input = zeros(DType::Bf16, &[rows, inputs]);
        linear(make.cx, &input, &weights, Some(&choices).filter(|_| experts > 1), outputs).unwrap();
        weight_bytes += weights.numel();
    }
    gpu.finish().unwrap();
    let after = counts();
    let [launches, read, written] = [0, 1, 2].map(|at| after[at] - before[at]);
    let moved = [read, written].map(|bytes| bytes as f64 / weight_bytes as f64);
    eprintln!(
        "{rows} rows: {launches} launches, and {moved:.2?} times the weights read and written"
    );
    (launches, moved)
}

fn assert_weights_move_once(gpu: &Gpu, matrices: &[[usize; 3]], rows: usize) {
    let (launches, [read, written]) = traffic(gpu, matrices, rows);
    assert!(launches == matrices.len() as u64 && read >= 1.0 && read + written <= 1.3);
}

/// Each is larger than the simulator's cache.
#[test]
fn up_to_64_rows_read_the_weights_once() {
    on_gpu("", |gpu| {
        assert_weights_move_once(gpu, &[[1, 2560, 4096]], 1);
        assert_weights_move_once(gpu, &[[1, 2560, 4096]], 33);
        assert_weights_move_once(gpu, &[[4, 1024, 4096]], 24);
    });
}

#[test]
#[ignore = "takes minutes"]
fn so_does_a_layer_of_llama_8b() {
    let layer = [[1, 6144, 4096], [1, 4096, 4096], [1, 28672, 4096], [1, 4096, 14336]];
    on_gpu("", |gpu| {
        [1, 8, 32, 64].into_iter().for_each(|rows| assert_weights_move_once(gpu, &layer, rows));
        traffic(gpu, &layer, 512);
    });
}
