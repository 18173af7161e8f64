//! Measures this machine's ceilings, which docs/performance.md gives with its times.
//!
//! `cargo run --release --example machine`

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;
use std::hint::black_box;
use std::time::Instant;

const CHAINS: usize = 12;
const ROUNDS: usize = 200_000_000;

/// Independent multiply-adds in registers. Gives their number of floating-point operations.
struct MultiplyAdds;

impl WithSimd for MultiplyAdds {
    type Output = usize;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> usize {
        let factor = simd.splat_f32s(black_box(0.5));
        let mut sums = black_box([factor; CHAINS]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, factor, factor);
            }
        }
        black_box(sums);
        2 * S::F32_LANES * CHAINS * ROUNDS
    }
}

/// The best of five, in billions per second.
fn rate(mut work: impl FnMut() -> usize) -> f64 {
    let once = |_| {
        let started = Instant::now();
        work() as f64 / started.elapsed().as_secs_f64() / 1e9
    };
    (0..5).map(once).fold(0.0, f64::max)
}

fn main() {
    let flops = rate(|| rayon::broadcast(|_| Arch::new().dispatch(MultiplyAdds)).into_iter().sum());
    let mut values = vec![1.0f32; 1 << 29];
    let bandwidth = rate(|| {
        values
            .par_chunks_mut(1 << 20)
            .for_each(|chunk| chunk.iter_mut().for_each(|value| *value += 1.0));
        2 * size_of_val(&values[..])
    });
    println!(
        "{} threads: {flops:.0} GFLOP/s in f32, {bandwidth:.0} GB/s read plus written",
        rayon::current_num_threads()
    );
}
