//! Reads and replaces a loaded model's constants.

use std::path::Path;

use super::Model;
use crate::open::while_intact;
use crate::place::InitialBuffers;
use crate::{Error, ErrorKind, Tensor, weights};

impl Model {
    /// A copy of the present values of one of [`Model::constants`], in host memory.
    pub fn read_constant(&self, name: &str) -> Result<Tensor, Error> {
        self.with_path(while_intact(&self.instance.files, || {
            let index = self.index_of(name)?;
            if self.constants()[index].record.is_opaque {
                return Err(ErrorKind::InvalidInput(format!(
                    "cannot give {name}, which freezing has packed"
                )));
            }
            Ok(Tensor(self.instance.read(self.constants(), index)?))
        }))
    }

    /// Overwrites some of [`Model::constants`] with a copy of these values, and folds constants
    /// again. If a name, a type or a shape is wrong, nothing changes.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// # let mut model = unsafe { aotload::LoadOptions::new().load("fixtures/demo/stories.pt2") }?;
    /// let other = model.read_constant("layers.0.input_layernorm.weight")?;
    /// model.write_constants(&[("norm.weight", &other)])?;
    /// assert_eq!(model.read_constant("norm.weight")?.to_bytes()?, other.to_bytes()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write_constants(&mut self, values: &[(&str, &Tensor)]) -> Result<(), Error> {
        let values = self.with_path(self.indexed(values))?;
        let outcome = self.instance.write(&self.description.constants, &values);
        self.note_given(outcome, values.iter().map(|(at, _)| *at))
    }

    /// Like [`Model::write_constants`], but keeps the tensors and uses them where they lie, so each
    /// must have its constant's device and strides. On a GPU, weights that were loaded or written
    /// together share an allocation, which is freed once all of them are replaced so.
    ///
    /// ```
    /// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    /// # let mut model = unsafe { aotload::LoadOptions::new().load("fixtures/artifacts/2.16-blob.pt2") }?;
    /// let zeros = aotload::Tensor::from_slice(&[3, 9], &[0f32; 27])?;
    /// // SAFETY: only this thread uses the tensor.
    /// unsafe { model.share_constants(&[("k_cache", &zeros)]) }?;
    /// model.run(&[aotload::Tensor::from_slice(&[3, 16], &[1f32; 48])?])?;
    /// assert_ne!(zeros.to_vec::<f32>()?, [0.0; 27]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// No other thread may use one that the model changes, such as a KV cache, during a run.
    pub unsafe fn share_constants(&mut self, values: &[(&str, &Tensor)]) -> Result<(), Error> {
        let indexed = self.with_path(self.indexed(values))?;
        for ((at, _), (_, tensor)) in indexed.iter().zip(values) {
            self.with_path(self.constants()[*at].check_shareable(tensor, self.report.device))?;
        }
        let outcome = self.instance.share(&self.description.constants, &indexed);
        self.note_given(outcome, indexed.iter().map(|(at, _)| *at))
    }

    /// For Python: like [`Model::share_constants`], but copies the parameters that the compiler has
    /// laid out in another order, and gives their names.
    ///
    /// # Safety
    /// As for that.
    #[doc(hidden)]
    pub unsafe fn share_or_copy_constants(
        &mut self,
        values: &[(&str, &Tensor)],
    ) -> Result<Vec<String>, Error> {
        let indexed = self.with_path(self.indexed(values))?;
        let is_copied =
            |at: usize| self.constants()[indexed[at].0].lies_otherwise_than(values[at].1);
        let [copied, shared] = [true, false].map(|wanted| {
            Vec::from_iter(
                (0..values.len()).filter(|&at| is_copied(at) == wanted).map(|at| values[at]),
            )
        });
        // SAFETY: the caller's promise.
        unsafe { self.share_constants(&shared) }?;
        if !copied.is_empty() {
            self.write_constants(&copied)?;
        }
        Ok(copied.iter().map(|it| it.0.into()).collect())
    }

    /// Gives [`Model::constants`] the values that these safetensors files, or folders of them,
    /// have under their names. The others keep theirs, so a KV cache still holds what it held.
    ///
    /// There is never a second copy: on the CPU the files are mapped in place of the old weights,
    /// and to a GPU they are streamed over them. If a type or a shape is wrong, nothing changes.
    /// If it fails later, the model cannot run until it has been repeated.
    pub fn replace_weights(&mut self, paths: &[impl AsRef<Path>]) -> Result<(), Error> {
        self.replace_named_weights(paths).map(drop)
    }

    /// For Python: the same, and gives the names of those that were replaced.
    #[doc(hidden)]
    pub fn replace_named_weights(
        &mut self,
        paths: &[impl AsRef<Path>],
    ) -> Result<Vec<String>, Error> {
        let paths = Vec::from_iter(paths.iter().map(|path| path.as_ref().to_owned()));
        let constants = &self.description.constants;
        let sources = self.with_path(weights::from_checkpoints(constants, &paths))?;
        let given = weights::given(&sources);
        let names = given.iter().map(|&at| constants[at].name().into()).collect();
        let outcome = self.instance.replace(constants, sources);
        self.note_given(outcome, given).map(|()| names)
    }

    /// For the server, before the first call.
    #[doc(hidden)]
    pub fn initial_buffers(&self) -> Result<InitialBuffers, Error> {
        self.with_path(self.instance.initial_buffers(self.constants()))
    }

    /// For the server: undoes what calls have written. `initial` must be this model's.
    #[doc(hidden)]
    pub fn restore_buffers(&mut self, initial: &InitialBuffers) -> Result<(), Error> {
        let outcome = self.instance.restore_buffers(&self.description.constants, initial);
        self.with_path(outcome)
    }

    fn index_of(&self, name: &str) -> Result<usize, ErrorKind> {
        let index = self.constants().iter().position(|constant| constant.name() == name);
        index.ok_or_else(|| ErrorKind::InvalidInput(format!("has no constant called {name}")))
    }

    /// Each tensor with the index of the constant whose values it can be.
    fn indexed(
        &self,
        values: &[(&str, &Tensor)],
    ) -> Result<Vec<(usize, aotload_abi::Tensor)>, ErrorKind> {
        let checked = |&(name, tensor): &(&str, &Tensor)| {
            let index = self.index_of(name)?;
            self.constants()[index].check_replacement(Ok(tensor.dtype()), tensor.shape())?;
            Ok((index, tensor.0.clone()))
        };
        values.iter().map(checked).collect()
    }

    /// If `outcome` is a success, the constants with these indices are not deferred any more.
    fn note_given(
        &mut self,
        outcome: Result<(), ErrorKind>,
        given: impl IntoIterator<Item = usize>,
    ) -> Result<(), Error> {
        self.with_path(outcome)?;
        given.into_iter().for_each(|index| self.deferred.retain(|&at| at != index));
        Ok(())
    }
}
