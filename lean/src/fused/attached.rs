//! A stage as an op in the graph.

use super::stage::{Norm, Stage, Statistics};
use super::{cpu, gpu};
use crate::cpu::{half, view::channels_last};
use crate::device::Implementation;
use crate::graph;
use crate::raw::{DynTensor, any_rank};
use burn::tensor::Tensor;

impl Stage {
    /// Runs the stage, whose weights may be tracked, and adds it to the graph. Only the kernels take a `residual`.
    pub(super) fn apply<const D: usize>(
        mut self,
        implementation: Implementation,
        x: Tensor<D>,
        residual: Option<DynTensor>,
    ) -> (DynTensor, Statistics) {
        let (x, source) = graph::split(x);
        let mut sources = vec![source];
        self.norm = self.norm.map(|norm| {
            let [(gamma, of_gamma), (beta, of_beta)] = [norm.gamma, norm.beta].map(graph::split);
            sources.extend([of_gamma, of_beta]);
            Norm { gamma, beta, ..norm }
        });
        let (residual, of_residual) = residual.map(graph::split).unzip();
        sources.extend(of_residual);
        // A pool in half precision rearranges each part as it widens it, so it needs no copy of the whole.
        let x = match implementation {
            Implementation::Cpu if self.norm.is_some() || !half::is_on_cpu(&x) => channels_last(x),
            _ => x,
        };
        let (saved, has_residual) =
            (sources.iter().any(graph::Source::is_tracked).then(|| x.clone()), residual.is_some());
        let ((y, statistics), coefficients) = match implementation {
            Implementation::Cpu => (cpu::forward(&self, x, residual), None),
            Implementation::Gpu => gpu::forward(&self, x, residual),
            Implementation::Portable(_) => (self.forward(x), None),
        };
        let y = crate::device::with_plain_strides(any_rank(y.into_dispatch()));
        let found = statistics.clone();
        // With a residual, the input alone does not tell what the activation was given.
        let gate =
            self.activation.filter(|_| has_residual).map(|activation| (activation, y.clone()));

        let y = graph::attach(sources, y, move |gradient| {
            let x = saved.expect("a tracked op saves its input");
            let (gradient, stage) = match gate {
                Some((activation, y)) => {
                    (activation.backward(y, gradient), Stage { activation: None, ..self })
                }
                None => (gradient.into_dispatch(), self),
            };
            if implementation == Implementation::Gpu {
                let of_residual = has_residual.then(|| gradient.clone());
                let own = gpu::backward(&stage, x.into_dispatch(), coefficients, gradient);
                return own.map(Some).chain([of_residual]).collect();
            }
            if implementation != Implementation::Cpu {
                return stage.backward(x, Tensor::from_dispatch(gradient));
            }
            let gradient = channels_last(Tensor::<D>::from_dispatch(gradient));
            let of_residual = has_residual.then(|| gradient.clone().into_dispatch());
            let mut flow = cpu::backward(&stage, x, statistics, gradient);
            flow.push(of_residual);
            flow
        });
        (y, found)
    }
}
