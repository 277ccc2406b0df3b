//! The results as a table, Markdown, CSV or JSON.

use anyhow::Result;
use clap::ValueEnum;

use super::metrics::{METRICS, Metric};
use super::{Results, Row};
use crate::arguments::loading::Mode;
use crate::terminal::logging::printable;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Markdown,
    Csv,
    Json,
}

pub fn render(results: &Results, format: Format) -> Result<String> {
    Ok(match format {
        Format::Table => table(&cells(results)) + &footer(results),
        Format::Markdown => markdown(&cells(results)) + &footer(results),
        Format::Csv => csv(results)?,
        Format::Json => serde_json::to_string_pretty(results)? + "\n",
    })
}

/// A column for each case, and a line for each fact or metric that any of them has.
fn cells(results: &Results) -> Vec<Vec<String>> {
    let line = |label: String, cell: &dyn Fn(&Row) -> Option<String>| {
        let cells = Vec::from_iter(results.results.iter().map(cell));
        let texts = cells.iter().map(|cell| printable(cell.as_deref().unwrap_or("")));
        cells.iter().any(Option::is_some).then(|| [label].into_iter().chain(texts).collect())
    };
    let tokens = |row: &Row| format!("{} + {}", row.prompt_tokens, row.new_tokens);
    let facts = [
        line(String::new(), &|row| Some(row.case.artifact.clone())),
        line("Loader, mode, cache".into(), &|row| Some(row.case.how())),
        line("Mode used".into(), &|row| row.mode_used.clone()),
        line("Device".into(), &|row| Some(row.device_text()).filter(|text| !text.is_empty())),
        line("Prompt + new tokens".into(), &|row| (row.new_tokens > 0).then(|| tokens(row))),
        line("Outcome".into(), &|row| row.error.as_ref().map(|_| "failed".into())),
    ];
    let metrics = METRICS.iter().map(|Metric { name, label, unit, .. }| {
        line(format!("{label}, {}", unit.shown().0), &|row| {
            let spread = row.metrics.get(*name)?;
            let [median, min, max] =
                [spread.median, spread.min, spread.max].map(|it| unit.number(it));
            Some(if min == max { median } else { format!("{median} ({min} to {max})") })
        })
    });
    facts.into_iter().chain(metrics).flatten().collect()
}

fn footer(Results { settings, machine, .. }: &Results) -> String {
    let (samples, cpu, cpus) = (settings.samples, &machine.cpu, machine.cpus);
    format!("\nMedian (range) of {samples}, each in a fresh process. {cpu}, {cpus} CPUs.\n")
}

fn table(lines: &[Vec<String>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let padded =
        |(column, cell): (usize, &String)| format!("{cell:0$}   ", width(column).unwrap_or(0));
    let text = |line: &Vec<String>| String::from_iter(line.iter().enumerate().map(padded));
    lines.iter().map(|line| text(line).trim_end().to_owned() + "\n").collect()
}

fn markdown(lines: &[Vec<String>]) -> String {
    let escape =
        |it: char| if "\\`*_[]<>|~&$@#!".contains(it) { format!("\\{it}") } else { it.into() };
    let cell = |cell: &String| match cell.strip_prefix("  ") {
        Some(step) => format!("| &emsp;{} ", String::from_iter(step.chars().map(escape))),
        None => format!("| {} ", String::from_iter(cell.chars().map(escape))),
    };
    let mut lines = Vec::from_iter(
        lines.iter().map(|line| (String::from_iter(line.iter().map(cell)), line.len())),
    );
    lines.insert(1, ("|---".repeat(lines[0].1), 0));
    lines.into_iter().map(|(text, _)| text + "|\n").collect()
}

/// A line for each metric of each case, in seconds and bytes. A case that failed has its error.
fn csv(results: &Results) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let columns =
        "artifact,loader,mode,cache,device,metric,median,min,max,samples,error,sequences,memory";
    writer.write_record(columns.split(','))?;
    for row in &results.results {
        let last = [
            row.case.sequences.to_string(),
            row.case.memory.map(|it| it.to_string()).unwrap_or_default(),
        ];
        let case = [
            as_path(&row.case.artifact),
            row.case.loader.name().into(),
            row.case.mode.map(Mode::name).unwrap_or_default(),
            row.case.cache.name().into(),
            row.device_text(),
        ];
        for Metric { name, .. } in METRICS {
            let Some(spread) = row.metrics.get(*name) else { continue };
            let numbers = [spread.median, spread.min, spread.max, spread.samples.len() as f64];
            let rest = [name.to_string()].into_iter().chain(numbers.map(|it| it.to_string()));
            writer.write_record(
                case.iter().cloned().chain(rest).chain([String::new()]).chain(last.clone()),
            )?;
        }
        if let Some(error) = &row.error {
            let rest =
                vec![String::new(); 5].into_iter().chain([format!("error: {}", printable(error))]);
            writer.write_record(case.iter().cloned().chain(rest).chain(last))?;
        }
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet would take `=A1.so` for a formula and `1e5` for a number. With `./` before it, a
/// name is text, and is still the same file.
fn as_path(name: &str) -> String {
    let is_safe = ["/", "./", "../"].iter().any(|start| name.starts_with(start));
    if is_safe { name.into() } else { format!("./{name}") }
}
