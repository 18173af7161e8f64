//! CPU kernels that add, concatenate and pad tensors in the order that they are stored in.

use crate::cpu::flat::{Flat, PIECE, nearest_storage, rewriting};
use crate::cpu::view::any_primitive;
use crate::cpu::{copy, values::UninitOutput, vector::vectorized};
use crate::device::{Access, CpuKernel, Needs, Output, Storage};
use crate::raw::{Raw, exactly};
use burn::backend::TensorMetadata;

vectorized! {
    fn add<'a, S>(_simd, sums: &'a mut [f32], values: &'a [f32]) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        }
    }
}

/// Adds two tensors, over whichever of them is not shared.
pub(super) struct Add;

impl CpuKernel for Add {
    fn needs(&self, inputs: &[Raw]) -> Needs {
        let access = [Access::Packed, Access::AsFirst];
        let mut needs = rewriting(0, &inputs[0].shape(), &access, inputs[0].dtype());
        needs.outputs[0].overwrites.push(1);
        needs
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [first, second] = exactly(inputs);
        let first = Flat::packed(first);
        let second = first.alike(second);
        let (target, other) = if first.is_unique() { (first, second) } else { (second, first) };
        vec![target.rewrite(PIECE, |start, sums| {
            other.read(start, sums.len(), |values| add(sums, values))
        })]
    }
}

/// Concatenates its inputs. The result is stored as the first input is.
pub(super) struct Concat {
    pub axis: usize,
}

impl Concat {
    fn output_dims(&self, parts: &[Raw]) -> Vec<usize> {
        let (mut dims, axis) = (parts[0].shape().to_vec(), self.axis);
        dims[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        let fits = |part: &[usize]| {
            part.len() == dims.len() && (0..part.len()).all(|at| at == axis || part[at] == dims[at])
        };
        assert!(parts.iter().all(|part| fits(&part.shape())), "the parts differ in another axis");
        assert!(
            parts.iter().all(|part| part.dtype() == parts[0].dtype()),
            "the parts differ in type"
        );
        dims
    }
}

impl CpuKernel for Concat {
    fn needs(&self, parts: &[Raw]) -> Needs {
        Output::new(&self.output_dims(parts), Storage::AsFirst).into()
    }

    fn run(self, parts: Vec<Raw>) -> Vec<Raw> {
        let (dims, storage) = (self.output_dims(&parts), nearest_storage(&parts[0]));
        let mut output = UninitOutput::new(dims.iter().product(), parts[0].dtype());
        let mut corner = vec![0; dims.len()];
        for part in parts.into_iter().map(any_primitive) {
            copy::place(&part, output.slots(), (&dims, storage), &corner);
            corner[self.axis] += part.layout().shape()[self.axis];
        }
        // SAFETY: the parts cover the output.
        vec![unsafe { output.into_raw(&dims, storage) }]
    }
}

/// Places its input at `corner` in a tensor of zeros.
pub(super) struct Pad {
    pub dims: Vec<usize>,
    pub corner: Vec<usize>,
}

impl CpuKernel for Pad {
    fn needs(&self, _: &[Raw]) -> Needs {
        Output::new(&self.dims, Storage::AsFirst).into()
    }

    fn run(self, inputs: Vec<Raw>) -> Vec<Raw> {
        let [x] = exactly(inputs);
        let storage = nearest_storage(&x);
        let mut output = UninitOutput::zeroed(self.dims.iter().product(), x.dtype());
        copy::place(&any_primitive(x), output.slots(), (&self.dims, storage), &self.corner);
        // SAFETY: the memory was allocated as zeros.
        vec![unsafe { output.into_raw(&self.dims, storage) }]
    }
}
