//! Tells an artifact, a checkpoint's folder and a name on Hugging Face apart, without the network.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::export::hub::CONFIGS;
use crate::terminal::failure::with_help;
use crate::torchchat;

/// Makes a name of what would be taken for a path.
const SCHEME: &str = "hf://";
const FILE_KINDS: [&str; 9] =
    ["so", "pt2", "zip", "pt", "pth", "bin", "gguf", "json", "safetensors"];

/// A checkpoint that can be exported.
pub enum Checkpoint {
    Hub(String),
    /// Its path.
    Folder(String),
}

impl Checkpoint {
    /// Of a command that generates text. `None` is for the loader to open, or to refuse.
    pub fn to_run(model: &Path) -> Result<Option<Self>> {
        if model.is_dir() {
            let is_checkpoint = has_config(model) && !holds_package(model);
            return is_checkpoint.then(|| Self::folder(model)).transpose();
        }
        if model.is_symlink() || model.exists() || has_file_kind(model) {
            return Ok(None);
        }
        Self::named(model).map(Some)
    }

    /// Of `aotload export`, which takes no artifact.
    pub fn to_export(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            ensure!(has_config(path), "{model} has no config.json");
            return Ok(Self::Folder(model.into()));
        }
        ensure!(!path.exists(), "{model} is a file; give the folder with the model's config.json");
        Self::named(path)
    }

    fn folder(path: &Path) -> Result<Self> {
        let whole =
            path.canonicalize().with_context(|| format!("{} cannot be read", path.display()))?;
        let text = whole.to_str().with_context(|| format!("{} is not UTF-8", whole.display()))?;
        Ok(Self::Folder(text.into()))
    }

    /// `model` is no file. If it could be a mistyped path, only an alias or the scheme makes it a name.
    fn named(model: &Path) -> Result<Self> {
        let owner = model.parent().filter(|it| !it.as_os_str().is_empty());
        let may_be_name = owner.is_some_and(|it| !it.exists()) && !has_file_kind(model);
        let text = model.to_string_lossy();
        let Some(name) =
            spelled_out(&text).or((may_be_name && is_name(&text)).then(|| text.to_string()))
        else {
            let cause = fs::metadata(model).err().map(|it| it.to_string()).unwrap_or_default();
            let help = if is_name(&text) && !has_file_kind(model) {
                format!("check the path; for the model on Hugging Face, write {SCHEME}{text}")
            } else {
                "give a file, a folder, or a name on Hugging Face in the form OWNER/NAME".into()
            };
            return Err(with_help(format!("{text} cannot be read: {cause}"), help));
        };
        ensure!(is_name(&name), "{text} is not a valid name on Hugging Face");
        if torchchat::name_of(model).is_some() && !name.contains('/') {
            let problem = format!("torchchat's {text} is no model for transformers");
            return Err(with_help(problem, "give torchchat's export of it with --dso-path"));
        }
        // The exporter would read the folder.
        ensure!(
            !Path::new(&name).is_dir(),
            "{name} is also a folder here; give ./{name}, or run this elsewhere"
        );
        Ok(Self::Hub(name))
    }

    pub fn check(&self, revision: Option<&str>) -> Result<()> {
        match (self, revision) {
            (Self::Folder(path), Some(_)) => Err(with_help(
                format!("--revision is for a name on Hugging Face, and {path} is a folder"),
                "leave it out",
            )),
            _ => Ok(()),
        }
    }

    pub fn text(&self) -> &str {
        let (Self::Hub(text) | Self::Folder(text)) = self;
        text
    }
}

/// The name behind the scheme, or behind an alias of torchchat's.
pub fn spelled_out(model: &str) -> Option<String> {
    // An alias that looks like a name may be a mistyped path, as any name may.
    let aliased = || {
        torchchat::name_of(model.as_ref())
            .filter(|it| !it.eq_ignore_ascii_case(model) || !it.contains('/'))
    };
    model.strip_prefix(SCHEME).map(String::from).or_else(aliased)
}

/// By the hub's own rules.
fn is_name(text: &str) -> bool {
    let is_word = |it: char| it.is_ascii_alphanumeric() || it == '_';
    let is_part = |part: &str| {
        part.len() <= 96
            && part.starts_with(is_word)
            && part.ends_with(is_word)
            && part.chars().all(|it| is_word(it) || it == '-' || it == '.')
    };
    text.splitn(2, '/').all(is_part) && !text.contains("..") && !text.contains("--")
}

fn has_file_kind(path: &Path) -> bool {
    path.extension().is_some_and(|found| FILE_KINDS.iter().any(|it| found.eq_ignore_ascii_case(it)))
}

fn has_config(folder: &Path) -> bool {
    CONFIGS.iter().any(|name| folder.join(name).symlink_metadata().is_ok())
}

fn children(folder: &Path) -> impl Iterator<Item = std::path::PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// As the loader finds an unzipped package: above, in or below the folder.
fn holds_package(folder: &Path) -> bool {
    let whole = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let mut roots = whole.ancestors().take(4).map(Path::to_owned);
    let models = |root: &Path| root.join("data/aotinductor");
    roots.any(|root| {
        models(&root).is_dir() && (root == whole || whole.starts_with(root.join("data")))
    }) || children(folder).any(|root| models(&root).is_dir())
}
