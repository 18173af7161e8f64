//! All that attention does between its matmuls: scale, mask, bias, softmax and dropout, and their gradient.

use crate::attention::Sizes;
#[cfg(feature = "cubecl")]
use crate::device::gpu::{prelude::CubeTensor, prelude::Target, random, teams::Teams, views};
use crate::device::{GpuKernel, Needs, Output, Storage};
use crate::raw::Raw;
use burn::backend::TensorMetadata;

/// Takes a block's `queries · keysᵀ`, in the backward pass also `gradient · valuesᵀ`, then the dropout's key if there is one,
/// and the terms that are added to the scores. It overwrites the first with the weights after dropout, and the second with
/// the scores' gradient. It reads each of the two once from memory and again from cache, and writes it once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Softmax {
    pub sizes: Sizes,
    pub first_query: usize,
    pub first_key: usize,
    /// In the backward pass, a factor for the scores' gradient.
    pub gradient_scale: Option<f64>,
}

impl Softmax {
    fn products(&self) -> usize {
        1 + usize::from(self.gradient_scale.is_some())
    }
}

impl GpuKernel for Softmax {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let over = |at: usize| Output {
            overwrites: vec![at],
            ..Output::new(&inputs[0].shape(), Storage::RowMajor)
        };
        Needs { outputs: (0..self.products()).map(over).collect(), ..Default::default() }
    }

    #[cfg(feature = "cubecl")]
    fn run(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (products, extras) = inputs.split_at(self.products());
        let (key, terms) = extras.split_at(usize::from(self.sizes.dropout > 0.0));
        let over = |(at, own)| Target::over(&[own], at, Storage::RowMajor);
        let targets = Vec::from_iter(products.iter().enumerate().map(over));
        let (Sizes { heads, tokens, .. }, dims) = (self.sizes, products[0].shape());
        let (teams, views) =
            (Teams::new(&dims), views::Views::new(Storage::RowMajor, dims[3], products));
        // Those of a term's place in row-major order, where an axis of size 1 is broadcast.
        let strides = terms.iter().flat_map(|term| {
            let dims = term.shape();
            (0..4).map(
                move |axis| if dims[axis] == 1 { 0 } else { dims[axis + 1..].iter().product() },
            )
        });
        let (blocks, threads) = teams.grid(&views, teams.rows);
        kernels::lean_attention_softmax::launch(
            &views.client,
            blocks,
            threads,
            views::Views::new(Storage::RowMajor, 1, &inputs).address_type,
            views.vector_size,
            views.of_all(products),
            views.of_all(key),
            views.of_all(terms),
            strides.collect(),
            targets.iter().map(|target| views.of_target(target)).collect(),
            kernels::RowsLaunch::new(
                teams.rows,
                dims[2],
                heads[1],
                heads[0] / heads[1],
                tokens[0],
                self.first_query,
            ),
            self.first_key,
            dims[3],
            self.sizes.window.unwrap_or(tokens[1]),
            self.sizes.scale as f32,
            self.gradient_scale.unwrap_or_default() as f32,
            random::rate(self.sizes.dropout),
            self.sizes.is_causal,
            teams.threads_per_team,
            [&products[0], terms.first().unwrap_or(&products[0])].map(views::element_type),
        );
        targets.into_iter().map(|target| target.tensor).collect()
    }
}

#[cfg(feature = "cubecl")]
mod kernels {
    use crate::device::gpu::prelude::*;
    use crate::device::gpu::random::{Rate, mask};
    use crate::device::gpu::teams::{team_index, team_max, team_sum};

    /// The rows of a block's scores.
    #[derive(CubeLaunch, CubeType)]
    pub struct Rows {
        count: usize,
        per_shared_head: usize,
        shared_heads: usize,
        /// How many heads of the queries share a head of the keys.
        group: usize,
        all_queries: usize,
        first_query: usize,
    }

    /// Whose scores a row holds.
    #[derive(CubeType)]
    struct Query {
        sample: usize,
        head: usize,
        token: usize,
    }

    #[cube]
    impl Rows {
        fn query(&self, row: usize) -> Query {
            let (shared, own) = (row / self.per_shared_head, row % self.per_shared_head);
            Query {
                sample: shared / self.shared_heads,
                head: shared % self.shared_heads * self.group + own % self.group,
                token: self.first_query + own / self.group,
            }
        }
    }

    /// The scores of the keys from `first` on, and whether the query sees each.
    #[cube]
    fn scores<T: Float, N: Size>(
        scaled: Vector<f32, N>,
        terms: &Sequence<LinearView<'_, T>>,
        strides: &Sequence<usize>,
        query: &Query,
        first: usize,
        window: usize,
        #[comptime] is_causal: bool,
    ) -> (Vector<f32, N>, Vector<bool, N>) {
        let mut all = scaled;
        let mut is_seen = Vector::<bool, N>::new(true);
        #[unroll]
        for lane in 0..N::value() {
            #[unroll]
            for at in 0..terms.len() {
                let place = query.sample * strides[comptime!(4 * at)]
                    + query.head * strides[comptime!(4 * at + 1)]
                    + query.token * strides[comptime!(4 * at + 2)]
                    + (first + lane) * strides[comptime!(4 * at + 3)];
                all.insert(lane, all.extract(lane) + f32::cast_from(terms[at].read(place)));
            }
            if is_causal {
                // A later key's distance wraps around.
                is_seen.insert(lane, query.token - (first + lane) < window);
            }
        }
        (all, is_seen)
    }

    /// With `w` the softmax and `d` its gradient, the scores' gradient is `w · (d − Σ w · d)`.
    #[cube(launch, address_type = "dynamic")]
    pub fn lean_attention_softmax<F: Float, T: Float, N: Size>(
        products: Sequence<LinearView<'_, Vector<F, N>>>,
        key: Sequence<LinearView<'_, f32>>,
        terms: Sequence<LinearView<'_, T>>,
        strides: Sequence<usize>,
        mut results: Sequence<LinearViewMut<'_, Vector<F, N>>>,
        rows: Rows,
        first_key: usize,
        keys: usize,
        window: usize,
        scale: f32,
        gradient_scale: f32,
        rate: Rate,
        #[comptime] is_causal: bool,
        #[comptime] threads_per_team: usize,
        #[define(F, T)] _dtypes: [ElemType; 2],
    ) {
        let (row, vectors) = (team_index(), keys / N::value());
        let (start, len) = (row * vectors, select(row < rows.count, vectors, 0));
        let query = rows.query(row);
        let mask_row = (query.sample * rows.shared_heads * rows.group + query.head)
            * rows.all_queries
            + query.token;
        let zero = Vector::<f32, N>::zeroed();

        // One read finds the maximum and the sums, which are rescaled whenever the maximum rises.
        let mut highest = f32::min_value();
        let mut sum = 0.0f32;
        let mut aligned = 0.0f32;
        for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
            let first = first_key + column * N::value();
            let scaled =
                Vector::<f32, N>::cast_from(products[0].read(start + column)) * Vector::new(scale);
            let (own, is_seen) = scores(scaled, &terms, &strides, &query, first, window, is_causal);
            let before = highest;
            #[unroll]
            for lane in 0..N::value() {
                highest = select(is_seen.extract(lane), max(highest, own.extract(lane)), highest);
            }
            let shrink = (before - highest).exp();
            let powers = select_many(is_seen, (own - Vector::new(highest)).exp(), zero);
            sum = sum * shrink + Vector::vector_sum(powers);
            if comptime!(products.len() > 1) {
                let of_weights = Vector::<f32, N>::cast_from(products[1].read(start + column));
                aligned = aligned * shrink
                    + Vector::vector_sum(dropped(
                        powers * of_weights,
                        &key,
                        &rate,
                        mask_row,
                        first,
                    ));
            }
        }
        let top = team_max(highest, threads_per_team);
        let shrink = (highest - top).exp();
        // The sum is at least 1, unless the query sees nothing and all its weights are 0.
        let inverse = 1.0f32 / max(team_sum(sum * shrink, threads_per_team), 0.5f32);
        if comptime!(products.len() > 1) {
            aligned = team_sum(aligned * shrink, threads_per_team) * inverse;
        }

        for column in range_stepped(UNIT_POS_X as usize, len, threads_per_team) {
            let first = first_key + column * N::value();
            let scaled =
                Vector::<f32, N>::cast_from(products[0].read(start + column)) * Vector::new(scale);
            let (own, is_seen) = scores(scaled, &terms, &strides, &query, first, window, is_causal);
            let weights =
                select_many(is_seen, (own - Vector::new(top)).exp(), zero) * Vector::new(inverse);
            let kept = dropped(weights, &key, &rate, mask_row, first);
            results.index_mut(0).write(start + column, Vector::cast_from(kept));
            if comptime!(products.len() > 1) {
                let of_weights = Vector::<f32, N>::cast_from(products[1].read(start + column));
                let of_scores = (kept * of_weights - weights * Vector::new(aligned))
                    * Vector::new(gradient_scale);
                results.index_mut(1).write(start + column, Vector::cast_from(of_scores));
            }
        }
    }

    #[cube]
    fn dropped<N: Size>(
        values: Vector<f32, N>,
        key: &Sequence<LinearView<'_, f32>>,
        rate: &Rate,
        row: usize,
        first: usize,
    ) -> Vector<f32, N> {
        if comptime!(key.len() > 0) {
            mask(&key[0], rate, u32::cast_from(row)).apply(values, first, 1usize)
        } else {
            values
        }
    }
}
