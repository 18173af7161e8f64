//! The card's memory, which is addresses with nothing behind them, and the host's, which is real.

use crate::faults::OUT_OF_MEMORY;
use crate::log::note;
use crate::{Code, SUCCESS, exports, put, setting};
use std::collections::BTreeMap;
use std::sync::Mutex;

const INVALID_VALUE: Code = 1;
const PAGE: usize = 4096;
const HOST: u32 = 1;

struct Card {
    /// Sizes by address. No address is used twice.
    blocks: BTreeMap<usize, usize>,
    next: usize,
    used: usize,
}

static CARD: Mutex<Card> = Mutex::new(Card { blocks: BTreeMap::new(), next: 1 << 40, used: 0 });

fn capacity() -> usize {
    setting("MIB", 12 << 10) << 20
}

/// What the driver's context takes from the card before anything is allocated.
fn context() -> usize {
    capacity().min(setting("CONTEXT_MIB", 300) << 20)
}

pub fn used() -> usize {
    context() + CARD.lock().unwrap().used
}

unsafe fn allocate(address: *mut usize, size: usize) -> Code {
    // A real driver takes a while to map memory, and other threads go on meanwhile.
    let ms = setting("MS_PER_GIB", 0.0) * size as f64 / f64::from(1 << 30);
    std::thread::sleep(std::time::Duration::from_secs_f64(ms / 1e3));
    let card = &mut *CARD.lock().unwrap();
    if size > capacity() - context() - card.used {
        assert!(setting("MAY_FILL", 1) == 1, "the card is full");
        return OUT_OF_MEMORY;
    }
    let start = card.next;
    card.blocks.insert(start, size);
    card.next += (size + 1).next_multiple_of(PAGE);
    card.used += size;
    unsafe { put(address, start) }
}

fn free(address: usize) -> Code {
    let card = &mut *CARD.lock().unwrap();
    let Some(size) = card.blocks.remove(&address) else { return INVALID_VALUE };
    card.used -= size;
    SUCCESS
}

/// Whatever is read is the same `f32` over and over.
unsafe fn read_back(to: *mut u8, len: usize) -> Code {
    let pattern = setting("VALUE", 8f32).to_ne_bytes();
    (0..len).for_each(|at| unsafe { to.add(at).write(pattern[at % 4]) });
    SUCCESS
}

/// One half of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rows {
    corner: [usize; 2],
    memory_type: u32,
    host: *mut u8,
    device_and_array: [usize; 2],
    pitch: usize,
}

#[repr(C)]
pub struct RowCopy {
    source: Rows,
    target: Rows,
    width: usize,
    height: usize,
}

unsafe extern "C" {
    fn aligned_alloc(alignment: usize, size: usize) -> *mut u8;
    #[link_name = "free"]
    fn free_on_host(block: *mut u8);
}

exports!(cuMemcpyDtoDAsync_v2 cuDeviceGetDefaultMemPool cuMemPoolSetAttribute);

exports! {
    fn cuDeviceTotalMem_v2(total: *mut usize) { put(total, capacity()) }
    fn cuMemGetInfo_v2(left: *mut usize, total: *mut usize) {
        put(left, capacity() - used());
        put(total, capacity())
    }
    fn cuMemAlloc_v2(address: *mut usize, size: usize) { allocate(address, size) }
    fn cuMemAllocAsync(address: *mut usize, size: usize) { allocate(address, size) }
    fn cuMemFree_v2(address: usize) { free(address) }
    fn cuMemFreeAsync(address: usize) { free(address) }
    fn cuMemAllocHost_v2(address: *mut *mut u8, size: usize) {
        let block = aligned_alloc(PAGE, size.next_multiple_of(PAGE));
        if block.is_null() { OUT_OF_MEMORY } else { put(address, block) }
    }
    fn cuMemFreeHost(block: *mut u8) {
        free_on_host(block);
        SUCCESS
    }
    fn cuMemcpyHtoDAsync_v2() {
        note(format_args!("upload"));
        SUCCESS
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, _from: usize, len: usize) {
        note(format_args!("read"));
        read_back(to, len)
    }
    fn cuMemcpy2DAsync_v2(copy: *const RowCopy) {
        let RowCopy { target, width, height, .. } = &*copy;
        note(format_args!("{}", if target.memory_type == HOST { "read" } else { "upload" }));
        for row in (0..*height).filter(|_| target.memory_type == HOST) {
            read_back(target.host.add(row * target.pitch), *width);
        }
        SUCCESS
    }
}
