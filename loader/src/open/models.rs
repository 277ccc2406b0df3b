//! Tells from the names of a package's members which models it has, and picks one.

use std::fmt;

use super::foreign;
use crate::{ErrorKind, LoadOptions};

/// What torch calls the model of a package that has only one.
pub(super) const DEFAULT_MODEL: &str = "model";

/// What kind of thing holds an artifact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packaging {
    /// A bare `.so`.
    Library,
    /// A `.pt2`.
    Archive,
    /// A `.pt2` that has been unzipped.
    Folder,
}

impl fmt::Display for Packaging {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Library => "so",
            Self::Archive => "pt2",
            Self::Folder => "folder",
        })
    }
}

/// Which of a package's models is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Choice<'a> {
    Named(&'a str),
    /// The only one, or the one with torch's default name.
    Obvious,
    /// That, or else the first.
    Any,
}

impl LoadOptions {
    pub(crate) fn choice<'a>(&'a self, otherwise: Choice<'a>) -> Choice<'a> {
        self.model.as_deref().map_or(otherwise, Choice::Named)
    }
}

/// All the models, and the one that is wanted.
pub(super) fn choose(
    names: &[String],
    packaging: Packaging,
    choice: Choice,
) -> Result<(Vec<String>, String), ErrorKind> {
    let libraries = names.iter().filter(|name| name.ends_with(".so"));
    let mut models = Vec::from_iter(libraries.filter_map(|it| model_of(it)).map(String::from));
    models.sort();
    models.dedup();
    let has = |name: &str| models.iter().find(|model| *model == name);
    let model = match (choice, &models[..]) {
        (_, []) if packaging == Packaging::Folder => {
            return Err(foreign::refusal(crate::mistakes::FOLDER));
        }
        (_, []) => return Err(foreign::refusal_of_zip(names)),
        (Choice::Named(name), _) => has(name),
        (_, [only]) => Some(only),
        (Choice::Obvious, _) => has(DEFAULT_MODEL),
        (Choice::Any, [first, ..]) => has(DEFAULT_MODEL).or(Some(first)),
    };
    let model = model.cloned().ok_or_else(|| ErrorKind::ModelNotChosen(models.clone()))?;
    Ok((models, model))
}

/// macOS adds a `._NAME` for each file that it zips.
pub(super) fn belongs_to(member: &str, model: &str) -> bool {
    model_of(member) == Some(model) && !file_name(member).starts_with("._")
}

/// The model that `member` belongs to: `[ROOT/]data/aotinductor/MODEL/NAME`.
fn model_of(member: &str) -> Option<&str> {
    let mut parts = member.rsplit('/').skip(1);
    let model = parts.next()?;
    parts.take(2).eq(["aotinductor", "data"]).then_some(model)
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
