//! Adds ops of our own to a recording: kernels with their memory needs, and notes that compute nothing.

use crate::autodiff::{inner, plain};
use crate::needs::Needs;
use burn::backend::{BackendTensor, DispatchTensor as Raw};
use burn::backend::{Capture, DispatchDevice, DispatchTensorKind as Kind, TensorMetadata};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_ir::{CustomOpIr, OperationIr, ScalarIr, TensorId, TensorIr};
use burn_router::RouterClient;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The id of a recorded kernel. Its one scalar is its place in [`Recorder::kernels`].
pub const KERNEL: &str = "burn-lean";
/// The id of an op that only shows that its inputs were still alive.
pub const READ: &str = "read";

/// A Burn device has no room for extra data, so each recorder is looked up by its device.
static RECORDERS: Mutex<Vec<Arc<Notes>>> = Mutex::new(Vec::new());

struct Notes {
    device: Device,
    gpu_buffer: Option<u64>,
    kernels: Mutex<Vec<Needs>>,
}

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

fn notes_of(device: &Device) -> Option<Arc<Notes>> {
    let device = device.clone().inner();
    locked(&RECORDERS).iter().find(|notes| notes.device == device).cloned()
}

/// A capture device on which the ops of `burn-lean` behave as on another device.
pub struct Recorder(Arc<Notes>);

impl Recorder {
    /// `gpu_buffer` is the largest buffer of the GPU to stand in for, or `None` for the CPU.
    pub fn new(gpu_buffer: Option<u64>) -> Self {
        let notes =
            Arc::new(Notes { device: Device::capture(), gpu_buffer, kernels: Mutex::default() });
        locked(&RECORDERS).push(notes.clone());
        Self(notes)
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn kernels(self) -> Vec<Needs> {
        std::mem::take(&mut locked(&self.0.kernels))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        locked(&RECORDERS).retain(|notes| !Arc::ptr_eq(notes, &self.0));
    }
}

pub fn is_capture(device: &Device) -> bool {
    matches!(device.clone().inner().as_dispatch(), DispatchDevice::Capture(_))
}

/// Whether a [`Recorder`] owns the device.
pub fn is_recording(device: &Device) -> bool {
    is_capture(device) && notes_of(device).is_some()
}

/// The largest buffer of the GPU that a recording stands in for, or `None` for the CPU.
pub fn gpu_buffer_limit(device: &Device) -> Option<u64> {
    notes_of(device)?.gpu_buffer
}

/// Records a kernel of `burn-lean` in place of running it.
pub fn record_kernel(device: &Device, inputs: Vec<Raw>, needs: Needs) -> Vec<Raw> {
    let outputs = needs.output_types(inputs[0].dtype());
    let place = notes_of(device).map(|notes| {
        let mut kernels = locked(&notes.kernels);
        kernels.push(needs);
        kernels.len() as u64 - 1
    });
    record_typed(device, KERNEL, place.as_slice(), inputs, outputs)
}

/// A recording shows no drops, so a tensor that outlives its last use is read once more.
pub fn read(tensor: Tensor<1>) {
    note(&tensor.device(), READ, &[], vec![tensor.into_dispatch()]);
}

/// Records an op that computes nothing. The id of its empty output gives its place in time.
pub fn note(device: &Device, id: &'static str, scalars: &[u64], inputs: Vec<Raw>) {
    record(device, id, scalars, inputs, &[vec![0]]);
}

/// A number that is above the id of every tensor so far, and below the id of every later one.
pub fn clock(device: &Device) -> u64 {
    client(device).create_empty_handle().value()
}

/// The id that a float tensor of a capture device has in the recording.
pub fn id_of<const D: usize>(tensor: Tensor<D>) -> Option<TensorId> {
    Some(inner(tensor).try_into_primitive::<Capture>().ok()?.id())
}

/// Makes reads of tensors that do not exist yet give zeros. Each is named by how far its id will be past the
/// returned [`clock`]. The recording then shows them under the returned ids.
pub fn answer_reads(device: &Device, tensors: &[(u64, TensorIr)]) -> (u64, Vec<TensorId>) {
    let client = client(device);
    let zeros = |(_, like): &(u64, TensorIr)| {
        client.register_tensor_data(TensorData::full_dtype(like.shape.clone(), 0, like.dtype)).id()
    };
    let ids = Vec::from_iter(tensors.iter().map(zeros));
    let start = clock(device);
    for ((offset, _), id) in tensors.iter().zip(&ids) {
        client.register_alias(TensorId::new(start + offset), *id);
    }
    (start, ids)
}

fn client(device: &Device) -> burn_router::Client<<Capture as Routed>::Channel> {
    let device = device.clone().inner();
    let DispatchDevice::Capture(capture) = device.as_dispatch() else {
        unreachable!("only a capture device records")
    };
    burn_router::get_client::<<Capture as Routed>::Channel>(capture)
}

/// Records an op of the caller's own.
pub fn record(
    device: &Device,
    id: &'static str,
    scalars: &[u64],
    inputs: Vec<Raw>,
    outputs: &[Vec<usize>],
) -> Vec<Raw> {
    let typed = |dims: &Vec<usize>| (dims.clone(), device.settings().float_dtype.into());
    record_typed(device, id, scalars, inputs, outputs.iter().map(typed).collect())
}

/// [`record`] with each output's type.
pub fn record_typed(
    device: &Device,
    id: &'static str,
    scalars: &[u64],
    inputs: Vec<Raw>,
    outputs: Vec<(Vec<usize>, DType)>,
) -> Vec<Raw> {
    let client = client(device);
    let off_the_graph = |raw: Raw| match raw.kind {
        Kind::Autodiff(_) => inner(Tensor::<1>::from_dispatch(raw)).into_dispatch(),
        _ => raw,
    };
    let to_ir = |raw| match off_the_graph(raw).kind {
        Kind::Capture(BackendTensor::Int(indices)) => indices.into_ir(),
        Kind::Capture(tensor) => tensor.float().into_ir(),
        _ => unreachable!("tensors of one op share a device"),
    };
    let inputs: Vec<TensorIr> = inputs.into_iter().map(to_ir).collect();
    let new = |(dims, dtype): (Vec<usize>, DType)| {
        TensorIr::uninit(client.create_empty_handle(), dims.into(), dtype)
    };
    let outputs: Vec<TensorIr> = outputs.into_iter().map(new).collect();
    let op = CustomOpIr::with_scalars(
        id,
        &inputs,
        &outputs,
        scalars.iter().copied().map(ScalarIr::UInt).collect(),
    );
    client.register(OperationIr::Custom(op)).into_iter().map(plain).collect()
}

/// Names the channel of the capture backend, which Burn does not export.
trait Routed {
    type Channel: burn_router::RouterChannel;
}

impl<C: burn_router::RouterChannel> Routed for burn_router::BackendRouter<C> {
    type Channel = C;
}
