//! Flex's element-wise ops, reductions and conversions, of which its other ops are made.
//! Each takes over its inputs, which live until it returns.

use crate::memory::Tensor;

/// Flex allocates zeros as bytes, and then copies them to align them.
pub fn zeroed(tensor: Tensor) -> Tensor {
    drop(tensor.scratch(tensor.len()));
    tensor
}

fn is_writable(tensor: &Tensor) -> bool {
    tensor.is_unique() && tensor.layout.is_contiguous() && tensor.layout.start_offset() == 0
}

/// A function of one tensor maps its storage, whatever the layout.
pub fn unary(x: Tensor) -> Tensor {
    if is_writable(&x) {
        return x;
    }
    let is_whole = x.is_dense();
    x.like(&x.dims()).view(|own| if is_whole { &x.layout } else { own }.clone())
}

/// A function of tensors that are broadcast to `dims`, or of one and a number.
pub fn binary(inputs: Vec<Tensor>, dims: &[usize]) -> Tensor {
    let reusable = inputs.iter().find(|input| input.dims() == dims && is_writable(input));
    reusable.cloned().unwrap_or_else(|| inputs[0].like(dims))
}

/// The first of `candidates` that can be written into, or else a new tensor.
pub fn overwritten(candidates: &[&Tensor], dims: &[usize]) -> Tensor {
    let is_spare = |input: &&&Tensor| {
        input.dims() == dims && input.is_unique() && input.layout.is_contiguous()
    };
    candidates
        .iter()
        .find(is_spare)
        .map_or_else(|| candidates[0].like(dims), |reusable| (*reusable).clone())
}

pub fn converted(x: &Tensor, element_size: u64) -> Tensor {
    let packed = x.contiguous();
    Tensor::new(packed.memory(), &x.dims(), element_size)
}

/// Runs `op` on the inputs, or for a type that it lacks on copies in `f32`.
pub fn in_f32_if(
    lacks_type: bool,
    inputs: &[&Tensor],
    op: impl FnOnce(&[Tensor]) -> Tensor,
) -> Tensor {
    let given = |input: &&Tensor| if lacks_type { converted(input, 4) } else { (*input).clone() };
    let output = op(&Vec::from_iter(inputs.iter().map(given)));
    if lacks_type { converted(&output, inputs[0].element_size) } else { output }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reduction {
    Sum,
    Mean,
    Extreme,
    ExtremeWithIndices,
}

pub fn reduced(x: Tensor, axis: usize, kind: Reduction) -> Tensor {
    let (mut dims, is_half) = (x.dims(), x.element_size == 2);
    dims[axis] = 1;
    let reads_in_place = x.layout.is_contiguous() || axis <= 1 && x.rank() - axis <= 2;
    let source = if reads_in_place && !is_half && matches!(kind, Reduction::Sum | Reduction::Mean) {
        x.clone()
    } else {
        x.contiguous()
    };
    // Sums across rows are made in an aligned buffer, and copied out of it.
    let is_across = axis + 1 < x.rank() && source.layout.strides().last() == Some(&1);
    let sums = |of: &Tensor| {
        let _aligned = is_across.then(|| of.like(&dims));
        of.like(&dims)
    };
    match kind {
        Reduction::Mean if is_half => {
            let wide = converted(&source, 4);
            converted(&sums(&wide), 2)
        }
        Reduction::Sum | Reduction::Mean if !is_half => sums(&source),
        Reduction::ExtremeWithIndices => {
            // They are found as `isize`, while the input's copy is still alive.
            let _indices = Tensor::new(source.memory(), &dims, size_of::<isize>() as u64);
            source.like(&dims)
        }
        _ => source.like(&dims),
    }
}
