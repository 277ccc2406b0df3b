//! Names the shared library. Its number changes only if a compiled program could break.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libaotload.so.0");
    // Built together with the command, it links llguidance, which has C functions of its own.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    println!("cargo::rerun-if-changed=build.rs");
}
