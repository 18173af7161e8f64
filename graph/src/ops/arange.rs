//! The numbers from 0 on, as a vector. It is computed in `f32` or better, since half precision cannot count far.

use super::prelude::*;
use burn::tensor::{DType, Device, FloatDType};

inventory::submit!(Kind { names: "arange", parse });

#[derive(Debug)]
struct Count(Size);

fn parse(layer: &mut Layer) -> Arc<dyn Op> {
    layer.is_source = true;
    let count = layer.keys.size(&["count"]);
    Arc::new(Count(layer.keys.need("count", count)))
}

/// The type in which constants are computed.
pub(super) fn exact(device: &Device) -> DType {
    if device.settings().float_dtype == FloatDType::F64 { DType::F64 } else { DType::F32 }
}

pub(super) const EXACT_IN_PYTHON: &str =
    "torch.promote_types(torch.get_default_dtype(), torch.float32)";

impl Op for Count {
    fn outputs(&self, _: &[Operand]) -> Result<Vec<Type>, Error> {
        floats([self.0])
    }

    bare!(Traits { is_exact_constant: true, ..Traits::keeping(0).in_full() });

    fn stock(&self, call: Call) -> Vec<Any> {
        vec![
            Tensor::arange(0..self.0.get() as i64, call.device)
                .cast(FloatDType::from(exact(call.device)))
                .into(),
        ]
    }

    fn pytorch(&self, call: &mut Python) -> String {
        call.field = Some("OnDevice()".to_owned());
        format!("torch.arange({}, dtype={EXACT_IN_PYTHON}, device=$m())", self.0)
    }

    fn rust(&self, _: &mut Rust) -> String {
        format!(
            "Tensor::arange(0..{}, device).cast(burn::tensor::FloatDType::F32)",
            self.0.as_i64()
        )
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3],
        "{ op = 'arange', count = 3 }, { op = 'float' }, { op = 'mul', with = 'input' }",
        &[2, 3],
    );
}
