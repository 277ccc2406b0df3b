//! Names the files that people give by mistake, and says what to do with each.

use crate::ErrorKind;

/// What the file is, and the way from there to an artifact.
type Mistake = (&'static str, &'static str);

const LFS_POINTER: Mistake = ("a Git LFS pointer", "fetch the real file with `git lfs pull`");
const WEB_PAGE: Mistake =
    ("a web page", "its download has probably failed; check the address and your access to it");
const GGUF: Mistake = (
    "a GGUF model, which llama.cpp runs",
    "compile the model that it was converted from, with `aotload export OWNER/NAME -o model.pt2`",
);
const PTE: Mistake = (
    "a .pte program, which ExecuTorch runs",
    "compile the model that it was made from, with `aotload export` or torch._inductor.aoti_compile_and_package",
);
const CHECKPOINT: Mistake = (
    "a checkpoint, which has weights and no compiled code",
    "for a language model, give the folder with its config.json to `aotload export`; compile any other with torch._inductor.aoti_compile_and_package",
);
const COMPRESSED: Mistake = ("a compressed file", "unpack it, and give the .pt2 or .so in it");
const OTHER_SYSTEM: Mistake =
    ("a library for Windows or macOS", "export the model again, on x86-64 Linux");
const PROGRAM: Mistake = (
    "an exported program from torch.export.save, which has not been compiled",
    "compile it with torch._inductor.aoti_compile_and_package(torch.export.load(PATH))",
);
const SOURCES: Mistake = (
    "a package_cpp_only export, which holds C++ and no library",
    "export it again without aot_inductor.package_cpp_only, or load it with Python's aotload.load, which compiles it",
);
const TORCHSCRIPT: Mistake = (
    "a TorchScript module, which has not been compiled",
    "export the original module with torch.export.export, and compile that with torch._inductor.aoti_compile_and_package",
);
pub(super) const FOLDER: Mistake = (
    "a folder with no unzipped package in it",
    "give the .pt2 or .so itself; if the folder is a language model's checkpoint, `aotload export` compiles it",
);
pub(super) const STREAM: Mistake =
    ("a pipe or a device, which cannot be mapped", "save it as a file, and give that");
pub(super) const EMPTY: Mistake = ("empty", "copy, download or export it again");

const MISTAKES: [Mistake; 13] = [
    LFS_POINTER,
    WEB_PAGE,
    GGUF,
    PTE,
    CHECKPOINT,
    COMPRESSED,
    OTHER_SYSTEM,
    PROGRAM,
    SOURCES,
    TORCHSCRIPT,
    FOLDER,
    STREAM,
    EMPTY,
];
const USUAL_HELP: &str =
    "give the .pt2 of torch._inductor.aoti_compile_and_package, or the .so of aot_compile";

pub(super) fn refusal((description, _): Mistake) -> ErrorKind {
    ErrorKind::NotAnArtifact(description.into())
}

/// For the text of an [`ErrorKind::NotAnArtifact`].
pub(crate) fn help_for(description: &str) -> &'static str {
    MISTAKES.iter().find(|mistake| mistake.0 == description).map_or(USUAL_HELP, |mistake| mistake.1)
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
