//! A stage as an op in the graph.

use super::cpu;
use super::stage::{Norm, Stage, Statistics};
use crate::cpu::{halves, view::channels_last};
use crate::raw::any_rank;
use crate::{device, graph};
use burn::tensor::Tensor;

impl Stage {
    /// Its weights may be tracked here. Only the CPU kernels take a `residual`.
    pub(super) fn apply<const D: usize>(
        mut self,
        x: Tensor<D>,
        residual: Option<Tensor<1>>,
    ) -> (Tensor<1>, Statistics) {
        let (x, source) = graph::split(x);
        let mut sources = vec![source];
        self.norm = self.norm.map(|norm| {
            let [(gamma, of_gamma), (beta, of_beta)] = [norm.gamma, norm.beta].map(graph::split);
            sources.extend([of_gamma, of_beta]);
            Norm { gamma, beta, ..norm }
        });
        let (residual, of_residual) = residual.map(graph::split).unzip();
        sources.extend(of_residual);
        let is_tuned = device::takes(&x);
        // A pool of halves rearranges each part as it widens it.
        let is_laid_out = is_tuned && (self.norm.is_some() || !halves::takes(&x));
        let x = if is_laid_out { channels_last(x) } else { x };
        let (kept, has_residual) =
            (sources.iter().any(graph::Source::is_tracked).then(|| x.clone()), residual.is_some());
        let (y, statistics) =
            if is_tuned { cpu::forward(&self, x, residual) } else { self.forward(x) };
        let (y, found) = (any_rank(y.into_dispatch()), statistics.clone());
        // With a residual, the input alone does not tell what the activation was given.
        let gate =
            self.activation.filter(|_| has_residual).map(|activation| (activation, y.clone()));

        let y = graph::attach(sources, y, move |gradient| {
            let x = kept.expect("what is tracked keeps its input");
            let (gradient, stage) = match gate {
                Some((activation, y)) => {
                    (activation.backward(y, gradient), Stage { activation: None, ..self })
                }
                None => (gradient.into_dispatch(), self),
            };
            if !is_tuned {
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
