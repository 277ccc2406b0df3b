//! Tells the tests which instruction sets this machine has, so that they can visibly ignore the
//! rest. The library itself chooses at run time.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(host_has_avx2, host_has_avx512)");
    #[cfg(target_arch = "x86_64")]
    {
        if is_x86_feature_detected!("avx2") {
            println!("cargo::rustc-cfg=host_has_avx2");
        }
        if is_x86_feature_detected!("avx512f") {
            println!("cargo::rustc-cfg=host_has_avx512");
        }
    }
}
