//! Random values, drawn anew in each pass. With `p` they are a mask like dropout's, which in inference is its mean.

use super::prelude::*;
use burn::tensor::Distribution;

inventory::submit!(Kind { names: "noise", parse });

#[derive(Debug)]
struct Noise {
    shape: Vec<Size>,
    distribution: Distribution,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.is_source = true;
    let (shape, keys) = (layer.keys.shape("shape"), &mut layer.keys);
    let chance = keys.read(&["p"], "from 0 to 1", |keys, value| {
        keys.real(value).filter(|p| (0.0..=1.0).contains(p))
    });
    let kinds = [
        ("normal", Distribution::Normal(0.0, 1.0)),
        ("uniform", Distribution::Default),
        ("bernoulli", Distribution::Bernoulli(chance.unwrap_or(0.5))),
    ];
    let distribution =
        keys.choice("kind", &kinds).unwrap_or(kinds[if chance.is_some() { 2 } else { 0 }].1);
    Arc::new(Noise { shape: keys.need("shape", shape), distribution })
}

impl Op for Noise {
    fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(&*self.shape)
    }

    bare!(Traits { differs_in_training: true, ..Traits::keeping(0) });

    fn stock(&self, call: Call) -> Vec<Any> {
        let (len, fixed) = (
            [product(&self.shape).get()],
            if let Distribution::Bernoulli(p) = self.distribution { p } else { 1.0 },
        );
        let is_mask = matches!(self.distribution, Distribution::Bernoulli(_));
        let flat = if call.has_dropout && (call.device.is_autodiff() || !is_mask) {
            Floats::random(len, self.distribution, call.device)
        } else {
            Floats::full(len, fixed, call.device)
        };
        vec![reshaped(flat, call.output).into()]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let (draw, fixed) = match self.distribution {
            Distribution::Bernoulli(p) => (format!("bernoulli_({p:?})"), p),
            Distribution::Normal(..) => ("normal_()".to_owned(), 1.0),
            _ => ("uniform_()".to_owned(), 1.0),
        };
        let is_mask = matches!(self.distribution, Distribution::Bernoulli(_));
        let mask = if is_mask { ", is_mask=True" } else { "" };
        call.field = Some(format!("Noise(lambda empty: empty.{draw}, {fixed:?}{mask})"));
        format!("$m({})", call.output)
    }

    fn rust(&self, _: &mut Rust) -> String {
        let Self { shape, distribution } = self;
        let tensor = format!("Tensor::<{}>", shape.len());
        let drawn = format!(
            "{tensor}::random({shape:?}, burn::tensor::Distribution::{distribution:?}, device)"
        );
        match distribution {
            Distribution::Bernoulli(p) => format!(
                "if device.is_autodiff() {{ {drawn} }} else {{ {tensor}::full({shape:?}, {p:?}, device) }}"
            ),
            _ => drawn,
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'noise', shape = [2, 1], p = 0.9 }, { op = 'mul', with = 'input' }",
        &[2, 3],
    );
}

#[test]
fn a_mask_is_random_only_in_training() {
    use crate::{Any, Forward, Style};
    let layers = "{ op = 'noise', shape = [1, 64], p = 0.25 }, { op = 'mul', with = 'input' }";
    let net = crate::testing::graph(&[1, 64], layers).unwrap();
    let values = |device: burn::tensor::Device| -> Vec<f32> {
        let style = Style {
            substitutes: 0,
            lean: None,
            avoids_faults: false,
            has_dropout: true,
            autocast: None,
        };
        let (model, x) = (net.graph.network(&device), Tensor::<2>::ones([1, 64], &device));
        let y = Forward::new(net.graph.clone(), style, Vec::new()).run(
            &model,
            0,
            vec![Any::from(x)],
            &drop,
        );
        cast::<1, 2>(y).try_into_vec_as().unwrap()
    };
    let device = burn::tensor::Device::flex();
    assert!(values(device.clone().autodiff()).iter().all(|value| [0.0, 1.0].contains(value)));
    assert_eq!(values(device), [0.25; 64]);
}
