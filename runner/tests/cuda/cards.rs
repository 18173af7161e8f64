//! What `plan` says about a card of a given size, against runs on such a card.

use super::common::{Outcome, Sandbox};
use super::{MIB, on_stand_in};
use serde_json::Value;

struct Card {
    sandbox: Sandbox,
    mib: u64,
}

impl Card {
    const CONTEXT_MIB: u64 = 350;

    fn of(mib: u64) -> Self {
        let nets = ["encoder.toml", "one-buffer.toml", "wide-conv.toml"];
        Self { sandbox: nets.into_iter().fold(Sandbox::new(), Sandbox::with_net), mib }
    }

    fn call(&self, args: &str) -> Outcome {
        let (size, context) = (self.mib.to_string(), Self::CONTEXT_MIB.to_string());
        let settings = [("MIB", &*size), ("CONTEXT_MIB", &context), ("COMPILE", "0")];
        on_stand_in(&self.sandbox, &settings, &[], &format!("{args} --backend cuda")).exits(0)
    }

    fn json(&self, args: &str) -> Value {
        self.call(&format!("{args} --json")).json()
    }

    fn row(&self, args: &str) -> Value {
        self.json(&format!("run {args}"))[0].take()
    }
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn the_largest_batches_run() {
    let cases = [("c3d-512", 8), ("encoder.toml", 12)];
    for &(scenario, gib) in &cases[..if cfg!(feature = "autotune") { 1 } else { 2 }] {
        let card = Card::of(gib << 10);
        let budget = card.json(&format!("plan {scenario} --budget {gib}GiB"))["budget"].take();
        for variant in ["stock", "lean"] {
            let flags = budget["largest_flags"][variant].as_str().unwrap();
            let row = card.row(&format!("{scenario} {flags} --steps 2"));
            assert_eq!(row["status"], "ok", "{scenario} {flags}: {}", row["error"]);
        }
    }
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning these nets takes minutes")]
fn the_smallest_card_runs_the_job_and_its_parts_add_up() {
    for variant in ["stock", "lean"] {
        let job = format!("encoder.toml --set batch=32 --variant {variant}");
        let planned = Card::of(24 << 10).json(&format!("plan {job}"));
        let (size, parts) = (number(&planned["card_bytes"]), &planned["card"]["parts"]);
        assert_eq!(parts.as_object().unwrap().values().map(number).sum::<u64>(), size);
        assert_eq!(number(&parts["context"]), Card::CONTEXT_MIB * MIB);
        assert_eq!(Card::of(size.div_ceil(MIB)).row(&job)["status"], "ok");
        assert_eq!(Card::of(size / MIB * 2 / 3).row(&job)["status"], "oom");
    }
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning these nets takes minutes")]
fn the_largest_batch_runs_where_a_page_stays_pinned() {
    let wide_norm = "input = [1, 400000]\nloss = 'mean'\nlayers = [{ op = 'layer_norm' }, \
                     { op = 'batch_norm', frozen = true }, { op = 'group_norm', groups = 2 }]";
    let growing_pages = "input = [264, 10, 247]\ndtype = 'bf16'\nlayers = [\
        { op = 'pad', padding = [1, 2] }, { op = 'group_norm', groups = 2 }, \
        { op = 'layer_norm', axes = 2 }, { op = 'log_softmax', name = 'x' }, \
        { op = 'linear', out = 13, name = 'k' }, { op = 'linear', out = 13, from = 'x', name = 'v' }, \
        { op = 'linear', out = 13, from = 'x' }, { op = 'attention', heads = 1, with = ['k', 'v'] }]";
    let card = Card::of(12 << 10);
    for (net, variant) in [(wide_norm, "lean"), (growing_pages, "stock")] {
        card.sandbox.write("net.toml", net);
        let batch = &card.json("plan net.toml --budget 12GiB")["budget"]["largest_batch"][variant];
        let row = card.row(&format!("net.toml --variant {variant} --set batch={batch}"));
        assert_eq!(row["status"], "ok", "{row}");
    }
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning these nets takes minutes")]
fn leans_largest_batch_runs_where_a_temporary_is_larger_than_its_workspace() {
    let net = "dtype = 'f16'\nlayers = [{ op = 'sigmoid' }, { op = 'reshape', shape = [0, 2, 49], name = 'x' }, \
        { op = 'linear', out = 46, name = 'k' }, { op = 'linear', out = 46, from = 'x', name = 'v' }, \
        { op = 'linear', out = 92, from = 'x' }, { op = 'attention', heads = 4, with = ['k', 'v'], causal = true }]\n\
        [loop]\nsteps = 4\nrebuild = true\ninputs = [[15854, 2, 49, 1], [15855, 2, 49, 1]]";
    let card = Card::of(4 << 10);
    card.sandbox.write("net.toml", net);
    let batch = &card.json("plan net.toml --budget 4GiB")["budget"]["largest_batch"]["lean"];
    let row = card.row(&format!("net.toml --variant lean --set batch={batch}"));
    assert_eq!(row["status"], "ok", "{row}");
}

#[test]
fn a_buffer_that_the_card_refuses_does_not_fit() {
    let card = Card::of(2 << 10);
    let planned = card.json("plan one-buffer.toml --budget 2GiB");
    assert_eq!(planned["budget"]["fits"], false);
    assert!(number(&planned["card_bytes"]) >= 4 * 898 * MIB);
    card.call("run one-buffer.toml --variant stock").says("allows 512 MiB in one buffer");
}

#[test]
fn the_giant_filter_fails_as_in_its_thread_and_says_why() {
    let card = Card::of(12 << 10);
    card.call("run giant-conv1d --steps 2")
        .says("should need a card of")
        .says("in conv")
        .says("Verdict: reproduces");
    let [stock, lean] = &card.sandbox.records()[..] else { panic!("two runs") };
    assert_eq!([stock, lean].map(|record| record.run.status.to_string()), ["oom", "ok"]);
    assert!(stock.run.error.contains("pages take 2.98 GiB each"), "{}", stock.run.error);
    let ran_untuned = stock.run.runtime_config.contains("autotune.convolutions=off");
    assert_eq!(ran_untuned, cfg!(feature = "autotune"));
}

#[test]
fn padding_is_not_booked_as_inputs_or_weights() {
    for command in ["plan", "explain"] {
        let by_kind = &Card::of(12 << 10).json(&format!("{command} wide-conv.toml"))["by_kind"];
        let weights = 4 * (1024 * 1024 * 9 + 1024);
        let found = ["inputs", "parameters", "optimizer_state"].map(|kind| number(&by_kind[kind]));
        assert_eq!(found, [512 << 10, weights, 2 * weights], "{command}");
    }
}

#[test]
fn lean_peaks_as_planned_and_wastes_little() {
    let row = Card::of(12 << 10).row("c3d-512 --variant lean");
    let [peak, predicted, reserved] =
        ["peak_bytes", "predicted_bytes", "reserved_bytes"].map(|key| number(&row[key]));
    // Autotune's winners are arbitrary here, and may need more.
    if !cfg!(feature = "autotune") {
        assert!(peak.abs_diff(predicted) < 2 * MIB && reserved < peak + 32 * MIB, "{row}");
    }
    assert_eq!(predicted.div_ceil(MIB), 272);
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning these nets takes minutes")]
fn explain_splits_what_the_card_holds() {
    let card = Card::of(12 << 10);
    let found = card.json("explain growing-input --quick");
    let parts = ["live_bytes", "unusable_bytes", "cache_bytes"];
    let held: u64 = parts.iter().map(|part| number(&found["card"][part])).sum();
    let phases = card.sandbox.records().remove(0).phases;
    assert_eq!(Some(held), phases[phases.len() - 2].reserved_bytes);
    assert_eq!(number(&found["card"]["context_bytes"]), Card::CONTEXT_MIB * MIB);
    card.call("explain wide-conv.toml").says("pages take").says("in 1:conv2d").says("gives back");
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning these nets takes minutes")]
fn a_memory_limit_imitates_the_card_with_its_context() {
    let job = "encoder.toml --set batch=32 --variant lean";
    let real = Card::of(1500).row(job);
    let imitated = Card::of(24 << 10).row(&format!("{job} --memory-limit 1500MiB"));
    assert_eq!(
        (&real["status"], &real["predicted_bytes"]),
        (&"ok".into(), &imitated["predicted_bytes"])
    );
    let without_context = number(&imitated["peak_bytes"]) + 100 * MIB;
    let tight = Card::of(24 << 10).row(&format!("{job} --memory-limit {without_context}"));
    assert!(tight["error"].as_str().unwrap().contains("context of 350 MiB"), "{tight}");
}

#[test]
#[cfg_attr(feature = "autotune", ignore = "tuning this net takes minutes")]
fn the_longest_sequence_runs_with_adapters_over_quantized_weights() {
    let card = Card::of(1 << 10);
    let job = "llama-135m --set batch=1 --set depth=6 --set vocab=4096 --set dtype=bf16 --set lora=8 --set quantize=4bit --set optimizer=adamw8bit --steps 2";
    let budget = card.json(&format!("plan {job} --budget 1GiB --over tokens"))["budget"].take();
    assert!(
        number(&budget["largest"]["lean"]) > 10 * number(&budget["largest"]["stock"]),
        "{budget}"
    );
    let row =
        card.row(&format!("llama-135m {}", budget["largest_flags"]["lean"].as_str().unwrap()));
    assert_eq!(row["status"], "ok", "{}", row["error"]);
}
