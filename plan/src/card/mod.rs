//! What a job needs of a GPU beyond its peak: the context, pages, the buffer limit and tuning.

mod allocator;
mod play;
pub(crate) mod trace;

use crate::{Error, Gpu, Prediction, Target, predict_best};
use burn_meter::Phase;
use burn_meter::ledger::{Buffer, Card, Kind, Pages};
use burn_repro_model::{Job, Model};
use play::{Conditions, Outcome, play};
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
/// A real context grows as kernels are loaded, and the driver rounds each allocation up.
const DRIVER_MARGIN: u64 = 32 * MIB;
/// The search for the smallest card tries what the latest one needs, which settles in two or three rounds.
const MOST_ROUNDS: usize = 12;

/// The parts of the card that a job needs. They add up to [`CardNeed::card_bytes`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Parts {
    pub peak: u64,
    /// The parts of pages that no tensor can use when the card is fullest.
    pub unusable: u64,
    /// What more is needed if the kernels with the most scratch win in autotune.
    pub tuning: u64,
    pub context: u64,
    /// For the prediction's own error.
    pub margin: u64,
    /// What more it takes for the card to allow the largest buffer.
    pub buffer_limit: u64,
}

impl Parts {
    fn total(&self) -> u64 {
        let Self { peak, unusable, tuning, context, margin, buffer_limit } = *self;
        [peak, unusable, tuning, context, margin, buffer_limit]
            .into_iter()
            .fold(0, u64::saturating_add)
    }
}

/// What a job needs, when it is run as it would be on `card`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardNeed {
    pub card: Card,
    /// `None` if an adapter refuses one of its buffers, whatever its memory.
    pub card_bytes: Option<u64>,
    pub parts: Parts,
    pub pages: Pages,
    /// The largest buffer that the card's limit applies to.
    pub largest_buffer: Buffer,
    /// The buffers that `card` refuses, in the order in which they come.
    pub refused: Vec<Buffer>,
}

impl CardNeed {
    pub fn of(prediction: &Prediction, gpu: Gpu) -> Self {
        let (card, peak) = (gpu.card, prediction.peak());
        let has_exact_sizes = prediction.job.is_lean() && card.is_cuda();
        let conditions = Conditions { card, peak, has_exact_sizes, is_tuned: false };
        let untuned = play(&prediction.trace, conditions);
        let has_candidates = gpu.is_tuned && prediction.trace.largest_candidate() > 0;
        let tuned = has_candidates
            .then(|| play(&prediction.trace, Conditions { is_tuned: true, ..conditions }))
            .filter(|tuned| tuned.reserved > untuned.reserved);
        let tuning = tuned.as_ref().map_or(0, |tuned| tuned.reserved - untuned.reserved);
        let mut parts = Parts {
            peak,
            unusable: untuned.reserved.saturating_sub(peak),
            tuning,
            context: card.context(),
            margin: margin(prediction, &untuned, conditions),
            buffer_limit: 0,
        };
        let for_buffer = card.smallest_for_buffer(untuned.largest.bytes);
        parts.buffer_limit = for_buffer.unwrap_or(0).saturating_sub(parts.total());
        Self {
            card,
            card_bytes: for_buffer.map(|_| parts.total()),
            parts,
            pages: tuned.map_or(untuned.pages, |tuned| tuned.pages),
            largest_buffer: untuned.largest,
            refused: untuned.oversized,
        }
    }

    pub fn fits(&self) -> bool {
        self.card_bytes.is_some_and(|bytes| bytes <= self.card.bytes)
    }

    /// Takes a peak that the backend has counted in place of the rules' own, whose error the margin was for.
    pub fn correct_peak(&mut self, peak: u64) {
        let Parts { peak: by_rules, margin, .. } = self.parts;
        self.parts.margin = by_rules.saturating_add(margin).saturating_sub(peak).max(DRIVER_MARGIN);
        self.parts.peak = peak;
        self.card_bytes = self.card_bytes.map(|_| self.parts.total());
    }

    /// The smallest card of this kind that runs the job. A card's size decides `lean`'s workspace
    /// and which kernels autotune can try, so the job is predicted again for each size that is tried.
    pub fn smallest(model: &dyn Model, known: &Prediction, gpu: Gpu) -> Result<Self, Error> {
        let workspace = |gpu: Gpu| burn_lean::gpu_workspace(gpu.card.buffer_limit());
        let job = Job { is_plain: false, ..known.job.clone() };
        let (mut need, mut latest) = (Self::of(known, gpu), (workspace(gpu), known.clone()));
        let mut smallest: Option<Self> = None;
        for _ in 0..MOST_ROUNDS {
            let size = need.card_bytes.and_then(|bytes| bytes.checked_next_multiple_of(MIB));
            let is_smaller =
                |size: &u64| smallest.as_ref().is_none_or(|best| *size < best.card.bytes);
            let Some(size) = size.filter(is_smaller) else { break };
            let gpu = Gpu { card: gpu.card.with_size(size), ..gpu };
            if job.is_lean() && workspace(gpu) != latest.0 {
                latest = (workspace(gpu), predict_best(model, &job, Target::Gpu(gpu))?);
            }
            need = Self::of(&latest.1, gpu);
            smallest = need.fits().then(|| need.clone()).or(smallest);
        }
        let Some(mut smallest) = smallest else { return Ok(need) };
        // Only the size that was tried is known to do.
        let (spare, parts) = (smallest.card.bytes - smallest.parts.total(), &mut smallest.parts);
        *if parts.buffer_limit > 0 { &mut parts.buffer_limit } else { &mut parts.margin } += spare;
        Ok(Self { card_bytes: Some(smallest.card.bytes), ..smallest })
    }
}

/// The rules cannot tell exactly which ops Burn fuses, and so when a tensor is freed and whether its
/// rows are padded. The shares here come from `just survey-cards`.
fn margin(prediction: &Prediction, outcome: &Outcome, conditions: Conditions) -> u64 {
    let held = &prediction.breakdown.by_kind;
    let certain = held[Kind::Inputs] + held[Kind::Parameters] + held[Kind::OptimizerState];
    let share = prediction.peak().saturating_sub(certain) / 10;
    let one_more = match conditions.has_exact_sizes {
        // Which of Burn's own ops write in place depends on how they are fused.
        true if prediction.job.is_plain => prediction.trace.largest_in_a_step(),
        // An op that works in slices may still hold one while it starts the next. One that does
        // not may hold a temporary for longer than the rules say.
        true => {
            let slice = burn_lean::gpu_workspace(conditions.card.buffer_limit());
            held[Kind::Workspace].min(slice.max(prediction.trace.largest_temporary()))
        }
        false if outcome.pages.set_by.at.phase == Phase::Setup => outcome.pages.page_bytes,
        // One tensor more can also keep the data from moving out of the smaller pages of the set-up.
        false => outcome.pages.page_bytes.saturating_add(share),
    };
    let if_padded =
        prediction.trace.all_padded().map_or(0, |trace| play(&trace, conditions).reserved);
    let padding = if_padded.saturating_sub(outcome.reserved);
    DRIVER_MARGIN + one_more.max(share + padding / 2)
}
