//! Compares results with stored ones.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aotload_text::text_file;
use serde_json::Value;

use super::metrics::METRICS;
use super::results::{FORMAT, VERSION};
use super::{Case, Loader, Results, Row};
use crate::terminal::failure::with_help;
use crate::terminal::logging::log;
use crate::terminal::logging::printable;

pub fn read(path: &Path) -> Result<Results> {
    let text = text_file::read(path)?;
    let parse = || -> Result<Results> {
        let json: Value = serde_json::from_str(&text)?;
        ensure!(json["format"] == FORMAT, "it is not the output of aotload bench --json");
        if json["version"].as_u64().is_some_and(|version| version > VERSION) {
            bail!(
                "it has format version {}, and this aotload reads up to {VERSION}",
                json["version"]
            );
        }
        Ok(serde_json::from_value(json)?)
    };
    parse().with_context(|| format!("cannot read the baseline {}", path.display()))
}

/// The stored row for a case: of the same path, or else the only one of that file name.
fn counterpart<'a>(baseline: &'a Results, case: &Case) -> Option<&'a Row> {
    let file_name = |case: &Case| Path::new(&case.artifact).file_name().map(ToOwned::to_owned);
    let alike = baseline.results.iter().filter(|row| {
        Case { artifact: case.artifact.clone(), ..row.case } == *case
            && file_name(&row.case) == file_name(case)
            && !row.metrics.is_empty()
    });
    match Vec::from_iter(alike)[..] {
        [only] => Some(only),
        ref several => several.iter().copied().find(|row| row.case == *case),
    }
}

/// Refuses, before any time is spent, a baseline that could never show a regression.
pub fn check_covers<'a>(baseline: &Results, cases: impl Iterator<Item = &'a Case>) -> Result<()> {
    let ours = cases.filter(|case| case.loader == Loader::Aotload);
    let (covered, new): (Vec<_>, Vec<_>) = ours.partition(|it| counterpart(baseline, it).is_some());
    if covered.is_empty() {
        return Err(with_help(
            "the baseline has none of these cases",
            "a case is matched by its file name, load mode, cache, sequences and memory",
        ));
    }
    for case in new {
        log(format_args!("note: the baseline lacks {}", case.title()));
    }
    Ok(())
}

/// A line for each of aotload's medians that is worse by more than `threshold`, a fraction.
pub fn regressions(baseline: &Results, results: &Results, threshold: f64) -> Result<Vec<String>> {
    if baseline.machine != results.machine {
        log("warning: the baseline is from another kind of machine");
    }
    let mut lines = Vec::new();
    let ours = results.results.iter().filter(|row| row.case.loader == Loader::Aotload);
    for new in ours.filter(|row| !row.metrics.is_empty()) {
        let Some(old) = counterpart(baseline, &new.case) else { continue };
        let name = new.case.title();
        let [before, now] = [old, new].map(|row| (row.prompt_tokens, row.new_tokens));
        ensure!(
            before == now,
            "{name} has {} + {} prompt and new tokens, and {} + {} in the baseline",
            now.0,
            now.1,
            before.0,
            before.1
        );
        if old.gpu_name != new.gpu_name {
            log(format_args!(
                "warning: the baseline of {name} is from {}",
                printable(&old.device_text())
            ));
        }
        for metric in METRICS.iter().filter(|metric| metric.is_judged) {
            let [before, now] =
                [old, new].map(|row| row.metrics.get(metric.name).map(|it| it.median));
            let (Some(before), Some(now), unit) = (before, now, metric.unit) else { continue };
            if let Some(loss) = unit.worsening(before, now).filter(|&loss| loss > threshold) {
                let (before, now, percent) = (unit.number(before), unit.number(now), 100.0 * loss);
                let (label, unit) = (metric.label, unit.shown().0);
                lines.push(format!(
                    "{name}: {label}: {before} to {now} {unit}, {percent:.0}% worse"
                ));
            }
        }
    }
    Ok(lines)
}
