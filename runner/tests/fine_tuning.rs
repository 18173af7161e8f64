//! Adapters, quantized weights, 8-bit AdamW and long sequences, as keys of a scenario.

mod common;

use common::Sandbox;
use serde_json::Value;

const SMALL_LLAMA: &str = "llama-135m --quick --set width=128 --set hidden=512 --set vocab=256";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn each_key_lowers_the_peak_as_predicted_and_the_inexact_ones_say_so() {
    let sandbox = Sandbox::new().on_one_thread();
    let row = |keys: &str| {
        let job = format!(
            "{SMALL_LLAMA} --set width=256 --set hidden=1024 --set depth=4 --backend flex --variant lean {keys}"
        );
        let row = sandbox.run(&format!("run {job} --json")).exits(0).json()[0].take();
        assert!(
            (number(&row["peak_bytes"]) - number(&row["predicted_bytes"])).abs() < 1.5e6,
            "{row}"
        );
        (
            number(&row["peak_bytes"]),
            row["warnings"].as_str().is_some_and(|text| text.contains("inexact")),
        )
    };
    let found =
        ["", "--set optimizer=adamw8bit", "--set lora=4", "--set lora=4 --set quantize=4bit"]
            .map(row);
    assert!(found.is_sorted_by(|a, b| 0.9 * a.0 > b.0), "{found:?}");
    assert_eq!(found.map(|(_, is_labelled)| is_labelled), [false, true, false, true]);
}

#[test]
fn adapters_train_in_f32_over_any_base_and_both_variants_agree() {
    let sandbox = Sandbox::new();
    let job =
        format!("{SMALL_LLAMA} --backend flex --set lora=64 --set dtype=bf16 --set quantize=8bit");
    let rows = sandbox.run(&format!("run {job} --json")).exits(0).json();
    assert!((number(&rows[0]["loss"]) / number(&rows[1]["loss"]) - 1.0).abs() < 0.02, "{rows}");
    let planned = sandbox.run(&format!("plan {job} --variant lean --json")).exits(0).json();
    let state = number(&planned["by_kind"]["optimizer_state"]) / number(&rows[0]["params"]);
    assert!((8.0..9.0).contains(&state), "{planned}");
}

#[test]
fn nested_segments_and_chunks_give_the_same_gradients_in_less_memory() {
    let (sandbox, job) = (
        Sandbox::new(),
        format!("{SMALL_LLAMA} --set width=32 --set hidden=128 --set depth=12 --set tokens=520"),
    );
    sandbox
        .run(&format!(
            "export {job} --variant lean --backend flex --set keep_percent=0 --output project"
        ))
        .exits(0);
    assert!(
        std::fs::read_to_string(sandbox.path("project/src/model.rs"))
            .unwrap()
            .contains("chunked_tokens")
    );
    sandbox
        .run(&format!("verify {job} --variant lean --backends flex --set keep_percent=0"))
        .exits(0);
    let peak = |setting: &str| {
        let rows = sandbox
            .run(&format!("run {job} --variant lean --backend flex --set {setting} --json"))
            .exits(0)
            .json();
        number(&rows[0]["peak_bytes"])
    };
    assert!(peak("keep_percent=0") < 0.9 * peak("checkpoints=12"));
}

#[test]
fn where_nothing_exact_fits_the_plan_lists_what_would_and_that_runs() {
    let (sandbox, job) = (
        Sandbox::new(),
        format!("{SMALL_LLAMA} --set width=256 --set hidden=1024 --set depth=6 --backend flex"),
    );
    let budget =
        sandbox.run(&format!("plan {job} --budget 40MiB --json")).exits(0).json()["budget"].take();
    assert_eq!(budget["fits"], false);
    let options = budget["inexact"].as_array().unwrap();
    assert!(!options.is_empty(), "{budget}");
    for option in options {
        let sets = String::from_iter(
            option["assignments"]
                .as_array()
                .unwrap()
                .iter()
                .map(|one| format!(" --set {}", one.as_str().unwrap())),
        );
        let flags = budget["flags"].as_str().unwrap();
        let rows = sandbox
            .run(&format!(
                "run llama-135m --backend flex {flags}{sets} --memory-limit 40MiB --json"
            ))
            .exits(0)
            .json();
        assert_eq!(rows[0]["status"], "ok", "{sets}");
    }
}

#[test]
fn a_key_that_cannot_apply_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    for (command, cause) in [
        ("plan gpt2 --set quantize=3bit", "4bit"),
        ("plan gpt2 --set lora=-1", "must be a rank"),
        ("plan unet2d --set lora=4", "this net has none"),
        ("plan c3d-512 --set lora=4", "no `lora` to set"),
        ("export gpt2 --set quantize=4bit --to pytorch --output a.py", "quantize=none"),
        ("import hf:x --output a.toml --quantize 5 --python nowhere", "4bit"),
        ("import torchvision:resnet18 --output a.toml --check --pretrained", "hf:NAME"),
    ] {
        sandbox.run(command).exits(2).says(cause);
    }
}
