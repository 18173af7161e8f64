//! The 3D max-pool that Burn lacks, from its stock 2D one.

use burn::tensor::{Tensor, module::max_pool2d, ops::MaxPoolOptions};

/// Of `[batch, channels, depth, height, width]`: first within each plane, then across the planes.
pub fn max_pool3d(
    x: Tensor<5>,
    kernel: [usize; 3],
    stride: [usize; 3],
    padding: [usize; 3],
) -> Tensor<5> {
    let [batch, channels, depth, height, width] = x.dims();
    let within = MaxPoolOptions::new([kernel[1], kernel[2]])
        .with_stride([stride[1], stride[2]])
        .with_padding([padding[1], padding[2]]);
    let mut x = max_pool2d(x.reshape([batch, channels * depth, height, width]), within);
    let [_, _, height, width] = x.dims();
    x = x.reshape([batch, channels, depth, height * width]);
    if [kernel[0], stride[0]] != [1, 1] {
        let across = MaxPoolOptions::new([kernel[0], 1])
            .with_stride([stride[0], 1])
            .with_padding([padding[0], 0]);
        x = max_pool2d(x, across);
    }
    let depth = x.dims()[2];
    x.reshape([batch, channels, depth, height, width])
}

#[cfg(test)]
mod tests {
    use super::*;
    use burn::tensor::{Device, TensorData};

    #[test]
    fn matches_a_naive_reference_forward_and_backward() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..50 {
            let dims = [2, 3, rng.usize(3..7), rng.usize(3..7), rng.usize(3..7)];
            let [kernel, stride] = [(); 2].map(|()| [(); 3].map(|()| rng.usize(1..4)));
            let mut input: Vec<f32> =
                (0..dims.iter().product()).map(|at: usize| at as f32).collect();
            rng.shuffle(&mut input);
            let x =
                Tensor::from_data(TensorData::new(input.clone(), dims), &Device::flex().autodiff())
                    .require_grad();
            let y = max_pool3d(x.clone(), kernel, stride, [0; 3]);

            let starts = |axis: usize| (0..=dims[2 + axis] - kernel[axis]).step_by(stride[axis]);
            let (mut maxima, mut gradient) = (Vec::new(), vec![0.0; input.len()]);
            for volume in 0..6 {
                for (d, h, w) in starts(0)
                    .flat_map(|d| starts(1).flat_map(move |h| starts(2).map(move |w| (d, h, w))))
                {
                    let lines = (d..d + kernel[0]).flat_map(|d| {
                        (h..h + kernel[1]).map(move |h| (volume * dims[2] + d) * dims[3] + h)
                    });
                    let window =
                        lines.flat_map(|line| (w..w + kernel[2]).map(move |w| line * dims[4] + w));
                    let best = window.max_by(|a, b| input[*a].total_cmp(&input[*b])).unwrap();
                    maxima.push(input[best]);
                    gradient[best] += 2.0 * input[best];
                }
            }
            assert_eq!(y.try_to_vec_as::<f32>().unwrap(), maxima);
            assert_eq!(
                x.grad(&y.square().sum().backward()).unwrap().try_to_vec_as::<f32>().unwrap(),
                gradient
            );
        }
    }
}
