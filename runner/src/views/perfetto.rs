//! A run in the Trace Event format, which Perfetto and Chrome open.

use burn_meter::ledger::Span;
use serde_json::{Value, json};

/// How the text of every trace starts.
pub const OPENING: &str = r#"{"traceEvents":[{"ph":"M","pid":1,"tid":1,"name":"thread_name""#;

/// A track of phases, a track of layers, and a counter of bytes by kind.
pub fn trace(spans: &[Span]) -> Value {
    let slice = |track: u32, name: String, spans: &[Span]| {
        let microseconds = 1e3 * spans.iter().map(|span| span.time_ms).sum::<f64>();
        json!({ "ph": "X", "pid": 1, "tid": track, "name": name, "ts": 1e3 * spans[0].start_ms, "dur": microseconds.floor() })
    };
    let track = |track: u32, name: &str| json!({ "ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": { "name": name } });
    let mut events = vec![track(1, "phases"), track(2, "layers")];
    for phase in spans.chunk_by(|a, b| (a.at.step, a.at.phase) == (b.at.step, b.at.phase)) {
        events.push(slice(1, format!("step {} {}", phase[0].at.step, phase[0].at.phase), phase));
        let layers = phase.chunk_by(|a, b| a.at.layer == b.at.layer);
        events.extend(layers.filter_map(|layer| Some(slice(2, layer[0].at.layer.clone()?, layer))));
    }
    events.extend(spans.iter().map(|span| json!({ "ph": "C", "pid": 1, "name": "bytes", "ts": 1e3 * span.start_ms, "args": span.held })));
    json!({ "traceEvents": events, "displayTimeUnit": "ms" })
}
