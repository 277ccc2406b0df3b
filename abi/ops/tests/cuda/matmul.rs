//! Matmuls through the simulated cuBLAS.

use aotload_cuda::Gpu;
use aotload_ops::cuda::{self, Context};
use aotload_tensor::{Account, DType, Error, Tensor};
use simgpu::harness::report;

use crate::on_gpu;

fn matmul(
    gpu: &Gpu,
    output: &Tensor,
    left: &Tensor,
    right: &Tensor,
    alpha: f64,
    addend: Option<(f64, &Tensor)>,
) -> Result<(), Error> {
    // SAFETY: there is one stream.
    unsafe { cuda::matmul(Context::new(gpu, Account::NONE), output, [left, right], alpha, addend) }
}

/// Small whole numbers, so that every product is exact.
fn view(gpu: &Gpu, sizes: &[usize], strides: &[usize]) -> Tensor {
    let values = (0..900u16).flat_map(|index| (f32::from(index * 37 % 23) - 11.0).to_le_bytes());
    let storage = Tensor::from_bytes(DType::F32, &[900], &values.collect::<Vec<_>>()).unwrap();
    storage
        .to_device(&gpu.pool, Account::NONE)
        .unwrap()
        .reinterpret(sizes.into(), strides.into(), 3)
        .unwrap()
}

/// The elements of [`view`], with no use of the code under test.
fn element(strides: [usize; 3], index: [usize; 3]) -> f32 {
    let position: usize = strides.iter().zip(index).map(|(stride, at)| stride * at).sum();
    ((position + 3) * 37 % 23) as f32 - 11.0
}

/// Row-major, column-major, padded, gapped and interleaved; then three that repeat elements.
fn layouts(rows: usize, cols: usize) -> [[usize; 3]; 8] {
    [
        [rows * cols, cols, 1],
        [rows * cols, 1, rows],
        [200, 11, 1],
        [200, 29, 3],
        [1, 2 * cols, 2],
        [0, cols, 1],
        [0, 0, 1],
        [5, 1, 1],
    ]
}

#[test]
fn matmuls_are_right_for_any_strides() {
    on_gpu("", |gpu| {
        for [count, m, k, n] in
            [[2, 5, 7, 3], [1, 1, 6, 4], [2, 4, 1, 1], [2, 3, 0, 2], [1, 0, 3, 2]]
        {
            for case in 0..8 * 8 * 5 {
                let (left, right) = (layouts(m, k)[case % 8], layouts(k, n)[case / 8 % 8]);
                let (out, term) =
                    (layouts(m, n)[case / 64], layouts(m, n)[case % 7 + case / 7 % 2]);
                let output = view(gpu, &[count, m, n], &out);
                let inputs = [([count, m, k], left), ([count, k, n], right), ([count, m, n], term)];
                let [a, b, c] = inputs.map(|(sizes, strides)| view(gpu, &sizes, &strides));
                matmul(gpu, &output, &a, &b, 2.0, Some((-3.0, &c))).unwrap();

                let expected = (0..count * m * n).map(|at| {
                    let (batch, row, col) = (at / (m * n), at / n % m, at % n);
                    let term_of =
                        |i| element(left, [batch, row, i]) * element(right, [batch, i, col]);
                    2.0 * (0..k).map(term_of).sum::<f32>() - 3.0 * element(term, [batch, row, col])
                });
                let case = [[m, k, n], left, right, out, term];
                assert_eq!(output.to_f32().unwrap(), Vec::from_iter(expected), "{case:?}");
            }
        }
    });
}

#[test]
fn a_matmul_may_overwrite_its_operands() {
    on_gpu("", |gpu| {
        let bytes = [1f32, 2.0, 3.0, 4.0].map(f32::to_le_bytes);
        let x = Tensor::from_bytes(DType::F32, &[2, 2], bytes.as_flattened()).unwrap();
        let x = x.to_device(&gpu.pool, Account::NONE).unwrap();
        matmul(gpu, &x, &x, &x, 1.0, Some((1.0, &x))).unwrap();
        assert_eq!(x.to_f32().unwrap(), [8.0, 12.0, 18.0, 26.0]);
    });
}

#[test]
fn a_linear_layer_copies_only_its_bias_and_in_one_launch() {
    on_gpu("", |gpu| {
        let (output, weights) = (view(gpu, &[64, 9], &[9, 1]), view(gpu, &[7, 9], &[1, 7]));
        let (input, bias) = (view(gpu, &[64, 7], &[7, 1]), view(gpu, &[9], &[1]));
        matmul(gpu, &output, &input, &weights, 1.0, Some((1.0, &bias))).unwrap();
        let calls = ["cuMemcpyDtoDAsync_v2", "cuLaunchKernel", "cublasGemmEx"];
        assert_eq!(calls.map(|call| report().count(call)), [0, 1, 1]);
    });
}

#[test]
fn operands_that_do_not_fit_are_refused() {
    on_gpu("", |gpu| {
        let (square, wide) = (view(gpu, &[2, 2], &[2, 1]), view(gpu, &[2, 3], &[3, 1]));
        let (on_host, too_long) =
            (square.on_host(Account::NONE).unwrap(), view(gpu, &[2, 2], &[900, 1]));
        for (right, phrase) in [(&wide, "fit"), (&on_host, "on the CPU"), (&too_long, "reaches")] {
            let error = matmul(gpu, &square, &square, right, 1.0, None).unwrap_err();
            assert!(error.to_string().contains(phrase), "{error}");
        }
    });
}

#[test]
fn the_pool_gives_up_idle_memory_for_a_kernel_that_is_loaded_late() {
    on_gpu("--memory 532MiB --lazy 20MiB", |gpu| {
        let (square, output) = (view(gpu, &[2, 2], &[2, 1]), view(gpu, &[2, 2], &[2, 1]));
        let multiply = || {
            gpu.pool.making_room(
                || matmul(gpu, &output, &square, &square, 1.0, None),
                |error| matches!(error, Error::OutOfMemory(_)),
            )
        };
        let large = gpu.pool.allocate(90 << 20).unwrap();
        assert!(matches!(multiply(), Err(Error::OutOfMemory(_))));
        drop(large);
        multiply().unwrap();
    });
}
