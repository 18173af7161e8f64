//! The worker process for Burn's backends.

use super::report::{self, describe_failures, fail, listen, write};
use super::{device, question};
use crate::engine::order::{Order, Round};
use crate::engine::{Backend, Kind};
use crate::exchange::FolderExchange;
use anyhow::{Result, anyhow, bail};
use burn::tensor::{Device, FloatDType, Tensor};
use burn_meter::events::{Event, Failure, Options, Platform};
use burn_meter::{Meter, Status};
use burn_repro_model::{Exchange, Session};
use burn_repro_scenarios::Scenario;

pub fn serve() -> ! {
    let read_order = || {
        let mut line = String::new();
        std::io::stdin()
            .read_line(&mut line)
            .ok()
            .and_then(|_| serde_json::from_str::<Order>(&line).ok())
    };
    let Some(first) = read_order() else {
        fail(Failure::new(Status::Crashed, "this command is for the runner's own use"))
    };

    describe_failures(&first);
    let (sender, later) = std::sync::mpsc::channel();
    let lifeline = std::thread::Builder::new().stack_size(1 << 20).spawn(move || {
        std::iter::from_fn(read_order).for_each(|order| drop(sender.send(order)));
        fail(Failure::new(Status::Interrupted, "the runner stopped it"))
    });
    let mut device = None;
    let serve_all = |_| {
        [first].into_iter().chain(later).try_for_each(|order| {
            let awaits_more = order.awaits_more;
            execute(order, &mut device).map(|()| report::finish(awaits_more))
        })
    };
    let cause = lifeline.map_err(anyhow::Error::from).and_then(serve_all).err();
    fail(Failure::new(
        Status::Crashed,
        format!("{:#}", cause.unwrap_or(anyhow!("the runner stopped it"))),
    ))
}

fn open(order: &Order) -> Result<Device> {
    let warning = check_driver(order.backend.base())?;
    if order.uses_driver_pool() {
        burn_lean::allocator::use_driver_pool();
    }
    let mut device = device::open(order.backend, order.device)?;
    if !device.supports_dtype(FloatDType::from(order.precision)) {
        bail!("this device cannot compute in {}; change `dtype` or the backend", order.precision);
    }
    device.configure(FloatDType::from(order.precision))?;
    warning.into_iter().for_each(|text| write(&Event::Warning { text }));
    Ok(device)
}

/// `opened` is the device of this worker's earlier orders.
fn execute(order: Order, opened: &mut Option<Device>) -> Result<()> {
    if let Some(question) = &order.question {
        let on_stage = |text| write(&Event::Stage { text });
        write(&Event::Answer { json: question::answer(question, &on_stage)? });
        return Ok(());
    }
    opened.iter().for_each(release_graphs);
    let device = opened.take().map_or_else(|| open(&order), Ok)?;
    *opened = Some(device.clone());
    let Some(work) = order.work else { return probe(&device) };
    let scenario = Scenario::parse("", &work.scenario_source)?;
    let exchange = work.exchange.map(FolderExchange);
    let exchange = exchange.as_ref().map(|exchange| exchange as &dyn Exchange);
    let imitated_card =
        order.memory_limit.and_then(|limit| Some(Platform::of(&device).card?.at_most(limit)));
    if let Some(card) = imitated_card {
        burn_lean::imitate_buffer_limit(card.buffer_limit());
    }
    let is_tuned = order.backend.is_cubecl() && cfg!(feature = "autotune");
    let reason_not_to_tune = scenario.model.defeats_autotune(&work.job).filter(|_| is_tuned);

    #[cfg(any(feature = "cuda", feature = "wgpu", feature = "rocm"))]
    let _skipping = work.skips_kernels.then(burn::cubecl::dry_run::DryRun::new);
    for (done, Round { pass, is_traced, is_ordered }) in work.rounds.into_iter().enumerate() {
        if done > 0 {
            release_graphs(&device);
        }
        let on_heap = order.memory_limit.filter(|_| order.backend.kind() == Kind::BurnCpu);
        let options = Options {
            pass,
            is_traced,
            is_ordered,
            imitated_card,
            skips_convolution_tuning: reason_not_to_tune.is_some(),
            heap_limit: on_heap.into_iter().chain(order.host_available).min(),
            is_alone: true,
            listener: Some(listen),
        };
        let meter = Meter::with_options(&device, options);
        let _watch = report::watch(meter.peeker());
        if order.backend.kind() == Kind::BurnCpu {
            write(&Event::Setting { text: format!("simd={}", burn_lean::instruction_set()) });
        }
        if let Some(reason) = &reason_not_to_tune {
            write(&Event::Setting { text: "autotune.convolutions=off".to_owned() });
            write(&Event::Warning { text: format!("convolutions ran untuned, since {reason}") });
        }
        scenario.model.train(&Session::new(&work.job, device.clone(), &meter, exchange));
        burn_lean::gpu_fallbacks().into_iter().for_each(|text| write(&Event::Warning { text }));
    }
    Ok(())
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn check_driver(backend: Backend) -> Result<Option<String>> {
    #[cfg(feature = "cuda")]
    if backend == Backend::Cuda {
        let warning = super::cuda::check_driver()?;
        // NVRTC needs the toolkit for every kernel. The default compiler has more places to look.
        let missing = cfg!(feature = "nvrtc").then(super::cuda::toolkit_advice).flatten();
        return missing.map_or(Ok(warning), |advice| Err(anyhow!(advice)));
    }
    Ok(None)
}

/// Burn frees the graphs that a round has left behind only in a backward pass.
fn release_graphs(device: &Device) {
    let leaf = Tensor::<1>::ones([1], &device.clone().autodiff()).require_grad();
    drop(leaf.exp().backward());
    device.memory_cleanup();
}

/// Runs a kernel, since a device can open and still lack its compiler. `exp` needs the toolkit's
/// library of functions, and no tuning.
fn probe(device: &Device) -> Result<()> {
    let eights = Tensor::<1>::from_data([8f32.ln(); 8], device).exp().cast(FloatDType::F32);
    let values = eights.try_into_vec_as::<f32>();
    let values = values.map_err(|error| anyhow!(Failure::from_device(&error.to_string()).error))?;
    if let Some(panic) = report::take_survived_panic() {
        bail!(panic.error);
    }
    if !values.iter().all(|value| (value - 8.0).abs() < 0.25) {
        bail!("the device computed exp(ln 8) as {}", values[0]);
    }
    write(&Event::Started(Platform::of(device)));
    Ok(())
}
