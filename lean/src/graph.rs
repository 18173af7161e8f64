//! Adds an op with a hand-written backward pass to Burn's autodiff graph.
//!
//! Burn fixes an op's number of inputs at compile time and gives it one output. Here a chain of
//! two-input nodes depends on all the inputs, and the last of them hands out all the gradients.

use crate::raw::{Flow, Raw, any_rank};
use crate::{deferral, device};
use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensorKind, Flex,
    TensorMetadata,
};
use burn::tensor::{Device, Tensor};
use std::sync::{Arc, Mutex, PoisonError};

/// A tensor's place in the graph, without its values.
pub(crate) struct Source {
    /// `None` if no gradient flows to it.
    node: Option<NodeGuard>,
    is_leaf: bool,
    is_autodiff: Option<burn::backend::DispatchAutodiffContext>,
    shape: burn::tensor::Shape,
    dtype: burn::tensor::DType,
}

impl Source {
    pub fn is_tracked(&self) -> bool {
        self.node.is_some()
    }

    pub fn is_autodiff(&self) -> bool {
        self.is_autodiff.is_some()
    }

    pub fn id(&self) -> Option<NodeId> {
        self.node.as_ref().map(NodeGuard::id)
    }
}

/// Separates a tensor's values from its place in the graph.
pub(crate) fn split<const D: usize>(tensor: Tensor<D>) -> (Tensor<D>, Source) {
    let (is_tracked, is_leaf) = (tensor.is_tracked(), tensor.is_require_grad());
    let raw = tensor.clone().into_dispatch();
    let node = match &raw.kind {
        DispatchTensorKind::Autodiff(kind) if is_tracked => Some(match &**kind {
            DispatchTensorKind::Flex(tensor) => tensor.as_autodiff().node(),
            DispatchTensorKind::Capture(tensor) => tensor.as_autodiff().node(),
            #[cfg(feature = "cubecl")]
            DispatchTensorKind::Cube(tensor) => tensor.as_autodiff().node(),
            _ => unsupported(),
        }),
        _ => None,
    };
    let is_autodiff = tensor.is_autodiff().then_some(raw.autodiff);
    (
        device::inner(tensor),
        Source { node, is_leaf, is_autodiff, shape: raw.shape(), dtype: raw.dtype() },
    )
}

fn unsupported() -> ! {
    panic!("burn-lean was built without this backend: enable its `cuda` or `wgpu` feature")
}

/// Makes `output` the result of an op on `inputs`, whose gradients `backward` computes.
pub(crate) fn attach<const D: usize>(
    inputs: Vec<Source>,
    output: Tensor<D>,
    backward: impl FnOnce(Tensor<D>) -> Flow + Send + 'static,
) -> Tensor<D> {
    let backward = move |mut flow: Flow| match flow.pop().flatten() {
        Some(gradient) => {
            let plain = |raw| device::with_plain_strides(any_rank(raw)).into_dispatch();
            let gradients = backward(Tensor::from_dispatch(gradient));
            gradients.into_iter().map(|own| own.map(plain)).collect()
        }
        None => Vec::new(),
    };
    Tensor::from_dispatch(attach_many(inputs, vec![output.into_dispatch()], backward).remove(0))
}

/// [`attach`] for any number of outputs.
pub(crate) fn attach_many(
    inputs: Vec<Source>,
    outputs: Vec<Raw>,
    backward: impl FnOnce(Flow) -> Flow + Send + 'static,
) -> Vec<Raw> {
    let Some(context) = inputs.iter().find_map(|input| input.is_autodiff) else { return outputs };
    let attached = match outputs.first().map(|output| &output.kind) {
        _ if !inputs.iter().any(Source::is_tracked) => {
            outputs.into_iter().map(|raw| device::autodiff(any_rank(raw)).into_dispatch()).collect()
        }
        Some(DispatchTensorKind::Capture(_)) => {
            register::<burn::backend::Capture>(inputs, outputs, Box::new(backward))
        }
        Some(DispatchTensorKind::Flex(_)) => register::<Flex>(inputs, outputs, Box::new(backward)),
        #[cfg(feature = "cubecl")]
        Some(DispatchTensorKind::Cube(_)) => {
            register::<burn::backend::Cube>(inputs, outputs, Box::new(backward))
        }
        Some(_) => unsupported(),
        None => outputs,
    };
    attached.into_iter().map(|raw| Raw { autodiff: context, ..raw }).collect()
}

/// Runs a backward pass that starts from the given gradients of several tensors.
pub(crate) fn backward_from(seeds: Vec<(Raw, Raw)>) -> Option<device::Gradients> {
    let (outputs, gradients): (Vec<Raw>, Flow) =
        seeds.into_iter().map(|(output, gradient)| (output, Some(gradient))).unzip();
    let device = any_rank(outputs.first()?.clone()).device().inner();
    let without_values = |output| {
        let (values, source) = split(any_rank(output));
        device::release(values.into_dispatch());
        source
    };
    let sources = outputs.into_iter().map(without_values).collect();
    let root = attach(sources, Tensor::<1>::empty([1], &device), |_| gradients);
    root.is_tracked().then(|| device::Gradients::backward(root))
}

type Primitive<B> = <B as burn::backend::BackendTypes>::FloatTensorPrimitive;
type Action<B> = Box<dyn FnOnce(Option<Primitive<B>>, &mut Gradients) + Send>;

/// A node that runs `action` in the backward pass, with its own gradient if it is an output.
struct Node<B: Backend> {
    is_output: bool,
    action: Option<Action<B>>,
}

impl<B: Backend> std::fmt::Debug for Node<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("burn_lean::Node")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Node<B> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let own = self.is_output.then(|| gradients.consume::<B>(&ops.node));
        if let Some(action) = self.action {
            action(own, gradients);
        }
    }
}

impl<B: Backend> Node<B> {
    fn after<const N: usize>(
        self,
        parents: [NodeGuard; N],
        value: FloatTensor<B>,
    ) -> FloatTensor<Autodiff<B>> {
        Backward::<B, N>::prepare::<NoCheckpointing>(self, parents).compute_bound().stateless(value)
    }
}

fn register<B: Backend>(
    inputs: Vec<Source>,
    outputs: Vec<Raw>,
    backward: Box<dyn FnOnce(Flow) -> Flow + Send>,
) -> Vec<Raw>
where
    Raw: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let unwrap = |raw| match <Raw as DispatchKindConversion<B>>::try_into_backend(raw) {
        Ok(tensor) => tensor.float(),
        Err(mismatch) => panic!("tensors of one op must share a device: {mismatch}"),
    };
    let wrap =
        |value| <Raw as DispatchKindConversion<B>>::from_backend(BackendTensor::Float(value));
    let wrap_tracked = |value: FloatTensor<Autodiff<B>>| {
        <Raw as DispatchKindConversion<Autodiff<B>>>::from_backend(BackendTensor::Float(value))
    };

    let device: Device = any_rank(outputs[0].clone()).device();
    let targets: Vec<_> = inputs
        .iter()
        .map(|input| (input.id(), input.is_leaf, input.shape.clone(), input.dtype))
        .collect();
    let hand_out = move |of_outputs: Flow, gradients: &mut Gradients| {
        let mut of_inputs = backward(of_outputs).into_iter();
        for (id, is_leaf, shape, dtype) in targets {
            let gradient = of_inputs.next().flatten();
            let Some(id) = id else { continue };
            // An op upstream waits for a gradient, even if nothing here depended on it.
            let zeros = || zeros(shape, dtype, &device);
            let due = match is_leaf {
                true => gradient.and_then(|gradient| deferral::deliver(id, gradient)),
                false => Some(gradient.unwrap_or_else(zeros)),
            };
            if let Some(gradient) = due {
                gradients.register::<B>(id, unwrap(gradient));
            }
        }
    };

    let mut outputs: Vec<_> = outputs.into_iter().map(unwrap).collect();
    let link = || Node::<B> { is_output: false, action: None };
    let parents = inputs.into_iter().filter_map(|input| input.node);
    let chain =
        parents.reduce(|chain, next| link().after([chain, next], outputs[0].clone()).node());
    let Some(chain) = chain else { return Vec::new() };

    if outputs.len() == 1 {
        let action: Action<B> = Box::new(move |own, all| hand_out(vec![own.map(wrap)], all));
        let node = Node::<B> { is_output: true, action: Some(action) };
        return vec![wrap_tracked(node.after([chain], outputs.remove(0)))];
    }
    // Each output leaves its gradient here for the hub, which runs after all of them.
    let arrived = Arc::new(Mutex::new(vec![None; outputs.len()]));
    let collected = arrived.clone();
    let action: Action<B> = Box::new(move |_, all| {
        let flow = std::mem::take(&mut *collected.lock().unwrap_or_else(PoisonError::into_inner));
        hand_out(flow, all);
    });
    let hub =
        Node::<B> { is_output: false, action: Some(action) }.after([chain], outputs[0].clone());
    let output = |(index, value): (usize, FloatTensor<B>)| {
        let arrived = arrived.clone();
        let action: Action<B> = Box::new(move |own, _| {
            arrived.lock().unwrap_or_else(PoisonError::into_inner)[index] = own.map(wrap);
        });
        wrap_tracked(Node::<B> { is_output: true, action: Some(action) }.after([hub.node()], value))
    };
    outputs.into_iter().enumerate().map(output).collect()
}

fn zeros(shape: burn::tensor::Shape, dtype: burn::tensor::DType, device: &Device) -> Raw {
    use burn::backend::{Dispatch, ops::FloatTensorOps};
    Dispatch::float_zeros(shape, device.as_dispatch(), dtype.into())
}
