//! `aotload doctor`

use std::io::{self, Write};

use anyhow::{Result, ensure};
use aotload::doctor::{Finding, examine};
use clap::Args;
use serde_json::json;

#[derive(Args)]
#[command(after_help = "Example:\n  aotload doctor --device cuda")]
pub struct Arguments {
    /// cpu, or cuda or cuda:N for a GPU that must work [default: the CPU, and the first GPU if there is one]
    #[arg(long)]
    device: Option<aotload::Device>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (mut out, mut written, mut findings) = (io::stdout(), Ok(()), Vec::new());
    let mut tell = |subject: &str, finding: Finding| {
        let passed = finding.is_ok();
        let text = finding.unwrap_or_else(|error| error.to_string());
        if !arguments.json && written.is_ok() {
            written = writeln!(out, "{subject:26}{}{text}", if passed { "" } else { "FAILED: " });
        }
        findings.push(json!({"subject": subject, "passed": passed, "text": text}));
    };
    tell("aotload", Ok(env!("CARGO_PKG_VERSION").into()));
    examine(arguments.device, &mut tell);
    written?;
    let failures = findings.iter().filter(|it| it["passed"] == false).count();
    if arguments.json {
        writeln!(out, "{}", json!({"passed": failures == 0, "findings": findings}))?;
    }
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}
