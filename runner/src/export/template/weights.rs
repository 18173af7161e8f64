use burn::store::{ModuleStore, SafetensorsStore, bridge, burn_pack};
use {burn::module::ModuleMapper, burn::module::Param, burn::prelude::*, std::collections::BTreeMap};

fn rows() -> impl Iterator<Item = Vec<&'static str>> {
    include_str!("../tensor-names.tsv").lines().map(|line| line.split('\t').collect())
}

/// Loads a safetensors file, or a folder of shards. The error lists each tensor that is missing, extra or misshapen.
pub fn load<M: Module>(model: M, path: &str) -> Result<M, String> {
    let (mut stored, folder) = (BTreeMap::new(), std::fs::read_dir(path).into_iter().flatten().flatten());
    let shards = Vec::from_iter(folder.map(|f| f.path()).filter(|f| f.to_string_lossy().ends_with(".safetensors")));
    for file in if shards.is_empty() { vec![path.into()] } else { shards } {
        let own = SafetensorsStore::from_file(&file).get_all_tensors().map_err(|e| format!("{file:?}: {e}"))?.clone();
        let repeated = own.into_iter().find_map(|(name, tensor)| stored.insert(name, tensor));
        repeated.map_or(Ok(()), |tensor| Err(format!("two files in {path} have `{}`", tensor.name)))?;
    }
    let mut loader = Loader { unused: stored.keys().cloned().collect(), stored, path: Vec::new(), errors: Vec::new() };
    let (model, plain) = (model.map(&mut loader), |name: &str| name.replace(|c| matches!(c, '*' | '0'..='9'), ""));
    loader.unused.retain(|name| !rows().any(|row| row[0] == "-" && plain(name).ends_with(&plain(row[2]))));
    loader.errors.extend(loader.unused.iter().map(|name| format!("the file has `{name}`, and the model does not")));
    if loader.errors.is_empty() { Ok(model) } else { Err(loader.errors.join("\n")) }
}

struct Loader {
    stored: BTreeMap<String, burn_pack::Tensor>,
    unused: Vec<String>,
    path: Vec<String>,
    errors: Vec<String>,
}

impl Loader {
    fn read<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result<Option<Tensor<D>>, String> {
        let (field, dims, device) = (self.path.join("."), param.lazy_shape().dims::<D>(), &param.lazy_device());
        let row = rows().find(|row| row[0] == field).ok_or(format!("tensor-names.tsv lacks `{field}`"))?;
        let (layout, names) = (Vec::from_iter(row[1].split(' ')), &row[2..]);
        let Some(usual) = names.first() else { return Ok((row[1] == "zeros").then(|| Tensor::zeros(dims, device))) };
        let stored = names.iter().find_map(|name| self.stored.get(*name)).ok_or(format!("the file lacks `{usual}`"))?;
        self.unused.retain(|name| !names.contains(&name.as_str()));
        // A recurrent layer's gates are parts of one tensor.
        let [part, parts] = [1, 2].map(|at| layout.get(at).and_then(|n| n.parse().ok()).unwrap_or(at - 1));
        let (mut shape, is_transposed) = (dims.to_vec(), layout[0] == "transposed");
        shape.rotate_left(usize::from(is_transposed));
        shape[0] *= parts;
        let long = |dims: &[usize]| Vec::from_iter(dims.iter().copied().filter(|size| *size > 1));
        if long(&stored.shape) != long(&shape) && (layout[0] != "flattened" || stored.shape.num_elements() != dims[0]) {
            return Err(format!("`{}` is {:?}, and the model needs {shape:?}", stored.name, &stored.shape[..]));
        }
        let (bytes, _, dtype) = bridge::to_data(stored).map_err(|e| format!("`{usual}`: {e}"))?.into_parts();
        let own = Tensor::from_data(TensorData::from_bytes(bytes, shape, dtype), device).chunk(parts, 0).remove(part);
        Ok(Some(if is_transposed { own.transpose().reshape([-1]).reshape(dims) } else { own }))
    }
}

impl ModuleMapper for Loader {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }
    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Ok(Some(new)) = self.read(&param).map_err(|error| self.errors.push(error)) else { return param };
        param.map(|old| match old.dtype() {
            burn::tensor::DType::QFloat(scheme) => new.quantize_dynamic(&scheme),
            dtype => new.cast(dtype).set_require_grad(old.is_require_grad()),
        })
    }
}
