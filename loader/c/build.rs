//! Names the shared library. Its number changes only if a compiled program could break.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libaotload.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
