//! Writes a draft as a scenario file.

use crate::draft::{Draft, Key, Source};
use crate::fold::{Block, Use, fold, source_name};
use std::collections::{BTreeMap, HashMap, HashSet};

/// One line of `layers`.
type Entry = Vec<(String, Key)>;

fn toml(key: &Key) -> String {
    match key {
        Key::Flag(flag) => flag.to_string(),
        Key::Whole(number) => number.to_string(),
        Key::Real(number) => format!("{number:?}").to_lowercase(),
        Key::Text(text) => serde_json::Value::from(text.as_str()).to_string(),
        Key::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(toml)).join(", ")),
        Key::Omitted | Key::AnyOf(_) => unreachable!("unifying the runs has decided these"),
    }
}

fn assignment<T: AsRef<str>>((name, key): &(T, Key)) -> String {
    format!("{} = {}", name.as_ref(), toml(key))
}

fn inline_table<T: AsRef<str>>(keys: &[(T, Key)]) -> String {
    format!("{{ {} }}", Vec::from_iter(keys.iter().map(assignment)).join(", "))
}

fn listed(entries: &[Entry]) -> String {
    format!(
        "layers = [\n{}]\n",
        String::from_iter(entries.iter().map(|entry| format!("  {},\n", inline_table(entry))))
    )
}

fn section(title: &str, lines: impl IntoIterator<Item = String>) -> String {
    let body = String::from_iter(lines.into_iter().map(|line| line + "\n"));
    if body.is_empty() { body } else { format!("\n[{title}]\n{body}") }
}

struct Writer<'a> {
    draft: &'a Draft,
    /// The tensors that a layer has to name, since they do not come just before it.
    named: HashSet<Source>,
    /// Each use of a block, by its last layer.
    exits: HashMap<usize, &'a Use>,
}

impl Writer<'_> {
    fn name(&self, source: Source, within: Option<&Use>) -> String {
        let own = match (source.layer(), within) {
            (_, Some(block)) if source == block.entry => return "input".to_owned(),
            (Some(at), Some(block)) if block.layers.contains(&at) => {
                block.local_name(&self.draft.layers[at])
            }
            (Some(at), _) if self.exits.contains_key(&at) => &self.exits[&at].name,
            _ => source_name(self.draft, source),
        };
        if matches!(source, Source::CellOf(_)) { format!("{own}.cell") } else { own.to_owned() }
    }

    fn layer(&self, at: usize, block: Option<&Block>) -> Entry {
        let (layer, within) = (&self.draft.layers[at], block.map(|block| &block.uses[0]));
        let name = |source: &Source| Key::Text(self.name(*source, within));
        let before =
            within.filter(|own| own.layers.start == at).map_or(previous(at), |own| own.entry);
        let mut entry = vec![("op", layer.op.into())];
        entry.extend(
            layer.reads.iter().filter(|(key, sources)| *key != "from" || sources[0] != before).map(
                |(key, sources)| {
                    (
                        *key,
                        if let [only] = &sources[..] {
                            name(only)
                        } else {
                            Key::List(sources.iter().map(name).collect())
                        },
                    )
                },
            ),
        );
        let parameter = |key: usize| {
            let (name, _) = block?.parameters.iter().find(|(_, place)| {
                Some(*place) == within.map(|own| [at - own.layers.start, key])
            })?;
            Some(name.as_str().into())
        };
        entry.extend(
            layer
                .keys
                .iter()
                .enumerate()
                .map(|(place, (key, value))| (*key, parameter(place).unwrap_or(value.clone()))),
        );
        let own = Source::Layer(at);
        if self.named.contains(&Source::CellOf(at)) {
            let outputs = Key::Text(self.name(own, within) + ".outputs");
            entry.push(("names", Key::List(vec![outputs, name(&Source::CellOf(at))])));
        }
        // Outside a block, only its name tells `explain` which module a layer is in.
        let is_in_module =
            within.map_or(layer.name.as_str(), |own| own.local_name(layer)).contains('.');
        let is_named =
            self.named.contains(&own) && within.is_none_or(|own| own.layers.end != at + 1);
        entry.extend(
            (is_named || is_in_module || !layer.weights.is_empty()).then(|| ("name", name(&own))),
        );
        entry.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// The block's parameters for one of its uses.
    fn arguments(&self, block: &Block, own: &Use) -> Entry {
        let mut seen = HashSet::new();
        let distinct = block.parameters.iter().filter(|(name, _)| seen.insert(name));
        distinct.map(|(name, place)| (name.clone(), own.key(self.draft, *place).clone())).collect()
    }

    /// Consecutive uses that differ only in the numbers at the ends of their names make one line.
    fn uses(&self, block: &Block, uses: &[Use]) -> (Entry, usize) {
        let (first, arguments) = (&uses[0], self.arguments(block, &uses[0]));
        let numbered = first
            .name
            .rsplit_once('.')
            .and_then(|(stem, number)| Some((stem, number.parse::<usize>().ok()?)));
        let continues = |(count, pair): &(usize, &[Use])| {
            numbered
                .is_some_and(|(stem, number)| pair[1].name == format!("{stem}.{}", number + count))
                && pair[1].layers.start == pair[0].layers.end
                && pair[1].entry == previous(pair[1].layers.start)
                && self.arguments(block, &pair[1]) == arguments
        };
        let count = 1 + (1..).zip(uses.windows(2)).take_while(continues).count();
        let defaults = self.arguments(block, &block.uses[0]);
        let mut entry = vec![("op".to_owned(), block.name.as_str().into())];
        let mut put = |key: &str, value: Key| entry.push((key.to_owned(), value));
        if first.entry != previous(first.layers.start) {
            put("from", Key::Text(self.name(first.entry, None)));
        }
        arguments
            .iter()
            .filter(|own| !defaults.contains(own))
            .for_each(|(name, value)| put(name, value.clone()));
        match numbered.filter(|_| count > 1) {
            Some((stem, number)) => {
                put("repeat", count.into());
                // Without `first`, the repeats would also take the plain name, which a layer may have.
                if number > 0 || self.draft.layers.iter().any(|layer| layer.name == stem) {
                    put("first", number.into());
                }
                put("name", stem.into());
            }
            None => put("name", first.name.as_str().into()),
        }
        (entry, uses[count - 1].layers.end)
    }
}

/// What a layer reads unless it says otherwise.
fn previous(at: usize) -> Source {
    at.checked_sub(1).map_or(Source::Data(0), Source::Layer)
}

fn input_keys(draft: &Draft) -> Entry {
    let mut keys = Entry::new();
    for (key, mut value) in draft.data[0].keys.iter().cloned() {
        // A file takes a plain first number for the batch, so one that is not has to be an expression.
        if let Key::List(dims) = &mut value
            && let Key::Whole(first) = dims[0]
            && dims
                .iter()
                .any(|size| matches!(size, Key::Text(formula) if formula.contains("batch")))
        {
            dims[0] = Key::Text(first.to_string());
        }
        keys.push((if key == "shape" { "input" } else { "input_below" }.to_owned(), value));
    }
    keys
}

fn limits(draft: &Draft, sizes: &[(String, u64)]) -> Vec<String> {
    let mut most = BTreeMap::new();
    for limit in &draft.limits {
        if let [Key::Text(name), Key::Whole(own)] = limit
            && sizes.iter().any(|(size, default)| size == name && *default as i64 <= *own)
        {
            most.entry(name).and_modify(|known| *known = *own.min(known)).or_insert(*own);
        }
    }
    most.into_iter().map(|(name, most)| format!("{name} = {{ max = {most} }}")).collect()
}

pub fn write(draft: &Draft, title: &str, optimizer: &str, sizes: &[(String, u64)]) -> String {
    let blocks = fold(draft, &Vec::from_iter(sizes.iter().map(|(name, _)| name.as_str())));
    let reads = draft
        .layers
        .iter()
        .enumerate()
        .flat_map(|(at, layer)| layer.reads.iter().map(move |read| (at, read)));
    let named = reads.filter(|(at, (key, sources))| *key != "from" || sources[0] != previous(*at));
    let writer = Writer {
        draft,
        named: named.flat_map(|(_, (_, sources))| sources).copied().collect(),
        exits: blocks
            .iter()
            .flat_map(|block| &block.uses)
            .map(|own| (own.layers.end - 1, own))
            .collect(),
    };
    let starts = blocks.iter().flat_map(|block| {
        (0..block.uses.len())
            .map(move |at| (block.uses[at].layers.start, (block, &block.uses[at..])))
    });
    let (starts, mut entries, mut at) = (HashMap::<_, _>::from_iter(starts), Vec::new(), 0);
    while at < draft.layers.len() {
        let entry;
        (entry, at) = starts.get(&at).map_or_else(
            || (writer.layer(at, None), at + 1),
            |(block, uses)| writer.uses(block, uses),
        );
        entries.push(entry);
    }

    let mut text = String::from_iter(draft.notes.iter().map(|note| format!("# {note}\n")));
    let top = [("title", title.into()), ("optimizer", optimizer.into())]
        .into_iter()
        .chain(draft.top.iter().cloned());
    let top = top.map(|(key, value)| (key.to_owned(), value)).chain(input_keys(draft));
    text.extend(top.map(|key| assignment(&key) + "\n"));
    text += &listed(&entries);
    text += &section("sizes", sizes.iter().map(|(name, value)| format!("{name} = {value}")));
    text += &section("limits", limits(draft, sizes));
    text += &section(
        "quick",
        sizes
            .iter()
            .filter(|(name, _)| name == "batch")
            .map(|(_, batch)| format!("batch = {}", batch.min(&2))),
    );
    text += &section(
        "data",
        draft.data[1..].iter().map(|data| format!("{} = {}", data.name, inline_table(&data.keys))),
    );
    text += &section("checkpoint", ["from = \"burn\"".to_owned()]);
    for block in &blocks {
        let layers =
            Vec::from_iter(block.uses[0].layers.clone().map(|at| writer.layer(at, Some(block))));
        let defaults = writer.arguments(block, &block.uses[0]);
        text += &section(
            &format!("blocks.{}", block.name),
            defaults.iter().map(assignment).chain([listed(&layers).trim_end().to_owned()]),
        );
    }
    text
}
