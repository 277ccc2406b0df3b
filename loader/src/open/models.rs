//! Tells from the names of a package's members which models it has, and picks one.

use super::foreign;
use crate::{ErrorKind, Packaging};

/// What torch calls the model of a package that has only one.
pub(super) const DEFAULT_MODEL: &str = "model";

/// Which of a package's models is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Choice<'a> {
    Named(&'a str),
    /// The only one, or the one with torch's default name.
    Obvious,
    /// That, or else the first.
    Any,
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
            return Err(foreign::refusal(foreign::FOLDER));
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
