//! What the generated loop calls: the measuring session of `run` and `verify`, or PyTorch itself in an export.

use burn_repro_graph::Draw;
use burn_repro_model::Rule;

/// `body`, indented below `head`.
pub fn under(head: &str, body: &str) -> String {
    format!("{head}\n") + &String::from_iter(body.lines().map(|line| format!("    {line}\n")))
}

/// Each method gives a piece of Python.
pub trait Runtime {
    /// The function `train`. The `lasting` variables are alive after its last step.
    fn train(&self, body: &str, rule: Option<Rule>, lasting: &[String]) -> String;
    fn set_up(&self, body: &str) -> String;
    fn set_dtype(&self, dtype: &str) -> String;
    fn autocast(&self, dtype: &str) -> String;
    /// `sizes` are a call's last arguments, and `name` is the tensor's on Burn's side of `verify`.
    fn normal(&self, name: &str, sizes: &str) -> String;
    fn uniform(&self, name: &str, range: [f64; 2], sizes: &str) -> String;
    fn integers(&self, name: &str, below: &str, sizes: &str) -> String;
    fn model(&self) -> String;
    /// The first input, stored channels-last.
    fn fast_layout(&self, tensor: &str) -> String;
    /// The loss, from `features`, `head` and `target`.
    fn head_loss(&self) -> &'static str;
    fn optimizer(&self, rule: Rule, accumulates: bool) -> String;
    fn step(&self, body: &str) -> String;
    /// Binds `output` to the result of `call`.
    fn output(&self, call: &str) -> String;
    /// `body` binds `loss`. The output must not outlive it.
    fn forward(&self, body: &str) -> String;
    /// The same for a `body` that ends with `output`.
    fn infer(&self, body: &str) -> String;
    fn backward(&self) -> &'static str;
    /// Drops the loss, where there is no backward pass.
    fn abandon(&self) -> &'static str;
    fn update(&self, has_optimizer: bool) -> &'static str;

    fn draw(&self, draw: Draw, name: &str, sizes: &str) -> String {
        match draw {
            Draw::Normal => self.normal(name, sizes),
            Draw::Uniform(range) => self.uniform(name, range, sizes),
            Draw::Below(bound) => self.integers(name, &bound.to_string(), sizes),
            Draw::Flags => self.integers(name, "2", sizes) + ".bool()",
        }
    }
}

/// `runner/python/session.py`, which measures each phase and swaps tensors for `verify`.
pub struct Session;

impl Runtime for Session {
    fn train(&self, body: &str, rule: Option<Rule>, lasting: &[String]) -> String {
        let rule = rule.map_or("None".to_owned(), |rule| format!("{:?}", rule.name()));
        let teardown = match lasting.join(", ").as_str() {
            "" => format!("session.finish({rule})"),
            names => {
                format!("everything = [{names}]\ndel {names}\nsession.finish({rule}, everything)")
            }
        };
        under("def train(session: Session) -> None:", &format!("{body}{teardown}"))
    }

    fn set_up(&self, body: &str) -> String {
        under("with session.setup():", body)
    }

    fn set_dtype(&self, dtype: &str) -> String {
        format!("session.train_in({dtype})")
    }

    fn autocast(&self, dtype: &str) -> String {
        format!("session.autocast({dtype})")
    }

    fn normal(&self, name: &str, sizes: &str) -> String {
        format!("session.normal({name:?}, {sizes})")
    }

    fn uniform(&self, name: &str, [least, most]: [f64; 2], sizes: &str) -> String {
        format!("session.uniform({name:?}, {least:?}, {most:?}, {sizes})")
    }

    fn integers(&self, name: &str, below: &str, sizes: &str) -> String {
        format!("session.labels({name:?}, {below}, {sizes})")
    }

    fn model(&self) -> String {
        "session.adopt(Net())".to_owned()
    }

    fn fast_layout(&self, tensor: &str) -> String {
        format!("session.fast_layout({tensor})")
    }

    fn head_loss(&self) -> &'static str {
        "head_cross_entropy(features, head, target, session.output if session.exchange else None)"
    }

    fn optimizer(&self, rule: Rule, accumulates: bool) -> String {
        let whole_steps = if accumulates { ", may_step_early=False" } else { "" };
        format!("session.optimizer({:?}, model{whole_steps})", rule.name())
    }

    fn step(&self, body: &str) -> String {
        under("with session.step():", body)
    }

    fn output(&self, call: &str) -> String {
        format!("output = {call}\nsession.output(output)")
    }

    /// It is a function, so that its variables are freed within the phase.
    fn forward(&self, body: &str) -> String {
        under("def forward() -> Tensor:", &format!("{body}return loss"))
            + "losses = [session.step_forward(forward)]"
    }

    fn infer(&self, body: &str) -> String {
        under("def forward() -> None:", body) + "session.infer(forward)"
    }

    fn backward(&self) -> &'static str {
        "session.backward(losses)"
    }

    fn abandon(&self) -> &'static str {
        "session.abandon(losses)"
    }

    fn update(&self, has_optimizer: bool) -> &'static str {
        if has_optimizer { "session.update(optimizer, model)" } else { "session.update([], model)" }
    }
}

/// Ordinary PyTorch, with only the small meter of an exported script.
pub struct Plain {
    pub is_lean: bool,
    pub channels_last: Option<&'static str>,
}

impl Runtime for Plain {
    fn train(&self, body: &str, _rule: Option<Rule>, _lasting: &[String]) -> String {
        under("def train(meter: Meter) -> None:", body)
    }

    fn set_up(&self, body: &str) -> String {
        body.to_owned()
    }

    fn set_dtype(&self, dtype: &str) -> String {
        format!("torch.set_default_dtype({dtype})")
    }

    fn autocast(&self, dtype: &str) -> String {
        format!("torch.autocast(torch.get_default_device().type, {dtype})")
    }

    fn normal(&self, _name: &str, sizes: &str) -> String {
        format!("torch.randn([{sizes}])")
    }

    fn uniform(&self, _name: &str, [least, most]: [f64; 2], sizes: &str) -> String {
        format!("torch.empty([{sizes}]).uniform_({least:?}, {most:?})")
    }

    fn integers(&self, _name: &str, below: &str, sizes: &str) -> String {
        format!("torch.randint({below}, [{sizes}])")
    }

    fn model(&self) -> String {
        format!(
            "meter.count(Net()){}",
            self.channels_last
                .map_or_else(String::new, |format| format!(".to(memory_format={format})"))
        )
    }

    fn fast_layout(&self, tensor: &str) -> String {
        self.channels_last.map_or(tensor.to_owned(), |format| {
            format!("{tensor}.contiguous(memory_format={format})")
        })
    }

    fn head_loss(&self) -> &'static str {
        "head_cross_entropy(features, head, target)"
    }

    fn optimizer(&self, rule: Rule, _accumulates: bool) -> String {
        let (class, options) = rule.pytorch();
        let options = options.iter().map(|(name, value)| format!(", {name}={value:?}"));
        format!(
            "torch.optim.{class}(model.parameters(){}{})",
            String::from_iter(options),
            if self.is_lean { ", fused=True" } else { "" }
        )
    }

    fn step(&self, body: &str) -> String {
        under("with meter.step():", body)
    }

    fn output(&self, call: &str) -> String {
        format!("output = {call}")
    }

    fn forward(&self, body: &str) -> String {
        let output = if body.contains("features, head = ") { "features" } else { "output" };
        format!("{body}print(f\"loss={{loss.item()}}\")\ndel {output}")
    }

    fn infer(&self, body: &str) -> String {
        format!("{}\ndel output", body.trim_end())
    }

    fn backward(&self) -> &'static str {
        "loss.backward()"
    }

    fn abandon(&self) -> &'static str {
        "del loss"
    }

    fn update(&self, has_optimizer: bool) -> &'static str {
        if has_optimizer { "optimizer.step()\noptimizer.zero_grad()" } else { "model.zero_grad()" }
    }
}
