//! What a CPU kernel does to memory, stated beside the kernel.

use burn::tensor::DType;

/// The order in which a tensor's elements lie.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Storage {
    #[default]
    RowMajor,
    ChannelsLast,
    /// That of the first input, once it has been made readable.
    AsFirst,
}

/// When a kernel has to copy an input before it reads it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    AnyLayout,
    RowMajor,
    /// The last axis must be a stretch of memory.
    Lines,
    /// Row-major, or with three to five axes channels-last.
    Packed,
    /// In the order of the first input.
    AsFirst,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    pub dims: Vec<usize>,
    pub storage: Storage,
    /// Where it is not that of the first input.
    pub dtype: Option<DType>,
    /// The first of these inputs that nothing else holds becomes the output.
    pub overwrites: Vec<usize>,
    /// The output is the first input itself, if that is already stored so.
    pub only_rearranges: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    /// For the first inputs. The others are read in any layout.
    pub access: Vec<Access>,
    /// Bytes that are borrowed and returned before the outputs exist.
    pub scratch_before: u64,
    /// Bytes that are borrowed beside the outputs.
    pub scratch: u64,
    pub outputs: Vec<Output>,
}

impl Output {
    pub(crate) fn new(dims: &[usize], storage: Storage) -> Self {
        Self { dims: dims.to_vec(), storage, ..Default::default() }
    }

    /// A vector in `f32`.
    pub(crate) fn floats(len: usize) -> Self {
        Self { dtype: Some(DType::F32), ..Self::new(&[len], Storage::RowMajor) }
    }
}

impl Needs {
    /// Of a kernel whose output takes the place of the input `own`, unless something else holds that.
    pub(crate) fn rewriting(own: usize, dims: &[usize], access: &[Access]) -> Self {
        let output = Output { overwrites: vec![own], ..Output::new(dims, Storage::AsFirst) };
        Self { access: access.to_vec(), ..output.into() }
    }
}

impl From<Output> for Needs {
    fn from(output: Output) -> Self {
        Self { outputs: vec![output], ..Default::default() }
    }
}
