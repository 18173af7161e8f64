//! Lists a captured model's weights, and prepares its batch norms for a recording.

use super::file::Weight;
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};
use burn_repro_recorder::{Gradients, id_of, inner, is_capture};
use std::collections::HashSet;

/// The fields from the model down to a tensor, each with the type that has the field.
#[derive(Default)]
struct Path(Vec<(String, String)>);

impl Path {
    fn joined(&self) -> String {
        Vec::from_iter(self.0.iter().map(|(field, _)| field.as_str())).join(".")
    }

    fn is_in(&self, module: &str) -> bool {
        self.0
            .last()
            .is_some_and(|(_, container)| container.strip_prefix("Struct:") == Some(module))
    }

    fn is_running_statistic(&self) -> bool {
        self.is_in("BatchNorm")
            && self.0.last().is_some_and(|(field, _)| field.starts_with("running_"))
    }
}

/// Lets [`capture`](crate::capture()) record a model's batch norms under autodiff: `let model = recordable(Net::new(device));`.
///
/// Burn's batch norm panics there on a recording device. Without this call the model is recorded outside autodiff,
/// where neither dropout nor `detach` shows. On any other device it does nothing.
pub fn recordable<M: Module>(model: M) -> M {
    struct Statistics(Path);
    impl ModuleMapper for Statistics {
        fn enter_module(&mut self, field: &str, container: &str) {
            self.0.0.push((field.to_owned(), container.to_owned()));
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.0.pop();
        }

        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if self.0.is_running_statistic() && is_capture(&param.device()) {
                param.map(inner)
            } else {
                param
            }
        }
    }
    model.map(&mut Statistics(Path::default()))
}

#[derive(Default)]
pub(super) struct Listing {
    path: Path,
    gradients: Option<Gradients>,
    latest_flag: bool,
    /// Whether any `Dropout` of the model has a rate above 0.
    has_dropout_rate: bool,
    seen: HashSet<burn_ir::TensorId>,
    pub weights: Vec<Weight>,
    pub has_other_device: bool,
    /// The first module that is random in training, such as a dropout.
    pub random_module: Option<String>,
}

impl Listing {
    pub fn of(model: &impl Module, gradients: Option<Gradients>) -> Self {
        // A visitor is not shown a dropout's rate.
        let text = format!("{model:?}");
        let has_dropout_rate =
            text.split("Dropout { prob: ").skip(1).any(|rest| !rest.starts_with("0.0,"));
        let mut listing = Self { gradients, has_dropout_rate, ..Default::default() };
        model.visit(&mut listing);
        listing
    }
}

/// Outside autodiff, only a weight's mapper remembers this, and only `train` shows it, which a recording device refuses.
fn would_train<const D: usize>(weight: &Param<Tensor<D>>) -> bool {
    let (id, _, mapper) = weight.clone().consume();
    Param::from_mapped_value(id, Tensor::<D>::zeros([1; D], &Device::flex()), mapper)
        .train()
        .is_require_grad()
}

impl ModuleVisitor for Listing {
    fn enter_module(&mut self, field: &str, container: &str) {
        self.path.0.push((field.to_owned(), container.to_owned()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.0.pop();
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.latest_flag = flag.is_enabled();
        let is_idle =
            self.path.is_in("BatchNorm") || self.path.is_in("Dropout") && !self.has_dropout_rate;
        if self.latest_flag && !is_idle {
            self.random_module
                .get_or_insert_with(|| self.path.joined().trim_end_matches(".training").to_owned());
        }
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let value = param.val();
        let Some(id) = id_of(value.clone()) else { return self.has_other_device = true };
        if !self.seen.insert(id) {
            return;
        }
        let is_trainable =
            if value.is_autodiff() { value.is_require_grad() } else { would_train(param) };
        let gradient = self
            .gradients
            .as_mut()
            .filter(|_| is_trainable)
            .and_then(|all| id_of(all.take(&value)?));
        // A batch norm's flag comes just before its statistics.
        let is_norm_training = self.path.is_running_statistic().then_some(self.latest_flag);
        let (path, dims) = (self.path.joined(), value.dims().to_vec());
        self.weights.push(Weight { path, id, dims, is_trainable, is_norm_training, gradient });
    }
}
