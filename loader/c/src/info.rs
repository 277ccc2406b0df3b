//! `aotload_info`

use std::ffi::CString;

use serde_json::{Value, json};

use crate::arguments::{Out, Text, item};
use crate::call::call;
use crate::error::c_string;
use crate::error::{Error, Result};
use crate::object::{Mut, Opaque, Ref};

#[derive(Default)]
pub struct Info(Vec<(CString, CString)>);

impl Opaque for Info {
    const NAME: &str = "aotload_info";
    const TAG: [u8; 8] = *b"aotINFOS";
}

impl<Key: AsRef<[u8]>, Entry: AsRef<[u8]>> FromIterator<(Key, Entry)> for Info {
    fn from_iter<All: IntoIterator<Item = (Key, Entry)>>(all: All) -> Self {
        Self(all.into_iter().map(|(key, value)| (c_string(key), c_string(value))).collect())
    }
}

impl Info {
    /// A model's report, and then the fields in `more`.
    pub fn report(model: &aotload::Model, more: &Value) -> Self {
        let (mut info, memory) = (Self::default(), model.working_memory());
        let memory = json!({"held_bytes": memory.held_bytes, "peak_bytes": memory.peak_bytes});
        info.add("", &model.report().to_json());
        info.add("working_memory", &memory);
        info.add("cuda_graphs", &model.cuda_graphs_json());
        info.add("", more);
        info
    }

    fn add(&mut self, key: &str, value: &Value) {
        let text = match value {
            Value::Null => return,
            Value::Object(fields) => {
                let dot = if key.is_empty() { "" } else { "." };
                return fields
                    .iter()
                    .for_each(|(name, it)| self.add(&format!("{key}{dot}{name}"), it));
            }
            Value::Array(names) => Vec::from_iter(names.iter().filter_map(Value::as_str)).join(","),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        self.0.push((c_string(key), c_string(text)));
    }

    fn value_of(&self, key: &[u8]) -> Result<&CString> {
        let found = self.0.iter().find(|(known, _)| known.to_bytes() == key);
        found.map(|(_, value)| value).ok_or_else(|| {
            Error::argument(format!("there is no key {:?}", String::from_utf8_lossy(key)))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn aotload_info_get(info: Ref<Info>, key: Text, value: Out<Text>) -> Mut<Error> {
    call(|| {
        value.set(Text::of(info.get("info")?.value_of(key.bytes("key")?)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_info_count(info: Ref<Info>, count: Out<usize>) -> Mut<Error> {
    call(|| info.get("info").map(|info| count.set(info.0.len())))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_info_entry(
    info: Ref<Info>,
    index: usize,
    key: Out<Text>,
    value: Out<Text>,
) -> Mut<Error> {
    call(|| {
        let entry = item(&info.get("info")?.0, index, "entries")?;
        key.set(Text::of(&entry.0));
        value.set(Text::of(&entry.1));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_info_free(info: Mut<Info>) {
    info.free();
}
