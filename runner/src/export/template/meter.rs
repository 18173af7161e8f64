use burn::{module::ModuleVisitor, module::Param, prelude::*};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{alloc::GlobalAlloc, alloc::Layout, alloc::System, time::Instant};

#[global_allocator]
static HEAP: Heap = Heap(AtomicU64::new(0), AtomicU64::new(0));
/// The bytes in use, and the most that there have been.
struct Heap(AtomicU64, AtomicU64);

unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.1.fetch_max(self.0.fetch_add(layout.size() as u64, Relaxed) + layout.size() as u64, Relaxed);
        unsafe { System.alloc(layout) }
    }
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as u64, Relaxed);
        unsafe { System.dealloc(block, layout) }
    }
}

#[derive(Default)]
pub struct Meter {
    pub params: usize,
    peak: u64,
    times: Vec<f64>,
}

impl ModuleVisitor for Meter {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.params += if param.val().is_require_grad() { param.shape().num_elements() } else { 0 };
    }
}

impl Meter {
    /// The peak is the heap's, or on a GPU the most that its pools have reserved.
    pub fn end_step(&mut self, started: Instant, device: &Device) {
        device.sync().expect("a working device");
        self.times.push(started.elapsed().as_secs_f64() * 1e3);
        self.peak = device.memory_pool_usage().map_or(HEAP.1.load(Relaxed), |gpu| gpu.bytes_reserved).max(self.peak);
    }

    pub fn report(mut self, limit: f64) -> bool {
        let mut steady = self.times.split_off(usize::from(self.times.len() > 1));
        steady.sort_by(f64::total_cmp);
        println!("params={} peak_bytes={} step_ms={:.3}", self.params, self.peak, steady[steady.len() / 2]);
        self.peak as f64 <= limit
    }
}

pub fn limit(flags: impl IntoIterator<Item = String>) -> Option<f64> {
    let text = String::from_iter(flags).to_uppercase().replace([' ', '='], "");
    let Some(size) = text.strip_prefix("--FAIL-ABOVE") else { return text.is_empty().then_some(f64::INFINITY) };
    let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
    let power = ["", "K", "M", "G", "T"].iter().position(|name| *name == unit.trim_end_matches(['I', 'B']))?;
    Some(number.parse::<f64>().ok()? * if unit.contains('I') { 1024f64 } else { 1e3 }.powi(power as i32))
}

pub fn refuse(cause: &str) -> ! {
    eprintln!("{cause}");
    std::process::exit(2)
}
