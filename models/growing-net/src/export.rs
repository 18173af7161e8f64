//! The loops of `stock` as source, around the crate's own model.

use burn_repro_model::{Job, Program, Rule};

const STOCK: &str = include_str!("stock.rs");

fn batch(job: &Job) -> String {
    let size = job.settings.get("batch");
    format!(
        "let images = {};\nlet classes = {};
        let criterion = burn::nn::loss::CrossEntropyLossConfig::new().init(device);
        let loss_of = |model: &Candidate| criterion.forward(model.forward(images.clone()), classes.clone());",
        Program::normal(format!("[{size}, IMAGE[0], IMAGE[1], IMAGE[2]]")),
        Program::labels(format!("[{size}]"), "CLASSES"),
    )
}

pub fn candidate(job: &Job) -> Program {
    let setup = format!(
        "let mut model = Candidate::new({}, device);\n{}",
        job.settings.get("blocks"),
        batch(job)
    );
    Program::of_stock(
        STOCK,
        Program::usual_loop(job, Rule::Adam, &setup, "let loss = loss_of(&model);"),
    )
}

pub fn search(job: &Job) -> Program {
    let [from, to, size] = ["from", "to", "population"].map(|key| job.settings.get(key));
    let training = format!(
        "fn train(device: &Device, meter: &mut Meter) {{
            {}
            let mut population = Vec::new();
            for blocks in {from}..={to} {{
                let started = Instant::now();
                let new = |_| {{
                    let model = Candidate::new(blocks, device);
                    meter.params = 0;
                    model.visit(meter);
                    (model, {})
                }};
                // The old generation goes only once the new one is there.
                drop(std::mem::replace(&mut population, (0..{size}).map(new).collect()));
                let losses = Vec::from_iter(population.iter().map(|(model, _)| loss_of(model)));
                for ((model, mut optimizer), loss) in std::mem::take(&mut population).into_iter().zip(losses) {{
                    {}
                    let gradients = {};
                    population.push(({}, optimizer));
                }}
                meter.end_step(started, device);
            }}
        }}",
        batch(job),
        Rule::Adam.rust(),
        Program::PRINT_LOSS,
        Program::GRADIENTS,
        Program::update("gradients"),
    );
    Program::of_stock(STOCK, training)
}
