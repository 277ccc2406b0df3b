//! Jinja as transformers sets it up for chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

const NAME: &str = "chat";
/// Steps, so that a template cannot loop for ever. A thousand messages take about a hundredth.
const FUEL: u64 = 20_000_000;

pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |text: String| Err::<String, _>(invalid(text)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        jinja.add_filter("tojson", to_json);
        jinja.add_template_owned(NAME, without_training_tags(source))?;
        Ok(Self(jinja))
    }

    pub fn render(&self, variables: Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// `{% generation %}` only marks what to train on. Like any block, it affects white space.
fn without_training_tags(source: &str) -> String {
    let rename = |tag: &str| {
        let word = tag.trim_start_matches(['-', '+', ' ']).split([' ', '-', '%']).next();
        match word {
            Some(word @ "generation") => tag.replacen(word, "if true", 1),
            Some(word @ "endgeneration") => tag.replacen(word, "endif", 1),
            _ => tag.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(rename)).join("{%")
}

/// As Python's `json.dumps`, and not escaped for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Vec::new();
    match options.get::<Option<u8>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(
                &mut json,
                PrettyFormatter::with_indent(&indent),
            ))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(invalid)?;
    String::from_utf8(json).map_err(invalid)
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
