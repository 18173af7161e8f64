//! Names the layers of a model.

use burn::tensor::Tensor;
use std::cell::RefCell;
use std::fmt::Display;

/// What goes into or comes out of a [`layer`]: a float tensor, or an array or vector of them.
pub trait Tensors: sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        fn shapes(&self) -> Vec<Vec<usize>>;
    }
}

impl<const D: usize> Tensors for Tensor<D> {}
impl<const D: usize> sealed::Sealed for Tensor<D> {
    fn shapes(&self) -> Vec<Vec<usize>> {
        vec![self.shape().to_vec()]
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {}
impl<T: Tensors, const N: usize> sealed::Sealed for [T; N] {
    fn shapes(&self) -> Vec<Vec<usize>> {
        self.iter().flat_map(T::shapes).collect()
    }
}

impl<T: Tensors> Tensors for Vec<T> {}
impl<T: Tensors> sealed::Sealed for Vec<T> {
    fn shapes(&self) -> Vec<Vec<usize>> {
        self.iter().flat_map(T::shapes).collect()
    }
}

/// One call of a named layer.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerCall {
    /// The names of the enclosing layers and its own, joined by dots.
    pub path: String,
    pub outputs: Vec<Vec<usize>>,
}

#[derive(Default)]
struct Trace {
    open: Vec<String>,
    calls: Vec<LayerCall>,
}

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

/// Runs `forward` on `input` as the layer `name`. It costs nothing unless layers are being traced.
///
/// Layers nest. Give each the name of its field in the module, and it is matched with its parameters.
///
/// ```
/// use burn::{prelude::*, tensor::activation::relu};
///
/// let x = Tensor::<1>::from_floats([-1.0, 2.0], &Device::flex());
/// let y = burn_meter::layer("relu", x, relu);
/// assert_eq!(y.sum().into_scalar::<f32>(), 2.0);
/// ```
pub fn layer<I: Tensors, O: Tensors>(
    name: impl Display,
    input: I,
    forward: impl FnOnce(I) -> O,
) -> O {
    with_trace(|trace| trace.open.push(name.to_string()));
    let output = forward(input);
    with_trace(|trace| {
        trace.calls.push(LayerCall { path: trace.open.join("."), outputs: output.shapes() });
        trace.open.pop();
    });
    output
}

fn with_trace(update: impl FnOnce(&mut Trace)) {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(update));
}

/// The layers that `forward` calls, in the order in which they finish.
pub fn trace_layers(forward: impl FnOnce()) -> Vec<LayerCall> {
    let outer = TRACE.replace(Some(Trace::default()));
    forward();
    TRACE.replace(outer).unwrap_or_default().calls
}
