//! The packing buffers of the `gemm` crate, which does the CPU backend's matmuls.

use crate::memory::{Block, Memory};
use gemm_common::cache::{CACHE_INFO, kernel_params};
use gemm_common::gemm::get_threading_threshold;
use std::cell::Cell;
use std::rc::Rc;

/// The micro-kernel's block and vector, as with AVX2.
const ROWS: usize = 16;
const COLUMNS: usize = 6;
const LANES: usize = 8;
/// From this many multiply-adds, flex lets one matmul use all threads.
const PARALLEL_FROM: usize = 192 * 192 * 192;
/// From this many in all, it spreads a batch of matmuls over them.
const BATCH_PARALLEL_FROM: usize = 128 * 128 * 128;

/// A row-major `[m, n]` result over `k` terms.
#[derive(Clone, Copy)]
pub struct Product {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Whether the left operand's terms lie side by side.
    pub left_is_row_major: bool,
    /// Whether the right operand's columns do.
    pub right_is_row_major: bool,
}

impl Product {
    fn work(&self) -> usize {
        self.m.saturating_mul(self.n).saturating_mul(self.k)
    }

    /// How many tasks `matmul` makes of a batch of these.
    pub fn tasks(&self, batch: usize) -> usize {
        let is_spread = (batch >= 4 || self.work() < PARALLEL_FROM)
            && self.work().saturating_mul(batch) >= BATCH_PARALLEL_FROM;
        if is_spread { batch } else { 1 }
    }
}

/// Each thread that packs keeps a buffer the size of its L2 cache for good.
pub struct Packing {
    pub threads: usize,
    on_caller: Cell<bool>,
    on_workers: Cell<usize>,
}

impl Packing {
    pub fn new(threads: usize) -> Self {
        Self { threads, on_caller: Cell::new(false), on_workers: Cell::new(0) }
    }

    /// The buffers of `tasks` such matmuls; with more than one, they run on the pool's threads.
    pub fn borrow(
        &self,
        memory: &Rc<Memory>,
        product: Product,
        tasks: usize,
        element_size: usize,
    ) -> Block {
        self.borrow_for(memory, product, tasks, element_size, product.work() >= PARALLEL_FROM)
    }

    /// [`Self::borrow`] where each matmul stays on one thread, however large it is.
    pub fn borrow_serial(&self, memory: &Rc<Memory>, product: Product, tasks: usize) -> Block {
        self.borrow_for(memory, product, tasks, size_of::<f32>(), false)
    }

    fn borrow_for(
        &self,
        memory: &Rc<Memory>,
        product: Product,
        tasks: usize,
        element_size: usize,
        is_parallel: bool,
    ) -> Block {
        // The crate computes the transpose, so that its result is column-major.
        let Product { m: columns, n: rows, k, left_is_row_major, right_is_row_major } = product;
        // Half precision is widened as it is packed, so it has fewer short cuts.
        let (is_half, element_size) = (element_size == 2, element_size.max(4));
        let is_tiny = rows * columns <= 256 && left_is_row_major && !right_is_row_major && !is_half;
        if k <= 2 || rows <= 1 || columns <= 1 || is_tiny {
            return memory.allocate(0);
        }
        let cache = CACHE_INFO[1].cache_bytes;
        let blocks = kernel_params(rows, columns, k, ROWS, COLUMNS, element_size);
        let (depth, row_block, column_block) = match blocks.nc {
            _ if rows <= 64 && columns <= 64 && !is_half => {
                (k.min(512), cache / element_size / k.min(512), columns)
            }
            0 => (blocks.kc, blocks.mc, if is_parallel { columns } else { 128 * COLUMNS }),
            _ => (blocks.kc, blocks.mc, blocks.nc),
        };
        let packs_columns = is_half || rows > if left_is_row_major { 128 * ROWS } else { 2 * ROWS };
        let packs_rows_ahead = rows <= 2 * row_block && (rows % LANES != 0 || !right_is_row_major);
        let at_once = tasks.min(self.threads);
        if !packs_rows_ahead {
            // A block with little work stays on the thread that asked for the matmul.
            let is_shared = |[columns, terms]: [usize; 2]| {
                is_parallel
                    && rows.saturating_mul(columns).saturating_mul(terms)
                        >= get_threading_threshold()
            };
            let last = |all: usize, block: usize| (all - 1) % block.max(1) + 1;
            let is_all_shared = is_shared([last(columns, column_block), last(k, depth)]);
            let is_parallel = is_shared([columns.min(column_block), k.min(depth)]);
            self.on_caller.update(|used| used || (tasks == 1 && !is_all_shared));
            // A session gives every worker its buffer once one has it.
            if is_parallel || tasks > 1 {
                self.on_workers.set(self.threads);
            }
            memory
                .pool(((usize::from(self.on_caller.get()) + self.on_workers.get()) * cache) as u64);
        }
        let packed = usize::from(packs_columns) * column_block
            + usize::from(packs_rows_ahead) * rows.next_multiple_of(ROWS);
        memory.allocate((at_once * depth * packed * element_size) as u64)
    }
}
