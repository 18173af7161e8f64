//! Replaces the values where a mask is not 0, by a number or by those of another tensor.

use super::add::common_shape;
use super::prelude::*;

inventory::submit!(Kind { names: "masked_fill", parse });

#[derive(Debug)]
struct Fill {
    value: Option<f64>,
}

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    let value = layer.keys.number(&["value"]);
    layer.read_with(value.is_none().into(), value.is_none().into());
    if !layer.read_operand("mask") {
        layer.keys.need::<()>("mask", None);
    }
    Arc::new(Fill { value })
}

impl Op for Fill {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(common_shape(inputs)?)
    }

    bare!(this => Traits { any_kind_from: if this.value.is_some() { 1 } else { 2 }, ..Traits::keeping(0) });

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let mask = call.inputs.pop().expect("a mask");
        vec![
            ranked!(call.output.len(), D => {
                let dims = array::<_, D>(call.output);
                let whole = |x: Tensor<D>| if x.dims() == dims { x } else { x.expand(dims) };
                let (x, mask) = (whole(widened(call.floats())), mask.non_zeros::<D>().expand(dims));
                match self.value {
                    Some(value) => x.mask_fill(mask, value),
                    None => x.mask_where(mask, whole(widened(call.floats()))),
                }
            })
            .into(),
        ]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let other = self.value.map_or_else(|| call.inputs[1].clone(), python_float);
        format!(
            "torch.where({} != 0, {other}, {})",
            call.inputs[call.inputs.len() - 1],
            call.inputs[0]
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        let at = call.inputs() - 1;
        let flags = call.converted(at, [".not_equal_elem(0.0)", ".not_equal_elem(0)", ""]);
        let mask = call.whole(at).replace(&format!("${at}"), &flags);
        match self.value {
            Some(value) => format!("{}.mask_fill({mask}, {})", call.whole(0), rust_float(value)),
            None => format!("{}.mask_where({mask}, {})", call.whole(0), call.whole(1)),
        }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'less', value = 0, name = 'm' }, { op = 'masked_fill', mask = 'm', value = 3 }, { op = 'masked_fill', mask = 'm', with = 'input' }",
        &[2, 3],
    );
    assert_refused(&[2, 3], "{ op = 'masked_fill', value = 1 }", "`mask` is missing");
}
