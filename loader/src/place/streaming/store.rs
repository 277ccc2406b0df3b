//! One runner's store, whose buffer begins with the first read, and again after a failure or a fork.

use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use aotload_abi::{Arrived, TensorError, WeightStore};

use super::Meter;
use super::buffer::{Buffer, Failure, Sizes};
use super::catalog::Catalog;
use super::readers::Reading;

pub(super) struct Store {
    catalog: Arc<Catalog>,
    sizes: Sizes,
    reading: Reading,
    meter: Arc<Meter>,
    buffer: Option<Buffer>,
}

impl Store {
    pub fn new(catalog: Arc<Catalog>, sizes: Sizes, reading: Reading, meter: Arc<Meter>) -> Self {
        Self { catalog, sizes, reading, meter, buffer: None }
    }

    fn forget_the_parents(&mut self) {
        mem::forget(self.buffer.take_if(|it| it.is_of_the_parent()));
    }

    fn buffer(&mut self) -> io::Result<&mut Buffer> {
        self.forget_the_parents();
        let buffer = match self.buffer.take() {
            Some(buffer) => buffer,
            None => Buffer::new(&self.catalog, self.sizes, self.reading.clone(), &self.meter)?,
        };
        Ok(self.buffer.insert(buffer))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.forget_the_parents();
    }
}

impl WeightStore for Store {
    fn begin_call(&mut self) {
        self.buffer.iter_mut().for_each(Buffer::begin_call);
    }

    fn has(&self, bytes: &[u8]) -> bool {
        self.catalog.find(bytes).is_some()
    }

    fn waited(&self) -> Duration {
        self.meter.reads().wait
    }

    fn expert_count(&self) -> Option<usize> {
        self.catalog.layers.first().map(ExactSizeIterator::len)
    }

    fn foresee(&mut self, experts: Vec<usize>) {
        if let Some(buffer) = &mut self.buffer {
            buffer.likely = experts;
        }
    }

    fn read(
        &mut self,
        wanted: &[&[u8]],
        work: &mut dyn FnMut(&Arrived) -> Result<(), TensorError>,
    ) -> Result<(), TensorError> {
        let found: Option<Vec<_>> = wanted.iter().map(|it| self.catalog.find(it)).collect();
        let Some(matrices) = found.filter(|it| !it.is_empty()) else {
            return work(&Vec::from_iter(wanted.iter().copied().enumerate()));
        };
        let buffer = self.buffer().map_err(Failure::Read);
        match buffer.and_then(|it| it.read(wanted, &matrices, work)) {
            Ok(()) => Ok(()),
            Err(Failure::Work(error)) => Err(error),
            Err(Failure::Read(error)) => {
                let failure = TensorError::Invalid(format!("reading a weight failed: {error}"));
                self.buffer = None;
                self.meter.note_failure(error);
                Err(failure)
            }
        }
    }
}
