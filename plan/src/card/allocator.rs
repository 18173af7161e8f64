//! CubeCL's own allocator, over a card that only counts bytes.

use burn_meter::ledger::Card;
use cubecl_environment::backtrace::BackTrace;
use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::memory_management::relocation::{CopyQueue, RelocationReason, StorageCopy};
use cubecl_server::memory_management::{
    Cleanup, ErrorGraph, ManagedMemoryHandle, MemoryAllocationMode, MemoryConfiguration,
    MemoryManagement, MemoryManagementOptions, MemoryPoolKind, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use std::collections::HashMap;

/// CUDA's, which is the coarsest of any backend.
const ALIGNMENT: u64 = 512;

#[derive(Default)]
struct Storage {
    /// An allocation that would take the total beyond this is refused.
    capacity: u64,
    allocated: u64,
    sizes: HashMap<StorageId, u64>,
}

impl ComputeStorage for Storage {
    type Resource = ();

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        if size > self.capacity - self.allocated {
            return Err(IoError::OutOfMemory { size, backtrace: BackTrace::default() });
        }
        let id = StorageId::new();
        self.allocated += size;
        self.sizes.insert(id, size);
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.allocated -= self.sizes.remove(&id).unwrap_or(0);
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.allocated
    }
}

/// Moving a tensor to another page takes no copy where it has no values.
struct NoCopies;

impl CopyQueue<Storage> for NoCopies {
    fn wait_device(&mut self) -> Result<(), ServerError> {
        Ok(())
    }

    fn copy(&mut self, _: &mut Storage, _: &StorageCopy) -> Result<(), IoError> {
        Ok(())
    }

    fn wait_copies(&mut self) -> Result<(), ServerError> {
        Ok(())
    }
}

/// It never fails for lack of memory. Where the real one would, its capacity grows by what is missing.
pub struct Allocator {
    memory: MemoryManagement<Storage>,
    failures: ErrorGraph,
    /// Whether a refused allocation is tried again after a cleanup. CubeCL does that on CUDA only.
    retries: bool,
}

impl Allocator {
    /// `page_limit` may be above the card's, so that a job which the card refuses is played to its end.
    pub fn new(card: &Card, capacity: u64, page_limit: u64) -> Self {
        let properties =
            MemoryDeviceProperties::new(page_limit, ALIGNMENT).with_max_memory(card.bytes.max(1));
        let memory = MemoryManagement::from_configuration(
            Storage { capacity, ..Default::default() },
            &properties,
            MemoryConfiguration::Adaptive,
            Default::default(),
            MemoryManagementOptions::new("plan").mode(MemoryAllocationMode::Auto),
        );
        Self { memory, failures: ErrorGraph::default(), retries: card.is_cuda() }
    }

    /// The memory is free again once the handle is dropped. `None` if no page can hold it.
    pub fn allocate(&mut self, bytes: u64, is_persistent: bool) -> Option<ManagedMemoryHandle> {
        let need = self.memory.relocation_need();
        if let Some(reason) = need.reason(|| self.memory.bytes_allocated()) {
            self.memory.relocate(&mut NoCopies, reason, &mut self.failures);
        }
        if is_persistent {
            self.memory.mode(MemoryAllocationMode::Persistent);
        }
        let mut outcome = self.reserve(bytes);
        if outcome.is_err() && self.retries {
            self.clean_up();
            outcome = self.reserve(bytes);
        }
        if let Err(IoError::OutOfMemory { size, .. }) = outcome {
            let storage = self.memory.storage();
            storage.capacity = storage.allocated.saturating_add(size);
            outcome = self.reserve(bytes);
        }
        if is_persistent {
            self.memory.mode(MemoryAllocationMode::Auto);
        }
        outcome.ok()
    }

    fn reserve(&mut self, bytes: u64) -> Result<ManagedMemoryHandle, IoError> {
        self.memory.reserve(bytes, PageUpdate::Allow, &mut self.failures)
    }

    /// `Device::memory_cleanup`.
    pub fn clean_up(&mut self) {
        if self.memory.has_outdated() {
            self.memory.relocate(&mut NoCopies, RelocationReason::Explicit, &mut self.failures);
        }
        self.memory.cleanup(Cleanup::Explicit, &mut self.failures);
    }

    /// What it was given, or what it has needed if that is more.
    pub fn capacity(&mut self) -> u64 {
        self.memory.storage().capacity
    }

    pub fn page_bytes(&self) -> u64 {
        let pools = self.memory.memory_report().dynamic;
        let current = pools.iter().find_map(|pool| match pool.kind {
            MemoryPoolKind::Adaptive { page_size, .. } => Some(page_size),
            _ => None,
        });
        current.unwrap_or(0)
    }
}
