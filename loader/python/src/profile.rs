//! A profile, in the parts that Python's own is made of.

/// Its figures as JSON, its table and its trace.
pub type Parts = (String, String, Vec<u8>);

pub fn take(model: &aotload::Model) -> Option<Parts> {
    let (profile, mut trace) = (model.take_profile()?, Vec::new());
    profile.write_trace(&mut trace).ok()?;
    Some((profile.to_json().to_string(), profile.to_string(), trace))
}
