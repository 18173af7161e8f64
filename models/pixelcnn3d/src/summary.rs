//! The model's torchsummary table, and the ways of adding it up.

use crate::stock::PixelCnn;
use burn::prelude::*;
use burn_meter::ledger::{Mark, listen};
use std::sync::mpsc;

pub struct Row {
    pub name: String,
    pub outputs: Vec<Vec<usize>>,
    pub params: u64,
}

/// One row for each layer that a forward pass calls. Nothing is allocated or computed.
pub fn rows(side: usize, channels: usize, blocks: usize) -> Vec<Row> {
    let (device, (sender, marks), mut params) = (Device::capture(), mpsc::channel(), Vec::new());
    let listening = listen(move |mark| drop(sender.send(mark)));
    // The graph itself is not needed.
    let _ = device.capture_scope(|scope| {
        let model = PixelCnn::new(channels, blocks, 0.0, &device);
        params = burn_repro_model::trainable(&model);
        drop(model.forward(Tensor::zeros([1, 1, side, side, side], &device)));
        scope.complete([], [])
    });
    drop(listening);

    let (mut open, mut rows) = (Vec::new(), Vec::new());
    for mark in marks.try_iter() {
        match mark {
            Mark::LayerStart { name } => open.push(name),
            Mark::LayerEnd { outputs, .. } => {
                let name = open.join(".");
                open.pop();
                let is_own =
                    |path: &str| path.rsplit_once('.').is_some_and(|(module, _)| module == name);
                let params =
                    params.iter().filter(|(path, _)| is_own(path)).map(|(_, count)| count).sum();
                // In the thread's model the stem's layers belong to the top module, so it has no row.
                rows.extend((name != "stem").then_some(Row { name, outputs, params }));
            }
            _ => {}
        }
    }
    rows
}

/// Forward/backward sizes in torchsummary's MB, which are MiB.
pub struct Totals {
    /// All of a row's shapes multiplied together, with a batch of −1, in a 32-bit integer.
    pub as_printed: f64,
    /// The same, in an integer that does not wrap.
    pub unwrapped: f64,
    /// A row's outputs added up.
    pub correct: f64,
}

pub fn totals(rows: &[Row]) -> Totals {
    let (mut wrapped, mut unwrapped, mut correct) = (0i32, 0.0, 0.0);
    for row in rows {
        let numbers = || {
            row.outputs
                .iter()
                .flat_map(|shape| shape[1..].iter().map(|len| *len as i64).chain([-1]))
        };
        wrapped = wrapped.wrapping_add(
            numbers().fold(1i32, |product, number| product.wrapping_mul(number as i32)),
        );
        unwrapped += numbers().map(|number| number as f64).product::<f64>();
        correct +=
            row.outputs.iter().map(|shape| shape.iter().product::<usize>() as f64).sum::<f64>();
    }
    // Each value once forward and once backward, at four bytes.
    let megabytes = |values: f64| values.abs() * 2.0 * 4.0 / f64::from(1 << 20);
    Totals {
        as_printed: megabytes(f64::from(wrapped)),
        unwrapped: megabytes(unwrapped),
        correct: megabytes(correct),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_threads_table_and_figure() {
        let rows = rows(14, 2, 3);
        let params: Vec<u64> = rows.iter().map(|row| row.params).collect();
        let block = [72, 24, 4, 4, 4, 8, 0, 0, 0, 4, 0];
        assert_eq!(
            params,
            [&[36, 4, 12, 4, 4, 4, 0, 0, 0, 4][..], &block, &block, &block, &[6, 4, 0, 0, 6]]
                .concat()
        );
        assert_eq!(rows[10].outputs, [[1, 2, 15, 14, 14]]);
        let Totals { as_printed, unwrapped, correct } = totals(&rows);
        assert_eq!(
            format!("{as_printed:.2} {unwrapped:.2} {correct:.2}"),
            "14832.59 3783152.59 2.31"
        );
    }
}
