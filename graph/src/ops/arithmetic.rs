//! Functions of two tensors, which are broadcast, or of a tensor and a number. A comparison gives 0 or 1.

use super::add::common_shape;
use super::prelude::*;

macro_rules! table {
    ($($names:literal, $function:ident, $pytorch:literal, $keeps:literal;)*) => {
        #[derive(Clone, Copy, Debug)]
        enum Function {
            $($function),*
        }

        $(inventory::submit!(Kind { names: $names, parse: |layer| parse(Function::$function, $pytorch, $keeps, layer) });)*
    };
}

// Its names, its function, PyTorch's expression of A and B, and the tensors that it keeps.
table! {
    "sub", Sub, "A - B", 0;
    "mul", Mul, "A * B", 2;
    "div", Div, "A / B", 2;
    "maximum", Max, "torch.clamp(A, min=B)", 1;
    "minimum", Min, "torch.clamp(A, max=B)", 1;
    "equal", Equal, "(A == B).to(A.dtype)", 0;
    "less", Less, "(A < B).to(A.dtype)", 0;
    "greater", Greater, "(A > B).to(A.dtype)", 0;
}

#[derive(Debug)]
struct Arithmetic {
    function: Function,
    pytorch: &'static str,
    keeps: usize,
    value: Option<f64>,
}

fn parse(
    function: Function,
    pytorch: &'static str,
    keeps: usize,
    layer: &mut Layer,
) -> Arc<dyn Op> {
    let value = layer.keys.number(&["value"]);
    layer.read_with(value.is_none().into(), value.is_none().into());
    Arc::new(Arithmetic {
        function,
        pytorch,
        keeps: if value.is_some() { 0 } else { keeps },
        value,
    })
}

impl Function {
    fn of_number(self, x: Floats, value: f64) -> Floats {
        let dtype = x.dtype();
        match self {
            Self::Sub => x - value,
            Self::Mul => x * value,
            Self::Div => x / value,
            Self::Max => x.clamp_min(value),
            Self::Min => x.clamp_max(value),
            Self::Equal => x.equal_elem(value).float().cast(dtype),
            Self::Less => x.lower_elem(value).float().cast(dtype),
            Self::Greater => x.greater_elem(value).float().cast(dtype),
        }
    }

    fn of_tensors<const D: usize>(self, a: Tensor<D>, b: Tensor<D>, dims: [usize; D]) -> Tensor<D> {
        let (dtype, whole) =
            (a.dtype(), |x: Tensor<D>| if x.dims() == dims { x } else { x.expand(dims) });
        match self {
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Max => whole(a).max_pair(whole(b)),
            Self::Min => whole(a).min_pair(whole(b)),
            Self::Equal => whole(a).equal(whole(b)).float().cast(dtype),
            Self::Less => whole(a).lower(whole(b)).float().cast(dtype),
            Self::Greater => whole(a).greater(whole(b)).float().cast(dtype),
        }
    }
}

impl Op for Arithmetic {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        floats(common_shape(inputs)?)
    }

    bare!(this => Traits {
        stops_gradient: matches!(this.function, Function::Equal | Function::Less | Function::Greater),
        is_product: matches!(this.function, Function::Mul),
        ..Traits::keeping(this.keeps).per_token(matches!(this.function, Function::Sub | Function::Mul | Function::Div))
    });

    fn stock(&self, mut call: Call) -> Vec<Any> {
        let x = call.floats();
        vec![Any::Float(match self.value {
            Some(value) => self.function.of_number(x, value),
            None => {
                ranked!(call.output.len(), D => self.function.of_tensors::<D>(widened(x), widened(call.floats()), array(call.output)))
            }
        })]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let second = self.value.map_or_else(|| call.inputs[1].clone(), python_float);
        self.pytorch.replace('A', &call.inputs[0]).replace('B', &second)
    }

    fn rust(&self, call: &mut Rust) -> String {
        let (a, b) = (call.widened(0), self.value.map_or_else(|| call.widened(1), rust_float));
        let (of_number, of_tensor, is_flag) = match self.function {
            Function::Sub => return format!("{a} - {b}"),
            Function::Mul => return format!("{a} * {b}"),
            Function::Div => return format!("{a} / {b}"),
            Function::Max => ("clamp_min", "max_pair", false),
            Function::Min => ("clamp_max", "min_pair", false),
            Function::Equal => ("equal_elem", "equal", true),
            Function::Less => ("lower_elem", "lower", true),
            Function::Greater => ("greater_elem", "greater", true),
        };
        let found = match self.value {
            Some(_) => format!("$0.{of_number}({b})"),
            None => format!("{}.{of_tensor}({})", call.whole(0), call.whole(1)),
        };
        if is_flag { format!("{found}.float(){}", call.cast_like_input()) } else { found }
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    for name in ["sub", "mul", "div", "maximum", "minimum", "equal", "less", "greater"] {
        let layers = format!(
            "{{ op = 'parameter', shape = [3, 1] }}, {{ op = '{name}', with = 'input' }}, {{ op = '{name}', value = 2 }}"
        );
        assert_runs(&[2, 3, 4], &layers, &[2, 3, 4]);
    }
    assert_refused(&[2, 3], "{ op = 'mul' }", "`with` is missing");
}
