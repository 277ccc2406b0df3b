//! Lists the exporter's files, which `src/exporter.rs` puts into the binary.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const EXPORTER: &str = "export/aotload_export";

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, files)?;
        } else if path.extension().is_some_and(|it| it == "py" || it == "txt") {
            files.push(path);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={EXPORTER}");
    let mut files = Vec::new();
    collect(Path::new(EXPORTER), &mut files)?;
    files.sort();
    let mut entries = String::new();
    for path in &files {
        let name = path.strip_prefix("export")?;
        let bytes =
            format!(r#"include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/", {path:?}))"#);
        entries += &format!("({name:?}, {bytes}),\n");
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("exporter.rs"), format!("&[{entries}]"))?)
}
