//! A described network with every size resolved. The PyTorch twin gets the same as JSON.

use serde::Serialize;

pub type Shape = Vec<usize>;

/// A tensor: 0 is the input, and `i + 1` the output of node `i`.
pub type Value = usize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Conv {
    pub out: usize,
    pub kernel: Vec<usize>,
    pub stride: Vec<usize>,
    /// Before and after, on each axis.
    pub padding: Vec<(usize, usize)>,
    pub dilation: Vec<usize>,
    pub groups: usize,
    pub bias: bool,
    /// `Some` makes it a transposed convolution.
    pub output_padding: Option<Vec<usize>>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pool {
    pub kernel: Vec<usize>,
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Op {
    Conv(Conv),
    Linear {
        out: usize,
        bias: bool,
    },
    BatchNorm {
        frozen: bool,
    },
    /// Over the last `axes`.
    LayerNorm {
        axes: usize,
    },
    Embedding {
        count: usize,
        out: usize,
    },
    MaxPool(Pool),
    AvgPool(Pool),
    GlobalAvgPool,
    Upsample {
        scale: Vec<usize>,
        is_linear: bool,
    },
    Relu,
    Sigmoid,
    Silu,
    Gelu,
    Dropout {
        p: f64,
    },
    Flatten {
        start: usize,
    },
    /// 0 keeps an axis, and -1 takes the rest.
    Reshape {
        shape: Vec<i64>,
    },
    Permute {
        axes: Vec<usize>,
    },
    /// Around the centre, to these spatial sizes or else to those of `like`.
    Crop {
        size: Vec<usize>,
        like: Option<Value>,
    },
    Add,
    Concat {
        axis: usize,
    },
}

#[derive(Clone, Debug, Serialize)]
pub struct Node {
    #[serde(flatten)]
    pub op: Op,
    pub inputs: Vec<Value>,
    /// Its place among the net's weights, which repeats may share.
    pub weights: Option<usize>,
    /// Its own name, or its number in the file and its op.
    pub name: String,
    /// How messages refer to it.
    #[serde(skip)]
    pub place: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    Mse,
    CrossEntropy,
    Bce,
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Train,
    Forward,
    Eval,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    Nothing,
    Outputs,
    Losses,
}

#[derive(Clone, Debug, Serialize)]
pub struct Net {
    pub nodes: Vec<Node>,
    /// For each input shape, every value's shape.
    pub shapes: Vec<Vec<Shape>>,
    pub loss: Loss,
    pub optimizer: Option<burn_repro_model::Rule>,
    pub dtype: burn_repro_model::Precision,
    pub steps: Option<u32>,
    pub mode: Mode,
    pub keep: Keep,
    pub accumulate: usize,
    pub rebuild: bool,
    pub cleanup: bool,
    /// The number of tokens, if the input is an embedding's.
    pub tokens: Option<usize>,
    /// Binary cross-entropy is taken from before a final sigmoid, which would saturate.
    pub output: Value,
    /// Without any weight on the way to the loss, the input gets the gradient.
    pub tracks_input: bool,
}

impl Op {
    pub fn has_weights(&self) -> bool {
        matches!(
            self,
            Self::Conv(_)
                | Self::Linear { .. }
                | Self::BatchNorm { .. }
                | Self::LayerNorm { .. }
                | Self::Embedding { .. }
        )
    }
}

impl Net {
    /// For each value, the last node that reads it. The output is read after all of them.
    pub fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.nodes.len() + 1];
        for (at, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|input| last[*input] = Some(at));
        }
        last[self.output] = Some(self.nodes.len());
        last
    }

    /// For each set of weights, the first node that uses it.
    pub fn owners(&self) -> impl Iterator<Item = &Node> {
        let mut next = 0;
        self.nodes.iter().filter(move |node| {
            node.weights == Some(next) && {
                next += 1;
                true
            }
        })
    }
}
