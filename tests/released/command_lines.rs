//! `6802ef4.json` has that release's flags, and what it printed for some command lines. It is never remade.

use std::process::{Command, Output};

use serde_json::Value;

fn recorded() -> Value {
    serde_json::from_str(include_str!("6802ef4.json")).unwrap()
}

fn aotload<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aotload"));
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .args(arguments)
        .output()
        .unwrap()
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().unwrap().iter().map(|it| it.as_str().unwrap())
}

#[test]
fn every_flag_is_still_offered() {
    for (command, flags) in recorded()["flags"].as_object().unwrap() {
        let help = String::from_utf8(aotload([command, "--help"]).stdout).unwrap();
        for flag in texts(flags) {
            assert!(help.split([' ', ',', '\n']).any(|it| it == flag), "{command} lacks {flag}");
        }
    }
}

#[test]
fn each_line_gives_what_it_gave() {
    for line in recorded()["lines"].as_array().unwrap() {
        let (arguments, output) = (&line["arguments"], aotload(texts(&line["arguments"])));
        assert_eq!(output.status.code().unwrap(), line["status"], "{arguments}");
        let stdout = String::from_utf8(output.stdout).unwrap();
        let Some(fields) = line["fields"].as_object() else {
            assert_eq!(stdout, line["stdout"], "{arguments}");
            continue;
        };
        let found: Value = serde_json::from_str(&stdout).unwrap();
        for (pointer, kind) in fields {
            let found = found.pointer(pointer).map(|value| match value {
                Value::Null => "null",
                Value::Bool(_) => "bool",
                Value::Number(_) => "number",
                Value::String(_) => "string",
                Value::Array(_) => "list",
                Value::Object(_) => "object",
            });
            assert_eq!(found, kind.as_str(), "{pointer} of {arguments}");
        }
    }
}
