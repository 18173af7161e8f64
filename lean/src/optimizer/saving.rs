//! An optimizer's state in the file of Burn's `ModuleOptimizer`, so that either loads the other's.

use super::Optimizer;
use super::paths::Paths;
use super::per_tensor::State;
use burn::module::ParamId;
use burn::optim::{RecordState, StateSink, StateSource};
use burn::store::RecordError;
use burn::tensor::{Device, TensorData};
use burn_pack::{Reader, Scalar, Writer};
use std::collections::HashSet;
use std::path::Path;

/// Burn wants to know it, and the state is flat.
const RANK: &str = "__rank";

/// Where the file's metadata has a weight's path in its module.
fn name_key(id: ParamId) -> String {
    format!("{}.__name", id.val())
}

impl Optimizer {
    /// Writes the moments and the number of steps. A weight finds its state again by the id that
    /// Burn's records keep or, when the model is loaded from another format, by its name.
    ///
    /// ```
    /// let folder = tempfile::tempdir()?;
    /// let path = folder.path().join("optimizer.bpk");
    /// burn_lean::Optimizer::adam().save(&path)?;
    /// let resumed = burn_lean::Optimizer::adam().load(&path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), RecordError> {
        if self.pending.is_some() {
            return Err(RecordError::Validation(
                "the state is half updated between `Optimizer::backward` and `Optimizer::step`; \
                 save it after the step"
                    .to_owned(),
            ));
        }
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
        let named = self.states.keys().filter_map(|id| Some((id, self.paths.by_id.get(id)?)));
        let writer =
            named.fold(writer, |writer, (id, name)| writer.with_metadata(&name_key(*id), name));
        Ok(writer.write_to_file(path)?)
    }

    /// Takes the state from a file of [`Optimizer::save`], or of a `ModuleOptimizer` that was made
    /// from [`Optimizer::per_tensor`]. A file of another kind of optimizer is refused.
    pub fn load(mut self, path: impl AsRef<Path>) -> Result<Self, RecordError> {
        let reader = Reader::from_file(path)?;
        let id_of = |key: &String| key.strip_suffix(RANK)?.strip_suffix('.')?.parse::<u64>().ok();
        let ids = Vec::from_iter(reader.scalars().keys().filter_map(id_of));
        let unclaimed = HashSet::from_iter(ids.iter().map(|id| ParamId::from(*id)));
        let name = |id: &ParamId| Some((*id, reader.metadata().get(&name_key(*id))?.clone()));
        self.paths = Paths { by_id: unclaimed.iter().filter_map(name).collect(), unclaimed };
        self.pending = None;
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
        let in_8_bits = self.rule.with_8bit_state().is_some() && moments == ids.len();
        if in_8_bits || moments == ids.len() * self.rule.formula().moments() {
            Ok(self)
        } else {
            Err(foreign())
        }
    }
}
