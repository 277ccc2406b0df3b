//! NVIDIA's libraries that `import torch` opens before libtorch.
//!
//! pip puts them where the dynamic linker does not look. NVRTC opens its builtins by their bare
//! name, cuDNN opens NVRTC so, and `LD_LIBRARY_PATH` can bring in another version of the others.

use std::fs;
use std::path::{Path, PathBuf};

/// Each one's wheel and name, after those that it needs.
const LIBRARIES: [(&str, &str); 16] = [
    ("cuda_runtime", "cudart"),
    ("cuda_cupti", "cupti"),
    ("nvjitlink", "nvJitLink"),
    ("cuda_nvrtc", "nvrtc-builtins"),
    ("cuda_nvrtc", "nvrtc"),
    ("cublas", "cublasLt"),
    ("cublas", "cublas"),
    ("cudnn", "cudnn"),
    ("cufft", "cufft"),
    ("curand", "curand"),
    ("cusparse", "cusparse"),
    ("cusparselt", "cusparseLt"),
    ("cusolver", "cusolver"),
    ("nccl", "nccl"),
    ("nvshmem", "nvshmem_host"),
    ("cufile", "cufile"),
];

/// Those that pip has installed beside the torch whose libraries are in `folder`.
pub(super) fn libraries_for(folder: &Path) -> Vec<PathBuf> {
    let nvidia = folder.join("../../nvidia");
    // From CUDA 13 on, most wheels share a folder that is named after it.
    let shared = cuda_major(folder).map(|major| format!("cu{major}"));
    let find = |(wheel, name): (&str, &str)| {
        let start = format!("lib{name}.so.");
        let folders = shared.as_deref().into_iter().chain([wheel]);
        let entries = folders.flat_map(|it| fs::read_dir(nvidia.join(it).join("lib"))).flatten();
        entries.flatten().find(|entry| entry.file_name().to_string_lossy().starts_with(&start))
    };
    LIBRARIES.into_iter().filter_map(find).map(|entry| entry.path()).collect()
}

/// From a line such as `cuda: Optional[str] = '13.0'`.
fn cuda_major(folder: &Path) -> Option<u32> {
    let text = fs::read_to_string(folder.join("../version.py")).ok()?;
    let line = text.lines().find(|line| line.starts_with("cuda"))?;
    line.split(['\'', '"', '.']).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_libraries_of_torchs_own_cuda_come_in_the_order_of_their_needs() {
        let site = tempfile::tempdir().unwrap();
        for file in [
            "torch/lib/libtorch_cpu.so",
            "nvidia/cu13/lib/libnvrtc.so.13",
            "nvidia/cu13/lib/libnvrtc-builtins.so.13.0",
            "nvidia/cu13/lib/libnvrtc-builtins.alt.so.13.0",
            "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "nvidia/cudnn/lib/libcudnn.so.9",
        ] {
            fs::create_dir_all(site.path().join(file).with_file_name("")).unwrap();
            fs::write(site.path().join(file), "").unwrap();
        }
        let names = |cuda: &str| {
            let text = format!("debug = False\ncuda: Optional[str] = '{cuda}'\n");
            fs::write(site.path().join("torch/version.py"), text).unwrap();
            let paths = libraries_for(&site.path().join("torch/lib"));
            Vec::from_iter(paths.iter().map(|it| it.file_name().unwrap().to_owned()))
        };
        assert_eq!(names("13.0"), ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13", "libcudnn.so.9"]);
        assert_eq!(names("12.8"), ["libnvrtc.so.12", "libcudnn.so.9"]);
    }
}
