//! The lean form of ops that would meet Burn's wrong reductions on a GPU; see [`burn_lean::layout::row_major`].

use super::prelude::*;
use burn_lean::layout::row_major;

/// With fewer axes, Burn's reductions are right for any order of storage.
const LEAST_RANK: usize = 4;

/// For an op with one input and one output.
pub(super) fn lean(op: &dyn Op, rank: usize) -> Lean<'_> {
    if rank < LEAST_RANK {
        return Lean::Stock;
    }
    let form = move |mut call: Call| {
        let x = call.floats();
        let stock =
            |x: Floats| op.stock(Call { inputs: vec![x.into()], ..call }).remove(0).floats();
        vec![row_major(x, stock).into()]
    };
    Lean::Piece("", Box::new(form))
}

/// `stock` is the op's line without the library.
pub(super) fn in_rust(call: &Rust, stock: String) -> String {
    let lean = format!("burn_lean::layout::row_major($0, |x| {})", stock.replace("$0", "x"));
    call.either(stock, lean)
}
