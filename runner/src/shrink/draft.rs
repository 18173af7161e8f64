//! A scenario that is being edited.

use anyhow::Result;
use burn_repro_graph::{File, Flat};
use burn_repro_model::Settings;
use burn_repro_scenarios::Scenario;
use toml::{Table, Value};

#[derive(Clone)]
pub enum Draft {
    Net(Flat),
    /// A model crate, of which only the sizes can change.
    Sizes {
        model: String,
        sizes: Table,
    },
}

impl Draft {
    pub fn new(scenario: &Scenario, settings: &Settings) -> Result<Self> {
        let file: Table = scenario.source.parse()?;
        let Some(model) = file.get("model").and_then(Value::as_str) else {
            return File::parse(&scenario.source)?
                .unfold(settings)
                .map(Self::Net)
                .map_err(Into::into);
        };
        let sizes =
            settings.0.iter().map(|(key, size)| (key.clone(), Value::Integer(*size as i64)));
        Ok(Self::Sizes { model: model.to_owned(), sizes: sizes.collect() })
    }

    pub fn layers(&self) -> usize {
        if let Self::Net(net) = self { net.layers.len() } else { 0 }
    }

    /// The tables whose keys and numbers can change.
    pub fn tables(&mut self) -> Vec<&mut Table> {
        match self {
            Self::Net(net) => {
                let layers = net.layers.iter_mut().map(|layer| &mut layer.keys);
                [&mut net.top, &mut net.loop_keys].into_iter().chain(layers).collect()
            }
            Self::Sizes { sizes, .. } => vec![sizes],
        }
    }

    /// An edit that only a net allows.
    pub fn with_net(&self, edit: impl FnOnce(&mut Flat)) -> Self {
        let mut draft = self.clone();
        if let Self::Net(net) = &mut draft {
            edit(net);
        }
        draft
    }

    pub fn text(&self) -> String {
        match self {
            Self::Net(net) => net.to_string(),
            Self::Sizes { model, sizes } => {
                format!("model = {}\n\n[sizes]\n{sizes}", Value::from(model.as_str()))
            }
        }
    }
}
