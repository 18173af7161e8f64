//! Lets a whole training step run on `Device::capture`, which records ops and computes nothing.
//!
//! Burn's autodiff works on that device, but the calls that enter and leave it refuse to, so those
//! are done here by hand. The CPU kernels record a [`Kernel`] with their scratch in place of running.

use crate::graph::{Raw, any_rank};
use burn::backend::{
    Autodiff, AutodiffBackend, BackendTensor, Capture, DispatchAutodiffContext, DispatchDevice,
    DispatchTensorKind as Kind,
};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor};
use burn_ir::{CustomOpIr, OperationIr, ScalarIr, TensorIr};
use burn_router::RouterClient;
use std::cell::Cell;

type Tracked = Autodiff<Capture>;

thread_local! {
    /// The device that a capture stands in for: `None` is the CPU, and a GPU gives its largest buffer.
    pub static GPU_BUFFER: Cell<Option<u64>> = const { Cell::new(None) };
}

pub fn is_dry(device: &Device) -> bool {
    matches!(device.clone().inner().as_dispatch(), DispatchDevice::Capture(_))
}

fn tracked(raw: &Raw) -> Option<&<Tracked as burn::backend::BackendTypes>::FloatTensorPrimitive> {
    match &raw.kind {
        Kind::Autodiff(kind) => match &**kind {
            Kind::Capture(tensor) => Some(tensor.as_autodiff()),
            _ => None,
        },
        _ => None,
    }
}

fn plain(value: <Capture as burn::backend::BackendTypes>::FloatTensorPrimitive) -> Raw {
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

/// What a backward pass found, on any device.
pub enum Found {
    Real(burn::tensor::Gradients),
    Dry(<Tracked as AutodiffBackend>::Gradients),
}

impl Found {
    pub fn backward(loss: Tensor<1>) -> Self {
        let root = tracked(&loss.clone().into_dispatch()).cloned();
        root.map_or_else(|| Self::Real(loss.backward()), |root| Self::Dry(Tracked::backward(root)))
    }

    pub fn take<const D: usize>(&mut self, leaf: &Tensor<D>) -> Option<Tensor<D>> {
        match self {
            Self::Real(all) => leaf.grad_remove(all),
            Self::Dry(all) => Tracked::grad_remove(tracked(&leaf.clone().into_dispatch())?, all)
                .map(plain)
                .map(Tensor::from_dispatch),
        }
    }

    pub fn of_module(self, module: &impl Module) -> GradientsParams {
        struct Collect(Found, GradientsParams);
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
            dry => {
                let mut collect = Collect(dry, GradientsParams::new());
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
                Tensor::from_dispatch(self.0(any_rank(weight.into_dispatch())).into_dispatch())
            })
        }
    }
    module.map(&mut Map(change))
}

/// How a recorded kernel uses memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kernel {
    pub scratch: u64,
    pub is_channels_last: bool,
    /// This many inputs, from the first, can become the output if nothing else holds them.
    pub reusable: u64,
    /// The output is the first input itself, if that is already laid out so.
    pub only_rearranges: bool,
}

const KERNEL: &str = "burn-lean";

/// A recording shows no drops, so a tensor that outlives its last use is read once more.
pub(crate) fn still_held(tensor: Raw) {
    let values = inner(any_rank(tensor)).into_dispatch();
    drop(Kernel::default().record(vec![values], [0]));
}

impl Kernel {
    pub fn of(op: &CustomOpIr) -> Option<Self> {
        use ScalarIr::{Bool, UInt};
        match (op.id.as_str(), &op.scalars[..]) {
            (
                KERNEL,
                &[UInt(scratch), Bool(is_channels_last), UInt(reusable), Bool(only_rearranges)],
            ) => Some(Self { scratch, is_channels_last, reusable, only_rearranges }),
            _ => None,
        }
    }

    pub(crate) fn record<const D: usize>(self, inputs: Vec<Raw>, output: [usize; D]) -> Tensor<D> {
        use ScalarIr::{Bool, UInt};
        let device = any_rank(inputs[0].clone()).device();
        let scalars = vec![
            UInt(self.scratch),
            Bool(self.is_channels_last),
            UInt(self.reusable),
            Bool(self.only_rearranges),
        ];
        Tensor::from_dispatch(record(&device, KERNEL, scalars, inputs, &output))
    }
}

/// Records an op of the caller's own on a capture device.
pub fn record(
    device: &Device,
    id: &'static str,
    scalars: Vec<ScalarIr>,
    inputs: Vec<Raw>,
    output: &[usize],
) -> Raw {
    let device = device.clone().inner();
    let DispatchDevice::Capture(capture) = device.as_dispatch() else {
        unreachable!("only a capture device records")
    };
    let client = client_of::<Capture>(capture);
    let to_ir = |raw| match inner(any_rank(raw)).into_dispatch().kind {
        Kind::Capture(tensor) => tensor.float().into_ir(),
        _ => unreachable!("tensors of one op share a device"),
    };
    let inputs: Vec<TensorIr> = inputs.into_iter().map(to_ir).collect();
    let output = TensorIr::uninit(
        client.create_empty_handle(),
        output.to_vec().into(),
        device.settings().float_dtype.into(),
    );
    plain(
        client
            .register(OperationIr::Custom(CustomOpIr::with_scalars(
                id,
                &inputs,
                &[output],
                scalars,
            )))
            .remove(0),
    )
}

/// Names the channel of the capture backend, which Burn does not export.
trait Routed {
    type Channel: burn_router::RouterChannel;
}

impl<C: burn_router::RouterChannel> Routed for burn_router::BackendRouter<C> {
    type Channel = C;
}

fn client_of<B: Routed>(
    device: &<B::Channel as burn_router::RouterChannel>::Device,
) -> burn_router::Client<B::Channel> {
    burn_router::get_client::<B::Channel>(device)
}
