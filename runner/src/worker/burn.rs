//! The worker process for Burn's backends.

use super::Order;
use crate::backend::Backend;
use crate::verify::FolderExchange;
use burn::tensor::{Device, FloatDType, Tensor};
use burn_meter::internal::{Event, Exhausted, Failure, Gauge, Options, limit_heap, on_exhausted};
use burn_meter::{Meter, Status};
use burn_repro_model::text::bytes;
use burn_repro_model::{Exchange, Session};
use burn_repro_scenarios::Scenario;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

static GAUGE: OnceLock<Arc<dyn Gauge>> = OnceLock::new();
static USER_LIMIT: OnceLock<u64> = OnceLock::new();
static IN_PHASE: AtomicBool = AtomicBool::new(false);

pub fn serve() -> ! {
    let mut line = String::new();
    let order =
        std::io::stdin().read_line(&mut line).ok().and_then(|_| serde_json::from_str(&line).ok());
    let Some(order) = order else {
        fail(Failure::new(Status::Crashed, "this command is for the runner's own use"))
    };

    // A panic on one of Burn's threads would otherwise surface later, as a closed channel.
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map_or_else(String::new, |place| format!(" ({place})"));
        let mut failure = Failure::from_device(panic.payload_as_str().unwrap_or("a panic"));
        failure.error += &place;
        fail(failure)
    }));
    on_exhausted(out_of_memory);
    let lifeline = std::thread::Builder::new().stack_size(1 << 20).spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        fail(Failure::new(Status::Interrupted, "the runner stopped it"))
    });
    if let Err(cause) = lifeline.map_err(|error| error.to_string()).and_then(|_| execute(order)) {
        fail(Failure::new(Status::Crashed, cause));
    }
    write(&Event::Finished);
    exit(0)
}

fn execute(order: Order) -> Result<(), String> {
    let mut device = order.backend.open(order.device)?;
    if !device.supports_dtype(FloatDType::from(order.precision)) {
        return Err(format!(
            "this device cannot compute in {}; change `dtype` or the backend",
            order.precision
        ));
    }
    device.configure(FloatDType::from(order.precision)).map_err(|error| error.to_string())?;
    let Some(work) = order.work else { return probe(&device) };
    let scenario = Scenario::parse("", &work.scenario_source)?;
    let exchange = work.exchange.map(FolderExchange);

    let options = Options {
        pass: work.pass,
        is_traced: work.is_traced,
        device_limit: order.memory_limit,
        listener: Some(listen),
    };
    let meter = Meter::with_options(&device, options);
    GAUGE.get_or_init(|| meter.gauge());
    let on_heap = order.memory_limit.filter(|_| order.backend == Backend::Flex);
    if let Some(limit) = on_heap.into_iter().chain(order.host_available).min() {
        limit_heap(limit);
    }
    if let Some(limit) = order.memory_limit {
        USER_LIMIT.get_or_init(|| limit);
    }
    let exchange = exchange.as_ref().map(|exchange| exchange as &dyn Exchange);
    scenario.model.train(&Session::new(&work.job, device, &meter, exchange));
    Ok(())
}

/// Runs a kernel, since a device can open and still lack its compiler.
fn probe(device: &Device) -> Result<(), String> {
    let sum = Tensor::<1>::ones([8], device)
        .sum()
        .try_into_scalar::<f32>()
        .map_err(|error| error.to_string())?;
    write(&Event::Started(burn_meter::internal::describe(device)));
    if sum == 8.0 { Ok(()) } else { Err(format!("the device summed eight ones to {sum}")) }
}

fn listen(event: &Event) {
    match event {
        Event::Failed(failure) => fail(failure.clone()),
        Event::PhaseStarted { .. } => IN_PHASE.store(true, SeqCst),
        Event::PhaseEnded { .. } => IN_PHASE.store(false, SeqCst),
        _ => {}
    }
    write(event);
}

fn write(event: &Event) {
    let line = serde_json::to_string(event).unwrap_or_default() + "\n";
    // If the runner is gone, the lifeline ends this process.
    let _ = std::io::stdout().write_all(line.as_bytes());
}

fn out_of_memory(Exhausted { live, requested, limit }: Exhausted) -> ! {
    let barrier = match limit {
        Some(limit) if USER_LIMIT.get() == Some(&limit) => {
            format!("over the limit of {}", bytes(limit))
        }
        Some(limit) => format!("over the {} that the host had available", bytes(limit)),
        None => "and the system refused".to_owned(),
    };
    let message = format!(
        "out of memory: asked for {} with {} in use, {barrier}",
        bytes(requested),
        bytes(live)
    );
    fail(Failure::new(Status::Oom, message))
}

/// Reports the first failure of any thread, with the figures of the phase that it cuts short.
fn fail(failure: Failure) -> ! {
    static IS_FAILING: AtomicBool = AtomicBool::new(false);
    if IS_FAILING.swap(true, SeqCst) {
        std::thread::sleep(std::time::Duration::from_secs(2));
        exit(1);
    }
    let reading = GAUGE.get().filter(|_| IN_PHASE.load(SeqCst)).map(|gauge| gauge.peek());
    if let Some(reading) = reading {
        write(&Event::PhaseCut { reading });
    }
    write(&Event::Failed(failure));
    exit(1)
}

/// Skips exit handlers, in which a GPU driver can wait for its threads for ever.
fn exit(code: i32) -> ! {
    let _ = std::io::stdout().flush();
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(code) }
}
