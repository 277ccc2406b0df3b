//! The methods of Python's strings, lists and dictionaries that change nothing. Those that are not
//! here come from minijinja's own imitation.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::{bind, invalid, optional_integer, optional_text, repeated, text};

pub(super) fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if let Some(string) = value.as_str()
        && let Some(result) = of_string(state, string, method, arguments)?
    {
        return Ok(result);
    }
    match (value.kind(), method) {
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index") => {
            let [wanted] = bind(arguments, ["value"])?;
            let at = value.try_iter()?.position(|item| item == wanted);
            at.map(Value::from).ok_or_else(|| invalid(format!("{wanted:?} is not in the list")))
        }
        // A slice of a list, or a sum of two.
        (ValueKind::Iterable, "count") => {
            unknown_method_callback(state, &value.try_iter()?.collect(), method, arguments)
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

fn is_cased(letter: char) -> bool {
    letter.is_lowercase() || letter.is_uppercase()
}

fn of_string(
    state: &mut State,
    string: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Option<Value>, Error> {
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [letters] = bind(arguments, ["chars"])?;
            let letters = optional_text(&letters)?;
            let goes = |it: char| letters.map_or_else(|| is_space(it), |all| all.contains(it));
            let rest = if method == "rstrip" { string } else { string.trim_start_matches(goes) };
            if method == "lstrip" { rest } else { rest.trim_end_matches(goes) }.into()
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
            let most = optional_integer(&most)?.and_then(|most| usize::try_from(most).ok());
            let pieces = most.map_or(usize::MAX, |most| most.saturating_add(1));
            split(string, optional_text(&separator)?, pieces, method == "rsplit")?
        }
        "splitlines" => {
            let [keeps_ends] = bind(arguments, ["keepends"])?;
            lines(string, keeps_ends.is_true())
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, ["sep"])?;
            let separator = text(&separator)?;
            let (halves, whole) = match method {
                _ if separator.is_empty() => return Err(invalid("empty separator")),
                "partition" => (string.split_once(separator), [string, "", ""]),
                _ => (string.rsplit_once(separator), ["", "", string]),
            };
            let parts = halves.map_or(whole, |(before, after)| [before, separator, after]);
            Tuple::from(parts.map(Value::from)).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = bind(arguments, ["affix"])?;
            let rest = match method {
                "removeprefix" => string.strip_prefix(text(&affix)?),
                _ => string.strip_suffix(text(&affix)?),
            };
            rest.unwrap_or(string).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(state, string, method, arguments)?
        }
        "ljust" | "rjust" | "center" | "zfill" => padded(state, string, method, arguments)?.into(),
        "title" => titled(string).into(),
        "istitle" => (string.contains(is_cased) && titled(string) == string).into(),
        "casefold" => string.to_uppercase().to_lowercase().into(),
        "swapcase" => Value::from(String::from_iter(string.chars().map(|it| match it {
            _ if it.is_lowercase() => it.to_uppercase().to_string(),
            _ => it.to_lowercase().to_string(),
        }))),
        "isspace" => (!string.is_empty() && string.chars().all(is_space)).into(),
        "isdecimal" => unknown_method_callback(state, &string.into(), "isdigit", arguments)?,
        "isidentifier" => Value::from(
            string.starts_with(|it: char| it.is_alphabetic() || it == '_')
                && string.chars().all(|it| it.is_alphanumeric() || it == '_'),
        ),
        _ => return Ok(None),
    }))
}

/// Into at most so many `pieces`. With no separator, at each run of white space.
fn split(
    string: &str,
    separator: Option<&str>,
    pieces: usize,
    is_from_end: bool,
) -> Result<Value, Error> {
    let mut parts = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if is_from_end => Vec::from_iter(string.rsplitn(pieces, separator)),
        Some(separator) => Vec::from_iter(string.splitn(pieces, separator)),
        None => {
            let (mut parts, mut rest) = (Vec::new(), string);
            loop {
                let cut = if is_from_end {
                    rest = rest.trim_end_matches(is_space);
                    rest.rsplit_once(is_space).map(|(others, word)| (word, others))
                } else {
                    rest = rest.trim_start_matches(is_space);
                    rest.split_once(is_space)
                };
                if rest.is_empty() {
                    break parts;
                }
                let (word, others) = cut.filter(|_| parts.len() + 1 < pieces).unwrap_or((rest, ""));
                parts.push(word);
                rest = others;
            }
        }
    };
    if is_from_end {
        parts.reverse();
    }
    Ok(Value::from_iter(parts))
}

fn lines(string: &str, keeps_ends: bool) -> Value {
    let is_end =
        |it| matches!(it, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let (mut lines, mut rest) = (Vec::new(), string);
    while !rest.is_empty() {
        let (end, mark) = rest.match_indices(is_end).next().unwrap_or((rest.len(), ""));
        let next = end + if rest[end..].starts_with("\r\n") { 2 } else { mark.len() };
        lines.push(&rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
    }
    Value::from_iter(lines)
}

/// The methods that look between a `start` and an `end`, which count characters.
fn search(
    state: &mut State,
    string: &str,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let byte_of = |place: i64| {
        let mut starts = string.char_indices().map(|(at, _)| at);
        match usize::try_from(place) {
            Ok(place) => starts.nth(place).unwrap_or(string.len()),
            Err(_) => starts.nth_back(!place as usize).unwrap_or(0),
        }
    };
    let start = optional_integer(&start)?.map_or(0, byte_of);
    let end = optional_integer(&end)?.map_or(string.len(), byte_of);
    let part = &string[start..end.max(start)];
    let found = match method {
        "find" | "index" => part.find(text(&wanted)?),
        "rfind" | "rindex" => part.rfind(text(&wanted)?),
        _ => return unknown_method_callback(state, &part.into(), method, &[wanted]),
    };
    match found {
        Some(at) => Ok(string[..start + at].chars().count().into()),
        None if method.ends_with("find") => Ok(Value::from(-1)),
        None => Err(invalid("substring not found")),
    }
}

fn padded(state: &State, string: &str, method: &str, arguments: &[Value]) -> Result<String, Error> {
    let [width, filler] = bind(arguments, ["width", "fillchar"])?;
    let width = i64::try_from(width)?.max(0);
    let missing = (width - string.chars().count() as i64).max(0);
    if method == "zfill" {
        let (sign, digits) = string.split_at(string.starts_with(['+', '-']).into());
        return Ok([sign, &repeated(state, "0", missing)?, digits].concat());
    }
    let left = match method {
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    let filler = optional_text(&filler)?.unwrap_or(" ");
    Ok(repeated(state, filler, left)? + string + &repeated(state, filler, missing - left)?)
}

/// Unlike Jinja's filter, the method starts a word after anything that is no letter.
fn titled(string: &str) -> String {
    let (mut result, mut is_in_word) = (String::new(), false);
    for letter in string.chars() {
        if is_in_word {
            result.extend(letter.to_lowercase());
        } else {
            result.extend(letter.to_uppercase());
        }
        is_in_word = is_cased(letter);
    }
    result
}
