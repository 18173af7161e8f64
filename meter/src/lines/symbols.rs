//! Turns return addresses into the user's source lines, and into the part of Burn that allocated.

use std::collections::HashMap;
use std::path::Path;

/// Callers of the innermost line that are shown with it.
const MOST_CALLERS: usize = 4;
/// Where Cargo and the compiler keep other people's source.
const LIBRARY_FOLDERS: [&str; 7] = [
    "/registry/src/",
    "/git/checkouts/",
    "/vendor/",
    "/rustc/",
    "/rust/deps/",
    "/rustlib/",
    "/crates/burn-",
];
/// Without line tables, only its crate's name says whose a function is.
const LIBRARY_CRATES: [&str; 14] = [
    "std",
    "core",
    "alloc",
    "test",
    "backtrace",
    "hashbrown",
    "rayon",
    "rayon_core",
    "crossbeam_deque",
    "crossbeam_epoch",
    "smallvec",
    "aligned_vec",
    "dyn_stack",
    "macerator",
];
const BURN_CRATES: [&str; 14] = [
    "autodiff", "backend", "core", "dataset", "dispatch", "flex", "lean", "meter", "nn", "optim",
    "std", "store", "tensor", "train",
];

/// What a block was allocated as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Maker {
    /// A step of autodiff's graph, or what goes with one.
    Graph,
    Tensor,
    MatrixKernel,
    Other,
}

#[derive(Clone, Debug)]
enum Frame {
    Line(String),
    /// The user's, in a build without line tables.
    Function(String),
    Library(Option<Maker>),
}

#[derive(Clone, Debug)]
pub(crate) struct Origin {
    /// The user's lines or functions, the innermost first.
    pub places: Vec<String>,
    pub has_lines: bool,
    pub maker: Maker,
}

#[derive(Default)]
pub(crate) struct Symbols(HashMap<usize, Vec<Frame>>);

impl Symbols {
    /// Reads the program's debug information, which takes a moment, unless all are known.
    pub fn learn<'a>(&mut self, stacks: impl Iterator<Item = &'a [usize]>) {
        let known = self.0.len();
        for &address in stacks.flatten() {
            self.0.entry(address).or_insert_with(|| {
                let mut frames = Vec::new();
                backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
                    frames.push(frame(symbol))
                });
                frames
            });
        }
        if self.0.len() > known {
            backtrace::clear_symbol_cache();
        }
    }

    /// `None` if an address has not been learnt.
    pub fn origin(&self, stack: &[usize]) -> Option<Origin> {
        let frames: Vec<_> =
            stack.iter().map(|address| self.0.get(address)).collect::<Option<_>>()?;
        let frames = || frames.iter().copied().flatten();
        let has_lines = frames().any(|frame| matches!(frame, Frame::Line(_)));
        let mut places = Vec::from_iter(frames().filter_map(|frame| match frame {
            Frame::Line(place) => Some(place.clone()),
            Frame::Function(place) if !has_lines => Some(place.clone()),
            _ => None,
        }));
        places.dedup();
        places.truncate(1 + MOST_CALLERS);
        let maker = frames().find_map(|frame| match frame {
            Frame::Library(maker) => *maker,
            _ => Some(Maker::Other),
        });
        Some(Origin { places, has_lines, maker: maker.unwrap_or(Maker::Other) })
    }
}

fn frame(symbol: &backtrace::Symbol) -> Frame {
    let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
    let file = symbol.filename().map(|file| file.to_string_lossy().replace('\\', "/"));
    let owner = match file.as_deref().zip(symbol.lineno()) {
        Some((file, line)) => match package_of(file) {
            Some(package) => package,
            None if is_derived(&name) => "burn_core".to_owned(),
            None => return Frame::Line(format!("{}:{line}", within_package(file))),
        },
        None => match name.trim_start_matches(['<', '&']).split_once("::") {
            Some((owner, _)) if is_library(owner) => owner.to_owned(),
            _ if is_derived(&name) => "burn_core".to_owned(),
            Some((owner, _)) if !owner.contains(' ') => {
                return Frame::Function(name.replace("::{{closure}}", ""));
            }
            _ => String::new(),
        },
    };
    Frame::Library(match owner.as_str() {
        "burn_autodiff" => Some(Maker::Graph),
        "burn_flex" | "burn_lean" | "burn_tensor" | "burn_dispatch" => Some(Maker::Tensor),
        _ if owner.starts_with("gemm") => Some(Maker::MatrixKernel),
        _ => None,
    })
}

/// Whether `#[derive(Module)]` wrote the function. Its line is the user's, but it only walks the fields.
fn is_derived(function: &str) -> bool {
    // Line tables alone give an inlined function its own name, without the trait's.
    let own_name = function.split('<').next().unwrap_or_default();
    function.contains(" as burn_core::module::")
        || ["map", "visit", "fork", "valid"].contains(&own_name)
}

fn is_library(name: &str) -> bool {
    let is_burn = name.strip_prefix("burn_").is_some_and(|part| BURN_CRATES.contains(&part));
    is_burn || LIBRARY_CRATES.contains(&name) || name.starts_with("gemm") || name.starts_with("__")
}

/// The crate of a file that is not the user's, or an empty name.
fn package_of(file: &str) -> Option<String> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent()?;
    for (folder, name) in [("meter/src", "burn_meter"), ("lean/src", "burn_lean")] {
        if Path::new(file).starts_with(workspace.join(folder)) {
            return Some(name.to_owned());
        }
    }
    if file.ends_with(".rs") && !LIBRARY_FOLDERS.iter().any(|folder| file.contains(folder)) {
        return None;
    }
    let folder = file.rsplit_once("/src/").and_then(|(above, _)| above.rsplit('/').next());
    let words = folder
        .unwrap_or_default()
        .split('-')
        .take_while(|word| !word.starts_with(|c: char| c.is_ascii_digit()));
    Some(Vec::from_iter(words).join("_"))
}

/// Without the folders that name the machine.
fn within_package(file: &str) -> &str {
    let roots = ["/src/", "/examples/", "/tests/", "/benches/"].map(|root| file.rfind(root));
    &file[roots.into_iter().flatten().max().or(file.rfind('/')).map_or(0, |at| at + 1)..]
}
