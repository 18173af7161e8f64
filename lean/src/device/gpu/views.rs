//! Binds tensors of any layout to a kernel, which sees each as a flat list of vectors.

use super::{MAX_VECTOR, THREADS};
use burn::tensor::DType;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::ops::{permute_nchw_to_nhwc, permute_nhwc_to_nchw};
use burn_cubecl::tensor::CubeTensor;
use burn_repro_recorder::Storage;
use burn_std::Metadata;
use cubecl::prelude::{AddressType, Client, CubeCount, CubeDim, ElemType};
use cubecl::std::tensor::layout::linear::LinearViewLaunch;

/// An uninitialised tensor on the device of `like`. Its rows are not padded.
pub(crate) fn allocate(
    like: &CubeTensor,
    dims: &[usize],
    dtype: DType,
    order: Storage,
) -> CubeTensor {
    if order == Storage::ChannelsLast && dims.len() > 2 {
        let stored = [&dims[..1], &dims[2..], &dims[1..2]].concat();
        return permute_nhwc_to_nchw(allocate(like, &stored, dtype, Storage::RowMajor));
    }
    let (client, device) = (like.client.clone(), like.device.clone());
    empty_device_contiguous_dtype(client, device, dims.to_vec().into(), dtype)
}

pub(crate) fn element_type(tensor: &CubeTensor) -> ElemType {
    burn::backend::cubecl::dtype_to_storage_type(tensor.dtype)
}

/// The order in which an element-wise kernel reads this tensor with no jumps.
pub(crate) fn order_of(tensor: &CubeTensor) -> Storage {
    let (dims, strides) = (tensor.meta.shape(), tensor.meta.strides());
    let is_by_channel = (3..=5).contains(&dims.len()) && dims[1] > 1 && strides[1] == 1;
    if is_by_channel { Storage::ChannelsLast } else { Storage::RowMajor }
}

/// The same buffer under other sizes and strides.
pub(crate) fn restrided(tensor: &CubeTensor, dims: Vec<usize>, strides: Vec<usize>) -> CubeTensor {
    let mut tensor = tensor.clone();
    *tensor.meta = Metadata::new(dims, strides);
    tensor
}

/// The tensor itself if a kernel may write to it, and else a copy.
pub(crate) fn writable(tensor: CubeTensor) -> CubeTensor {
    if is_writable(&tensor) { tensor } else { tensor.copy() }
}

fn is_writable(tensor: &CubeTensor) -> bool {
    tensor.can_mut() && tensor.is_nonoverlapping()
}

/// The tensor's axes in `order`, with as few as describe it. Each axis that is left costs a division for each read.
fn flattened(tensor: &CubeTensor, order: Storage) -> CubeTensor {
    let is_permuted = order == Storage::ChannelsLast && tensor.meta.num_dims() > 2;
    let tensor = if is_permuted { permute_nchw_to_nhwc(tensor.clone()) } else { tensor.clone() };
    let mut axes: Vec<(usize, usize)> = Vec::new();
    for (&size, &stride) in tensor.meta.shape().iter().zip(tensor.meta.strides().iter()) {
        match axes.last_mut() {
            _ if size == 1 => {}
            Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
            _ => axes.push((size, stride)),
        }
    }
    let (dims, strides) =
        if axes.is_empty() { (vec![1], vec![1]) } else { axes.into_iter().unzip() };
    restrided(&tensor, dims, strides)
}

/// A tensor that a kernel writes.
pub(crate) struct Target {
    pub tensor: CubeTensor,
    /// The place among the kernel's tensors of the input that it overwrites. A buffer must not be bound twice.
    alias: Option<usize>,
}

impl Target {
    /// The kernel's tensor number `place`, which the caller knows to be [`writable`].
    pub fn aliasing(input: &CubeTensor, place: usize) -> Self {
        Self { tensor: input.clone(), alias: Some(place) }
    }

    /// The first of `inputs` that is neither shared nor broadcast, or else a new tensor like them. They are the
    /// kernel's tensors from place `first` on. Call this before an input is cloned.
    pub fn over(inputs: &[&CubeTensor], first: usize, order: Storage) -> Self {
        match inputs.iter().position(|input| is_writable(input)) {
            Some(at) => Self::aliasing(inputs[at], first + at),
            None => allocate(inputs[0], inputs[0].meta.shape(), inputs[0].dtype, order).into(),
        }
    }
}

impl From<CubeTensor> for Target {
    fn from(tensor: CubeTensor) -> Self {
        Self { tensor, alias: None }
    }
}

/// What one launch's tensors have in common.
pub(crate) struct Views {
    pub client: Client,
    /// Elements in each read and write.
    pub vector_size: usize,
    pub address_type: AddressType,
    order: Storage,
}

impl Views {
    /// For a kernel that walks `tensors` in `order`, with vectors that divide `width`. A new output that is stored in
    /// that order, and is no larger than the inputs, need not be listed.
    pub fn new<'a>(
        order: Storage,
        width: usize,
        tensors: impl IntoIterator<Item = &'a CubeTensor>,
    ) -> Self {
        let tensors = Vec::from_iter(tensors.into_iter().map(|tensor| flattened(tensor, order)));
        let client = tensors[0].client.clone();
        let takes = |size: usize, tensor: &CubeTensor| {
            let (last, outer) = tensor.meta.strides().split_last().expect("it has an axis");
            *last == 1
                && tensor.meta.shape()[outer.len()].is_multiple_of(size)
                && outer.iter().all(|stride| stride.is_multiple_of(size))
        };
        let vector_size = client
            .io_optimized_vector_sizes(tensors[0].dtype.size())
            .filter(|size| *size <= MAX_VECTOR && width.is_multiple_of(*size))
            .filter(|size| tensors.iter().all(|tensor| takes(*size, tensor)))
            .max()
            .unwrap_or(1);
        // A broadcast tensor has more elements than its buffer, and a padded one fewer. CubeCL's fast
        // division overflows from half of an index's range on.
        let is_large = |tensor: &CubeTensor| {
            let stored = tensor.handle.size_in_used() as usize / tensor.dtype.size();
            stored.max(tensor.meta.num_elements()) > i32::MAX as usize
        };
        let address_type =
            if tensors.iter().any(is_large) { AddressType::U64 } else { AddressType::U32 };
        Self { client, vector_size, address_type, order }
    }

    pub fn of(&self, tensor: &CubeTensor) -> LinearViewLaunch {
        flattened(tensor, self.order).into_linear_view()
    }

    /// For a kernel's `Sequence` of tensors, which is also how it takes an optional one.
    pub fn of_all<'a, S>(&self, tensors: impl IntoIterator<Item = &'a CubeTensor>) -> S
    where
        S: FromIterator<LinearViewLaunch>,
    {
        tensors.into_iter().map(|tensor| self.of(tensor)).collect()
    }

    pub fn of_target(&self, target: &Target) -> LinearViewLaunch {
        let flat = flattened(&target.tensor, self.order);
        match target.alias {
            Some(place) => flat.as_linear_view_alias(place),
            None => flat.into_linear_view(),
        }
    }

    /// At least so many blocks. A kernel has to ignore those beyond.
    pub fn blocks(&self, count: usize) -> CubeCount {
        cubecl::calculate_cube_count_elemwise(&self.client, count, CubeDim::new_single())
    }

    /// A thread for each vector of so many elements.
    pub fn grid(&self, elements: usize) -> (CubeCount, CubeDim) {
        let blocks = (elements / self.vector_size).div_ceil(THREADS);
        (self.blocks(blocks), CubeDim::new_1d(THREADS as u32))
    }
}
