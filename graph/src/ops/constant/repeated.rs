fn repeated(values: &[f64], counts: &[usize]) -> Vec<f64> {
    values.iter().zip(counts).flat_map(|(value, count)| std::iter::repeat_n(*value, *count)).collect()
}
