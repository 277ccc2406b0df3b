//! A model's folder in a Triton repository: `NAME/VERSION/model.pt2`, and a `config.pbtxt`.

use std::path::{Path, PathBuf};

use aotload_text::text_file;

use super::listing::children;
use crate::failure::Failure;

pub const CONFIG: &str = "config.pbtxt";
const USUAL_FILES: [&str; 2] = ["model.pt2", "model.so"];

/// One that cannot be listed counts, so that its error is shown.
pub fn may_be_model(folder: &Path) -> bool {
    folder.join(CONFIG).exists() || !versions(folder).is_ok_and(|found| found.is_empty())
}

fn versions(folder: &Path) -> Result<Vec<u64>, Failure> {
    let number = |path: &PathBuf| {
        let name = path.file_name()?.to_str()?;
        name.parse().ok().filter(|it: &u64| it.to_string() == name && path.is_dir())
    };
    Ok(children(folder)?.iter().filter_map(number).collect())
}

/// The highest version that the configuration allows, and its file.
pub fn artifact_in(folder: &Path) -> Result<(PathBuf, u64), Failure> {
    // A broken link counts, so that it is reported and not passed over.
    let file = Some(folder.join(CONFIG)).filter(|it| it.symlink_metadata().is_ok());
    let text = file.map(|it| text_file::read(&it)).transpose();
    let text = text.map_err(|error| Failure::new(error.to_string()))?;
    let config = Config::parse(&text.unwrap_or_default());
    let is_allowed = |it: &u64| config.versions.is_empty() || config.versions.contains(it);
    let Some(version) = versions(folder)?.into_iter().filter(is_allowed).max() else {
        let which = if config.versions.is_empty() { "" } else { " that its version_policy lists" };
        return Err(Failure::new(format!(
            "{} has no folder of a version{which}",
            folder.display()
        )));
    };
    let names = config.file.as_deref().map_or(USUAL_FILES.into(), |name| vec![name]);
    let folder = folder.join(version.to_string());
    let path = names.iter().map(|name| folder.join(name)).find(|it| it.symlink_metadata().is_ok());
    let absent = || Failure::new(format!("{} holds no {}", folder.display(), names.join(" or ")));
    Ok((path.ok_or_else(absent)?, version))
}

/// The two fields that choose the file. The artifact itself tells the rest.
#[derive(Debug, Default, PartialEq)]
struct Config {
    file: Option<String>,
    /// Of a `specific` version policy.
    versions: Vec<u64>,
}

impl Config {
    fn parse(text: &str) -> Self {
        let (words, mut config) = (words(text), Self::default());
        for (at, word) in words.iter().enumerate() {
            let values = words[at + 1..].iter();
            match *word {
                "default_model_filename" => {
                    let name = values.map(|it| it.trim_matches(['"', '\''])).next();
                    config.file = name.filter(|it| !it.is_empty()).map(String::from);
                }
                "versions" => config.versions.extend(values.map_while(|it| it.parse::<u64>().ok())),
                _ => {}
            }
        }
        config
    }
}

/// The names, numbers and quoted strings of protobuf's text format, without its comments.
fn words(mut text: &str) -> Vec<&str> {
    let (mut words, is_word) = (Vec::new(), |it: char| it.is_alphanumeric() || it == '_');
    while let Some(first) = text.chars().next() {
        let mut is_escaped = false;
        let closes = |it: char| {
            let is_end = it == first && !is_escaped;
            is_escaped = it == '\\' && !is_escaped;
            is_end
        };
        let len = match first {
            '#' => text.find('\n'),
            '"' | '\'' => text[1..].find(closes).map(|at| at + 2),
            _ if is_word(first) => text.find(|it| !is_word(it)),
            _ => Some(first.len_utf8()),
        };
        let (word, rest) = text.split_at(len.unwrap_or(text.len()));
        words.extend((is_word(first) || "\"'".contains(first)).then_some(word));
        text = rest;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_strings_hide_nothing_and_add_nothing() {
        let text = "\u{feff}# default_model_filename: \"old.pt2\"\r\nname: \"a \\\" # versions: 9\"\r\n\
            default_model_filename : 'my net#2.pt2'\r\nversion_policy { specific { versions: [1, 3] versions: 4 } }";
        let expected = Config { file: Some("my net#2.pt2".into()), versions: vec![1, 3, 4] };
        assert_eq!(Config::parse(text), expected);
        assert_eq!(
            Config::parse("version_policy { latest { num_versions: 2 } } \""),
            Config::default()
        );
    }
}
