//! What a GPU holds beyond the live tensors, as predicted and as measured.

use super::document::Document;
use burn_meter::ledger::{Breakdown, Buffer, Card, CardUse, Moment, Pages};
use burn_repro_model::Table;
use burn_repro_model::text::bytes;
use burn_repro_plan::card::{CardNeed, Parts};
use serde_json::{Value, json};

pub fn moment(Moment { step, phase, layer }: &Moment) -> String {
    let layer = layer.as_ref().map_or_else(String::new, |layer| format!(", in {layer}"));
    if *step == 0 {
        format!("in {phase}{layer}")
    } else {
        format!("in step {step}, {phase}{layer}")
    }
}

fn buffer(Buffer { bytes: size, at, is_from_tuning }: &Buffer) -> String {
    let origin = if *is_from_tuning { " that autotune tries" } else { "" };
    format!("a buffer of {}{origin} {}", bytes(*size), moment(at))
}

fn limit(card: &Card) -> String {
    let limit = bytes(card.buffer_limit());
    match card.is_cuda() {
        true => format!("a card of {} allows {limit} in one buffer", bytes(card.bytes)),
        false => format!("the adapter allows {limit} in one buffer"),
    }
}

/// Why the job is not expected to fit its card, as the rest of a sentence about the job.
pub fn shortage(need: &CardNeed) -> Option<String> {
    match (need.refused.first(), need.card_bytes) {
        (Some(refused), _) => Some(format!("needs {}, and {}", buffer(refused), limit(&need.card))),
        (None, Some(size)) if !need.fits() => Some(format!(
            "should need a card of {}, and has {}",
            bytes(size),
            bytes(need.card.bytes)
        )),
        _ => None,
    }
}

/// What to add to a device's `error` about a refused buffer, which names neither layer nor limit.
pub fn about_refusal(need: &CardNeed, error: &str) -> String {
    let is_named = |buffer: &&Buffer| {
        error.contains(&buffer.bytes.to_string()) || error.contains(&bytes(buffer.bytes))
    };
    let which = match (need.refused.iter().find(is_named), need.refused.first()) {
        (Some(named), _) => format!("that is {}, and ", buffer(named)),
        (None, Some(first)) => format!("the first that was predicted is {}, and ", buffer(first)),
        (None, None) => String::new(),
    };
    format!("; {which}{}", limit(&need.card))
}

/// What to add to the error of a card that its pages have filled. It is empty where they waste little.
pub fn about_pages(need: &CardNeed) -> String {
    let Pages { page_bytes, set_by } = &need.pages;
    if need.parts.unusable < need.card.bytes / 16 {
        return String::new();
    }
    format!(
        "; the allocator's pages take {} each, a size set by {}",
        bytes(*page_bytes),
        buffer(set_by)
    )
}

fn table(heading: &str, parts: impl IntoIterator<Item = (&'static str, u64)>) -> Table {
    let mut table = Table::new(&[heading, "bytes"]);
    table.rows.extend(parts.into_iter().map(|(name, size)| vec![name.to_owned(), bytes(size)]));
    table
}

fn context_label(is_measured: bool) -> &'static str {
    if is_measured { "the driver's context" } else { "the driver's context (assumed)" }
}

fn page_setter(document: &mut Document, pages: Option<&Pages>) {
    if let Some(Pages { page_bytes, set_by }) = pages.filter(|pages| pages.page_bytes > 0) {
        document.paragraph(format!(
            "The allocator's pages take {} each. That size was set by {}.",
            bytes(*page_bytes),
            buffer(set_by)
        ));
    }
}

/// The smallest card for a job, and what fills it. `peak` is the job's on the card that was asked about.
pub fn smallest(document: &mut Document, need: &CardNeed, peak: u64) {
    let Some(size) = need.card_bytes else {
        return document.paragraph(format!(
            "No amount of memory runs this: it needs {}, and {}.",
            buffer(&need.largest_buffer),
            limit(&need.card)
        ));
    };
    let note = match need.parts.peak == peak {
        true => "",
        false => " On it, lean's workspace has another size, and so has the peak.",
    };
    document.paragraph(format!("The smallest card that runs this has {}.{note}", bytes(size)));
    parts(document, need);
}

pub fn parts(document: &mut Document, need: &CardNeed) {
    let Parts { peak, unusable, tuning, context, margin, buffer_limit } = need.parts;
    let parts = [
        ("live tensors at the peak", peak),
        ("unusable parts of pages", unusable),
        ("kernels that autotune may choose", tuning),
        (context_label(need.card.measured_context.is_some()), context),
        ("margin for the prediction's error", margin),
        ("room to allow the largest buffer", buffer_limit),
    ];
    document.table(table("on the card", parts.into_iter().filter(|(_, size)| *size > 0)));
    if buffer_limit > 0 {
        document.paragraph(format!(
            "One buffer may take a quarter of a card, and the largest is {}.",
            buffer(&need.largest_buffer)
        ));
    } else {
        page_setter(document, Some(&need.pages));
    }
}

/// What was taken for granted because no device told.
pub fn assumptions(card: &Card, is_present: bool) -> String {
    let context = format!("the driver's context is assumed to take {}", bytes(card.context()));
    match (is_present, card.measured_context, card.adapter_buffer_limit) {
        (true, Some(_), _) => String::new(),
        (true, None, _) => format!("The device does not say what it needs itself, so {context}."),
        (false, _, None) => format!("No card could be asked, so {context}."),
        (false, _, Some(limit)) => format!(
            "No adapter could be asked, so {context}, and one buffer at most {}.",
            bytes(limit)
        ),
    }
}

/// What a traced run left on the card, and what gives it back.
pub fn measured(document: &mut Document, breakdown: &Breakdown) {
    if let Some(CardUse { held, after_drop_bytes, is_context_measured }) = breakdown.card {
        document.paragraph(format!("After the last step, the card holds {}.", bytes(held.total())));
        let parts = [
            ("live tensors", held.live_bytes),
            ("unusable parts of pages", held.unusable_bytes),
            ("reusable cache", held.cache_bytes),
            (context_label(is_context_measured), held.context_bytes),
        ];
        document.table(table("on the card", parts));
        let after_drop = after_drop_bytes.map_or_else(String::new, |size| {
            format!(
                " With the model, its optimizer and its data dropped, it gives back {} more.",
                bytes(size)
            )
        });
        document.paragraph(format!(
            "Dropping a tensor gives nothing back to the driver. `device.memory_cleanup()` gives \
             back the cache, {}.{after_drop}",
            bytes(held.cache_bytes)
        ));
    }
    page_setter(document, breakdown.pages.as_ref());
}

pub fn json(need: &CardNeed) -> Value {
    json!({
        "parts": need.parts,
        "is_context_measured": need.card.measured_context.is_some(),
        "pages": need.pages,
        "largest_buffer": need.largest_buffer,
    })
}
