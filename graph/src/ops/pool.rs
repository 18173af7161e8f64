//! The largest or the mean value in each window, over one to three axes.

use super::planes::{by_planes, resampled};
use super::prelude::*;
use burn::tensor::module::{avg_pool2d, max_pool2d};
use burn::tensor::ops::{AvgPoolOptions, MaxPoolOptions};
use burn_lean::resample::Map;

inventory::submit!(Kind { names: "max_pool1d", parse: |layer| parse(1, true, layer) });
inventory::submit!(Kind { names: "max_pool2d", parse: |layer| parse(2, true, layer) });
inventory::submit!(Kind { names: "max_pool3d", parse: |layer| parse(3, true, layer) });
inventory::submit!(Kind { names: "avg_pool1d", parse: |layer| parse(1, false, layer) });
inventory::submit!(Kind { names: "avg_pool2d", parse: |layer| parse(2, false, layer) });
inventory::submit!(Kind { names: "avg_pool3d", parse: |layer| parse(3, false, layer) });

#[derive(Debug)]
struct Pool {
    is_max: bool,
    kernel: Vec<usize>,
    stride: Vec<usize>,
    padding: Vec<usize>,
    /// A last window may hang over the end.
    ceil: bool,
    counts_padding: bool,
}

fn parse(axes: usize, is_max: bool, Layer { keys, .. }: &mut Layer) -> Arc<dyn Op> {
    let kernel = keys.per_axis(&["kernel", "kernel_size"], axes, 1);
    let kernel: Vec<usize> = keys.need("kernel", kernel);
    let stride = keys.per_axis(&["stride"], axes, 1).unwrap_or_else(|| kernel.clone());
    let padding = keys.per_axis(&["padding"], axes, 0).unwrap_or(vec![0; axes]);
    let (ceil, counts_padding) = (
        keys.flag("ceil_mode").unwrap_or(false),
        is_max || keys.flag("count_include_pad").unwrap_or(true),
    );
    Arc::new(Pool { is_max, kernel, stride, padding, ceil, counts_padding })
}

impl Pool {
    /// The kernel, the stride and the padding along two of the axes.
    fn window(&self, axes: [Option<usize>; 2]) -> [[usize; 2]; 3] {
        [(&self.kernel, 1), (&self.stride, 1), (&self.padding, 0)]
            .map(|(values, flat)| axes.map(|axis| axis.map_or(flat, |axis| values[axis])))
    }
}

impl Op for Pool {
    fn outputs(&self, inputs: &[Operand]) -> Result<Vec<Type>, Error> {
        let x = inputs[0].dims;
        require_axes(x, self.kernel.len())?;
        let mut y = inputs[0].sizes.to_vec();
        for (axis, size) in y[2..].iter_mut().enumerate() {
            let [kernel, stride, padding] =
                [&self.kernel, &self.stride, &self.padding].map(|values| values[axis]);
            require(2 * padding <= kernel, || "`padding` may be at most half the kernel".into())?;
            let room = *size + 2 * padding - kernel + if self.ceil { stride - 1 } else { 0 };
            require(room.value() >= 0, || {
                format!("the kernel {} is longer than its input {}", show(&self.kernel), show(x))
            })?;
            // A window must start within the input.
            let (last, last_inside) = (room / stride, (*size + padding - 1) / stride);
            *size = std::cmp::min_by_key(last, last_inside, |start| start.value()) + 1;
        }
        floats(y)
    }

    fn weights(&self, _: &[Operand]) -> Option<WeightSpec> {
        None
    }

    fn traits(&self) -> Traits {
        Traits::keeping(0)
    }

    fn stock(&self, call: Call) -> Vec<Any> {
        let pooled = by_planes(call, |x, axes, _| {
            let [kernel, stride, padding] = self.window(axes);
            match self.is_max {
                _ if [kernel, stride] == [[1, 1]; 2] => x,
                true => max_pool2d(
                    x,
                    MaxPoolOptions::new(kernel)
                        .with_stride(stride)
                        .with_padding(padding)
                        .with_ceil_mode(self.ceil),
                ),
                false => avg_pool2d(
                    x,
                    AvgPoolOptions::new(kernel)
                        .with_stride(stride)
                        .with_padding(padding)
                        .with_count_include_pad(self.counts_padding)
                        .with_ceil_mode(self.ceil),
                ),
            }
        });
        vec![pooled.into()]
    }

    fn lean(&self, rank: usize) -> Lean<'_> {
        let window = [&self.kernel, &self.stride, &self.padding].map(Vec::as_slice);
        match rank {
            _ if self.ceil || !self.counts_padding => Lean::Stock,
            _ if self.is_max => Lean::Fused(Part::MaxPool(window)),
            _ => resampled(
                move |axis| {
                    let [kernel, stride, padding] = window.map(|sizes| sizes[axis]);
                    Map::Average { kernel, stride, padding }
                },
                move |mut call| {
                    if rank < 5 {
                        return self.stock(call);
                    }
                    let [kernel, stride, padding] = window.map(array);
                    vec![burn_lean::avg_pool3d(cast(call.floats()), kernel, stride, padding).into()]
                },
            ),
        }
    }

    fn pytorch(&self, call: &mut Python) -> String {
        let (Self { is_max, kernel, stride, padding, .. }, x) = (self, &call.inputs[0]);
        let kind = if *is_max { "max" } else { "avg" };
        let extra = if self.counts_padding { "" } else { ", count_include_pad=False" };
        format!(
            "F.{kind}_pool{}d({x}, {kernel:?}, {stride:?}, {padding:?}, ceil_mode={}{extra})",
            kernel.len(),
            python_bool(self.ceil)
        )
    }

    fn rust(&self, call: &mut Rust) -> String {
        if call.is_lean() && call.output().len() == 5 {
            let Self { kernel, stride, padding, .. } = self;
            let average = |axis: usize| Map::Average {
                kernel: kernel[axis],
                stride: stride[axis],
                padding: padding[axis],
            };
            return super::planes::resampled_in_rust(
                call,
                average,
                format!("burn_lean::avg_pool3d($0, {kernel:?}, {stride:?}, {padding:?})"),
            );
        }
        let stock = super::planes::in_rust(call, |x, axes, _| {
            let [kernel, stride, padding] = self.window(axes);
            if [kernel, stride] == [[1, 1]; 2] {
                return x.to_owned();
            }
            let [function, options] = if self.is_max { ["max", "Max"] } else { ["avg", "Avg"] };
            let setters = [
                (true, format!(".with_stride({stride:?})")),
                (padding != [0, 0], format!(".with_padding({padding:?})")),
                (
                    !self.is_max && padding != [0, 0],
                    format!(".with_count_include_pad({})", self.counts_padding),
                ),
                (self.ceil, ".with_ceil_mode(true)".to_owned()),
            ];
            let setters =
                String::from_iter(setters.into_iter().filter_map(|(is, text)| is.then_some(text)));
            format!(
                "burn::tensor::module::{function}_pool2d({x}, burn::tensor::ops::{options}PoolOptions::new({kernel:?}){setters})"
            )
        });
        let Self { kernel, stride, padding, .. } = self;
        let average = |axis: usize| Map::Average {
            kernel: kernel[axis],
            stride: stride[axis],
            padding: padding[axis],
        };
        super::planes::resampled_in_rust(call, average, stock)
    }
}

#[test]
fn gives_the_shape_that_it_states() {
    use crate::testing::*;
    assert_runs(
        &[2, 3, 9],
        "{ op = 'max_pool1d', kernel = 3, stride = 2, padding = 1 }",
        &[2, 3, 5],
    );
    assert_runs(
        &[2, 3, 6, 5],
        "{ op = 'max_pool2d', kernel = 3, stride = 2, ceil_mode = true }",
        &[2, 3, 3, 2],
    );
    assert_runs(&[2, 3, 4, 6, 5], "{ op = 'avg_pool3d', kernel = [2, 3, 1] }", &[2, 3, 2, 2, 5]);
}
