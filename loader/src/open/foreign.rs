//! Tells what a file is that is no artifact.

use crate::ErrorKind;
use crate::mistakes::*;

pub(super) fn refusal((description, _): Mistake) -> ErrorKind {
    ErrorKind::NotAnArtifact(description.into())
}

/// For a file that starts like neither a library nor a package.
pub(super) fn refusal_of_file(file: &[u8]) -> ErrorKind {
    let text = file[..file.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    refusal(match file {
        _ if text.starts_with(b"version https://git-lfs") => LFS_POINTER,
        _ if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") => WEB_PAGE,
        [b'G', b'G', b'U', b'F', ..] => GGUF,
        [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => PTE,
        // safetensors, and the pickle that torch.save wrote before it wrote zip files.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] | [0x80, 2, 0x8a, 0x0a, ..] => CHECKPOINT,
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            COMPRESSED
        }
        [b'M', b'Z', ..] | [0xcf, 0xfa, 0xed, 0xfe, ..] => OTHER_SYSTEM,
        _ => ("neither a shared library nor a .pt2 package", USUAL_HELP),
    })
}

/// For a zip file that has these members and no compiled model.
pub(super) fn refusal_of_zip(members: &[String]) -> ErrorKind {
    let has = |suffix: &str| members.iter().any(|name| name.ends_with(suffix));
    refusal(match () {
        () if has("models/model.json") || has("serialized_exported_program.json") => PROGRAM,
        () if has("_compile_flags.json") => SOURCES,
        () if has("constants.pkl") => TORCHSCRIPT,
        () if has("data.pkl") => CHECKPOINT,
        () => ("a zip file with no compiled model in it", USUAL_HELP),
    })
}
