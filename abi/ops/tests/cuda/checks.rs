//! The checks that a first load runs pass, and a fault in any one kernel fails one of them.

use aotload_ops::checks::{CHECKS, graph};

use super::*;

#[test]
fn sound_kernels_pass() {
    on_gpu(SANITIZED, |gpu| {
        CHECKS.iter().for_each(|it| assert_eq!(it.on_gpu(gpu).unwrap(), None, "{}", it.name));
    });
}

#[test]
fn so_does_a_graph() {
    on_gpu("", |gpu| assert_eq!(graph(gpu).unwrap(), None));
}

macro_rules! kernels_that_store_nothing {
    ($($kernel:ident in $file:ident,)*) => {$(
        #[test]
        fn $kernel() {
            on_gpu(concat!("--miscompile ", stringify!($kernel), "/st.global/.pragma~"), |gpu| {
                let file = Some(aotload_cuda::kernels::KernelFile::$file);
                let mut own = CHECKS.iter().filter(|it| it.kernels == file);
                assert!(own.any(|it| it.on_gpu(gpu).unwrap().is_some()));
            });
        }
    )*};
}

kernels_that_store_nothing! {
    attention in Attention,
    merge_splits in Attention,
    softmax in Attention,
    write_kv_cache in Attention,
    gather_pages in Attention,
    gather_windows in Convolution,
    depthwise in Convolution,
    copy in Copy,
    matvec_of_one in Quantized,
    matvec_of_many in Quantized,
    unpack in Quantized,
    causal_convolution in Recurrent,
    scan in Recurrent,
}
