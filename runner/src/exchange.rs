//! The tensors of a verification, one pair of files each, so that no process holds them all.
//!
//! `NAME.f32` holds the values in native byte order and `NAME.shape` the dimensions. The PyTorch
//! worker reads and writes the same, with no package beyond `torch`.

use burn_repro_model::Exchange;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The folders of the shared tensors and of the computed ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExchangeOrder {
    pub given: PathBuf,
    pub found: PathBuf,
    pub in_f64: bool,
    /// The layers whose outputs and gradients are wanted too.
    pub watched: Vec<String>,
}

#[derive(Clone)]
pub struct Store(pub PathBuf);

impl Store {
    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in std::fs::read_dir(&self.0)? {
            names.extend(
                entry?.file_name().to_string_lossy().strip_suffix(".f32").map(str::to_owned),
            );
        }
        names.sort();
        Ok(names)
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<f32>> {
        let mut file = std::fs::File::open(self.0.join(format!("{name}.f32")))?;
        let mut values = vec![0.0f32; file.metadata()?.len() as usize / size_of::<f32>()];
        file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn remove(&self, name: &str) {
        // What stays is found missing on the other side.
        let _ = std::fs::remove_file(self.0.join(format!("{name}.f32")));
    }

    pub fn dims(&self, name: &str) -> io::Result<Vec<usize>> {
        let text = std::fs::read_to_string(self.0.join(format!("{name}.shape")))?;
        text.split_whitespace().map(|len| len.parse().map_err(io::Error::other)).collect()
    }

    pub fn write(&self, name: &str, dims: &[usize], values: &[f32]) -> io::Result<()> {
        let dims: Vec<String> = dims.iter().map(usize::to_string).collect();
        std::fs::write(self.0.join(format!("{name}.shape")), dims.join(" "))?;
        std::fs::write(self.0.join(format!("{name}.f32")), bytemuck::cast_slice(values))
    }

    /// Writes all of it as one safetensors file.
    pub fn dump(&self, path: &Path) -> io::Result<()> {
        struct Lazy<'a>(&'a Store, &'a str, Vec<usize>);
        impl safetensors::View for Lazy<'_> {
            fn dtype(&self) -> Dtype {
                Dtype::F32
            }

            fn shape(&self) -> &[usize] {
                &self.2
            }

            fn data(&self) -> Cow<'_, [u8]> {
                std::fs::read(self.0.0.join(format!("{}.f32", self.1))).unwrap_or_default().into()
            }

            fn data_len(&self) -> usize {
                self.2.iter().product::<usize>() * size_of::<f32>()
            }
        }
        let names = self.names()?;
        let tensors = names.iter().map(|name| Ok((name, Lazy(self, name, self.dims(name)?))));
        safetensors::serialize_to_file(tensors.collect::<io::Result<Vec<_>>>()?, None, path)
            .map_err(io::Error::other)
    }
}

/// A worker's end. Its panics become the run's error.
pub struct FolderExchange(pub ExchangeOrder);

impl Exchange for FolderExchange {
    fn given(&self, name: &str, dims: &[usize], first: &dyn Fn() -> Vec<f32>) -> Vec<f32> {
        let store = Store(self.0.given.clone());
        let values = store.read(name).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                let values = first();
                store.write(name, dims, &values).map(|()| values)
            }
            _ => Err(error),
        });
        values.unwrap_or_else(|error| panic!("cannot share {name}: {error}"))
    }

    fn watched(&self) -> &[String] {
        &self.0.watched
    }

    fn found(&self, name: &str, dims: &[usize], values: &[f32]) {
        Store(self.0.found.clone())
            .write(name, dims, values)
            .unwrap_or_else(|error| panic!("cannot store {name}: {error}"));
    }
}
