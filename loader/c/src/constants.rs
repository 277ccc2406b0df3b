//! A model's parameters and buffers: describing, reading and replacing them.

use std::ffi::{c_int, c_void};

use crate::arguments::{Array, List, MOST_ITEMS, Out, Text, item};
use crate::call::call;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::object::{Mut, Ref};
use crate::tensor::{Tensor, ready_for};

#[unsafe(no_mangle)]
extern "C" fn aotload_model_constant(
    model: Ref<Model>,
    index: usize,
    name: Out<Text>,
    dtype: Out<c_int>,
    ndim: Out<usize>,
    shape: Out<List<i64>>,
    is_parameter: Out<c_int>,
) -> Mut<Error> {
    call(|| {
        let constant = item(&model.get("model")?.description.constants, index, "constants")?;
        name.set(Text::of(&constant.name));
        dtype.set(constant.dtype);
        ndim.set(constant.shape.len());
        shape.set(List::of(&constant.shape));
        is_parameter.set(constant.is_parameter.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_read_constant(
    model: Ref<Model>,
    name: Text,
    tensor: Out<Mut<Tensor>>,
) -> Mut<Error> {
    tensor.make("tensor", || {
        model.get("model")?.loaded.read(|model| Ok(model.read_constant(name.utf8("name")?)?.into()))
    })
}

fn give(
    model: &Mut<Model>,
    (names, tensors): (Array<Text>, Array<Mut<Tensor>>),
    stream: *mut c_void,
    give: impl FnOnce(&mut aotload::Model, &[(&str, &aotload::Tensor)]) -> Result<()>,
) -> Mut<Error> {
    call(|| {
        model.get("model")?.loaded.write(|model| {
            let names = names.read("names", MOST_ITEMS)?.iter();
            let names: Vec<&str> = names.map(|name| name.utf8("a name")).collect::<Result<_>>()?;
            let tensors = ready_for(model, "tensors", &tensors, stream)?;
            give(model, &Vec::from_iter(names.into_iter().zip(&tensors)))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_write_constants(
    model: Mut<Model>,
    names: List<Text>,
    tensors: List<Mut<Tensor>>,
    count: usize,
    stream: *mut c_void,
) -> Mut<Error> {
    // SAFETY: the header gives both lists this count.
    let named = unsafe { (names.with_len(count), tensors.with_len(count)) };
    give(&model, named, stream, |model, named| Ok(model.write_constants(named)?))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_share_constants(
    model: Mut<Model>,
    names: List<Text>,
    tensors: List<Mut<Tensor>>,
    count: usize,
    stream: *mut c_void,
) -> Mut<Error> {
    // SAFETY: the header gives both lists this count.
    let named = unsafe { (names.with_len(count), tensors.with_len(count)) };
    give(&model, named, stream, |model, named| {
        // SAFETY: the header forbids other threads to use the memory during a run.
        Ok(unsafe { model.share_constants(named) }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_replace_weights(
    model: Mut<Model>,
    paths: List<Text>,
    count: usize,
) -> Mut<Error> {
    // SAFETY: the header gives the list this count.
    let paths = unsafe { paths.with_len(count) };
    call(|| {
        let model = model.get("model")?;
        let paths = paths.read("paths", MOST_ITEMS)?.iter().map(|path| path.path("a path"));
        let paths: Vec<_> = paths.collect::<Result<_>>()?;
        model.loaded.write(|model| Ok(model.replace_weights(&paths)?))
    })
}
