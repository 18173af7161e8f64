//! What was alive at the peak, by kind and by layer.

use crate::Phase;
use crate::card::CardUse;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Inputs,
    Parameters,
    OptimizerState,
    EarlierGraphs,
    Activations,
    Gradients,
    Workspace,
    Other,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Inputs,
        Self::Parameters,
        Self::OptimizerState,
        Self::EarlierGraphs,
        Self::Activations,
        Self::Gradients,
        Self::Workspace,
        Self::Other,
    ];

    pub fn label(self) -> &'static str {
        [
            "inputs",
            "parameters",
            "optimizer state",
            "graphs from earlier steps",
            "saved activations",
            "gradients",
            "workspace",
            "other",
        ][self as usize]
    }
}

/// Bytes of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Kind, u64>", into = "BTreeMap<Kind, u64>")]
pub struct Kinds([u64; 8]);

impl Kinds {
    pub fn total(&self) -> u64 {
        self.0.into_iter().fold(0, u64::saturating_add)
    }

    /// Adds to the first of `kinds`, or takes from them in turn and then from whatever is left.
    pub fn adjust(&mut self, change: i128, kinds: &[Kind]) {
        if change >= 0 {
            self[kinds[0]] = self[kinds[0]].saturating_add(change as u64);
            return;
        }
        let mut owed = -change as u64;
        use Kind::*;
        let others = [
            Other,
            Gradients,
            Activations,
            EarlierGraphs,
            Inputs,
            OptimizerState,
            Parameters,
            Workspace,
        ];
        for kind in kinds.iter().chain(&others) {
            let taken = owed.min(self[*kind]);
            self[*kind] -= taken;
            owed -= taken;
        }
    }
}

impl std::ops::Index<Kind> for Kinds {
    type Output = u64;

    fn index(&self, kind: Kind) -> &u64 {
        &self.0[kind as usize]
    }
}

impl std::ops::IndexMut<Kind> for Kinds {
    fn index_mut(&mut self, kind: Kind) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}

impl From<BTreeMap<Kind, u64>> for Kinds {
    fn from(bytes: BTreeMap<Kind, u64>) -> Self {
        Self(Kind::ALL.map(|kind| bytes.get(&kind).copied().unwrap_or(0)))
    }
}

impl From<Kinds> for BTreeMap<Kind, u64> {
    fn from(kinds: Kinds) -> Self {
        Kind::ALL.into_iter().zip(kinds.0).collect()
    }
}

/// A named layer in the latest step that called it. Several calls are added up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LayerRow {
    pub name: String,
    pub output_shapes: Vec<Vec<usize>>,
    pub params: u64,
    /// What it leaves alive at the end of the forward pass. Bytes that are freed count against the latest layers to add any.
    pub kept_bytes: u64,
    /// The most that it held beyond both its start and its end, forward or backward.
    pub scratch_bytes: u64,
    pub forward_ms: Option<f64>,
    pub backward_ms: Option<f64>,
    /// On a GPU: its kernels in both passes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launches: Option<u64>,
}

impl LayerRow {
    /// Several layers as one. Its scratch is the most of any of them, and its output the last one's.
    pub fn sum(name: String, layers: &[&Self]) -> Self {
        let total = |of: fn(&Self) -> Option<u64>| {
            layers.iter().filter_map(|layer| of(layer)).reduce(u64::saturating_add)
        };
        let time = |of: fn(&Self) -> Option<f64>| {
            let sum = layers.iter().filter_map(|layer| of(layer)).reduce(|sum, time| sum + time);
            sum.map(|ms| (ms * 1e3).round() / 1e3)
        };
        Self {
            name,
            output_shapes: layers
                .last()
                .map(|layer| layer.output_shapes.clone())
                .unwrap_or_default(),
            params: total(|layer| Some(layer.params)).unwrap_or(0),
            kept_bytes: total(|layer| Some(layer.kept_bytes)).unwrap_or(0),
            scratch_bytes: layers.iter().map(|layer| layer.scratch_bytes).max().unwrap_or(0),
            forward_ms: time(|layer| layer.forward_ms),
            backward_ms: time(|layer| layer.backward_ms),
            launches: total(|layer| layer.launches),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Moment {
    pub step: u32,
    pub phase: Phase,
    pub layer: Option<String>,
}

/// One allocation on a GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Buffer {
    pub bytes: u64,
    pub at: Moment,
    /// Whether it is scratch of a kernel that autotune tries.
    pub is_from_tuning: bool,
}

/// A GPU allocator's pages, each as large as the largest buffer so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pages {
    pub page_bytes: u64,
    pub set_by: Buffer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Breakdown {
    /// At the peak or, if memory ran out, at that moment.
    pub by_kind: Kinds,
    pub at: Moment,
    /// The part of the workspace that kernels keep for reuse.
    pub pooled_bytes: u64,
    pub layers: Vec<LayerRow>,
    /// A time in milliseconds (or a count of marks) and the bytes then, in the order of `by_kind`.
    pub timeline: Vec<(f64, [u64; 8])>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pages: Option<Pages>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<CardUse>,
}

impl Breakdown {
    pub(crate) fn rebook(&mut self, from: Kind, to: Kind) {
        for held in self.timeline.iter_mut().map(|(_, held)| held).chain([&mut self.by_kind.0]) {
            held[to as usize] += std::mem::take(&mut held[from as usize]);
        }
    }

    /// Small enough for a spreadsheet's cell: the heaviest layers, and the highest point of each stretch of time.
    pub(crate) fn abridged(mut self) -> Self {
        const LAYERS: usize = 70;
        const POINTS: usize = 160;
        let weight = |layer: &LayerRow| layer.kept_bytes + layer.scratch_bytes + 4 * layer.params;
        let mut order: Vec<usize> = (0..self.layers.len()).collect();
        order.sort_by_key(|at| std::cmp::Reverse(weight(&self.layers[*at])));
        order.truncate(LAYERS);
        order.sort_unstable();
        self.layers = order.into_iter().map(|at| self.layers[at].clone()).collect();
        let stretches = self.timeline.chunks(self.timeline.len().div_ceil(POINTS).max(1));
        self.timeline = stretches
            .filter_map(|points| {
                points.iter().max_by_key(|(_, bytes)| bytes.iter().sum::<u64>()).copied()
            })
            .collect();
        self
    }
}
