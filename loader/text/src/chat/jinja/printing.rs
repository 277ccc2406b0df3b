//! Values as Python's `str` and `json.dumps` write them.

use std::fmt::Write;

use minijinja::value::{Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::{HIDDEN, bind, invalid, repeated, text};
use crate::chat::stand_ins::StandIns;

/// As deep as a JSON text may be. A namespace can hold itself.
const MOST_DEPTH: usize = 128;

pub(super) fn add_to(engine: &mut Environment) {
    engine.set_formatter(|output, _, value| {
        Ok(match value.as_str() {
            Some(text) => output.write_str(text),
            None => output.write_str(&to_text(value)),
        }?)
    });
    engine.add_filter("string", |value: &Value| match value.kind() {
        ValueKind::String => value.clone(),
        _ => to_text(value).into(),
    });
    engine.add_filter("tojson", to_json);
}

pub(super) fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| repr(value, 0), String::from)
}

/// minijinja's own has no exponents.
fn repr(value: &Value, depth: usize) -> String {
    let inner = |item: &Value| repr(item, depth + 1);
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        _ if depth > MOST_DEPTH => "...".into(),
        ValueKind::String => format!("{value:?}"),
        ValueKind::Number => number(value),
        ValueKind::Seq if value.downcast_object_ref::<Tuple>().is_none() => {
            format!("[{}]", Vec::from_iter(items().map(|it| inner(&it))).join(", "))
        }
        ValueKind::Map => {
            let entry = |key| {
                format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", Vec::from_iter(items().map(entry)).join(", "))
        }
        _ => value.to_string(),
    }
}

fn number(value: &Value) -> String {
    let Some(float) = f64::try_from(value.clone()).ok().filter(|_| !value.is_integer()) else {
        return value.to_string();
    };
    // Rust's `{:?}` takes an exponent from the same sizes on, but spells it more briefly.
    let short = format!("{float:?}").to_lowercase();
    match short.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => short,
    }
}

/// Not escaped for HTML, and with the parameters that transformers gives it.
fn to_json(state: &State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [is_ascii, indent, separators, sorts_keys] =
        bind(&rest.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.as_str() {
        _ if indent.is_none() => None,
        Some(text) => Some(text.to_owned()),
        None => Some(repeated(state, " ", indent.try_into()?)?),
    };
    let [comma, colon] = match &Vec::from_iter(separators.try_iter()?)[..] {
        [] => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
        [comma, colon] => [text(comma)?, text(colon)?].map(String::from),
        _ => return Err(invalid("separators must be two strings")),
    };
    let hidden = state.lookup(HIDDEN).unwrap_or_default();
    let mut writer = JsonWriter {
        state,
        json: String::new(),
        stand_ins: StandIns::of(hidden.as_str().unwrap_or_default()),
        is_ascii: is_ascii.is_true(),
        sorts_keys: sorts_keys.is_true(),
        indent,
        comma,
        colon,
    };
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct JsonWriter<'a, 'template, 'engine> {
    state: &'a State<'template, 'engine>,
    json: String,
    stand_ins: StandIns,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl JsonWriter<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.state.consume_fuel(1)?;
        match value.kind() {
            _ if depth > MOST_DEPTH => return Err(invalid("the value is too deep for tojson")),
            ValueKind::String => self.string(text(value)?)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.items(value, depth)?,
            _ => self.json += &scalar(value)?,
        }
        Ok(())
    }

    fn items(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sorts_keys {
            items.sort_by_cached_key(|key| {
                key.as_str().map_or_else(|| key.clone(), |it| self.stand_ins.reveal(it).into())
            });
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (at, item) in items.iter().enumerate() {
            self.json += if at == 0 { "" } else { &self.comma };
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.as_str().map_or_else(|| scalar(item), |it| Ok(it.into()))?)?;
                self.json += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = &self.indent {
            self.json.extend(["\n", &repeated(self.state, indent, depth as i64)?]);
        }
        Ok(())
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(invalid)?;
        if !self.is_ascii {
            self.json += &quoted;
            return Ok(());
        }
        for letter in quoted.chars() {
            match self.stand_ins.original(letter) {
                ..='~' => self.json.push(letter),
                other => {
                    for unit in other.encode_utf16(&mut [0; 2]) {
                        write!(self.json, "\\u{unit:04x}")?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number => number(value).replace("nan", "NaN").replace("inf", "Infinity"),
        other => return Err(invalid(format!("tojson cannot write a value that is {other}"))),
    })
}
