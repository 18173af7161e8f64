//! An LSTM or a GRU over a whole sequence, as one op.
//!
//! Both cells have four gates here, side by side. An LSTM's are input, forget, output and candidate. A GRU's are
//! update, reset, and the two halves of its candidate: that of the input, and that of the hidden state. Each step
//! also carries one value for each unit to the next: an LSTM its cell, and a GRU its hidden state.

mod cpu;
mod gpu;
mod portable;

use crate::branches;
use crate::device::{Call, CpuKernel, F32_AND_HALF, GpuKernel, Implementation, Kernels, select};
use crate::graph::{self, Source};
use crate::linear::{column_sums, matmul, matrix, weight_gradient};
use crate::raw::{DynTensor, Flow, Raw, any_rank, exactly, reshaped};
use crate::weight::dense;
use burn::nn::activation::Activation;
use burn::nn::{GateController, Gru, Linear, Lstm, LstmState};
use burn::tensor::{DType, Tensor};

const KERNELS: Kernels = Kernels { op: "an LSTM or a GRU", cpu: &[DType::F32], gpu: F32_AND_HALF };
const GATES: usize = 4;

/// The sizes and settings of one call.
#[derive(Clone, Copy, Debug)]
struct Scan {
    is_lstm: bool,
    is_reversed: bool,
    batch: usize,
    tokens: usize,
    units: usize,
}

impl Scan {
    /// The tokens in the order in which the forward pass reads them.
    fn steps(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.tokens)
            .map(move |step| if self.is_reversed { self.tokens - 1 - step } else { step })
    }
}

/// `x` is `[batch, tokens, width]`, whatever the module's own order.
pub(crate) fn lstm(
    module: &Lstm,
    x: Tensor<3>,
    state: Option<LstmState<2>>,
    is_reversed: bool,
) -> (Tensor<3>, LstmState<2>) {
    let is_usual = matches!(
        (&module.gate_activation, &module.cell_activation, &module.hidden_activation),
        (Activation::Sigmoid(_), Activation::Tanh(_), Activation::Tanh(_))
    );
    let call = Call::from(&x)
        .unless(!is_usual, "other activations than sigmoid and tanh")
        .unless(module.clip.is_some(), "clipping")
        .unless(module.input_forget, "a coupled forget gate");
    let (implementation, scan) =
        (select(&KERNELS, call), checked(&x, &module.input_gate, true, is_reversed));
    let (Implementation::Cpu | Implementation::Gpu, Some(forget_gate)) =
        (implementation, &module.forget_gate)
    else {
        return portable::lstm(module, x, state, is_reversed);
    };
    let gates = [&module.input_gate, forget_gate, &module.output_gate, &module.cell_gate];
    let layers = [
        gates.map(|gate| Some(&gate.input_transform)),
        gates.map(|gate| Some(&gate.hidden_transform)),
    ];
    let (hidden, cell) = state.map(|state| (state.hidden, state.cell)).unzip();
    let [y, hidden, cell] = run(implementation, scan, layers, x, [hidden, cell]);
    (
        Tensor::from_dispatch(y),
        LstmState::new(Tensor::from_dispatch(cell), Tensor::from_dispatch(hidden)),
    )
}

/// The outputs, and the last hidden state.
pub(crate) fn gru(
    module: &Gru,
    x: Tensor<3>,
    state: Option<Tensor<2>>,
    is_reversed: bool,
) -> (Tensor<3>, Tensor<2>) {
    let is_usual = matches!(
        (&module.gate_activation, &module.hidden_activation),
        (Activation::Sigmoid(_), Activation::Tanh(_))
    );
    let call = Call::from(&x)
        .unless(!is_usual, "other activations than sigmoid and tanh")
        .unless(module.clip.is_some(), "clipping")
        .unless(!module.reset_after, "a reset before the matmul");
    let (implementation, scan) =
        (select(&KERNELS, call), checked(&x, &module.update_gate, false, is_reversed));
    if let Implementation::Portable(_) = implementation {
        return portable::gru(module, x, state, is_reversed);
    }
    let gates = [&module.update_gate, &module.reset_gate, &module.new_gate];
    let [update, reset, new] = gates.map(|gate| Some(&gate.input_transform));
    let of_input = [update, reset, new, None];
    let [update, reset, new] = gates.map(|gate| Some(&gate.hidden_transform));
    let [y, hidden, _] = run(
        implementation,
        scan,
        [of_input, [update, reset, None, new]],
        x,
        [state.clone(), state],
    );
    (Tensor::from_dispatch(y), Tensor::from_dispatch(hidden))
}

fn checked(x: &Tensor<3>, gate: &GateController, is_lstm: bool, is_reversed: bool) -> Scan {
    let (dims @ [batch, tokens, width], [inputs, units]) =
        (x.dims(), gate.input_transform.weight.dims());
    assert!(
        width == inputs && !dims.contains(&0),
        "the input {dims:?} does not fit a layer of {inputs} inputs"
    );
    Scan { is_lstm, is_reversed, batch, tokens, units }
}

/// The four gates' matrices for the input or for the hidden state, off the graph. A missing one is zeros.
struct Matrices([Option<Tensor<2>>; GATES]);

impl Matrices {
    /// It is made for each pass, so that the backward pass saves no copy of the weights.
    fn side_by_side(&self) -> Tensor<2> {
        let zeros = || self.0[0].as_ref().expect("every cell has a first gate").zeros_like();
        Tensor::from_dispatch(joined(self.0.iter().map(|own| own.clone().unwrap_or_else(zeros)), 1))
    }
}

fn joined<const D: usize>(parts: impl Iterator<Item = Tensor<D>>, axis: usize) -> Raw {
    branches::whole(parts.map(Tensor::into_dispatch).collect(), axis)
}

/// Which gradient each of the op's weights gets.
enum Place {
    /// Of the input's (0) or the hidden state's (1) matrices, and of this gate.
    Matrix(usize, usize),
    Bias(usize),
}

/// Gives the outputs, the last hidden state and the last carried value. `state` has the first of those two.
fn run(
    implementation: Implementation,
    scan: Scan,
    layers: [[Option<&Linear>; GATES]; 2],
    x: Tensor<3>,
    state: [Option<Tensor<2>>; 2],
) -> [Raw; 3] {
    let Scan { batch, tokens, units, .. } = scan;
    let (x, of_x) = graph::split(x);
    let (shape, rows, device, dtype) = (x.shape(), batch * tokens, x.device(), x.dtype());
    let zeros = move || Tensor::<2>::zeros([batch, units], (&device, dtype));
    let (wants_x, has_state, mut sources) = (of_x.is_tracked(), state[0].is_some(), vec![of_x]);
    let [first_hidden, first_carried] = state.map(|given| {
        let (given, source) = given.map(graph::split).unzip();
        sources.extend(source);
        let own = given.unwrap_or_else(&zeros);
        assert!(
            own.dims() == [batch, units],
            "the state {:?} must be {:?}",
            own.dims(),
            [batch, units]
        );
        own
    });

    let (mut places, mut biases) = (Vec::new(), [const { None::<Tensor<1>> }; GATES]);
    let mut matrices = [(); 2].map(|()| Matrices([const { None }; GATES]));
    for (side, gate) in (0..2).flat_map(|side| (0..GATES).map(move |gate| (side, gate))) {
        let Some(layer) = layers[side][gate] else { continue };
        let (weight, of_weight) = graph::split(dense(&layer.weight));
        let (bias, of_bias) = layer.bias.as_ref().map(dense).map(graph::split).unzip();
        matrices[side].0[gate] = Some(weight);
        biases[gate] = biases[gate].take().into_iter().chain(bias).reduce(Tensor::add);
        for (source, place) in
            [(Some(of_weight), Place::Matrix(side, gate)), (of_bias, Place::Bias(gate))]
        {
            places.extend(source.as_ref().map(|source| source.is_tracked().then_some(place)));
            sources.extend(source);
        }
    }
    let bias = biases.iter().flatten().next().cloned().map(|like| {
        any_rank(joined(biases.into_iter().map(|own| own.unwrap_or_else(|| like.zeros_like())), 0))
    });

    let x = matrix(any_rank(x.into_dispatch()), [rows, shape[2]]);
    let gates = matmul((x.clone(), false), (matrices[0].side_by_side(), false), bias);
    let inputs = [gates, matrices[1].side_by_side(), first_hidden.clone(), first_carried]
        .map(Tensor::into_dispatch);
    let [gates, carried, y, last_hidden, last_carried] = exactly(match implementation {
        Implementation::Cpu => cpu::Forward(scan).launch(inputs),
        _ => gpu::Forward(scan).launch(inputs),
    });
    let outputs = vec![y.clone(), last_hidden, last_carried];
    if !sources.iter().any(Source::is_tracked) {
        return exactly(graph::attach_many(sources, outputs, |_| Vec::new()));
    }

    let trains = |side: usize| {
        places.iter().flatten().any(|place| matches!(place, Place::Matrix(own, _) if *own == side))
    };
    let (x, trains_hidden) = (trains(0).then_some(x), trains(1));
    // What a GRU has carried is already its earlier hidden states.
    let y = (scan.is_lstm && trains_hidden).then_some(y);
    let backward = move |flow: Flow| {
        let [of_y, of_hidden, of_carried] = exactly(flow);
        let of_y = of_y
            .unwrap_or_else(|| zeros().unsqueeze_dim::<3>(1).repeat_dim(1, tokens).into_dispatch());
        let [of_hidden, of_carried] =
            [of_hidden, of_carried].map(|own| own.unwrap_or_else(|| zeros().into_dispatch()));
        let earlier = (!scan.is_lstm && trains_hidden).then(|| carried.clone());
        let inputs = [
            gates,
            matrices[1].side_by_side().into_dispatch(),
            of_hidden,
            of_carried,
            carried,
            of_y,
        ];
        let [of_gates, of_hidden, of_carried] = exactly(match implementation {
            Implementation::Cpu => cpu::Backward(scan).launch(inputs),
            _ => gpu::Backward(scan).launch(inputs),
        });
        let of_gates = Tensor::<2>::from_dispatch(of_gates);

        let earlier =
            earlier.or(y.map(|y| earlier_states(scan, Tensor::from_dispatch(y), first_hidden)));
        let earlier = earlier.map(|own| matrix(any_rank(own), [rows, units]));
        let of_matrices =
            [x, earlier].map(|input| Some(weight_gradient(input?, of_gates.clone(), false)));
        let wants_bias = places.iter().flatten().any(|place| matches!(place, Place::Bias(_)));
        let of_bias = wants_bias.then(|| column_sums(&of_gates));
        let of_x =
            wants_x.then(|| matmul((of_gates, false), (matrices[0].side_by_side(), true), None));
        let of_x = of_x.map(|own| reshaped::<3>(own.into_dispatch(), &shape).into_dispatch());
        let of_weights = places.into_iter().map(|place| {
            Some(match place? {
                Place::Matrix(side, gate) => {
                    of_matrices[side].clone()?.narrow(1, gate * units, units).into_dispatch()
                }
                Place::Bias(gate) => {
                    of_bias.clone()?.narrow(0, gate * units, units).into_dispatch()
                }
            })
        });
        let of_state = [of_hidden, of_carried].into_iter().filter(|_| has_state).map(Some);
        [of_x].into_iter().chain(of_state).chain(of_weights).collect()
    };
    exactly(graph::attach_many(sources, outputs, backward))
}

/// The hidden state that each token's step started from.
fn earlier_states(scan: Scan, y: Tensor<3>, first: Tensor<2>) -> Raw {
    let first: DynTensor = any_rank(first.unsqueeze_dim::<3>(1).into_dispatch());
    if scan.tokens == 1 {
        return first.into_dispatch();
    }
    let others = any_rank(y.narrow(1, scan.is_reversed.into(), scan.tokens - 1).into_dispatch());
    joined(if scan.is_reversed { [others, first] } else { [first, others] }.into_iter(), 1)
}
