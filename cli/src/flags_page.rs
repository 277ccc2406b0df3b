//! Keeps `docs/flags.md` the same as the commands' help. `AOTLOAD_WRITE_DOCS=1` rewrites the page.

use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use crate::command_line::CommandLine;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/flags.md");
const START: &str = "\
<!-- Generated from the commands' help by cli/src/flags_page.rs. -->
# Flags

Each flag is listed under the commands that take it. `aotload help COMMAND` shows all of one command's flags.
";

fn row(flag: &Arg) -> Option<String> {
    let mut usage = format!("--{}", flag.get_long().filter(|_| !flag.is_hide_set())?);
    let (mut meaning, mut default) = (flag.get_help()?.to_string(), String::new());
    if let Some((start, rest)) = meaning.clone().split_once(" [default: ") {
        (meaning, default) = (start.into(), rest.trim_end_matches(']').into());
    }
    if flag.get_action().takes_values() {
        let choices = flag.get_possible_values().into_iter().filter(|it| !it.is_hide_set());
        let choices = Vec::from_iter(choices.map(|it| it.get_name().to_owned())).join("|");
        usage += " ";
        usage += if choices.is_empty() { &flag.get_value_names()?[0] } else { &choices };
        default.extend(flag.get_default_values().iter().map(|it| it.to_string_lossy()));
    }
    if let Some(variable) = flag.get_env() {
        default = format!("${}, or {default}", variable.display());
    }
    let cells = [format!("`{usage}`"), default.trim_end_matches(", or ").into(), meaning];
    Some(format!("| {} |\n", cells.map(|it| it.replace('|', r"\|")).join(" | ")))
}

/// Keeps the order in which the keys come.
fn grouped<K: PartialEq, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

fn rows_of(command: &Command, path: &str) -> Vec<(String, String)> {
    let own = command.get_arguments().filter_map(|it| Some((row(it)?, path.trim().to_owned())));
    let visible = command.get_subcommands().filter(|it| !it.is_hide_set());
    own.chain(visible.flat_map(|it| rows_of(it, &format!("{path} {}", it.get_name())))).collect()
}

#[test]
fn the_page_of_flags_is_current() {
    let commands_by_row = grouped(rows_of(&CommandLine::command(), ""));
    let mut tables = grouped(commands_by_row.into_iter().map(|(row, commands)| (commands, row)));
    tables.sort_by_key(|(commands, _)| std::cmp::Reverse(commands.len()));
    let mut page = START.to_owned();
    for (commands, rows) in tables {
        let (commands, rows) = (commands.join(", "), rows.concat());
        page += &format!("\n## {commands}\n\n| Flag | Default | Meaning |\n|---|---|---|\n{rows}");
    }
    if env::var_os("AOTLOAD_WRITE_DOCS").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == page, "run this with AOTLOAD_WRITE_DOCS=1");
}
