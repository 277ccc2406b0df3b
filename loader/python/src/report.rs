//! The load report as dictionaries, for the classes in `aotload/_report.py`.

use aotload_bindings::report::{Fields, Value};
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub fn dictionary(py: Python, fields: Fields) -> PyResult<Bound<PyDict>> {
    let all = PyDict::new(py);
    for (name, value) in fields {
        match value {
            Value::Absent => all.set_item(name, py.None()),
            Value::Flag(flag) => all.set_item(name, flag),
            Value::Count(count) => all.set_item(name, count),
            Value::Seconds(seconds) => all.set_item(name, seconds),
            Value::Text(text) => all.set_item(name, text),
            Value::Names(names) => all.set_item(name, names),
            Value::Group(fields) => all.set_item(name, dictionary(py, fields)?),
        }?;
    }
    Ok(all)
}
