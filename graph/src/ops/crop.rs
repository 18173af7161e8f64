//! Cuts the spatial axes down around their centre.

use super::prelude::*;

inventory::submit!(Kind { names: "crop", parse });

#[derive(Debug)]
struct Crop {
    /// Empty where a second operand has the sizes.
    size: Vec<Size>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let size = layer.keys.sizes(&["size"], layer.rank.saturating_sub(2));
    layer.like.extend(layer.keys.text(&["to", "with", "like"]));
    if size.is_some() != layer.like.is_empty() {
        layer.keys.refuse("size", "give either `size`, or `to` with the name of a tensor".into());
    }
    Arc::new(Crop { size: size.unwrap_or_default() })
}

fn centre(call: &Call) -> Vec<std::ops::Range<usize>> {
    call.input.iter().zip(call.output).map(|(own, cut)| (own - cut) / 2..(own + cut) / 2).collect()
}

impl Op for Crop {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require_spatial(x)?;
        let size =
            inputs.get(1).map_or(&self.size[..], |like| like.sizes.get(2..).unwrap_or_default());
        let fits = size.len() == x.len() - 2
            && size.iter().zip(&x[2..]).all(|(size, own)| size.get() <= *own);
        require(fits, || format!("{} cannot be cropped to {}", show(x), show(&values(size))))?;
        floats([&inputs[0].sizes[..2], size].concat())
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let (x, centre) = (call.floats(), centre(&call));
        vec![ranked!(centre.len(), D => cast::<1, D>(x).slice(std::array::from_fn::<_, D, _>(|axis| centre[axis].clone()))).into()]
    }

    fn lean(&self, _: usize) -> Lean<'_> {
        Lean::Piece(
            "",
            Box::new(|mut call| match burn_lean::branches::crop(call.floats(), &centre(&call)) {
                Ok(y) => vec![y.into()],
                Err(x) => self.stock(Call { inputs: vec![x.into()], ..call }),
            }),
        )
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let (x, shape) = (&call.inputs[0], &call.output);
        format!("{x}[tuple(slice((n - m) // 2, (n + m) // 2) for n, m in zip({x}.shape, {shape}))]")
    }

    fn rust(&self, call: &mut Rust) -> String {
        let ranges = call.of_shapes(|dims| {
            let centre = |(x, y): (&Size, &Size)| ((*x - *y) / 2, (*x + *y) / 2);
            format!("{:?}", Vec::from_iter(dims[0].iter().zip(dims[1]).map(centre)))
        });
        let ranges = format!("{ranges}.map(|(start, end)| start..end)");
        call.either(
            format!("$0.slice({ranges})"),
            format!("burn_lean::layout::slice($0, {ranges})"),
        )
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(&[2, 3, 7, 8], "{ op = 'crop', size = [4, 5] }", &[2, 3, 4, 5]);
    assert_runs(&[2, 3, 7], "{ op = 'upsample' }, { op = 'crop', to = 'input' }", &[2, 3, 7]);
}
