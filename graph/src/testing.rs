//! Runs one layer, for the test in each op's file.

use crate::tensor::{Any, array, cast};
use crate::{File, Forward, Style, ranked};
use burn::prelude::*;
use burn::tensor::Distribution;

pub fn graph(input: &[usize], layers: &str) -> Result<crate::Net, crate::Error> {
    File::parse(&format!("input = {input:?}\nlayers = [{layers}]"))?.resolve(&Default::default())
}

/// The stated shape must be `output`, and so must that of both forms, whose values must agree.
#[track_caller]
pub fn assert_runs(input: &[usize], layers: &str, output: &[usize]) {
    let (net, device) = (graph(input, layers).unwrap(), Device::flex());
    assert_eq!(net.graph.types[0][net.graph.output].dims, output);
    let x = ranked!(input.len(), D => Tensor::<D>::random(array::<_, D>(input), Distribution::Normal(0.0, 1.0), &device));
    let x = if net.inputs[0] != crate::Draw::Normal {
        Any::Int(x.greater_elem(0.0).int())
    } else {
        Any::Float(x)
    };
    let model = net.graph.network(&device);
    let [stock, lean] = [None, Some(burn_lean::Conv::new())].map(|lean| {
        let y = Forward::new(
            net.graph.clone(),
            Style {
                substitutes: usize::MAX,
                lean,
                avoids_faults: false,
                has_dropout: false,
                autocast: None,
            },
            Vec::new(),
        )
        .run(&model, 0, vec![x.clone()], &drop);
        assert_eq!(y.shape().to_vec(), output);
        ranked!(output.len(), D => cast::<1, D>(y).reshape([-1]))
    });
    assert!(lean.all_close(stock, Some(1e-4), Some(1e-4)));
}

#[track_caller]
pub fn assert_refused(input: &[usize], layers: &str, cause: &str) {
    let error = graph(input, layers).err().expect("it was accepted").to_string();
    assert!(error.contains(cause), "{error}");
}
