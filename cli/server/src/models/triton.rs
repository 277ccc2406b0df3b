//! A model's folder in a Triton repository: `NAME/VERSION/model.pt2`, and a `config.pbtxt`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aotload_text::text_file;

use super::listing::children;
use crate::failure::Failure;
use crate::lock;
use crate::triton_config::Config;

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

/// The configuration, which is parsed again only when its text has changed.
#[derive(Default)]
pub struct ConfigFile(Mutex<Option<(String, Arc<Config>)>>);

impl ConfigFile {
    /// With no file, nothing is set.
    pub fn read(&self, folder: &Path) -> Result<Arc<Config>, Failure> {
        // A broken link counts, so that it is reported and not passed over.
        let path = folder.join(CONFIG);
        let text = path.symlink_metadata().is_ok().then(|| text_file::read(&path)).transpose();
        let text = text.map_err(|error| Failure::new(error.to_string()))?.unwrap_or_default();
        let mut known = lock(&self.0);
        if let Some((_, config)) = known.as_ref().filter(|it| it.0 == text) {
            return Ok(Arc::clone(config));
        }
        let invalid = |problem| Failure::new(format!("{} is not valid: {problem}", path.display()));
        let config = Arc::new(Config::parse(&text).map_err(invalid)?);
        *known = Some((text, Arc::clone(&config)));
        Ok(config)
    }
}

/// The highest version that the configuration allows, and its file.
pub fn artifact_in(folder: &Path, config: &Config) -> Result<(PathBuf, u64), Failure> {
    let allowed = config.versions();
    let is_allowed = |it: &u64| allowed.is_empty() || allowed.contains(it);
    let Some(version) = versions(folder)?.into_iter().filter(is_allowed).max() else {
        let which = if allowed.is_empty() { "" } else { " that its version_policy lists" };
        return Err(Failure::new(format!(
            "{} has no folder of a version{which}",
            folder.display()
        )));
    };
    let names = match &*config.default_model_filename {
        "" => USUAL_FILES.into(),
        name => vec![name],
    };
    let folder = folder.join(version.to_string());
    let path = names.iter().map(|name| folder.join(name)).find(|it| it.symlink_metadata().is_ok());
    let absent = || Failure::new(format!("{} holds no {}", folder.display(), names.join(" or ")));
    Ok((path.ok_or_else(absent)?, version))
}
