//! An optimizer's state in the file of Burn's `ModuleOptimizer`, so that either loads the other's.

use super::Optimizer;
use super::per_tensor::State;
use burn::module::ParamId;
use burn::optim::{RecordState, StateSink, StateSource};
use burn::store::RecordError;
use burn::tensor::{Device, TensorData};
use burn_pack::{Reader, Scalar, Writer};
use std::path::Path;

/// Burn wants to know it, and the state is flat.
const RANK: &str = "__rank";

impl Optimizer {
    /// Writes the moments and the number of steps. Save the model beside it: its record holds the
    /// ids by which weights find their state again.
    ///
    /// ```
    /// let folder = tempfile::tempdir()?;
    /// let path = folder.path().join("optimizer.bpk");
    /// burn_lean::Optimizer::adam().save(&path)?;
    /// let resumed = burn_lean::Optimizer::adam().load(&path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), RecordError> {
        let (mut tensors, mut scalars) = (Vec::new(), Vec::new());
        for (id, state) in &self.states {
            let (prefix, mut sink) = (id.val().to_string(), StateSink::default());
            state.state_flatten(&prefix, &mut sink);
            sink.push_scalar(&prefix, RANK, Scalar::from(1usize));
            scalars.append(&mut sink.scalars);
            for (name, data) in sink.tensors {
                let (bytes, shape, dtype) = data.into_parts();
                tensors.push(burn_pack::Tensor::new(name, dtype, shape, Some(id.val()), bytes));
            }
        }
        let writer = scalars
            .iter()
            .fold(Writer::new(tensors), |writer, (key, value)| writer.with_scalar(key, *value));
        Ok(writer.write_to_file(path)?)
    }

    /// Takes the state from a file of [`Optimizer::save`], or of a `ModuleOptimizer` that was made
    /// from [`Optimizer::per_tensor`]. A file of another kind of optimizer is refused.
    pub fn load(mut self, path: impl AsRef<Path>) -> Result<Self, RecordError> {
        let reader = Reader::from_file(path)?;
        let id_of = |key: &String| key.strip_suffix(RANK)?.strip_suffix('.')?.parse::<u64>().ok();
        let ids = Vec::from_iter(reader.scalars().keys().filter_map(id_of));
        let (mut source, mut moments) = (StateSource::new(reader.scalars().clone()), 0);
        for tensor in reader.into_tensors()? {
            let (name, dtype, shape, _, bytes) = tensor.into_parts()?;
            source.insert_tensor(name, TensorData::from_bytes(bytes, shape, dtype));
            moments += 1;
        }
        let foreign = || {
            RecordError::Validation(
                "the file does not hold the state of this kind of optimizer".to_owned(),
            )
        };
        self.states.clear();
        for id in &ids {
            let state = State::state_unflatten(&id.to_string(), &mut source, &Device::flex());
            self.states.insert(ParamId::from(*id), state.ok_or_else(foreign)?);
        }
        if moments == ids.len() * self.rule.moments() { Ok(self) } else { Err(foreign()) }
    }
}
