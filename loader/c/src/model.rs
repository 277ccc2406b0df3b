//! `aotload_model`

use std::ffi::{c_int, c_void};

use aotload_bindings::options::of_model;

use crate::arguments::{Array, List, MOST_ITEMS, Out, Text, item};
use crate::call::call;
use crate::description::Description;
use crate::error::{Error, Result};
use crate::info::Info;
use crate::object::{Mut, Opaque, Ref};
use crate::options::{self, Options};
use crate::source::{ArtifactSource, Guarded};
use crate::tensor::{Tensor, ready_for};

pub struct Model {
    pub loaded: Guarded<aotload::Model>,
    pub description: Description,
}

impl Opaque for Model {
    const NAME: &str = "aotload_model";
    const TAG: [u8; 8] = *b"aotMODEL";
}

fn load(source: &ArtifactSource, options: &Ref<Options>) -> Result<Model> {
    let options = options::read(options, of_model)?;
    // SAFETY: C has no `unsafe`. The header tells the caller to load only what it trusts.
    let loaded = source.load(|path| Ok(unsafe { options.load(path) }?))?;
    Ok(Model { description: loaded.read(|model| Ok(Description::of(model)))?, loaded })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_load(
    path: Text,
    options: Ref<Options>,
    model: Out<Mut<Model>>,
) -> Mut<Error> {
    model.make("model", || load(&ArtifactSource::Path(path), &options))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_load_bytes(
    bytes: *const c_void,
    size: usize,
    options: Ref<Options>,
    model: Out<Mut<Model>>,
) -> Mut<Error> {
    model.make("model", || load(&ArtifactSource::Bytes(bytes, size), &options))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_run(
    model: Ref<Model>,
    inputs: List<Mut<Tensor>>,
    input_count: usize,
    outputs: Out<Mut<Tensor>>,
    output_count: usize,
    stream: *mut c_void,
) -> Mut<Error> {
    // SAFETY: the header gives the list this count.
    let inputs = unsafe { inputs.with_len(input_count) };
    call(|| {
        if output_count > MOST_ITEMS {
            return Err(Error::argument(format!("no model has {output_count} outputs")));
        } else if output_count > 0 {
            outputs.require("outputs")?;
        }
        // SAFETY: the caller passes room for so many.
        let places = || (0..output_count).map(|index| unsafe { outputs.at(index) });
        // Only afterwards, since the caller may have one array for its inputs and its outputs.
        let outcome = run(&model, &inputs, output_count, stream);
        places().for_each(|place| place.set(Mut::NULL));
        for (place, output) in places().zip(outcome?).filter(|(_, output)| !output.is_none()) {
            place.set(Mut::new(output.into()));
        }
        Ok(())
    })
}

fn run(
    model: &Ref<Model>,
    inputs: &Array<Mut<Tensor>>,
    output_count: usize,
    stream: *mut c_void,
) -> Result<Vec<aotload::Tensor>> {
    let Model { loaded, description } = model.get("model")?;
    let (takes, gives) = (description.inputs.len(), description.outputs.len());
    if (inputs.len(), output_count) != (takes, gives) {
        return Err(Error::argument(format!(
            "the model's counts of inputs and outputs are {takes} and {gives}, not {} and {output_count}",
            inputs.len()
        )));
    }
    loaded.read(|model| Ok(model.run_shared(&ready_for(model, "inputs", inputs, stream)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_counts(
    model: Ref<Model>,
    inputs: Out<usize>,
    outputs: Out<usize>,
    constants: Out<usize>,
) -> Mut<Error> {
    call(|| {
        let description = &model.get("model")?.description;
        inputs.set(description.inputs.len());
        outputs.set(description.outputs.len());
        constants.set(description.constants.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_input(
    model: Ref<Model>,
    index: usize,
    name: Out<Text>,
    dtype: Out<c_int>,
    ndim: Out<usize>,
    min_shape: Out<List<i64>>,
    max_shape: Out<List<i64>>,
) -> Mut<Error> {
    call(|| {
        let input = item(&model.get("model")?.description.inputs, index, "inputs")?;
        name.set(Text::of(&input.name));
        dtype.set(input.dtype);
        ndim.set(input.min_shape.len());
        min_shape.set(List::of(&input.min_shape));
        max_shape.set(List::of(&input.max_shape));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_output(model: Ref<Model>, index: usize, name: Out<Text>) -> Mut<Error> {
    call(|| {
        name.set(Text::of(item(&model.get("model")?.description.outputs, index, "outputs")?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_call_spec(
    model: Ref<Model>,
    inputs: Out<Text>,
    outputs: Out<Text>,
) -> Mut<Error> {
    call(|| {
        let [takes, gives] = &model.get("model")?.description.call_spec;
        inputs.set(Text::of(takes));
        outputs.set(Text::of(gives));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_metadata(model: Ref<Model>, metadata: Out<Mut<Info>>) -> Mut<Error> {
    metadata.make("metadata", || {
        model.get("model")?.loaded.read(|model| Ok(model.metadata().iter().collect()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_read_metadata(
    path: Text,
    options: Ref<Options>,
    metadata: Out<Mut<Info>>,
) -> Mut<Error> {
    metadata.make("metadata", || {
        let options = options::read(&options, of_model)?;
        Ok(options.inspect(path.path("path")?)?.metadata.iter().collect())
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_report(model: Ref<Model>, report: Out<Mut<Info>>) -> Mut<Error> {
    report.make("report", || {
        model.get("model")?.loaded.read(|model| Ok(Info::report(model, &serde_json::Value::Null)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn aotload_model_free(model: Mut<Model>) {
    model.free();
}
