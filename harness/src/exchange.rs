//! Where `verify` keeps the weights and inputs that every run gets, and what each computes.

/// Named tensors, flat and in `f32`.
pub trait Exchange {
    /// A weight or an input. The first run to ask for it supplies it, through `first`.
    fn given(&self, name: &str, dims: &[usize], first: &dyn Fn() -> Vec<f32>) -> Vec<f32>;

    fn found(&self, name: &str, dims: &[usize], values: &[f32]);

    /// The layers whose outputs and gradients are wanted too.
    fn watched(&self) -> &[String] {
        &[]
    }
}
