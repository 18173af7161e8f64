//! Hands a kernel to Burn's CubeCL backend, with fusion or without.

use super::GpuKernel;
use crate::raw::Raw;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, BackendTensor, Cube, DispatchKindConversion, TensorMetadata};
use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn_fusion::{ExecutionError, Fusion, FusionBackend};
use burn_repro_recorder::Needs;
use std::marker::PhantomData;

pub(super) fn launch(kernel: impl GpuKernel, inputs: Vec<Raw>, needs: &Needs) -> Vec<Raw> {
    let outputs = needs.output_types(inputs[0].dtype());
    // This backend has one type of tensor for floats, integers and quantized values.
    let primitive = |raw| match <Raw as DispatchKindConversion<Cube>>::try_into_backend(raw) {
        Ok(BackendTensor::Float(own) | BackendTensor::Int(own) | BackendTensor::Quantized(own)) => {
            own
        }
        _ => panic!("tensors of one op must share a device"),
    };
    let results = Cube::run_kernel(kernel, inputs.into_iter().map(primitive).collect(), &outputs);
    results
        .into_iter()
        .map(|own| Tensor::<1>::from_primitive::<Cube>(own).into_dispatch())
        .collect()
}

/// `Cube` is `Fusion<CubeBackend>` as soon as any crate of a build enables fusion, and this crate
/// cannot tell. So both implement this.
trait RunsKernels: Backend {
    fn run_kernel<K: GpuKernel>(
        kernel: K,
        inputs: Vec<FloatTensor<Self>>,
        outputs: &[(Vec<usize>, DType)],
    ) -> Vec<FloatTensor<Self>>;
}

impl RunsKernels for CubeBackend {
    fn run_kernel<K: GpuKernel>(
        kernel: K,
        inputs: Vec<CubeTensor>,
        outputs: &[(Vec<usize>, DType)],
    ) -> Vec<CubeTensor> {
        let results = kernel.run(inputs.into_iter().map(burn_cubecl::kernel::untile).collect());
        let found = Vec::from_iter(results.iter().map(|own| (own.shape().to_vec(), own.dtype)));
        assert_eq!(found, outputs, "the kernel's outputs are not those that it states");
        results
    }
}

impl<B: FusionBackend + RunsKernels> RunsKernels for Fusion<B> {
    fn run_kernel<K: GpuKernel>(
        kernel: K,
        inputs: Vec<FloatTensor<Self>>,
        outputs: &[(Vec<usize>, DType)],
    ) -> Vec<FloatTensor<Self>> {
        let client = inputs[0].client.clone();
        let inputs = Vec::from_iter(inputs.into_iter().map(|input| input.into_ir()));
        let placeholder = |(dims, dtype): &(Vec<usize>, DType)| {
            TensorIr::uninit(client.create_empty_handle(), dims.clone().into(), *dtype)
        };
        let outputs = Vec::from_iter(outputs.iter().map(placeholder));
        let op = CustomOpIr::new(std::any::type_name::<K>(), &inputs, &outputs);
        let queued = Queued::<K, B> { kernel, op: op.clone(), backend: PhantomData };
        client.register(StreamId::current(), OperationIr::Custom(op), queued)
    }
}

/// A kernel in fusion's queue.
#[derive(Debug)]
struct Queued<K, B> {
    kernel: K,
    op: CustomOpIr,
    backend: PhantomData<B>,
}

impl<K: GpuKernel, B: FusionBackend + RunsKernels> Operation<B::FusionRuntime> for Queued<K, B> {
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let inputs = self.op.inputs.iter().map(|input| handles.get_float_tensor::<B>(input));
        let outputs =
            Vec::from_iter(self.op.outputs.iter().map(|own| (own.shape.to_vec(), own.dtype)));
        let results = B::run_kernel(self.kernel, inputs.collect(), &outputs);
        for (output, result) in self.op.outputs.iter().zip(results) {
            handles.register_float_tensor::<B>(&output.id, result);
        }
        Ok(())
    }
}
