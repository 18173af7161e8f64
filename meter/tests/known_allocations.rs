//! The meter against allocations of known size. One test, because the counters are process-wide.
//!
//! `BURN_TEST_BACKEND=cuda` runs it on CUDA alone, in the type that `BURN_TEST_DTYPE` names.

use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_meter::{CountingAllocator, Meter, Phase, Status};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const MIB: u64 = 1 << 20;

fn mebibytes(count: usize, device: &Device) -> Tensor<1> {
    let size = DType::from(device.settings().float_dtype).size();
    Tensor::random([(count << 20) / size], Distribution::Default, device)
}

#[track_caller]
fn assert_mebibytes(bytes: Option<u64>, expected: u64) {
    let bytes = bytes.expect("a figure");
    assert!(bytes.abs_diff(expected * MIB) < MIB / 8, "{bytes} bytes, not {expected} MiB");
}

fn measures_scratch_and_what_stays(device: &Device) {
    let meter = Meter::new(device);
    let kept = meter.phase(Phase::Setup, || mebibytes(8, device));
    meter.step(|| {
        meter.phase(Phase::Forward, || {
            // Alive only inside the phase: readings at its ends would miss it.
            let scratch = mebibytes(24, device);
            device.sync().unwrap();
            drop(scratch);
        });
        meter.phase(Phase::Backward, || drop(kept));
    });
    let record = meter.record("known");
    let row = |step, phase| record.phase(step, phase).unwrap();
    assert_mebibytes(row(0, Phase::Setup).live_bytes, 8);
    assert_mebibytes(row(1, Phase::Forward).peak_bytes, 32);
    assert_mebibytes(row(1, Phase::Forward).live_bytes, 8);
    assert_mebibytes(row(1, Phase::Backward).peak_bytes, 8);
    assert_mebibytes(row(1, Phase::Backward).live_bytes, 0);
    assert_eq!((record.run.status, record.run.peak_phase), (Status::Ok, Some(Phase::Forward)));
    if record.run.backend == "flex" {
        assert!(record.run.first_step_ms.is_some() && record.run.reserved_bytes.is_none());
    } else {
        assert!(record.run.first_step_ms.is_none(), "the probe distorts times");
        assert!(record.run.reserved_bytes >= record.run.peak_bytes);
        assert!(row(1, Phase::Forward).launches >= Some(1));
    }
}

#[cfg(feature = "cuda")]
fn cuda() -> Option<Device> {
    use burn::tensor::FloatDType::{BF16, F16, F32};
    let dtype = match std::env::var("BURN_TEST_DTYPE").as_deref() {
        Err(_) | Ok("f32") => F32,
        Ok("f16") => F16,
        Ok("bf16") => BF16,
        Ok(other) => panic!("BURN_TEST_DTYPE cannot be {other}"),
    };
    let mut device = Device::cuda(0);
    device.configure(dtype).unwrap();
    Some(device)
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Option<Device> {
    None
}

#[test]
fn on_every_backend() {
    if std::env::var("BURN_TEST_BACKEND").is_ok_and(|name| name == "cuda") {
        return measures_scratch_and_what_stays(&cuda().expect("a build with CUDA"));
    }
    measures_scratch_and_what_stays(&Device::flex());
    #[cfg(feature = "wgpu")]
    measures_scratch_and_what_stays(&Device::wgpu(Default::default()));
}
