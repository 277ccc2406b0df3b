//! Tells the tests which instruction sets this machine has, so that they can visibly ignore the
//! rest. The library itself chooses at run time.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(target_arch = "x86_64")]
    for (name, is_present) in [
        ("avx2", is_x86_feature_detected!("avx2")),
        ("avx_vnni", is_x86_feature_detected!("avxvnni")),
        ("avx512", is_x86_feature_detected!("avx512bw")),
        ("avx512_vnni", is_x86_feature_detected!("avx512vnni")),
    ] {
        println!("cargo::rustc-check-cfg=cfg(host_has_{name})");
        if is_present {
            println!("cargo::rustc-cfg=host_has_{name}");
        }
    }
}
