//! Scenario files as people write them, rightly and wrongly.

use burn_repro_scenarios::{STARTER, Scenario};

fn check(source: &str) -> Result<(), String> {
    let settings =
        Scenario::parse("net.toml", source).and_then(|scenario| scenario.settings(false, &[]));
    settings.map(drop).map_err(|error| error.to_string())
}

fn with_layers(layers: &str) -> String {
    format!(
        "input = [4, 3, 16, 16]\nlayers = [\n{{ op = \"relu\", name = \"skip\" }},\n{layers}\n]"
    )
}

#[test]
fn the_starter_and_pytorchs_spellings_are_accepted() {
    check(STARTER).unwrap();
    let layers = r#"{ op = "Conv2d", in_channels = 3, out_channels = 8, kernel_size = [3, 3] }, { op = "nn.BatchNorm2d" },
        { op = "MaxPool2d", kernel_size = 2 }, { op = "Flatten" }, { op = "Linear", out_features = 4 }"#;
    check(&with_layers(layers)).unwrap();
    check("input = [2, 8]\n[[layers]]\nop = \"linear\"\nout = 3\n").unwrap();
}

#[test]
fn mistakes_point_at_their_line() {
    for (layers, message) in [
        (
            r#"{ op = "crop", size = 15 }, { op = "concat", with = "skip" }"#,
            "line 4: layer 3 (concat): [4,3,15,15] doesn't match `skip` [4,3,16,16]",
        ),
        (
            r#"{ op = "conv2", out = 1 }"#,
            "line 4: layer 2 (conv2): unknown op `conv2`; did you mean `conv2d`",
        ),
        (
            r#"{ op = "conv2d", out = 1, kernal = 3 }"#,
            "unknown key `kernal`; did you mean `kernel`",
        ),
        (r#"{ op = "conv2d", out = 1 }"#, "`kernel` is missing"),
        (r#"{ op = "conv2d", out = -1, kernel = 1 }"#, "`out` is -1"),
        (
            r#"{ op = "conv2d", out = 1, kernel = 17 }"#,
            "the kernel [17,17] is longer than its input [4,3,16,16]",
        ),
        (r#"{ op = "conv3d", out = 1, kernel = 1 }"#, "batch, channels and 3 more"),
        (r#"{ op = "add", with = "skp" }"#, "did you mean `skip`"),
        (r#"{ op = "linear", out = 5, repeat = 2, shared = true }"#, "its weight is [16,5]"),
        (r#"{ op = "relu", repeat = 2000000000 }"#, "at most 10000 layers"),
        (
            r#"{ op = "upsample", scale = 2000000000, repeat = 9 }"#,
            "more than 70368744177664 elements",
        ),
        (r#"{ op = "reshape", shape = [0, 7, -1] }"#, "cannot be reshaped"),
        (r#"{ op = "relu", name = "skip" }"#, "already taken"),
        (r#"{ op = "embedding", count = 9, out = 2 }"#, "reads the net's input"),
    ] {
        let error = check(&with_layers(layers)).unwrap_err();
        assert!(error.contains(message) && error.contains("line 4"), "{error}");
    }
    let error = check(&(with_layers("") + "\n[loop]\nmod = \"eval\"")).unwrap_err();
    assert!(error.contains("line 7: unknown key `mod`; did you mean `mode`"), "{error}");
}

#[test]
fn any_text_gives_a_net_or_a_message() {
    let words = [
        "0",
        "-1",
        "1",
        "2",
        "3",
        "7",
        "2147483648",
        "9223372036854775807",
        "1e400",
        "nan",
        "[]",
        "[1]",
        "[0, -1]",
        "[2, 2, 2]",
        "[1, 0, 3, 2]",
        "true",
        "\"same\"",
        "\"skip\"",
        "\"input\"",
        "\"side\"",
        "\"\"",
        "{}",
        "\"é\"",
    ];
    let ops = "conv1d conv2d conv3d conv_transpose2d linear batch_norm layer_norm max_pool2d avg_pool1d global_avg_pool \
               upsample relu dropout embedding flatten reshape permute crop add concat";
    let keys = "out kernel stride padding dilation groups repeat shared from with to size shape axes axis scale start p count output_padding";
    let [ops, keys] = [ops, keys].map(|list| list.split_whitespace().collect::<Vec<_>>());
    let (mut accepted, mut rng) = (0, fastrand::Rng::with_seed(0));
    for _ in 0..20_000 {
        let mut layer = |_| {
            let fields: String = (0..rng.usize(..3))
                .map(|_| {
                    format!(", {} = {}", rng.choice(&keys).unwrap(), rng.choice(words).unwrap())
                })
                .collect();
            let op = rng.choice(&ops).unwrap();
            let needed = if op.starts_with("conv")
                && !fields.contains("out")
                && !fields.contains("kernel")
            {
                ", out = 2, kernel = 3"
            } else {
                ""
            };
            format!("{{ op = \"{op}\"{needed}{fields} }},")
        };
        accepted +=
            usize::from(check(&with_layers(&(0..2).map(&mut layer).collect::<String>())).is_ok());

        let mut pieces: Vec<&str> = STARTER.split_inclusive([' ', ',', '\n', '[', ']']).collect();
        let at = rng.usize(..pieces.len());
        pieces[at] = if rng.bool() { "" } else { rng.choice(words).unwrap() };
        accepted += usize::from(check(&pieces.concat()).is_ok());
    }
    assert!(
        (1000..39_000).contains(&accepted),
        "{accepted} cases were accepted, so one outcome is hardly tested"
    );
}
