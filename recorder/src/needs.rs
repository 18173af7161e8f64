//! What a kernel does to memory. Each kernel states this beside its code, and `plan` replays it.

use burn::tensor::DType;

/// The order in which a tensor's elements lie.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Storage {
    #[default]
    RowMajor,
    ChannelsLast,
    /// The order of the first input, after any copy that its [`Access`] asks for.
    AsFirst,
}

/// When a kernel has to copy an input before it reads it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    AnyLayout,
    /// Any layout that stores each element.
    NotBroadcast,
    RowMajor,
    /// Row-major, but its rows may be padded.
    PaddedRows,
    /// The last axis must be contiguous.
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
    /// `None` for the type of the first input.
    pub dtype: Option<DType>,
    /// What a quantized output takes, which has no whole number of bytes for each element.
    pub packed_bytes: Option<u64>,
    /// The first of these inputs that nothing else holds becomes the output.
    pub overwrites: Vec<usize>,
    /// The output is the first input itself, if that is already stored so.
    pub only_rearranges: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    /// One entry for each of the first inputs. The other inputs are read in any layout.
    pub access: Vec<Access>,
    /// Bytes of workspace that are freed before the outputs are allocated.
    pub scratch_before: u64,
    /// Bytes of workspace that exist together with the outputs.
    pub scratch: u64,
    pub outputs: Vec<Output>,
}

impl Output {
    pub fn new(dims: &[usize], storage: Storage) -> Self {
        Self { dims: dims.to_vec(), storage, ..Default::default() }
    }

    /// A vector in `f32`.
    pub fn floats(len: usize) -> Self {
        Self { dtype: Some(DType::F32), ..Self::new(&[len], Storage::RowMajor) }
    }
}

impl Needs {
    /// The shape and type of each output, given the type of the first input.
    pub fn output_types(&self, first_input: DType) -> Vec<(Vec<usize>, DType)> {
        let typed = |output: &Output| (output.dims.clone(), output.dtype.unwrap_or(first_input));
        self.outputs.iter().map(typed).collect()
    }

    /// The needs of a kernel whose output overwrites the input at `index`, unless that input is shared.
    pub fn rewriting(index: usize, dims: &[usize], access: &[Access]) -> Self {
        let output = Output { overwrites: vec![index], ..Output::new(dims, Storage::AsFirst) };
        Self { access: access.to_vec(), ..output.into() }
    }
}

impl From<Output> for Needs {
    fn from(output: Output) -> Self {
        Self { outputs: vec![output], ..Default::default() }
    }
}
