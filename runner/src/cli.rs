//! The command line.

use crate::engine::{Choice, Options, timeout};
use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the scenarios, their variants and their keys
    List(ListArgs),
    /// Train and measure scenarios, print a verdict, and append to the results
    Run(RunArgs),
    /// Tabulate a scenario across backends, or rows that are already stored
    Compare(CompareArgs),
    /// Run a scenario over the values of a key, and show how it grows
    Sweep(SweepArgs),
    /// Check that variants and backends compute the same loss, gradients and updates
    Verify(VerifyArgs),
    /// Write stored runs up for an issue
    Report(ReportArgs),
    /// Run a scenario and show what is alive at its peak, the cause and the cure
    Explain(ExplainArgs),
    /// Predict the peak without running; with --budget, find what fits
    Plan(PlanArgs),
    /// Write a scenario file from a PyTorch or Burn model
    Import(ImportArgs),
    /// Write a scenario as a program for Burn or PyTorch; with --variant lean, the cure as source code
    Export(ExportArgs),
    /// Write the smallest scenario that still shows a problem
    Shrink(ShrinkArgs),
    /// Try random nets on backends, and write a small reproducer for each fault
    Hunt(HuntArgs),
    /// Write a commented scenario file to start from
    New(NewArgs),
    /// Show which backends work here, and what to do about each that does not
    Doctor(DoctorArgs),
    /// Print the script with which a shell completes commands and flags
    Completions { shell: clap_complete::Shell },
    /// Print one of the random nets that the surveys use
    #[command(hide = true)]
    RandomNet(RandomNetArgs),
    #[command(hide = true)]
    Worker,
}

/// What to train.
#[derive(Args, Clone, Default)]
pub struct Workload {
    /// A variant, or `all`; repeat it for several [default: stock and lean; for explain and plan, stock]
    #[arg(long = "variant", value_name = "NAME", value_delimiter = ',')]
    pub variants: Vec<String>,
    /// Set one of the scenario's keys
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub assignments: Vec<String>,
    /// Use the scenario's small sizes
    #[arg(long)]
    pub quick: bool,
    /// Training steps [default: 3]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub steps: Option<u32>,
    /// The seed of weights and inputs
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub seed: u64,
}

/// Where to train, and within what.
#[derive(Args, Clone)]
pub struct Machine {
    /// The number of the GPU
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub device: Option<usize>,
    /// Imitate a smaller card, such as 12GiB [default: the host's available memory]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = size)]
    pub memory_limit: Option<u64>,
    /// The longest that one run may take [default: 30m, or more if the steps' work needs it]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = duration)]
    pub timeout: Option<Duration>,
    /// The interpreter for the PyTorch backends [default: $BURN_REPRO_PYTHON, or python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
}

impl Machine {
    pub fn timeout_or_usual(&self) -> Duration {
        self.timeout.unwrap_or(timeout::USUAL)
    }
}

impl From<&Machine> for Options {
    fn from(machine: &Machine) -> Self {
        let Machine { device, memory_limit, timeout, python } = machine.clone();
        Self { device, memory_limit, timeout, python }
    }
}

#[derive(Args, Clone)]
pub struct Logging {
    /// The folder of runs.csv and phases.csv
    #[arg(long, value_name = "DIR", default_value = "results")]
    pub results: PathBuf,
    /// Stored with each run
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    pub note: String,
    /// Print JSON in place of tables
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Detail {
    /// How many levels of modules a table of layers shows [default: it opens the modules that hold the most]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1000))]
    pub depth: Option<usize>,
}

#[derive(Args)]
pub struct ListArgs {
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RunArgs {
    /// Built-in names, or paths of TOML files
    #[arg(value_name = "SCENARIO", required = true)]
    pub scenarios: Vec<String>,
    /// `auto` is CUDA where it works, and else flex
    #[arg(long, default_value = "auto")]
    pub backend: Choice,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Args)]
#[command(mut_arg("depth", |arg| arg.requires("by_layer")))]
pub struct CompareArgs {
    /// A built-in name or the path of a TOML file; with --from, a filter
    #[arg(required_unless_present = "from")]
    pub scenario: Option<String>,
    /// Separated by commas [default: auto]
    #[arg(long, alias = "backend", value_delimiter = ',')]
    pub backends: Vec<Choice>,
    /// Rounds of runs; each round runs every backend and variant once
    #[arg(long, value_name = "N", default_value_t = 3, allow_negative_numbers = true, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub repeat: u32,
    /// Use the rows in these files or folders, and run nothing
    #[arg(long, value_name = "CSV", num_args = 1.., conflicts_with_all = ["repeat", "quick", "assignments", "steps"])]
    pub from: Vec<PathBuf>,
    /// Build the exported program against each of these: a release, git:REV or path:DIR
    #[arg(long, value_name = "VERSIONS", value_delimiter = ',', conflicts_with_all = ["from", "memory_limit", "device", "baseline", "relative_to"])]
    pub burn: Vec<crate::burn_version::Version>,
    /// The row that ratios refer to; a backend alone means its fastest variant [default: the first row]
    #[arg(long, value_name = "BACKEND[/VARIANT]")]
    pub relative_to: Option<String>,
    /// Exit with 1 if memory or time is worse than in these earlier results
    #[arg(long, value_name = "CSV")]
    pub baseline: Option<PathBuf>,
    /// How much worse counts [default: 10%]
    #[arg(long, value_name = "PERCENT", requires = "baseline", allow_hyphen_values = true, value_parser = percent)]
    pub fail_above: Option<f64>,
    /// Also show memory and time for each module, side by side
    #[arg(long, conflicts_with = "burn")]
    pub by_layer: bool,
    #[command(flatten)]
    pub detail: Detail,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Args)]
pub struct SweepArgs {
    /// A built-in name or the path of a TOML file
    pub scenario: String,
    /// A key and its values; repeat it to run every combination
    #[arg(long, value_name = "KEY=1,2,4", required = true)]
    pub over: Vec<String>,
    /// `auto` is CUDA where it works, and else flex
    #[arg(long, default_value = "auto")]
    pub backend: Choice,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Args)]
pub struct VerifyArgs {
    /// A built-in name or the path of a TOML file
    pub scenario: String,
    /// Compared with stock on flex; separated by commas. Every equivalent variant runs unless --variant says otherwise
    #[arg(long, alias = "backend", value_delimiter = ',', default_value = "auto")]
    pub backends: Vec<Choice>,
    /// Write weights, inputs, loss and gradients here, as safetensors
    #[arg(long, value_name = "DIR")]
    pub dump: Option<PathBuf>,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub machine: Machine,
    /// Print JSON in place of a table
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ReportArgs {
    /// Ids of runs or invocations, or their beginnings [default: the latest invocation]
    #[arg(value_name = "RUN_ID")]
    pub ids: Vec<String>,
    /// Also write one self-contained page with pictures
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// The folder of runs.csv and phases.csv
    #[arg(long, value_name = "DIR", default_value = "results")]
    pub results: PathBuf,
    /// Read these files or folders in place of --results
    #[arg(long, value_name = "CSV", num_args = 1..)]
    pub from: Vec<PathBuf>,
    #[command(flatten)]
    pub detail: Detail,
}

#[derive(Args)]
pub struct ExplainArgs {
    /// A built-in name or the path of a TOML file
    pub scenario: String,
    /// `auto` is CUDA where it works, and else flex
    #[arg(long, default_value = "auto")]
    pub backend: Choice,
    /// Also write a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub detail: Detail,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub logging: Logging,
}

#[derive(Args)]
pub struct ImportArgs {
    /// torchvision:NAME, hf:NAME_OR_FOLDER, FILE.py:CALLABLE, FILE.pt2, or a FILE.trace from burn_meter::capture
    pub source: String,
    /// The scenario file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// A shape, once for each input: 16,3,224,224, or 2,tokens=1024:int for tokens with a named axis
    #[arg(long = "input", value_name = "SHAPE")]
    pub inputs: Vec<crate::input_shape::Input>,
    /// mse, cross_entropy, bce or mean [default: cross_entropy for a model with a known head, else mse]
    #[arg(long, value_name = "NAME")]
    pub loss: Option<String>,
    /// A scenario file's `optimizer`, such as sgd or none [default: adamw]
    #[arg(long, value_name = "NAME")]
    pub optimizer: Option<String>,
    /// Run the original and the file from the same weights, and compare the output and every gradient
    #[arg(long)]
    pub check: bool,
    /// Check with the model's real weights, which are downloaded from Hugging Face
    #[arg(long, requires = "check")]
    pub pretrained: bool,
    /// f32, f16 or bf16 [default: that of the model's weights]
    #[arg(long, value_name = "TYPE")]
    pub dtype: Option<String>,
    /// Freeze the model, and give its linear layers adapters of this rank
    #[arg(long, value_name = "RANK", allow_negative_numbers = true, value_parser = clap::value_parser!(u32).range(1..=65536))]
    pub lora: Option<u32>,
    /// 4bit or 8bit: quantize the matrices of its linear layers, which is inexact
    #[arg(long, value_name = "BITS")]
    pub quantize: Option<String>,
    /// Leave a PyTorch model's dropout out
    #[arg(long)]
    pub no_dropout: bool,
    /// The longest that Python may take
    #[arg(long, value_name = "TIME", default_value = "30m", allow_hyphen_values = true, value_parser = duration)]
    pub timeout: Duration,
    /// The interpreter [default: $BURN_REPRO_PYTHON, or python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Framework {
    Burn,
    Pytorch,
}

#[derive(Args)]
pub struct ExportArgs {
    /// A built-in name or the path of a TOML file
    pub scenario: String,
    /// The folder of the Cargo project, or the file of the script
    #[arg(long, value_name = "PATH")]
    pub output: PathBuf,
    /// What the program needs
    #[arg(long, value_name = "FRAMEWORK", default_value = "burn")]
    pub to: Framework,
    /// The backend that lean's ops are chosen for, as in `plan`; it need not be present
    #[arg(long, default_value = "auto")]
    pub backend: Choice,
    #[command(flatten)]
    pub workload: Workload,
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(mut_arg("timeout", |arg| arg.help("The longest that all the trials together may take [default: 30m]")))]
pub struct ShrinkArgs {
    /// A built-in name or the path of a TOML file
    pub scenario: String,
    /// oom, crashed, mismatch, peak-ratio>N or time-ratio>N
    #[arg(long = "while", value_name = "CONDITION")]
    pub condition: crate::condition::Condition,
    /// The scenario file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Separated by commas. A ratio is the first over the second, of these or else of two variants
    #[arg(long, alias = "backend", value_delimiter = ',', default_value = "auto")]
    pub backends: Vec<Choice>,
    #[command(flatten)]
    pub workload: Workload,
    #[command(flatten)]
    pub machine: Machine,
    /// Print JSON in place of text
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(mut_arg("timeout", |arg| arg.help("The longest that the whole hunt may take [default: 30m]")))]
pub struct HuntArgs {
    /// Separated by commas. Each is held against stock on flex
    #[arg(long, alias = "backend", value_delimiter = ',', default_value = "auto")]
    pub backends: Vec<Choice>,
    /// How many nets to try, those of an earlier hunt in the same folder included
    #[arg(long, value_name = "N", default_value_t = 1000, allow_negative_numbers = true, value_parser = clap::value_parser!(u32).range(1..))]
    pub nets: u32,
    /// The seed of the first net
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub seed: u64,
    /// The folder for the findings. A hunt that it holds already goes on
    #[arg(long, value_name = "DIR", default_value = "findings")]
    pub output: PathBuf,
    #[command(flatten)]
    pub machine: Machine,
    /// Print JSON in place of a table
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RandomNetArgs {
    pub seed: u64,
    /// About how many values its input has
    pub elements: u32,
    /// Only one convolution
    #[arg(long)]
    pub convolution: bool,
}

#[derive(Args)]
pub struct PlanArgs {
    /// A built-in name or the path of a TOML file
    pub scenario: String,
    /// flex, wgpu or cuda; none needs to be present. `auto` is cuda in a CUDA build, and else flex
    #[arg(long, default_value = "auto")]
    pub backend: Choice,
    /// Find the largest batch, and the quickest settings, that fit: on a GPU, into a card of this size
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = size)]
    pub budget: Option<u64>,
    /// The size that --budget makes as large as fits
    #[arg(long, value_name = "KEY", default_value = "batch", requires = "budget")]
    pub over: String,
    /// Take the peak from the rules, even where the GPU backend could count it
    #[arg(long)]
    pub by_rules: bool,
    /// The number of the GPU whose context and limits are read
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub device: Option<usize>,
    /// The longest that predicting may take [default: 20s, and 3m with --budget]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub detail: Detail,
    #[command(flatten)]
    pub workload: Workload,
    /// Print JSON in place of tables
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct NewArgs {
    /// The file to create; `.toml` is added
    pub name: PathBuf,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Check this one alone, and exit with 2 if it does not work
    #[arg(long)]
    pub backend: Option<Choice>,
    #[command(flatten)]
    pub machine: Machine,
    /// Print JSON in place of a table
    #[arg(long)]
    pub json: bool,
}

fn size(text: &str) -> Result<u64> {
    let bytes = text.parse::<bytesize::ByteSize>().map(|size| size.as_u64()).ok();
    bytes
        .filter(|bytes| (1..1 << 62).contains(bytes))
        .context("expected a positive size, such as 12GiB or 500MB")
}

fn duration(text: &str) -> Result<Duration> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let duration = humantime::parse_duration(text).ok().or_else(seconds);
    duration
        .filter(|duration| !duration.is_zero())
        .context("expected a positive time, such as 90s or 10m")
}

fn percent(text: &str) -> Result<f64> {
    let number = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    number
        .filter(|number| number.is_finite() && *number >= 0.0)
        .map(|n| n / 100.0)
        .context("expected a percentage, such as 10%")
}

/// `--burn path:DIR` names a folder of this machine.
fn without_checkouts(arg: &str) -> String {
    let checkout = regex_lite::Regex::new("(^|[,=])path:[^,]*").expect("a valid pattern");
    checkout.replace_all(arg, "${1}path:DIR").into_owned()
}

/// The command line without what is private to this machine or stored in a column of its own.
pub fn shareable_command(args: impl Iterator<Item = String>) -> String {
    const PRIVATE: [&str; 6] =
        ["--trace", "--fail-above", "--results", "--python", "--note", "--baseline"];
    let (mut args, mut words) = (args, vec!["burn-repro".to_owned()]);
    while let Some(arg) = args.next() {
        let flag = arg.split('=').next().unwrap_or_default();
        if PRIVATE.contains(&flag) {
            if flag == arg {
                args.next();
            }
        } else if flag != "--json" {
            let arg = without_checkouts(&arg);
            let path = std::path::Path::new(&arg);
            let word = path
                .file_name()
                .filter(|_| path.is_file() || path.is_absolute())
                .map_or(arg.as_str().into(), |name| name.to_string_lossy());
            words.push(burn_meter::rows::scrub(&word));
        }
    }
    crate::shell::line(words)
}
