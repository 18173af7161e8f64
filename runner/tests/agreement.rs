//! `stock` and `lean` train the same model.

mod common;

use common::Sandbox;

fn assert_the_losses_agree(net: &str, flags: &str) {
    let sandbox = Sandbox::new();
    sandbox.write("net.toml", net);
    sandbox.run(&format!("run net.toml --backend flex --steps 6 {flags}")).exits(0);
    let [stock, lean] = [0, 1].map(|at| sandbox.records()[at].run.loss.unwrap());
    assert!((stock - lean).abs() < 1e-4 * stock.abs(), "{stock} and {lean} for\n{net}");
}

#[test]
fn a_query_that_may_attend_to_nothing_gives_zeros_with_dropout_too() {
    let attention =
        "{ op = 'attention', with = ['x', 'x'], heads = 2, mask = 'm', dropout = 1e-9 }";
    let layers = format!("layers = [{{ op = 'linear', out = 16, name = 'x' }}, {attention}]");
    let mask = "data.m = { shape = [2, 1, 8, 1], flags = true }";
    assert_the_losses_agree(&format!("input = [2, 8, 16]\n{layers}\n{mask}"), "");
}

#[test]
fn recomputing_does_not_change_the_data_of_later_steps() {
    let layers = "layers = [{ op = 'pair', repeat = 3 }]\nblocks.pair.layers = [{ op = 'linear', out = 256 }, { op = 'gelu' }]";
    for habit in ["inputs = [[4, 8], [5, 8]]", "rebuild = true"] {
        let input = if habit.starts_with("inputs") { "" } else { "input = [4, 8]" };
        assert_the_losses_agree(&format!("{input}\n{layers}\nloop.{habit}"), "--set checkpoints=2");
    }
}

#[test]
fn verify_passes_output_padding_beyond_the_stride_a_window_and_zero_gradients() {
    let sandbox = Sandbox::new().with_net("zero-gradient.toml");
    sandbox.run("verify zero-gradient.toml --backends flex").exits(0);
    for layer in [
        "{ op = 'conv_transpose1d', out = 2, kernel = 3, dilation = 2, output_padding = 1 }",
        "{ op = 'conv_transpose1d', out = 2, kernel = 2, stride = 2, dilation = 3, output_padding = 2 }",
        "{ op = 'attention', with = ['x', 'x'], heads = 2, causal = true, window = 2 }",
    ] {
        let first = "{ op = 'linear', out = 12, name = 'x' }";
        sandbox.write("net.toml", format!("input = [2, 4, 12]\nlayers = [{first}, {layer}]"));
        sandbox.run("verify net.toml --backends flex").exits(0);
    }
}
