//! What is held, in copies of the weights, and does it exceed what exact Adam needs?

use crate::MATMUL;
use burn_meter::{Phase, Record, Status, events::Failure};
use burn_repro_model::text::bytes;
use burn_repro_model::{Evidence, Outcome, Verdict};

pub fn judge(evidence: &Evidence) -> Verdict {
    let size = |key| evidence.settings.get(key) as u64;
    let [input, weights] = ["length", "kernel"].map(|key| 4 * size("channels") * size(key));
    let floor = input + 3 * weights;
    let mut verdict = Verdict::default();
    verdict.findings.push(format!(
        "The input takes {}, and the weights and each of Adam's two moments {}: {} is the floor, held for the whole run.",
        bytes(input),
        bytes(weights),
        bytes(floor)
    ));

    for record in evidence.runs {
        let run = &record.run;
        let is_posted = ["stock", MATMUL.name].contains(&run.variant.as_str());
        let reproduces = match (run.status, run.peak_bytes) {
            (Status::Oom, _) if Failure::of(run).is_some_and(|oom| oom.is_buffer_limit()) => {
                verdict.findings.push(format!(
                    "{} runs out of memory as the thread's run did, but sooner and for another \
                     reason: the card refuses one buffer, before Adam's state exists. A GPU convolves \
                     a copy of the input that has its {} channels last, which CUDA pads. The error \
                     above has the buffer's size and the limit.",
                    run.variant,
                    size("channels")
                ));
                Some(true)
            }
            (Status::Oom, _) => {
                verdict.findings.extend(holders(record, input, weights));
                verdict.findings.extend(run.reserved_bytes.map(|reserved| {
                    format!(
                        "The card was full all the same, with {} in the allocator's pages. Each page \
                         is as large as the largest buffer, the convolution's copy of the input with \
                         its {} channels last and, on CUDA, padded. So a page holds one large tensor.",
                        bytes(reserved),
                        size("channels")
                    )
                }));
                // It is the thread's failure if what Adam itself needs would have fitted.
                let has_room = evidence.finished("lean").is_some() || run.steps_done >= Some(1);
                has_room.then_some(true)
            }
            (Status::Ok, Some(peak)) => {
                verdict.findings.push(format!(
                    "{} peaks at {}: the floor plus {:.1} times the weights in gradient and temporary copies.",
                    run.variant,
                    bytes(peak),
                    peak.saturating_sub(floor) as f64 / weights as f64
                ));
                // The thread saw six tensors of this size.
                Some(peak >= floor + 2 * weights)
            }
            _ => None,
        };
        if let Some(reproduces) =
            reproduces.filter(|_| is_posted && verdict.outcome != Outcome::Reproduces)
        {
            verdict.outcome = reproduces.into();
        }
    }
    verdict
}

/// What was alive when memory ran out.
fn holders(record: &Record, input: u64, weights: u64) -> Option<String> {
    let (step, phase) = (record.run.failed_step?, record.run.failed_phase?);
    let live = record.phase(step, phase).filter(|_| phase != Phase::Setup)?.live_bytes?;
    let (moments, state) = match step {
        1 => (0, String::new()),
        _ => {
            (2 * weights, format!(", Adam's moments from the first step ({})", bytes(2 * weights)))
        }
    };
    let rest = if phase == Phase::Forward {
        "the convolution's copies"
    } else {
        "the gradient and temporaries"
    };
    Some(format!(
        "{} ran out of memory in the {phase} phase of step {step}, holding {}: the input ({}), the weights ({}){state} \
         and {rest} ({}). None of that is the loss or the output, so deleting them frees nothing.",
        record.run.variant,
        bytes(live),
        bytes(input),
        bytes(weights),
        bytes(live.saturating_sub(input + weights + moments))
    ))
}
