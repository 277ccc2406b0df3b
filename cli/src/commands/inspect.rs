//! `aotload inspect`

use anyhow::Result;
use clap::Args;

use super::print;
use crate::load_arguments::LoadArguments;
use crate::report::InspectReport;

#[derive(Args)]
#[command(after_help = "Example:\n  aotload inspect model.pt2 --constants")]
pub struct Arguments {
    /// Also list the inputs, the constants and the memory plan. This runs the artifact's code, but no kernel
    #[arg(long)]
    constants: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    load: LoadArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (options, artifact) = (arguments.load.options()?, arguments.load.artifact());
    let mut report = InspectReport::of(options.inspect(artifact)?);
    if arguments.constants {
        // SAFETY: the user asked for what only the file's own code can tell.
        report.add(unsafe { options.survey(artifact) });
    }
    print(&if arguments.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() })
}
