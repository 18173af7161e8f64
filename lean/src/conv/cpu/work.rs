//! The cost model: each kernel counts what a pass does, and one price list turns that into time.

/// What a pass does, roughly.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    /// Multiply-adds of whole vectors.
    pub products: f64,
    /// Other operations on vectors, and loads that few products share.
    pub vectors: f64,
    /// Floats that are copied in order.
    pub copied: f64,
    /// Floats that are transposed, or moved one by one.
    pub turned: f64,
    /// Short loops and copies that are started.
    pub loops: f64,
    /// Times that the threads are set to work.
    pub launches: f64,
}

impl Work {
    /// In multiply-adds. The prices are a least-squares fit to the times of `just bench-convs 0 400`.
    pub fn cost(self) -> f64 {
        self.products
            + 2.5 * self.vectors
            + 0.25 * self.copied
            + 2.5 * self.turned
            + 100.0 * self.loops
            + 14_000.0 * self.launches
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            products: a.products + b.products,
            vectors: a.vectors + b.vectors,
            copied: a.copied + b.copied,
            turned: a.turned + b.turned,
            loops: a.loops + b.loops,
            launches: a.launches + b.launches,
        })
    }
}
