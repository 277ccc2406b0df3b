//! Convolutions, beside the CPU's in f64, which is tested against torch.

use aotload_kernels::Serial;
use aotload_ops::{Geometry, cpu, cuda};

use super::*;

pub fn check(make: &mut Maker) {
    let dtype = make.one_of(&[DType::F32, DType::F16, DType::Bf16, DType::F64]);
    let (rank, groups, is_pointwise) =
        (make.one_of(&[1, 2, 2, 3]), make.one_of(&[1, 1, 2, 5]), make.one_in(6));
    let (seen, made, transposed) = (make.one_of(&[1, 3, 8]), make.up_to(3), make.one_in(4));
    let mut list =
        |most| Dims::from_iter((0..rank).map(|_| if is_pointwise { 1 } else { make.up_to(most) }));
    let (taps, stride, dilation) = (list(3), list(3), list(2));
    let padding: Dims =
        list(3).iter().zip(&taps).map(|(it, taps)| (it - 1).min(taps / 2)).collect();
    let output_padding =
        list(3).iter().zip(&stride).map(|(it, stride)| (it - 1) % stride).collect();
    let spatial =
        taps.iter().zip(&dilation).map(|(taps, dilation)| (taps - 1) * dilation + make.up_to(4));
    let mut sizes = Vec::from_iter([0, groups * seen].into_iter().chain(spatial));
    sizes[0] = make.one_of(&[1, 2, 2, 3, 0]);
    let mut image = make.random(dtype, &sizes);
    if make.one_in(2) {
        let strides = aotload_tensor::strides_in_order(
            &sizes,
            [0].into_iter().chain(2..sizes.len()).chain([1]),
        );
        image = make.laid_out(dtype, &sizes, strides.unwrap(), |rng| rng.random_range(-1.0..1.0));
    }
    let channels = if transposed { [groups * seen, made] } else { [groups * made, seen] };
    let weights = make.random(dtype, &[&channels[..], &taps].concat());
    let bias = make.one_in(2).then(|| make.random(dtype, &[groups * made]).tensor);
    let geometry = &Geometry { stride, padding, dilation, transposed, output_padding, groups };

    let cx = Context { tile_bytes: make.one_of(&[make.cx.tile_bytes, 3000]), ..make.cx };
    let output =
        cuda::convolution(cx, &image.tensor, &weights.tensor, bias.as_ref(), geometry).unwrap();

    let wide = |it: &Tensor| {
        it.on_host(Account::NONE).unwrap().to_dtype(DType::F64, Account::NONE).unwrap()
    };
    let cx = cpu::Context { threads: &Serial, account: Account::NONE, isa: None };
    let (image, weights, bias) =
        (wide(&image.tensor), wide(&weights.tensor), bias.as_ref().map(wide));
    let expected =
        cpu::convolution::convolution(cx, &image, &weights, bias.as_ref(), geometry).unwrap();
    assert_eq!(output.sizes(), expected.sizes());
    assert_close(&output, &values(&expected), dtype);
}

#[test]
fn any_geometry_and_layout_gives_the_results_of_f64() {
    on_gpu(SANITIZED, |gpu| with_seeds(gpu, 200, check));
}
