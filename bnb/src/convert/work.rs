//! What a long conversion saves as it goes, so that the next run can take it up.
//!
//! These files are not a stored format: a run that cannot use them starts again.

use std::path::PathBuf;

use safetensors::Dtype;

use super::Layout;
use crate::checkpoint::{
    Error, FourBitLayout, Metadata, Result, Shards, TensorFile, TensorSpec, write_tensor_file,
};
use crate::{Config4bit, Element, Parts4bit, StoredScales};

const SETTINGS: &str = "settings";
const STEP: &str = "step";

/// The files in which a [`Conversion`](super::Conversion) keeps its progress.
///
/// Each file is marked with the release, the input and the settings that led to it. A file with
/// another mark, or a damaged one, counts as missing, and the run then does that work again.
pub struct Work {
    folder: PathBuf,
    settings: String,
}

/// The 4-bit tensors that [`Work::save_codes`] saved, which
/// [`Conversion::finish`](super::Conversion::finish) writes in place of the nearest codes.
pub struct ChosenCodes {
    shards: Shards,
    /// The layout that the codes have, if it was chosen with them. It replaces that of the options.
    pub layout: Option<Layout>,
}

impl ChosenCodes {
    pub(super) fn get(&self, name: &str) -> Option<Result<Parts4bit>> {
        FourBitLayout::load_named(name, &self.shards)
    }
}

impl Work {
    pub(super) fn new(folder: PathBuf, settings: String) -> Self {
        Self { folder, settings: format!("{} {settings}", env!("CARGO_PKG_VERSION")) }
    }

    fn metadata(&self, step: usize) -> Metadata {
        [(SETTINGS.into(), self.settings.clone()), (STEP.into(), step.to_string())].into()
    }

    fn open(&self, name: &str) -> Option<TensorFile> {
        let file = TensorFile::open(&self.folder.join(name)).ok()?;
        (*file.metadata().get(SETTINGS)? == self.settings).then_some(file)
    }

    /// Replaces the file `name` with the number `step` and some lists of values.
    ///
    /// List `i` has the length `lens[i]`, and `fetch(i)` gives it. Only one is in memory at a time.
    pub fn save<T: Element>(
        &self,
        name: &str,
        step: usize,
        lens: &[usize],
        fetch: impl Fn(usize) -> crate::Result<Vec<T>>,
    ) -> Result<()> {
        let mut specs = Vec::new();
        for (index, len) in lens.iter().enumerate() {
            specs.push(TensorSpec::new(index.to_string(), Dtype::U8, &[len * size_of::<T>()]));
        }
        let path = self.folder.join(name);
        write_tensor_file(&path, self.metadata(step), specs, |writer| {
            for index in 0..lens.len() {
                let values = fetch(index).map_err(|error| Error::device(&path, error))?;
                writer.append(&index.to_string(), bytemuck::cast_slice(&values))?;
            }
            Ok(())
        })
    }

    /// The step and the lists that [`save`](Self::save) wrote under `name`, if they can be used.
    pub fn load<T: Element>(&self, name: &str) -> Option<(usize, Vec<Vec<T>>)> {
        let file = self.open(name)?;
        let lists = file.tensors().map(|tensor| tensor.to_vec().ok()).collect::<Option<_>>()?;
        let step = file.metadata().get(STEP)?.parse().ok()?;
        Some((step, lists))
    }

    /// Replaces the file `name` with lists of values, which can be loaded one by one.
    pub fn save_keyed<T: Element>(&self, name: &str, lists: &[(String, Vec<T>)]) -> Result<()> {
        let spec = |(key, values): &(String, Vec<T>)| {
            TensorSpec::new(key, Dtype::U8, &[size_of_val(values.as_slice())])
        };
        let specs = lists.iter().map(spec).collect();
        write_tensor_file(&self.folder.join(name), self.metadata(0), specs, |writer| {
            for (key, values) in lists {
                writer.append(key, bytemuck::cast_slice(values))?;
            }
            Ok(())
        })
    }

    /// The list `key` that [`save_keyed`](Self::save_keyed) wrote under `name`, if it can be used.
    pub fn load_keyed<T: Element>(&self, name: &str, key: &str) -> Option<Vec<T>> {
        self.open(name)?.tensors().find(|tensor| tensor.name == key)?.to_vec().ok()
    }

    /// Whether the file `name` can be used.
    pub fn has(&self, name: &str) -> bool {
        self.open(name).is_some()
    }

    /// Saves the named tensors that step number `step` has quantized. Steps count from 0.
    pub fn save_codes(&self, step: usize, tensors: &[(String, Parts4bit)]) -> Result<()> {
        let layout = |name: &str, parts: &Parts4bit| {
            let config = Config4bit::new(parts.quant_type)
                .with_block_size(parts.block_size)
                .with_double_quant(matches!(parts.scales, StoredScales::Nested(_)));
            FourBitLayout::new(name, config, parts.dtype, &parts.shape)
        };
        let specs = tensors.iter().flat_map(|(name, parts)| layout(name, parts).specs()).collect();
        let path = self.folder.join(codes_file(step));
        write_tensor_file(&path, self.metadata(step), specs, |writer| {
            for (name, parts) in tensors {
                writer.append(name, &parts.packed)?;
                layout(name, parts).write_scales(&parts.scales, writer)?;
            }
            Ok(())
        })
    }

    /// The codes of the first `steps` steps, if all are there.
    pub fn codes(&self, steps: usize) -> Option<ChosenCodes> {
        let mut shards = Shards::default();
        for step in 0..steps {
            let file = self.open(&codes_file(step))?;
            shards.add(file).ok()?;
        }
        Some(ChosenCodes { shards, layout: None })
    }
}

fn codes_file(step: usize) -> String {
    format!("codes-{step}")
}
