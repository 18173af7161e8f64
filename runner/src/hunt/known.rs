//! The faults that `docs/burn-findings.md` lists, how each shows, and which faults have one cause.

use super::fault::Fault;
use crate::condition::Condition;
use crate::engine::Backend;
use crate::verify::Candidate;
use crate::verify::locate::Sign;

pub struct Known {
    /// Its file in `docs/findings`, without the extension.
    pub name: &'static str,
    pub is_shown_by: fn(&Fault) -> bool,
}

fn is_wrong(fault: &Fault, ops: &[&str], sign: Sign) -> bool {
    fault.condition == Condition::Mismatch && ops.contains(&fault.op()) && fault.sign == Some(sign)
}

fn is_gpu_stock(fault: &Fault) -> bool {
    fault.subjects[0].backend.is_cubecl() && fault.subjects[0].variant == "stock"
}

pub const ALL: &[Known] = &[
    Known {
        name: "grouped-conv1d",
        is_shown_by: |fault| {
            fault.subjects[0].backend == Backend::Flex
                && is_wrong(fault, &["conv1d"], Sign::WeightGradient)
                && fault.exceeds_one("groups")
                && fault.exceeds_one("stride")
        },
    },
    Known {
        name: "gpu-gelu",
        is_shown_by: |fault| is_gpu_stock(fault) && is_wrong(fault, &["gelu"], Sign::InputGradient),
    },
    Known {
        name: "gpu-strided-conv3d",
        is_shown_by: |fault| {
            is_gpu_stock(fault)
                && is_wrong(fault, &["conv3d"], Sign::InputGradient)
                && fault.exceeds_one("stride")
        },
    },
    Known {
        name: "gpu-bilinear-backward",
        is_shown_by: |fault| {
            is_gpu_stock(fault) && fault.error.contains("interpolation backward is not supported")
        },
    },
    Known {
        name: "gpu-mean",
        is_shown_by: |fault| {
            is_gpu_stock(fault)
                && is_wrong(fault, &["mean"], Sign::Output)
                && fault.layer.as_ref().is_some_and(|layer| layer.name == "loss")
        },
    },
    Known {
        name: "gpu-one-channel",
        is_shown_by: |fault| {
            let mut shapes = fault.layer.iter().flat_map(|layer| &layer.output_shapes);
            let has_one_channel = shapes.any(|shape| shape.get(1) == Some(&1));
            is_gpu_stock(fault)
                && fault.sign == Some(Sign::HiddenByWatching)
                && (fault.op().starts_with("conv") || fault.op().contains("pool"))
                && has_one_channel
        },
    },
    Known {
        name: "gpu-fused-mask",
        is_shown_by: |fault| {
            is_gpu_stock(fault)
                && fault.text.contains("masked_fill")
                && fault.error.contains("out of range for slice of length 0")
        },
    },
    Known {
        name: "gpu-repeat-backward",
        is_shown_by: |fault| {
            is_gpu_stock(fault)
                && is_wrong(fault, &["tile"], Sign::InputGradient)
                && !fault.exceeds_one("times")
        },
    },
    Known {
        name: "gpu-mean-backward",
        is_shown_by: |fault| {
            is_gpu_stock(fault) && is_wrong(fault, &["mean", "sum"], Sign::InputGradient)
        },
    },
    Known {
        name: "gpu-permuted-sum",
        is_shown_by: |fault| {
            is_gpu_stock(fault) && is_wrong(fault, &["sum", "mean", "max", "min"], Sign::Output)
        },
    },
];

impl Fault {
    pub fn known(&self) -> Option<&'static Known> {
        ALL.iter().find(|known| (known.is_shown_by)(self))
    }

    /// The same for faults that are taken to have one cause. It is also the name of their folder.
    pub fn cause(&self) -> String {
        if let Some(known) = self.known() {
            return known.name.to_owned();
        }
        let subject = self.subjects[0];
        let variant =
            if subject.variant == "stock" || subject.backend == Candidate::REFERENCE.backend {
                ""
            } else {
                subject.variant
            };
        let pass = match self.sign {
            Some(Sign::InputGradient | Sign::WeightGradient) => "backward".to_owned(),
            // Crashes in one op are told apart by their messages, numbers aside.
            _ if self.condition == Condition::Crashed => {
                let words =
                    String::from_iter(self.error.chars().filter(|c| c.is_alphabetic()).take(60));
                format!("{:04x}", crc32fast::hash(words.as_bytes()) as u16)
            }
            _ => String::new(),
        };
        let parts = [self.kind(), subject.backend.base().name(), variant, self.op(), &pass];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("-")
    }
}

#[test]
fn each_has_its_file() {
    for Known { name, .. } in ALL {
        assert!(
            include_str!("../../../docs/burn-findings.md")
                .contains(&format!("(findings/{name}.toml)")),
            "{name}"
        );
    }
}
