//! `aotload inspect`

use anyhow::Result;
use clap::Args;

use super::{print, print_json};
use crate::arguments::artifact::LoadArguments;
use crate::report::InspectReport;
use crate::terminal::logging::log;

#[derive(Args)]
#[command(after_help = "Example:\n  aotload inspect model.pt2 --constants")]
pub struct Arguments {
    /// Also list the inputs, the constants and the memory plan. This runs the artifact's code, but no kernel. So does --memory, which adds the plan
    #[arg(long)]
    constants: bool,

    /// Read the whole package, and fail if a member does not have its checksum
    #[arg(long)]
    verify: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    load: LoadArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let load = &arguments.load;
    if arguments.verify {
        load.options()?.verify(load.artifact())?;
        log("every member of the package has its checksum");
    }
    let found = load.options()?.inspect(load.artifact())?;
    let refusal = found.libtorch.as_ref().and_then(|_| load.check_operators().err());
    let mut report = InspectReport::of(found);
    refusal.inspect(|problem| report.note(problem));
    if arguments.constants || load.memory.is_some() {
        // If the weights are in other files, or cannot be read, there is no speed to expect.
        let storage_rate =
            || load.options().ok()?.storage_rate(load.artifact()).ok().filter(|&it| it > 0.0);
        report.add(load.survey(), arguments.constants, storage_rate);
    }
    if arguments.json { print_json(&report) } else { print(&report.to_string()) }
}
