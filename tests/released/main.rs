//! What was written against a release keeps working.

mod command_lines;
mod program;
