
/// Adds to `hidden` the keys that have left each query's sliding window.
fn outside_window(
    hidden: Option<Tensor<4, Bool>>,
    window: usize,
    scores: [usize; 4],
    device: &Device,
) -> Tensor<4, Bool> {
    let older = Tensor::<2, Bool>::triu_mask([scores[2], scores[3]], 1 - window as i64, device);
    hidden.into_iter().fold(older.unsqueeze::<4>().expand(scores), Tensor::bool_or)
}
