//! Names the files that people give by mistake.

const CHECKPOINT: &str = "a checkpoint, which has weights and no compiled code";

/// What a file is that starts like neither a library nor a package.
pub(super) fn describe(file: &[u8]) -> &'static str {
    let text = file[..file.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    match file {
        _ if text.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, which `git lfs pull` replaces with the real file"
        }
        _ if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") => {
            "a web page, so its download has probably failed"
        }
        [b'G', b'G', b'U', b'F', ..] => "a GGUF model, which llama.cpp runs",
        [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => {
            "a .pte program, which ExecuTorch runs"
        }
        // safetensors, and the pickle that torch.save wrote before it wrote zip files.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] | [0x80, 2, 0x8a, 0x0a, ..] => CHECKPOINT,
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            "a compressed file, which must be unpacked first"
        }
        [b'M', b'Z', ..] | [0xcf, 0xfa, 0xed, 0xfe, ..] => "a library for Windows or macOS",
        _ => "neither a shared library nor a .pt2 package",
    }
}

/// What a zip file is that has these members and no compiled model.
pub(super) fn describe_zip(members: &[String]) -> &'static str {
    let has = |suffix: &str| members.iter().any(|name| name.ends_with(suffix));
    match () {
        () if has("models/model.json") || has("serialized_exported_program.json") => {
            "an exported program from torch.export.save, which has not been compiled"
        }
        () if has("_compile_flags.json") => {
            "a package_cpp_only export, whose source only the Python package compiles"
        }
        () if has("constants.pkl") => "a TorchScript module, which has not been compiled",
        () if has("data.pkl") => CHECKPOINT,
        () => "a zip file with no compiled model in it",
    }
}
