//! The files that people give by mistake, and what to do with each.

/// What the file is, and the way from there to an artifact.
pub(crate) type Mistake = (&'static str, &'static str);

pub(crate) const LFS_POINTER: Mistake =
    ("a Git LFS pointer", "fetch the real file with `git lfs pull`");
pub(crate) const WEB_PAGE: Mistake =
    ("a web page", "its download has probably failed; check the address and your access to it");
pub(crate) const GGUF: Mistake = (
    "a GGUF model, which llama.cpp runs",
    "compile the model that it was converted from, with `aotload export OWNER/NAME -o model.pt2`",
);
pub(crate) const PTE: Mistake = (
    "a .pte program, which ExecuTorch runs",
    "compile the model that it was made from, with `aotload export` or torch._inductor.aoti_compile_and_package",
);
pub(crate) const CHECKPOINT: Mistake = (
    "a checkpoint, which has weights and no compiled code",
    "for a language model, give the folder with its config.json to `aotload export`; compile any other with torch._inductor.aoti_compile_and_package",
);
pub(crate) const COMPRESSED: Mistake =
    ("a compressed file", "unpack it, and give the .pt2 or .so in it");
pub(crate) const OTHER_SYSTEM: Mistake =
    ("a library for Windows or macOS", "export the model again, on x86-64 Linux");
pub(crate) const PROGRAM: Mistake = (
    "an exported program from torch.export.save, which has not been compiled",
    "compile it with torch._inductor.aoti_compile_and_package(torch.export.load(PATH))",
);
pub(crate) const SOURCES: Mistake = (
    "a package_cpp_only export, which holds C++ and no library",
    "export it again without aot_inductor.package_cpp_only, or load it with Python's aotload.load, which compiles it",
);
pub(crate) const TORCHSCRIPT: Mistake = (
    "a TorchScript module, which has not been compiled",
    "export the original module with torch.export.export, and compile that with torch._inductor.aoti_compile_and_package",
);
pub(crate) const FOLDER: Mistake = (
    "a folder with no unzipped package in it",
    "give the .pt2 or .so itself; if the folder is a language model's checkpoint, `aotload export` compiles it",
);
pub(crate) const STREAM: Mistake =
    ("a pipe or a device, which cannot be mapped", "save it as a file, and give that");
pub(crate) const EMPTY: Mistake = ("empty", "copy, download or export it again");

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
pub(crate) const USUAL_HELP: &str =
    "give the .pt2 of torch._inductor.aoti_compile_and_package, or the .so of aot_compile";

/// For the text of an `ErrorKind::NotAnArtifact`.
pub(crate) fn help_for(description: &str) -> &'static str {
    MISTAKES.iter().find(|mistake| mistake.0 == description).map_or(USUAL_HELP, |mistake| mistake.1)
}
