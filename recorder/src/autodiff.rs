//! Enters and leaves autodiff on any device. Autodiff works on a capture device, but Burn's own
//! calls for this refuse it.

use burn::backend::{
    Autodiff, AutodiffBackend, BackendTensor, Capture, DispatchAutodiffContext,
    DispatchTensor as Raw, DispatchTensorKind as Kind,
};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;

type Tracked = Autodiff<Capture>;

fn tracked(raw: &Raw) -> Option<&<Tracked as burn::backend::BackendTypes>::FloatTensorPrimitive> {
    match &raw.kind {
        Kind::Autodiff(kind) => match &**kind {
            Kind::Capture(tensor) => Some(tensor.as_autodiff()),
            _ => None,
        },
        _ => None,
    }
}

pub(crate) fn plain(value: <Capture as burn::backend::BackendTypes>::FloatTensorPrimitive) -> Raw {
    Raw {
        kind: Kind::Capture(BackendTensor::Float(value)),
        autodiff: DispatchAutodiffContext::Disabled,
    }
}

/// `Tensor::inner`, on any device.
pub fn inner<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let raw = tensor.into_dispatch();
    match tracked(&raw) {
        Some(tensor) => Tensor::from_dispatch(plain(tensor.primitive().clone())),
        None => Tensor::<D>::from_dispatch(raw).inner(),
    }
}

/// `Tensor::autodiff`, on any device.
pub fn autodiff<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match tensor.into_dispatch() {
        Raw { kind: Kind::Capture(tensor), .. } => {
            Tensor::from_primitive::<Tracked>(Tracked::from_inner(tensor.float()))
        }
        raw => Tensor::<D>::from_dispatch(raw).autodiff(),
    }
}

/// The result of a backward pass, on any device.
pub enum Gradients {
    Real(burn::tensor::Gradients),
    Recorded(<Tracked as AutodiffBackend>::Gradients),
}

impl Gradients {
    pub fn backward(loss: Tensor<1>) -> Self {
        let root = tracked(&loss.clone().into_dispatch()).cloned();
        root.map_or_else(
            || Self::Real(loss.backward()),
            |root| Self::Recorded(Tracked::backward(root)),
        )
    }

    pub fn take<const D: usize>(&mut self, leaf: &Tensor<D>) -> Option<Tensor<D>> {
        match self {
            Self::Real(all) => leaf.grad_remove(all),
            Self::Recorded(all) => {
                Tracked::grad_remove(tracked(&leaf.clone().into_dispatch())?, all)
                    .map(plain)
                    .map(Tensor::from_dispatch)
            }
        }
    }

    pub fn of_module(self, module: &impl Module) -> GradientsParams {
        struct Collect(Gradients, GradientsParams);
        impl ModuleVisitor for Collect {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(gradient) =
                    param.is_require_grad().then(|| self.0.take(&param.val())).flatten()
                {
                    self.1.register(param.id, gradient);
                }
            }
        }
        match self {
            Self::Real(all) => GradientsParams::from_grads(all, module),
            recorded => {
                let mut collect = Collect(recorded, GradientsParams::new());
                module.visit(&mut collect);
                collect.1
            }
        }
    }
}

/// Applies a function that does not depend on the rank to each float tensor of a module.
pub fn map_weights<M: Module>(module: M, change: impl FnMut(Tensor<1>) -> Tensor<1>) -> M {
    struct Map<F>(F);
    impl<F: FnMut(Tensor<1>) -> Tensor<1>> ModuleMapper for Map<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|weight| {
                Tensor::from_dispatch(
                    self.0(Tensor::from_dispatch(weight.into_dispatch())).into_dispatch(),
                )
            })
        }
    }
    module.map(&mut Map(change))
}
