//! `aotload completions`

use anyhow::Result;
use clap::{Arg, ArgGroup, Args, Command, ValueHint};
use clap_complete::Shell;

use super::print;

#[derive(Args)]
#[command(after_help = "Example:\n  source <(aotload completions bash)")]
pub struct Arguments {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(arguments: &Arguments, command_line: &Command) -> Result<()> {
    let mut command = visible_part(command_line).version(env!("CARGO_PKG_VERSION"));
    // Not straight to stdout, because clap_complete panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "aotload", &mut script);
    print(&String::from_utf8(script)?)
}

/// clap_complete offers hidden commands and flags too, and clap cannot take them out of a command.
fn visible_part(command: &Command) -> Command {
    let arguments = Vec::from_iter(command.get_arguments().filter(|it| !it.is_hide_set()));
    let subcommands = command.get_subcommands().filter(|it| !it.is_hide_set());
    // A conflict can name a group.
    let groups = command.get_groups().map(|group| {
        let members = group.get_args().filter(|&id| arguments.iter().any(|it| it.get_id() == id));
        ArgGroup::new(group.get_id()).args(members).multiple(true)
    });
    Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .groups(groups)
        .args(arguments.into_iter().map(with_file_hint))
        .subcommands(subcommands.map(visible_part))
}

/// With any other hint, bash splits a name at its spaces and puts no slash after a folder.
fn with_file_hint(argument: &Arg) -> Arg {
    match argument.get_value_hint() {
        ValueHint::AnyPath => argument.clone().value_hint(ValueHint::FilePath),
        _ => argument.clone(),
    }
}
