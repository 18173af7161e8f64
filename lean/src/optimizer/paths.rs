//! Finds a weight's saved state by its place in the module, when its id has changed.
//!
//! Burn's own records restore the ids of weights. Safetensors and PyTorch files have only names, so
//! a model that is loaded from one has new ids.

use super::per_tensor::State;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use std::collections::{HashMap, HashSet};

#[derive(Debug, Default)]
pub(super) struct Paths {
    /// Field names joined by dots, for every weight that the optimizer has seen or loaded.
    pub by_id: HashMap<ParamId, String>,
    /// The loaded states that no module has claimed yet.
    pub unclaimed: HashSet<ParamId>,
}

/// The weights that are new to `known`, with their paths.
struct Newcomers<'a> {
    known: &'a Paths,
    path: Vec<String>,
    found: Vec<(ParamId, String)>,
}

impl ModuleVisitor for Newcomers<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.known.by_id.contains_key(&param.id) || self.known.unclaimed.contains(&param.id) {
            self.found.push((param.id, self.path.join(".")));
        }
    }
}

impl Paths {
    /// Notes where the module's weights are, and moves loaded states to their new ids.
    pub fn meet(&mut self, module: &impl Module, states: &mut HashMap<ParamId, State>) {
        let mut newcomers = Newcomers { known: self, path: Vec::new(), found: Vec::new() };
        module.visit(&mut newcomers);
        let found = newcomers.found;
        // Where some ids have survived, a new one is a new weight, such as a replaced head.
        let has_its_ids = found.iter().any(|(id, _)| self.unclaimed.contains(id));
        if !self.unclaimed.is_empty() && !found.is_empty() && !has_its_ids {
            self.claim_by_path(&found, states);
        }
        for (id, path) in found {
            self.unclaimed.remove(&id);
            self.by_id.entry(id).or_insert(path);
        }
    }

    fn claim_by_path(&mut self, found: &[(ParamId, String)], states: &mut HashMap<ParamId, State>) {
        let mut saved = HashMap::<String, Vec<ParamId>>::new();
        for id in &self.unclaimed {
            saved.entry(self.by_id.get(id).cloned().unwrap_or_default()).or_default().push(*id);
        }
        let before = self.unclaimed.len();
        for (id, path) in found {
            match saved.remove(path).as_deref() {
                Some([old]) if self.by_id.remove(old).is_some() => {
                    self.unclaimed.remove(old);
                    let state = states.remove(old);
                    states.extend(state.map(|state| (*id, state)));
                }
                Some([_, _, ..]) if !path.is_empty() => panic!(
                    "the loaded state has several weights at `{path}`, and the module's ids match \
                     none. Give each module its own optimizer, or load the weights from Burn's record"
                ),
                _ => {}
            }
        }
        assert!(
            self.unclaimed.len() < before,
            "the loaded optimizer state belongs to none of this module's weights, by id or by \
             name. Load the weights from the Burn record that was saved with it"
        );
    }
}
