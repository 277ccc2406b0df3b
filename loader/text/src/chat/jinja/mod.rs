//! Jinja as transformers sets it up for chat templates. minijinja is the engine, and the modules
//! here close the gaps between it and Python.

mod builtins;
mod methods;
mod printing;
mod source;

use std::collections::BTreeSet;
use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, from_args};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::stand_ins::StandIns;

const NAME: &str = "chat";
/// Steps, so that a template cannot loop for ever. A thousand messages take about a hundredth.
const FUEL: u64 = 20_000_000;
/// The variable that tells `tojson` which characters have stand-ins.
const HIDDEN: &str = "__hidden";

pub(super) struct Jinja {
    engine: Environment<'static>,
    words: BTreeSet<String>,
}

/// What a template says with `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, String> {
        Self::try_compile(source).map_err(|error| described(&error))
    }

    fn try_compile(source: &str) -> Result<Self, Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        // The parser meets any fault of the lexer's again, and says where it is.
        let tokens = Vec::from_iter(
            minijinja::machinery::tokenize(&source, false, syntax.clone()).map_while(Result::ok),
        );
        let mut engine = Environment::new();
        engine.set_syntax(syntax);
        engine.set_fuel(Some(FUEL));
        engine.set_unknown_method_callback(methods::call);
        builtins::add_to(&mut engine);
        printing::add_to(&mut engine);
        engine.add_function("raise_exception", |text: String| {
            Err::<String, _>(invalid(&text).with_source(Raised(text)))
        });
        engine.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
        });
        engine.add_template_owned(NAME, source::rewritten(&source, &tokens))?;
        Ok(Self { engine, words: source::words(&tokens) })
    }

    /// Whether the template has `word` as a name, or as a string of its own.
    pub fn mentions(&self, word: &str) -> bool {
        self.words.contains(word)
    }

    pub fn render<'a>(
        &self,
        variables: impl Iterator<Item = (&'a String, &'a serde_json::Value)>,
        stand_ins: &StandIns,
    ) -> crate::Result<String> {
        let given = variables.map(|(name, value)| (&**name, Value::from(Serde(value))));
        let all = Value::from_pairs(given.chain([(HIDDEN, Value::from(stand_ins.originals()))]));
        self.engine.get_template(NAME).and_then(|template| template.render(all)).map_err(|error| {
            let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
            match causes.find_map(|cause| cause.downcast_ref()) {
                Some(Raised(text)) => crate::Error::MessagesRefused(stand_ins.reveal(text)),
                None => crate::Error::TemplateFailed(stand_ins.reveal(&described(&error))),
            }
        })
    }
}

fn described(error: &Error) -> String {
    let line = error.line().map(|line| format!("line {line}: ")).unwrap_or_default();
    let detail = error.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    format!("{line}{}{detail}", error.kind())
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// The arguments of a Python function, each given by position or by name. An absent one is none.
fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named): (&[Value], minijinja::value::Kwargs) = from_args(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [(); N].map(Value::from);
    for (at, name) in names.into_iter().enumerate() {
        match positional.get(at) {
            Some(value) => bound[at] = value.clone(),
            None if named.has(name) => bound[at] = named.get(name)?,
            None => {}
        }
    }
    named.assert_all_used()?;
    Ok(bound)
}

/// An argument that is a string or none.
fn optional_text(value: &Value) -> Result<Option<&str>, Error> {
    (!value.is_none()).then(|| text(value)).transpose()
}

fn text(value: &Value) -> Result<&str, Error> {
    value.as_str().ok_or_else(|| invalid(format!("expected a string, not {}", value.kind())))
}

/// An argument that is an integer or none.
fn optional_integer(value: &Value) -> Result<Option<i64>, Error> {
    (!value.is_none()).then(|| value.clone().try_into()).transpose()
}

/// So many of `piece`, paid for before they are made.
fn repeated(state: &minijinja::State, piece: &str, count: i64) -> Result<String, Error> {
    let count = usize::try_from(count).unwrap_or(0);
    state.consume_fuel(count.saturating_mul(piece.len().max(1)) as u64)?;
    Ok(piece.repeat(count))
}
