//! The many convolution ops of Burn's IR, as a few cases.

use burn_ir::ModuleOperationIr as Module;

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    /// Inputs: x, weight, and perhaps a bias.
    Forward,
    Transposed,
    /// Inputs: x, weight and the output's gradient.
    OfInput,
    OfWeight,
    OfTransposedWeight,
    /// Inputs: x, bias and the output's gradient.
    OfBias,
}

/// Over depth, height and width.
#[derive(Clone, Copy)]
pub struct Options {
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    /// Before and after together.
    pub padding: [usize; 3],
    pub groups: usize,
}

/// The last three of `values`, with `fill` in front where there are fewer.
pub fn three<T: Copy>(values: &[T], fill: T) -> [T; 3] {
    std::array::from_fn(|axis| (values.len() + axis).checked_sub(3).map_or(fill, |at| values[at]))
}

pub fn classify(op: &Module) -> Option<(Pass, Options)> {
    macro_rules! with_options {
        ($pass:ident, $op:ident) => {{
            let options = &$op.options;
            let padding = three(&options.padding.map(Padding::total), 0);
            (
                Pass::$pass,
                Options {
                    stride: three(&options.stride, 1),
                    dilation: three(&options.dilation, 1),
                    padding,
                    groups: options.groups,
                },
            )
        }};
    }
    Some(match op {
        Module::Conv1d(op) => with_options!(Forward, op),
        Module::Conv2d(op) => with_options!(Forward, op),
        Module::Conv3d(op) => with_options!(Forward, op),
        Module::ConvTranspose1d(op) => with_options!(Transposed, op),
        Module::ConvTranspose2d(op) => with_options!(Transposed, op),
        Module::ConvTranspose3d(op) => with_options!(Transposed, op),
        Module::Conv1dXBackward(op) => with_options!(OfInput, op),
        Module::Conv2dXBackward(op) => with_options!(OfInput, op),
        Module::Conv3dXBackward(op) => with_options!(OfInput, op),
        Module::Conv1dWeightBackward(op) => with_options!(OfWeight, op),
        Module::Conv2dWeightBackward(op) => with_options!(OfWeight, op),
        Module::Conv3dWeightBackward(op) => with_options!(OfWeight, op),
        Module::ConvTranspose1dWeightBackward(op) => with_options!(OfTransposedWeight, op),
        Module::ConvTranspose2dWeightBackward(op) => with_options!(OfTransposedWeight, op),
        Module::ConvTranspose3dWeightBackward(op) => with_options!(OfTransposedWeight, op),
        Module::ConvTranspose1dBiasBackward(_)
        | Module::ConvTranspose2dBiasBackward(_)
        | Module::ConvTranspose3dBiasBackward(_)
        | Module::Conv1dBiasBackward(_)
        | Module::Conv2dBiasBackward(_)
        | Module::Conv3dBiasBackward(_) => {
            (Pass::OfBias, Options { stride: [1; 3], dilation: [1; 3], padding: [0; 3], groups: 1 })
        }
        _ => return None,
    })
}

trait Padding {
    fn total(self) -> usize;
}

impl Padding for usize {
    fn total(self) -> usize {
        2 * self
    }
}

impl Padding for (usize, usize) {
    fn total(self) -> usize {
        self.0 + self.1
    }
}
