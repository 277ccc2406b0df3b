//! What an artifact can tell about itself without computing: its constants and its inputs.

mod inputs;
mod weightless;

use std::ptr;

pub use inputs::InputRecord;

use crate::backend::Handle;
use crate::system::{Name, with_string_map};
use crate::{ConstantRecord, Error, Library};

/// torch's `ConstantType::Parameter`
const KIND_PARAMETER: i32 = 1;

/// An artifact's account of itself.
pub struct Survey {
    /// Those that are stored, as opposed to folded from others.
    pub constants: Vec<ConstantRecord>,
    /// Whether the artifact has their values.
    pub holds_weights: bool,
    /// The names of the inputs, in order.
    pub input_names: Vec<String>,
    /// The names of the outputs, in order.
    pub output_names: Vec<String>,
    /// One for each input, or none if the artifact has no input checks.
    pub inputs: Vec<InputRecord>,
    /// How the inputs and the outputs nest in Python, as torch serializes that.
    pub call_spec: [String; 2],
}

impl Library {
    /// Creates a container whose copies are only recorded, and tries the input checks if they are
    /// on. The backend must be a [survey's](crate::backends::Survey).
    pub fn survey(&self) -> Result<Survey, Error> {
        let (handle, loading) = self.create(Vec::new())?;
        let survey = self.describe(handle, loading.records, loading.has_stray);
        self.delete(handle);
        survey
    }

    fn describe(
        &self,
        handle: Handle,
        mut constants: Vec<ConstantRecord>,
        has_stray: bool,
    ) -> Result<Survey, Error> {
        let (api, host) = (&self.api, self.host());
        // Before torch 2.8, the container itself copies what it has folded, within the GPU.
        if host.settings.is_cuda
            && api.constant_len.is_none()
            && self.folded(handle)?.contains(&true)
        {
            return Err(Error::Invalid(
                "run-time constant folding on CUDA needs an export by torch 2.8 or later".into(),
            ));
        }
        if has_stray {
            return Err(Error::Invalid("a constant lies outside the artifact's weights".into()));
        }
        let texts = |names: Vec<Name>| Vec::from_iter(names.into_iter().map(Name::text));
        let input_names = texts(self.list(handle, api.input_count, api.input_name)?);
        let output_names = texts(self.list(handle, api.output_count, api.output_name)?);
        let names = texts(self.stored(handle, api.constant_name)?);
        let holds_weights = names.len() == constants.len();
        if !holds_weights {
            constants = self.with_bare_model(|model| weightless::constants(self, handle, model))?;
        }
        let kinds = api.constant_kind.map(|kind| self.stored(handle, kind)).transpose()?;
        let mut end = host.settings.weights.len();
        for (at, (record, name)) in constants.iter_mut().zip(names).enumerate().rev() {
            record.name = name;
            record.is_parameter =
                kinds.as_ref().is_some_and(|it| it.get(at) == Some(&KIND_PARAMETER));
            if record.is_opaque {
                record.bytes.end = end.max(record.bytes.end);
            }
            end = if record.bytes.is_empty() { end } else { record.bytes.start };
        }
        let [mut takes, mut gives] = [Name::default(); 2];
        // SAFETY: the handle is live.
        host.call(|| unsafe { (api.call_spec)(handle, &mut takes, &mut gives) })?;
        let call_spec = [takes, gives].map(Name::text);
        let counts = (input_names.len(), output_names.len());
        let inputs = match host.settings.check_inputs && !input_names.is_empty() {
            true => self.with_bare_model(|model| Ok(inputs::probe(self, model, counts)))?,
            false => Vec::new(),
        };
        Ok(Survey { constants, holds_weights, input_names, output_names, inputs, call_spec })
    }

    /// A model outside any container, with no constants. Unlike a container, it folds nothing.
    fn with_bare_model<T>(
        &self,
        work: impl FnOnce(Handle) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (host, mut model) = (self.host(), ptr::null_mut());
        with_string_map(&host.system.cxx, &[], false, |none| {
            // SAFETY: the map has the type that the call expects.
            let create = || unsafe { (self.api.create_bare)(&mut model, none) };
            host.call_loading(&mut Default::default(), create)
        })?;
        let outcome = work(model);
        // SAFETY: the model is live, and is not used again.
        host.call(|| unsafe { (self.api.delete_bare)(model) }).and(outcome)
    }
}
