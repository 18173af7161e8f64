//! Makes one draft with formulas from the drafts of a model at several sizes.

use crate::draft::{Data, Draft, Key, Keys, Layer};
use crate::formula::Samples;
use burn_meter::captured::Trace;
use std::cell::Cell;

pub struct Unified {
    pub draft: Draft,
    /// The places of the trace's sizes that the file has names for.
    pub sizes: Vec<usize>,
    /// The places of the runs in which no other size is changed.
    pub runs: Vec<usize>,
}

/// The sizes, by their places in [`Samples::names`], that change a key in a way that has no formula.
type Unexplained = Vec<usize>;

fn has_same_layers(first: &Draft, other: &Draft) -> bool {
    let names = |keys: &Keys| Vec::from_iter(keys.iter().map(|(name, _)| *name));
    let is_alike = |(a, b): (&Layer, &Layer)| {
        (a.op, &a.reads, &a.weights, names(&a.keys)) == (b.op, &b.reads, &b.weights, names(&b.keys))
    };
    let counts = |draft: &Draft| [draft.layers.len(), draft.data.len(), draft.limits.len()];
    counts(first) == counts(other)
        && first.layers.iter().zip(&other.layers).all(is_alike)
        && first
            .data
            .iter()
            .zip(&other.data)
            .all(|(a, b)| (a.dims.len(), names(&a.keys)) == (b.dims.len(), names(&b.keys)))
}

/// `drafts` has one for each run, of which the first is there.
pub fn unify(trace: &Trace, drafts: &[Option<Draft>]) -> Unified {
    let first = drafts[0].as_ref().expect("the first run has a draft");
    let changed = |run: usize| {
        (0..trace.sizes.len())
            .filter(move |size| trace.runs[run].sizes[*size] != trace.runs[0].sizes[*size])
    };
    let is_alike = Vec::from_iter(
        drafts.iter().map(|draft| draft.as_ref().is_some_and(|own| has_same_layers(first, own))),
    );
    let obstacle = |size: usize| match &Vec::from_iter(
        (1..drafts.len()).filter(|run| changed(*run).eq([size])),
    )[..]
    {
        [] => Some("the model failed at every other value that was tried"),
        runs => runs
            .iter()
            .any(|run| !is_alike[*run])
            .then_some("the model has other layers at other values"),
    };
    let mut obstacles = Vec::from_iter((0..trace.sizes.len()).map(obstacle));
    loop {
        let sizes = Vec::from_iter((0..obstacles.len()).filter(|size| obstacles[*size].is_none()));
        let runs = Vec::from_iter(
            (0..drafts.len())
                .filter(|run| is_alike[*run] && changed(*run).all(|size| sizes.contains(&size))),
        );
        let samples = Samples {
            names: sizes.iter().map(|size| trace.sizes[*size].0.as_str()).collect(),
            sizes: runs
                .iter()
                .map(|run| sizes.iter().map(|size| trace.runs[*run].sizes[*size].into()).collect())
                .collect(),
        };
        let unifier = Unifier { samples, has_fixed_number: Cell::new(false) };
        match unifier.draft(&Vec::from_iter(runs.iter().filter_map(|run| drafts[*run].as_ref()))) {
            Ok(mut draft) => {
                for (((name, _), value), obstacle) in
                    trace.sizes.iter().zip(&trace.runs[0].sizes).zip(&obstacles)
                {
                    draft
                        .notes
                        .extend(obstacle.map(|cause| {
                            format!("`{name}` is fixed at {value}, because {cause}.")
                        }));
                }
                return Unified { draft, sizes, runs };
            }
            // Where only the sizes together change a key, the last of them goes.
            Err(unexplained) => {
                let last = unexplained.last().copied().unwrap_or(sizes.len() - 1);
                obstacles[sizes[last]] =
                    Some("a shape follows from it in a way that has no simple formula");
            }
        }
    }
}

struct Unifier<'a> {
    samples: Samples<'a>,
    /// Whether a fraction that follows a size has been given its first value.
    has_fixed_number: Cell<bool>,
}

fn is_constant(keys: &[&Key]) -> bool {
    keys.iter().all(|key| *key == keys[0])
}

/// The items of each run's list or choices, item by item.
fn transposed<'a>(keys: &[&'a Key]) -> Option<Vec<Vec<&'a Key>>> {
    let items = |key: &&'a Key| {
        if let Key::List(items) | Key::AnyOf(items) = key { Some(items) } else { None }
    };
    let lists: Vec<_> = keys.iter().map(items).collect::<Option<_>>()?;
    let len = Some(lists[0].len()).filter(|len| lists.iter().all(|list| list.len() == *len))?;
    Some((0..len).map(|at| lists.iter().map(|list| &list[at]).collect()).collect())
}

impl Unifier<'_> {
    fn draft(&self, drafts: &[&Draft]) -> Result<Draft, Unexplained> {
        let first = drafts[0];
        let layer =
            |at: usize| self.layer(&Vec::from_iter(drafts.iter().map(|draft| &draft.layers[at])));
        let data = |at: usize| {
            let with_shape = |draft: &&Draft| {
                [vec![("shape", draft.data[at].dims[..].into())], draft.data[at].keys.clone()]
                    .concat()
            };
            let all = Vec::from_iter(drafts.iter().map(with_shape));
            Ok(Data { keys: self.keys("", &Vec::from_iter(&all))?, ..first.data[at].clone() })
        };
        let limit = |at: usize| {
            let side = |side: usize| {
                self.key(&Vec::from_iter(drafts.iter().map(|draft| &draft.limits[at][side]))).ok()
            };
            Some([side(0)?, side(1)?])
        };
        let mut draft = Draft {
            layers: (0..first.layers.len()).map(layer).collect::<Result<_, _>>()?,
            data: (0..first.data.len()).map(data).collect::<Result<_, Unexplained>>()?,
            top: self.keys("", &Vec::from_iter(drafts.iter().map(|draft| &draft.top)))?,
            limits: (0..first.limits.len()).filter_map(limit).collect(),
            ..first.clone()
        };
        draft.retain_layers(&Vec::from_iter(draft.layers.iter().map(|layer| !layer.is_idle)));
        let note = "A factor that the model computes from a size keeps its value at other sizes. That does not change the memory.";
        draft.notes.extend(self.has_fixed_number.get().then(|| note.to_owned()));
        Ok(draft)
    }

    fn layer(&self, layers: &[&Layer]) -> Result<Layer, Unexplained> {
        let is_idle = layers.iter().all(|layer| layer.is_idle);
        let keys = if is_idle {
            Vec::new()
        } else {
            self.keys(layers[0].op, &Vec::from_iter(layers.iter().map(|layer| &layer.keys)))?
        };
        Ok(Layer { keys, is_idle, ..layers[0].clone() })
    }

    fn keys(&self, op: &str, runs: &[&Keys]) -> Result<Keys, Unexplained> {
        let mut unified = Keys::new();
        for (at, (name, _)) in runs[0].iter().enumerate() {
            let keys = Vec::from_iter(runs.iter().map(|keys| &keys[at].1));
            let key = match (op, *name) {
                ("reshape", "shape") => self.shape(&keys)?,
                // It shows only at the sizes where Burn's own layer would have chosen the other form.
                ("linear", "matmul") => keys
                    .into_iter()
                    .find(|key| **key != Key::Omitted)
                    .cloned()
                    .unwrap_or(Key::Omitted),
                ("upsample", "scale") if !is_constant(&keys) => Key::Omitted,
                ("upsample", "size") if unified.iter().any(|(name, _)| *name == "scale") => {
                    Key::Omitted
                }
                _ => self.key(&keys)?,
            };
            unified.extend((key != Key::Omitted).then_some((*name, key)));
        }
        Ok(unified)
    }

    /// One axis may take the rest. That is best left to one whose formula rounds, since few values were tried.
    fn shape(&self, keys: &[&Key]) -> Result<Key, Unexplained> {
        let mut axes = Vec::from_iter(
            transposed(keys).ok_or_else(Vec::new)?.iter().map(|axis| self.key(axis)),
        );
        let doubt = |axis: &Result<Key, _>| match axis {
            Ok(Key::Text(formula)) => Some(u8::from(formula.contains('/'))),
            Ok(_) => None,
            Err(_) => Some(2),
        };
        if let Some(rest) =
            axes.iter_mut().filter(|axis| doubt(axis).is_some()).max_by_key(|axis| doubt(axis))
        {
            *rest = Ok(Key::Whole(-1));
        }
        axes.into_iter().collect::<Result<_, _>>().map(Key::List)
    }

    fn key(&self, keys: &[&Key]) -> Result<Key, Unexplained> {
        let unexplained =
            || Vec::from_iter(self.samples.causes(keys).into_iter().map(|(size, _)| size));
        let whole = |key: &&Key| match key {
            Key::Whole(number) => Some(i128::from(*number)),
            Key::Real(number) if number.fract() == 0.0 && number.abs() < 2e9 => {
                Some(*number as i128)
            }
            _ => None,
        };
        match (keys[0], transposed(keys)) {
            (Key::AnyOf(_), Some(ways)) => {
                self.key(ways.iter().find(|way| is_constant(way)).unwrap_or(&ways[0]))
            }
            (_, Some(items)) => {
                items.iter().map(|item| self.key(item)).collect::<Result<_, _>>().map(Key::List)
            }
            (first, None) if is_constant(keys) => Ok(first.clone()),
            (first, None) => match keys
                .iter()
                .map(whole)
                .collect::<Option<Vec<_>>>()
                .and_then(|values| self.samples.formula(&values))
            {
                Some(formula) => Ok(Key::Text(formula)),
                None if matches!(first, Key::Real(_)) => {
                    self.has_fixed_number.set(true);
                    Ok(first.clone())
                }
                None => Err(unexplained()),
            },
        }
    }
}
