//! Reads `[data]`: the tensors that a net is fed beside its `input`.

use crate::error::Error;
use crate::keys::Keys;
use crate::net::Draw;
use crate::size::{Size, Sizes};
use toml::Value;

const MOST_ENTRIES: usize = 1000;

pub struct Data {
    pub name: String,
    pub sizes: Vec<Size>,
    pub draw: Draw,
}

pub fn read(table: Option<&Value>, sizes: &Sizes) -> Result<Vec<Data>, Error> {
    let Some(table) = table else { return Ok(Vec::new()) };
    let table = table.as_table().filter(|table| table.len() <= MOST_ENTRIES);
    let table = table.ok_or(format!("[data] must be a table of at most {MOST_ENTRIES} entries"))?;
    let entry = |(name, value): (&String, &Value)| {
        let found = value
            .as_table()
            .ok_or_else(|| "it must be like { shape = [2, 8] }".into())
            .and_then(|table| tensor(Keys::new(table, sizes)));
        found
            .map(|(sizes, draw)| Data { name: name.clone(), sizes, draw })
            .map_err(|cause| Error::InData { name: name.clone(), cause: Box::new(cause) })
    };
    table.iter().map(entry).collect()
}

fn tensor(mut keys: Keys) -> Result<(Vec<Size>, Draw), Error> {
    let dims = keys.shape("shape");
    let range = keys.read(&["range"], "the least and the most value", |keys, value| {
        match &value.as_array()?[..] {
            [least, most] => Some([keys.real(least)?, keys.real(most)?])
                .filter(|[least, most]| least <= most && (most - least).is_finite()),
            _ => None,
        }
    });
    let flags = keys.flag("flags").filter(|is| *is).map(|_| Draw::Flags);
    let draws = Vec::from_iter(
        [range.map(Draw::Uniform), keys.size(&["below"]).map(Draw::Below), flags]
            .into_iter()
            .flatten(),
    );
    let dims = keys.need("shape", dims);
    keys.finish().map_err(|(_, cause)| cause)?;
    match draws[..] {
        [] => Ok((dims, Draw::Normal)),
        [draw] => Ok((dims, draw)),
        _ => Err("it may have only one of `range`, `below` and `flags`".into()),
    }
}
