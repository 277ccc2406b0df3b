//! The docs' links lead somewhere, and their command lines are ones that `aotload` takes.
//! `tests/python/test_guide.py` runs the guide's examples.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|it| it.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages
        .chain(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(|it| Path::new(ROOT).join(it)))
        .collect()
}

/// What lies outside a page's blocks of code, and what lies inside them.
fn prose_and_code(page: &Path) -> [String; 2] {
    let text = fs::read_to_string(page).unwrap();
    [0, 1].map(|first| Vec::from_iter(text.split("\n```").skip(first).step_by(2)).join("\n"))
}

/// As GitHub makes them from the headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let [prose, _] = prose_and_code(page);
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    };
    prose.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

fn leads_somewhere(link: &str, from: &Path) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { from.into() } else { from.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&target).contains(anchor))
}

fn links_in(page: &Path) -> Vec<String> {
    let [prose, _] = prose_and_code(page);
    let links = prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
    links.filter(|link| !link.contains("://")).map(String::from).collect()
}

#[test]
fn every_link_and_anchor_exists() {
    let mut broken = Vec::new();
    for page in pages() {
        let links = links_in(&page).into_iter().filter(|link| !leads_somewhere(link, &page));
        broken.extend(links.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let links = links_in(&Path::new(ROOT).join("README.md"));
    for page in pages().iter().filter(|page| page.parent().unwrap().ends_with("docs")) {
        let link = format!("docs/{}", page.file_name().unwrap().display());
        assert!(links.contains(&link), "README.md has no link to {link}");
    }
}

#[test]
fn every_page_that_the_source_names_exists() {
    let mut grep = Command::new("grep");
    grep.args(["-rohIE", "--exclude-dir=target", r"\bdocs/[a-z-]+\.md(#[a-z0-9-]+)?"]);
    let folders = [".ci", "abi", "benches", "cli", "examples", "loader", "tests"];
    let output = grep.args(folders).current_dir(ROOT).output().unwrap();
    let named = String::from_utf8(output.stdout).unwrap();
    let readme = Path::new(ROOT).join("README.md");
    let broken = BTreeSet::from_iter(named.lines().filter(|it| !leads_somewhere(it, &readme)));
    assert!(output.status.success() && broken.is_empty(), "{broken:?}");
}

/// clap judges each flag and value as it comes to it, so a last `--help` runs nothing.
#[test]
fn every_command_line_is_one_that_aotload_takes() {
    let mut count = 0;
    for page in pages() {
        let code = prose_and_code(&page)[1].replace("\\\n", "");
        let lines = code.lines().map(|line| line.trim_start_matches("$ "));
        for line in lines.filter(|line| line.starts_with("aotload ")) {
            let script = format!("aotload() {{ \"$0\" \"$@\" --help; }}; {line}");
            let folder = tempfile::tempdir().unwrap();
            let mut bash = Command::new("/bin/bash");
            bash.args(["-c", &script, env!("CARGO_BIN_EXE_aotload")]);
            bash.current_dir(&folder).env("PATH", "/absent");
            let complaint = String::from_utf8(bash.output().unwrap().stderr).unwrap();
            assert!(!complaint.contains("error"), "{}: {line}\n{complaint}", page.display());
            count += 1;
        }
    }
    assert!(count > 20, "only {count} command lines were found");
}
