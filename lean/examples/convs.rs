//! Holds the convolutions' cost model against the clock, on seeded shapes.
//!
//! `cargo run --release --example convs -- FIRST_SEED COUNT`

use burn::prelude::*;
use burn::tensor::{Distribution, ops::ConvOptions};
use fastrand::Rng;
use std::collections::BTreeMap;

const ROUNDS: usize = 3;

/// Small and large ones are equally likely.
fn size(rng: &mut Rng, most: f64) -> usize {
    most.max(1.0).powf(rng.f64()).round() as usize
}

/// The seconds of the chosen algorithm and of the fastest, for each pass. `None` if the shape is too large.
fn trial<const D: usize, const N: usize>(rng: &mut Rng) -> Option<[[f64; 2]; 3]> {
    let (groups, [from, to]) = match rng.usize(..5) {
        0 => (size(rng, 500.0), [1, 1]),
        1 => (size(rng, 32.0), [(); 2].map(|()| size(rng, 32.0))),
        _ => (1, [(); 2].map(|()| size(rng, 400.0))),
    };
    let mut pick = |choices: &[usize]| choices[rng.usize(..choices.len())];
    let (kernel, stride) = (pick(&[1, 2, 3, 3, 3, 4, 5, 7]), pick(&[1, 1, 1, 2, 3]));
    let dilation = pick(&[1, 1, 1, 1, 2]);
    let (mut input, mut weight) = ([size(rng, 32.0); D], [kernel; D]);
    let positions = 10f64.powf(5.0 + 1.5 * rng.f64()) / (input[0] * groups * from.max(to)) as f64;
    (input[1], weight[0], weight[1]) = (groups * from, groups * to, from);
    for side in &mut input[2..] {
        let own = positions.powf(1.0 / N as f64) * 3f64.powf(2.0 * rng.f64() - 1.0);
        *side = (own as usize).max(kernel * dilation);
    }
    let [inputs, weights] = [input, weight].map(|dims| dims.iter().product::<usize>());
    if inputs > 1 << 23 || weights > 1 << 21 || inputs / input[1] * weights > 1 << 31 {
        return None;
    }

    let device = Device::flex();
    // As a convolution's output is stored.
    let mut stored = input;
    stored[1..].rotate_left(1);
    let x = Tensor::<D>::ones(stored, &device).movedim(D - 1, 1);
    let filter = Tensor::<D>::random(weight, Distribution::Default, &device);
    let options = ConvOptions::new([stride; N], [kernel / 2; N], [dilation; N], groups);
    let rounds = [(); ROUNDS].map(|()| burn_lean::Conv::new().trials(&x, &filter, &options));
    Some([0, 1, 2].map(|pass| {
        let mut least = BTreeMap::new();
        for (name, seconds) in rounds.iter().flat_map(|round| &round[pass]) {
            least.entry(name).and_modify(|own: &mut f64| *own = own.min(*seconds)).or_insert(*seconds);
        }
        let chosen = &rounds[0][pass][0].0;
        println!("{input:?} * {weight:?}, stride {stride}, dilation {dilation}, pass {pass}: {chosen} of {least:?}");
        [least[chosen], least.values().copied().fold(f64::INFINITY, f64::min)]
    }))
}

fn main() {
    let number = |at: usize, default: usize| {
        std::env::args().nth(at).map_or(default, |word| word.parse().expect("a whole number"))
    };
    let shapes = (number(1, 10_000) as u64..).filter_map(|seed| {
        let rng = &mut Rng::with_seed(seed);
        [trial::<3, 1>, trial::<4, 2>, trial::<4, 2>, trial::<5, 3>][rng.usize(..4)](rng)
    });
    let mut ratios = Vec::from_iter(shapes.take(number(2, 200).max(1)).map(|passes| {
        let [chosen, fastest] = [0, 1].map(|at| passes.iter().map(|pass| pass[at]).sum::<f64>());
        chosen / fastest
    }));
    ratios.sort_by(f64::total_cmp);
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    println!(
        "{} shapes: the choice takes {mean:.2} of the fastest algorithms' time, {:.2} at the 95th percentile, and at most {:.2}",
        ratios.len(),
        ratios[ratios.len() * 95 / 100],
        ratios[ratios.len() - 1]
    );
}
