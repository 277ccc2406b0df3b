//! Copies, conversions and fills.

use super::*;

const TYPES: [DType; 7] =
    [DType::I8, DType::F16, DType::Bf16, DType::F32, DType::I32, DType::F64, DType::Complex128];

fn calls() -> u64 {
    let report = report();
    ["cuLaunchKernel", "cuMemcpyDtoDAsync_v2", "cuMemcpy3DAsync_v2"]
        .map(|it| report.count(it))
        .iter()
        .sum()
}

/// All of its storage, with the gaps.
fn storage_of(tensor: &Tensor) -> Tensor {
    let len = tensor.storage().size() / tensor.dtype().size();
    tensor.reinterpret([len][..].into(), [1][..].into(), -(tensor.offset() as isize)).unwrap()
}

/// Does the same to a random tensor and to its twin on the host. Gives the driver's calls for it.
fn compare(make: &mut Maker, dtype: DType, sizes: &[usize], change: impl Fn(&Tensor)) -> u64 {
    let target = make.random(dtype, sizes).tensor;
    let twin = storage_of(&target).on_host(Account::NONE).unwrap();
    change(
        &twin.reinterpret(sizes.into(), target.strides().into(), target.offset() as isize).unwrap(),
    );
    let before = calls();
    change(&target);
    let made = calls() - before;
    assert_eq!(storage_of(&target).to_bytes().unwrap(), twin.to_bytes().unwrap(), "wrong result");
    made
}

fn shape(make: &mut Maker) -> Vec<usize> {
    let rank = make.one_of(&[0, 1, 2, 2, 3, 4, 8]);
    (0..rank).map(|_| if rank == 8 { 2 } else { make.one_of(&[1, 2, 3, 8, 16]) }).collect()
}

/// From a source that may repeat along some dimensions.
fn assign(make: &mut Maker, types: [DType; 2]) -> (usize, u64) {
    let sizes = shape(make);
    let own = Vec::from_iter(sizes.iter().map(|&it| make.one_of(&[it, it, it, 1])));
    let strides = make.strides(&own);
    let source = make.laid_out(types[1], &own, strides, |rng| rng.random_range(-99.0..99.0)).tensor;
    // SAFETY: nothing else has the target.
    let assign = |target: &Tensor| unsafe { target.assign(&source, Account::NONE) }.unwrap();
    (sizes.len(), compare(make, types[0], &sizes, assign))
}

fn check_copy(make: &mut Maker) {
    let dtype = make.one_of(&TYPES);
    assign(make, [dtype; 2]);
}

fn check_launches(make: &mut Maker) {
    let (dtype, floats) = (make.one_of(&TYPES), [(); 2].map(|()| make.one_of(&FLOATS)));
    for types in [[dtype; 2], floats] {
        let (rank, calls) = assign(make, types);
        assert!(calls == 1 || rank > 6, "{calls}");
    }
    let (sizes, value) = (shape(make), make.one_of(&[Number::Int(0), Number::Float(-2.7)]));
    let calls = compare(make, dtype, &sizes, |target| {
        // SAFETY: nothing else has the tensor.
        unsafe { target.fill(value, Account::NONE) }.unwrap()
    });
    assert!(calls == 1 || sizes.len() > 6, "{calls}");
}

#[test]
fn a_copy_a_conversion_and_a_fill_are_one_call_each_and_spare_the_gaps() {
    on_gpu(SANITIZED, |gpu| with_seeds(gpu, 120, check_launches));
}

#[test]
fn a_driver_that_cannot_compile_our_kernels_still_copies() {
    on_gpu("--compiler none", |gpu| {
        with_seeds(gpu, 60, check_copy);
        assert_eq!((report().count("cuModuleLoadData"), report().kernels), (1, 0));
    });
}

#[test]
fn a_copy_may_overlap_its_source() {
    on_gpu(SANITIZED, |gpu| {
        with_seeds(gpu, 4, |make| {
            // SAFETY: nothing else has the target.
            let transpose =
                |it: &Tensor| unsafe { it.copy_from(&it.permute([1, 0]), Account::NONE) }.unwrap();
            compare(make, DType::F32, &[40, 40], transpose);
        });
    });
}

#[test]
fn float8_is_filled_only_with_zero() {
    on_gpu("", |gpu| {
        let on_host = Tensor::from_bytes(DType::F8E4M3, &[2], &[7, 7]).unwrap();
        for tensor in [on_host.to_device(&gpu.pool, Account::NONE).unwrap(), on_host] {
            // SAFETY: nothing else has the tensor.
            let fill = |value| unsafe { tensor.fill(Number::Float(value), Account::NONE) };
            assert!(fill(1.0).unwrap_err().to_string().contains("not supported"));
            fill(0.0).unwrap();
            assert_eq!(tensor.to_bytes().unwrap(), [0, 0]);
        }
    });
}
