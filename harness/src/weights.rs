//! Walks a module's tensors by name.

use burn::backend::{Dispatch, ops::FloatTensorOps};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Slice, Tensor};

/// One float tensor of a module.
pub(crate) struct Weight {
    /// Field names joined by dots.
    pub path: String,
    pub id: ParamId,
    pub dims: Vec<usize>,
    pub is_running_statistic: bool,
    /// With its rank erased.
    pub value: Tensor<1>,
}

pub(crate) fn erase_rank<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    Tensor::from_dispatch(tensor.into_dispatch())
}

/// Visiting a parameter also initialises it, which Burn would leave to the first forward pass.
pub(crate) fn weights(module: &impl Module) -> Vec<Weight> {
    #[derive(Default)]
    struct List(Vec<String>, Vec<Weight>);
    impl ModuleVisitor for List {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.0.push(if container.starts_with("Enum:") {
                String::new()
            } else {
                name.to_owned()
            });
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let names: Vec<&str> =
                self.0.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
            self.1.push(Weight {
                path: names.join("."),
                id: param.id,
                dims: param.dims().to_vec(),
                is_running_statistic: names.last().is_some_and(|name| name.starts_with("running_")),
                value: erase_rank(param.val()),
            });
        }
    }
    let mut list = List::default();
    module.visit(&mut list);
    list.1
}

/// Each trainable parameter's path and number of elements. Burn's `num_params` would add running statistics.
pub fn trainable(module: &impl Module) -> Vec<(String, u64)> {
    let sized = |weight: Weight| (weight.path, weight.dims.iter().product::<usize>() as u64);
    weights(module).into_iter().filter(|weight| !weight.is_running_statistic).map(sized).collect()
}

/// Replaces each tensor, in the order of [`weights`], by the flat one that `next` gives.
pub(crate) fn replace<M: Module>(module: M, next: impl FnMut(Tensor<1>) -> Tensor<1>) -> M {
    struct Replace<F>(F);
    impl<F: FnMut(Tensor<1>) -> Tensor<1>> ModuleMapper for Replace<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| {
                let (dims, is_trained) = (old.dims(), old.is_require_grad());
                self.0(old.detach().set_require_grad(false).reshape([-1]))
                    .reshape(dims)
                    .set_require_grad(is_trained)
            })
        }
    }
    module.map(&mut Replace(next))
}

/// Of a tensor whose rank is erased. Reading it shows whether the whole tensor was computed, and
/// unlike a sum it needs no scratch.
pub(crate) fn first_element(tensor: Tensor<1>) -> Tensor<1> {
    let corner = vec![Slice::from(0..1); tensor.shape().len()];
    let element = Dispatch::float_slice(tensor.inner().into_dispatch(), &corner);
    Tensor::from_dispatch(Dispatch::float_reshape(element, [1].into()))
}
