//! Captures, beside the workspace that cuBLAS needs in them.

use super::*;

#[test]
fn work_that_fills_the_pool_is_captured_and_the_pool_grows_only_once() {
    on_gpu("", |gpu| {
        // More than a workspace on any card.
        let work = || gpu.pool.allocate(40 << 20).map(|block| vec![block.place()]);
        work().unwrap();
        let before = report().count("cuMemAlloc_v2");
        for graph in [(); 2].map(|()| gpu.capture(work).unwrap()) {
            // SAFETY: it uses nothing but the pool.
            assert!(unsafe { graph.launch() }.unwrap().is_some());
        }
        assert_eq!(report().count("cuMemAlloc_v2"), before + 1);
    });
}
