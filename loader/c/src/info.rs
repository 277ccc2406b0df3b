//! `aotload_info`

use std::ffi::CString;

use aotload_bindings::report::{Fields, Value, fields_of, graph_fields};

use crate::arguments::{Out, Text, c_string, item};
use crate::boundary::call;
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
    pub fn report(model: &aotload::Model, more: Fields) -> Self {
        let (mut info, memory) = (Self::default(), model.working_memory());
        let memory = vec![
            ("held_bytes", Value::Count(memory.held_bytes)),
            ("peak_bytes", Value::Count(memory.peak_bytes)),
        ];
        info.add("", fields_of(model.report()));
        info.add("working_memory.", memory);
        info.add("cuda_graphs.", model.cuda_graphs().map(graph_fields).unwrap_or_default());
        info.add("", more);
        info
    }

    fn add(&mut self, prefix: &str, fields: Fields) {
        for (name, value) in fields {
            let text = match value {
                Value::Absent => continue,
                Value::Flag(flag) => flag.to_string().into(),
                Value::Count(count) => count.to_string().into(),
                Value::Seconds(seconds) => seconds.to_string().into(),
                Value::Text(text) => text,
                Value::Names(names) => names.join(",").into(),
                Value::Group(fields) => {
                    self.add(&format!("{prefix}{name}."), fields);
                    continue;
                }
            };
            self.0.push((c_string(format!("{prefix}{name}")), c_string(text.as_encoded_bytes())));
        }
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
