//! The 3D max-pool that Burn lacks, from its stock 2D one.

use burn::tensor::{Tensor, module::max_pool2d, ops::MaxPoolOptions};

// The function has a file of its own, so that `export` can copy it.
include!("pool/max_pool3d.rs");
pub const SOURCE: &str = include_str!("pool/max_pool3d.rs");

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
