//! Reductions along rows. A team of neighbouring threads shares each row, so that its reads are coalesced, and a
//! block has as many teams as fit.

use super::{MAX_VECTOR, THREADS};

#[derive(Clone, Copy)]
pub(crate) struct Teams {
    pub rows: usize,
    pub width: usize,
    pub threads_per_team: usize,
}

impl Teams {
    /// For the last axis of `shape`.
    pub fn new(shape: &[usize]) -> Self {
        /// Fewer would spend more time at the reduction's barriers than on reading.
        const READS_PER_THREAD: usize = 2;
        let (&width, outer) = shape.split_last().expect("a tensor has an axis");
        let threads = width.div_ceil(MAX_VECTOR * READS_PER_THREAD);
        Self {
            rows: outer.iter().product(),
            width,
            threads_per_team: threads.next_power_of_two().min(THREADS),
        }
    }

    pub fn per_block(&self) -> usize {
        THREADS / self.threads_per_team
    }
}

#[cfg(feature = "cubecl")]
pub(crate) use kernels::{team_index, team_max, team_sum};

#[cfg(feature = "cubecl")]
mod kernels {
    use super::{THREADS, Teams};
    use crate::device::gpu::views::Views;
    use cubecl::prelude::*;

    impl Teams {
        /// Enough blocks for `count` teams. A team is one row of its block's threads.
        pub fn grid(&self, views: &Views, count: usize) -> (CubeCount, CubeDim) {
            let threads = CubeDim::new_2d(self.threads_per_team as u32, self.per_block() as u32);
            (views.blocks(count.div_ceil(self.per_block())), threads)
        }
    }

    #[cube]
    pub fn team_index() -> usize {
        CUBE_POS * CUBE_DIM_Y as usize + UNIT_POS_Y as usize
    }

    /// Every thread of the block must call it, also those of a team that has no row.
    #[cube]
    pub fn team_sum(value: f32, #[comptime] threads_per_team: usize) -> f32 {
        reduce(value, threads_per_team, false)
    }

    /// As [`team_sum`].
    #[cube]
    pub fn team_max(value: f32, #[comptime] threads_per_team: usize) -> f32 {
        reduce(value, threads_per_team, true)
    }

    #[cube]
    fn reduce(value: f32, #[comptime] threads_per_team: usize, #[comptime] is_max: bool) -> f32 {
        let mut values = Shared::<[f32]>::new_slice(THREADS);
        let (thread, member) = (UNIT_POS as usize, UNIT_POS_X as usize);
        values[thread] = value;
        sync_cube();
        #[unroll]
        for level in 0..comptime!(threads_per_team.ilog2() as usize) {
            let half = comptime!(threads_per_team >> (level + 1));
            if member < half {
                let (own, other) = (values[thread], values[thread + half]);
                values[thread] = if is_max { max(own, other) } else { own + other };
            }
            sync_cube();
        }
        let result = values[thread - member];
        sync_cube();
        result
    }
}
