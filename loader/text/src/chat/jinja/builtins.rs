//! Jinja's tests, filters and operators, where minijinja's are missing or differ.

use minijinja::value::{Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::printing::to_text;
use super::{bind, invalid, methods, source};

pub(super) fn add_to(engine: &mut Environment) {
    minijinja_contrib::add_to_environment(engine);
    engine.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // Whatever has a length and can be indexed.
    engine.add_test("sequence", |value: &Value| {
        use ValueKind::*;
        matches!(value.kind(), Undefined | String | Seq | Map)
            || value.kind() == Iterable && value.len().is_some()
    });
    engine.add_filter(source::PERCENT, percent);
    engine.add_filter("trim", |state: &mut State, value: &Value, rest: Rest<ValueOrKwargs>| {
        methods::call(state, &to_text(value).into(), "strip", &rest.into_values())
    });
    engine.add_filter("center", |state: &mut State, value: &Value, width: Option<i64>| {
        methods::call(state, &to_text(value).into(), "center", &[width.unwrap_or(80).into()])
    });
    // minijinja's takes its arguments only by name.
    engine.add_filter("truncate", |state: &mut State, value: &Value, rest: Rest<ValueOrKwargs>| {
        let names = ["length", "killwords", "end", "leeway"];
        let named = names.into_iter().zip(bind(&rest.into_values(), names)?);
        minijinja_contrib::filters::truncate(state, value, named.collect())
    });
    for name in ["default", "d"] {
        engine.add_filter(name, default);
    }
    for name in ["escape", "e", "forceescape"] {
        engine.add_filter(name, escape);
    }
    // What is no number becomes zero, and is no error.
    engine.add_filter("int", |state: &State, value: &Value, rest: Rest<ValueOrKwargs>| {
        let [default, base] = bind(&rest.into_values(), ["default", "base"])?;
        let default = if default.is_none() { Value::from(0) } else { default };
        let base = base.as_usize().and_then(|base| base.try_into().ok());
        minijinja::filters::int(state, &trimmed(value), Some(default), base, no_names())
    });
    engine.add_filter("float", |state: &State, value: &Value, rest: Rest<ValueOrKwargs>| {
        let [default] = bind(&rest.into_values(), ["default"])?;
        let default = if default.is_none() { Value::from(0.0) } else { default };
        minijinja::filters::float(state, &trimmed(value), Some(default), no_names())
    });
}

fn no_names() -> minijinja::value::Kwargs {
    std::iter::empty::<(&str, Value)>().collect()
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

fn default(value: &Value, rest: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let rest = rest.into_values();
    let [other, is_for_false] = bind(&rest, ["default_value", "boolean"])?;
    let is_replaced = value.is_undefined() || is_for_false.is_true() && !value.is_true();
    Ok(match is_replaced {
        true if rest.is_empty() => "".into(),
        true => other,
        false => value.clone(),
    })
}

fn escape(value: &Value) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities.into_iter().fold(to_text(value), |text, (sign, entity)| text.replace(sign, entity))
}

/// Python's `%`. A remainder has the divisor's sign.
fn percent(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        let mut arguments = vec![left.clone()];
        match right.downcast_object_ref::<Tuple>() {
            Some(_) => arguments.extend(right.try_iter()?),
            None => arguments.push(right.clone()),
        }
        return state.apply_filter("format", &arguments);
    }
    let is_float = |value: &Value| value.is_number() && !value.is_integer();
    if is_float(left) || is_float(right) {
        let (left, right) = (f64::try_from(left.clone())?, f64::try_from(right.clone())?);
        let rest = left % right;
        let rest = if rest != 0.0 && (rest < 0.0) != (right < 0.0) { rest + right } else { rest };
        return if right == 0.0 { Err(invalid("modulo by zero")) } else { Ok(rest.into()) };
    }
    let (left, right) = (i128::try_from(left.clone())?, i128::try_from(right.clone())?);
    let rest = left.checked_rem(right).ok_or_else(|| invalid("modulo by zero"))?;
    Ok(if rest != 0 && (rest < 0) != (right < 0) { rest + right } else { rest }.into())
}
