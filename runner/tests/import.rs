//! `import`, and the grammar that its files use. Those that are ignored need PyTorch.

mod common;

use common::{Outcome, Sandbox};

const MODULES: &str = include_str!("imports/modules.py");

fn with_modules() -> Sandbox {
    let sandbox = Sandbox::new();
    // The importer has a file of this name itself.
    sandbox.write("net.py", MODULES);
    sandbox
}

#[test]
#[ignore = "needs PyTorch"]
fn each_module_is_its_file_at_any_batch_and_on_both_frameworks() {
    let lines = Vec::from_iter(MODULES.lines());
    let cases = lines.windows(2).filter_map(|pair| {
        let flags = pair[1].trim().strip_prefix("\"\"\"--")?.trim_end_matches('"');
        Some((pair[0].strip_prefix("def ")?.strip_suffix("():")?, flags))
    });
    let cases = Vec::from_iter(cases);
    assert!(cases.len() > 5);
    for (name, flags) in cases {
        let sandbox = with_modules();
        let imported = sandbox
            .run(&format!("import net.py:{name} --{flags} --output net.toml --check --json"))
            .exits(0)
            .json();
        assert!(!imported["notes"].to_string().contains("random values"), "{imported}");
        assert!(imported["check"]["tensors"].as_u64() > Some(3), "{imported}");
        let row = sandbox
            .run("run net.toml --backend flex --variant stock --set batch=5 --json")
            .exits(0)
            .json();
        assert!(
            row[0]["params"] == imported["params"]
                && row[0]["warnings"].as_str().is_some_and(|text| !text.contains("no rule")),
            "{row}"
        );
        sandbox.run("verify net.toml --variant stock,lean --backends flex,pytorch").exits(0);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn what_cannot_be_imported_is_listed_and_an_edit_is_never_lost() {
    let sandbox = with_modules();
    sandbox
        .run("import net.py:unsupported --input 2,4 --output net.toml")
        .exits(2)
        .says("sort, in sorter")
        .says("in spectral");
    assert!(!sandbox.path("net.toml").exists());
    sandbox
        .run("import net.py:variational --input 2,5 --output net.toml")
        .exits(2)
        .says("could not run or export");

    let import = |batch| {
        sandbox
            .run(&format!("import net.py:tied_gpt --input {batch},tokens=8:int --output net.toml"))
    };
    import(2).exits(0);
    import(1).exits(0);
    let text = std::fs::read_to_string(sandbox.path("net.toml")).unwrap();
    assert!(
        text.contains("name = \"blocks\", repeat = 3") && text.contains("tokens = 8"),
        "{text}"
    );
    sandbox.write("net.toml", text + "# mine\n");
    import(2).exits(2).says("not an unedited file");
}

#[test]
fn bad_flags_are_refused_before_python_starts() {
    let sandbox = Sandbox::new();
    let import = |flags: &str| {
        sandbox.run(&format!("import torchvision:resnet18 --python nowhere {flags}")).exits(2)
    };
    import("--output a.toml --input 2,x").says("positive size");
    import("--output a.toml --loss msee").says("did you mean `mse`");
    import("--output no/a.toml").says("--output");
    import("--output a.toml").says("pip install torch");
}

#[test]
fn a_budget_finds_the_longest_sequence() {
    let (sandbox, job) = (Sandbox::new(), "gpt2 --quick --backend flex");
    let plan =
        sandbox.run(&format!("plan {job} --budget 60MiB --over tokens --json")).exits(0).json();
    let longest = plan["budget"]["largest"]["stock"].as_u64().unwrap();
    for (tokens, status) in [(longest, "ok"), (longest + longest / 10, "oom")] {
        let row = sandbox
            .run(&format!(
                "run {job} --variant stock --set tokens={tokens} --memory-limit 60MiB --json"
            ))
            .json();
        assert_eq!(row[0]["status"], status, "{tokens}");
    }
}

#[test]
fn a_deep_net_is_explained_on_one_screen() {
    let printed = Sandbox::new()
        .run("explain gpt2 --quick --set depth=40 --backend flex")
        .exits(0)
        .says("h.*.mlp.c_fc (40 layers)");
    assert!(printed.stdout.lines().count() < 70, "{}", printed.stdout);
}

#[test]
fn mixed_precision_is_labelled_and_halves_the_activations() {
    let sandbox = Sandbox::new().on_one_thread();
    let net = "input = [4096, 64]\nlayers = [{ op = 'pair', repeat = 16 }]\nblocks.pair.layers = [{ op = 'linear', out = 64 }, { op = 'gelu' }]";
    let [full, mixed] = ["", "autocast = 'f16'\n"].map(|line| {
        sandbox.write("net.toml", format!("{line}{net}"));
        sandbox.run("run net.toml --backend flex --variant stock").exits(0);
        sandbox.records().pop().unwrap().run
    });
    let [full_peak, peak, predicted] =
        [full.peak_bytes, mixed.peak_bytes, mixed.predicted_bytes].map(Option::unwrap);
    assert!(
        peak < full_peak * 2 / 3
            && peak.abs_diff(predicted) < 3 << 20
            && mixed.warnings.contains("inexact"),
        "{mixed:?}"
    );
    assert!((mixed.loss.unwrap() / full.loss.unwrap() - 1.0).abs() < 0.01);
}

#[test]
fn a_mistake_in_a_block_names_both_lines() {
    let sandbox = Sandbox::new();
    for (layer, block, cause) in [
        (
            "{ op = 'b', out = 0 }",
            "{ op = 'linear', out = 'out' }",
            "line 5: layer 1 (linear): `out` is 0",
        ),
        ("{ op = 'b' }", "{ op = 'add', with = 'nothing' }", "in the block that line 2 uses"),
        ("{ op = 'b', uot = 1 }", "{ op = 'relu' }", "did you mean `out`"),
        ("{ op = 'b' }", "{ op = 'b' }", "never themselves"),
        ("{ op = 'b', repeat = 2000000000 }", "{ op = 'relu', when = 0 }", "unfold to more than"),
    ] {
        sandbox.write(
            "net.toml",
            format!("input = [2, 4]\nlayers = [{layer}]\n[blocks.b]\nout = 4\nlayers = [{block}]"),
        );
        sandbox.run("plan net.toml").exits(2).says(cause);
    }
}

fn import_faithfully(source_and_flags: &str) -> (Sandbox, Outcome) {
    let sandbox = with_modules();
    sandbox.write("faithful.py", include_str!("imports/faithful.py"));
    let outcome = sandbox.run(&format!("import faithful.py:{source_and_flags} --output net.toml"));
    (sandbox, outcome)
}

fn written(sandbox: &Sandbox) -> String {
    std::fs::read_to_string(sandbox.path("net.toml")).unwrap()
}

#[test]
#[ignore = "needs PyTorch"]
fn only_what_the_model_trains_is_trained() {
    for (name, params) in [("frozen_body", 27), ("shared_matrix", 64)] {
        let (sandbox, outcome) = import_faithfully(&format!("{name} --input 2,8 --check"));
        outcome.exits(0);
        let rows = sandbox.run("run net.toml --backend flex --json").exits(0).json();
        assert_eq!(rows[0]["params"], params, "{name}");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_norm_of_zeros_has_pytorchs_gradient() {
    import_faithfully("norms_of_padding --input 2,3,8 --check").1.exits(0);
}

#[test]
#[ignore = "needs PyTorch"]
fn the_file_keeps_types_classes_and_limits_and_names_what_it_drops() {
    for (source, kept) in [
        ("half_precision --input 2,8", "dtype = \"bf16\""),
        ("mixed_precision --input 2,8", "autocast = false"),
        ("checkpointed --input 2,8", "torch.utils.checkpoint"),
        ("four_classes --input 2,8 --input 2:int", "below = 4"),
        ("spelt_out_llama --input 2,tokens=6,16 --check", "op = \"rotary\", "),
        ("spelt_out_llama --input 2,tokens=6,16", "op = \"rms_norm\""),
        ("own_loss --input 2,8 --input 2,3", "loss = \"mean\""),
        ("few_positions --input 2,tokens=6,8", "max = 40"),
    ] {
        let (sandbox, outcome) = import_faithfully(source);
        outcome.exits(0);
        assert!(written(&sandbox).contains(kept), "{}", written(&sandbox));
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_program_that_was_exported_in_eval_mode_says_so() {
    let sandbox = Sandbox::new();
    let python = std::env::var("BURN_REPRO_PYTHON").unwrap_or_else(|_| "python3".into());
    let mut save = std::process::Command::new(python);
    save.current_dir(sandbox.path("")).args(["-c", include_str!("imports/save_programs.py")]);
    Outcome::from(save.output().unwrap()).exits(0);
    for (mode, is_eval) in [("eval", true), ("train", false)] {
        sandbox.run(&format!("import {mode}.pt2 --output net.toml")).exits(0);
        let text = written(&sandbox);
        assert_eq!(text.contains("exported in eval mode"), is_eval, "{text}");
        assert_eq!(text.contains("op = \"dropout\""), !is_eval, "{text}");
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_refusal_names_its_cause_in_a_few_lines() {
    for (source, cause) in [
        ("largest_over_edges --input 4,8 --input 4:int", "index_reduce (by amax)"),
        ("gradient_penalty --input 2,8", "second derivatives"),
    ] {
        let outcome = import_faithfully(source).1.exits(2).says(cause);
        assert!(outcome.stderr.lines().count() < 12, "{}", outcome.stderr);
    }
}

#[test]
#[ignore = "needs PyTorch"]
#[cfg(target_os = "linux")]
fn a_module_that_hangs_is_stopped_and_leaves_no_process() {
    let (sandbox, outcome) = import_faithfully("never_returns --input 2,8 --timeout 20s");
    outcome.says("raise --timeout");
    let pid = std::fs::read_to_string(sandbox.path("pid")).unwrap();
    assert!(!std::path::Path::new("/proc").join(pid).exists());
}

#[test]
#[ignore = "needs PyTorch"]
fn a_configs_window_and_dtype_are_kept_and_quantization_is_refused() {
    let sandbox = Sandbox::new();
    let mut config = serde_json::json!({
        "model_type": "mistral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50,
        "sliding_window": 24, "torch_dtype": "bfloat16",
    });
    let import = |config: &serde_json::Value| {
        sandbox.write("config.json", config.to_string());
        let path = sandbox.path("config.json");
        sandbox.run(&format!(
            "import 'hf:{}' --input 1,tokens=8:int --output net.toml",
            path.display()
        ))
    };
    import(&config).exits(0).says("names no head");
    let text = written(&sandbox);
    assert!(
        text.contains("window = 24") && text.contains("bf16") && !text.contains("expand"),
        "{text}"
    );
    assert!(!text.contains(sandbox.path("").to_str().unwrap()), "{text}");
    config["quantization_config"] = serde_json::json!({ "quant_method": "gptq", "bits": 4 });
    import(&config).exits(2).says("quantization_config");
}

#[test]
#[ignore = "needs PyTorch"]
fn pretrained_weights_leave_frozen_what_the_model_freezes() {
    const SAVE_WHISPER: &str = "import sys, transformers as t
config = t.WhisperConfig(
    d_model=24, encoder_ffn_dim=16, decoder_ffn_dim=16, encoder_layers=1, decoder_layers=1,
    max_source_positions=16, max_target_positions=16,
)
t.WhisperForConditionalGeneration(config).save_pretrained(sys.argv[1])";
    let sandbox = Sandbox::new();
    let python = std::env::var("BURN_REPRO_PYTHON").unwrap_or_else(|_| "python3".to_owned());
    let mut save = std::process::Command::new(python);
    assert!(save.args(["-c", SAVE_WHISPER]).arg(sandbox.path("saved")).status().unwrap().success());
    sandbox.run("import hf:./saved --check --pretrained --output net.toml").exits(0).says("passed");
}
