//! The model that an adapter was trained on.
//!
//! An adapter also learns to make up for the rounding of the frozen weights. On other weights, even
//! the floats that those were rounded from, it gives much worse answers.
//!
//! An adapter's folder therefore records the weights that were frozen during training, as a
//! [`Frozen`]. [`Adapter::loading`] compares a checkpoint with that record, and says how to load it.

use std::path::PathBuf;

use super::Adapter;
use super::digest::Digest;
use crate::checkpoint::{Checkpoint, Error, ErrorKind, Result};
use crate::{Config4bit, ConfigInt8, QuantType, Quantization};

/// Where an adapter's base model is, and what its weights were. The default knows nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Base {
    /// The folders that may hold the base model, the likeliest first.
    pub folders: Vec<PathBuf>,
    /// The base model's branch, tag or commit, if it is from the Hub.
    pub revision: Option<String>,
    /// Whether training read the model from a folder, so that its name must not be looked up on the Hub.
    pub is_local: bool,
    pub(super) frozen: Option<Frozen>,
}

/// The weights that were frozen while the adapter was trained.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Frozen {
    /// Their format, or `None` for floats.
    pub quantization: Option<Quantization>,
    /// Whether they have experts that stayed in float.
    pub float_experts: bool,
    pub identity: Identity,
}

/// How to tell the frozen weights from any others.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Identity {
    /// The digest of the frozen weights. If they were made from a float model, the digests of that
    /// model in the other [usual formats](usual_formats) follow.
    Weights(Vec<Digest>),
    /// The [`Checkpoint::digest`] of the base's files, which is all that a training state of version 1
    /// or 2 holds. [`Frozen::float_experts`] is then a guess until that checkpoint is found.
    Files(String),
    /// Any weights pass.
    Any,
}

/// How to load a checkpoint for an adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loading {
    /// The format to give the checkpoint's float layers, or none to leave them as they are.
    pub quantization: Option<Quantization>,
    /// Whether experts stay in float all the same.
    pub float_experts: bool,
    /// The format that training saw, or none for floats. A quantized checkpoint may have another.
    pub trained_over: Option<Quantization>,
}

impl Base {
    /// Whether the adapter can tell its base's weights from others.
    pub fn has_digest(&self) -> bool {
        self.frozen.as_ref().is_some_and(|frozen| frozen.identity != Identity::Any)
    }

    /// Lets the adapter pass on any weights that it fits. Their format still defaults to training's.
    pub fn allow_any_weights(&mut self) {
        let Some(frozen) = &mut self.frozen else {
            // An adapter from peft is checked against the model in these folders alone.
            return self.folders.clear();
        };
        // Without digests of the weights, `float_experts` is only a guess, which is dropped.
        if !matches!(frozen.identity, Identity::Weights(_)) {
            frozen.float_experts = false;
        }
        frozen.identity = Identity::Any;
    }
}

/// The formats that a float model is most often loaded in. `None` leaves it in floats.
fn usual_formats() -> [Option<Quantization>; 4] {
    [
        None,
        Some(Quantization::FourBit(Config4bit::new(QuantType::Nf4))),
        Some(Quantization::FourBit(Config4bit::new(QuantType::Fp4))),
        Some(Quantization::Int8(ConfigInt8::default())),
    ]
}

impl Frozen {
    /// Describes the weights of `checkpoint`, with its float layers in `quantization` if that is given.
    fn new(
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        adapter: &Adapter,
    ) -> Result<Self> {
        let mut formats = vec![quantization];
        if checkpoint.quantization().is_none() {
            formats.extend(usual_formats().into_iter().filter(|&format| format != quantization));
        }
        let digests = formats.into_iter().map(|format| Digest::new(checkpoint, format, adapter));
        // No format changes experts in MXFP4, and a conversion writes them as floats.
        let has_mxfp4 = checkpoint.has_mxfp4();
        let stored = checkpoint.quantization();
        let changes_weights = stored.is_none() || checkpoint.has_float_experts();
        Ok(Self {
            quantization: quantization.filter(|_| changes_weights).or(stored),
            float_experts: has_mxfp4 || (quantization.is_none() && checkpoint.has_float_experts()),
            identity: Identity::Weights(digests.collect::<Result<_>>()?),
        })
    }

    /// The format in which the float layers of `checkpoint` come closest to these weights.
    fn format_for(&self, checkpoint: &Checkpoint) -> Option<Quantization> {
        let Some(stored) = checkpoint.quantization() else { return self.quantization };
        // A quantized checkpoint stays as it is, except for float experts that training had quantized.
        let must_quantize_experts = checkpoint.has_float_experts() && !self.float_experts;
        let as_trained = self.quantization.filter(|&trained| stored.serves_as(trained));
        must_quantize_experts.then_some(as_trained.unwrap_or(stored))
    }
}

impl Adapter {
    /// Notes that the adapter is trained on `checkpoint`, loaded as `loading` says.
    ///
    /// [`save`](Self::save) stores this,
    /// and whatever loads the adapter then follows it.
    pub fn record_base(&mut self, checkpoint: &Checkpoint, loading: Loading) -> Result<()> {
        let mut frozen = Frozen::new(checkpoint, loading.quantization, self)?;
        frozen.float_experts |= loading.float_experts && checkpoint.has_float_experts();
        self.base.frozen = Some(frozen);
        self.base_model = Some(checkpoint.dir().to_string_lossy().into());
        self.base.folders = vec![checkpoint.dir().to_owned()];
        Ok(())
    }

    /// How to load `checkpoint` so that it is the model that training saw, if that is known.
    ///
    /// It fails with [`ErrorKind::OtherBase`] if the checkpoint has other weights. A float model
    /// and its plain quantization count as the same.
    pub fn loading(&self, checkpoint: &Checkpoint) -> Result<Option<Loading>> {
        // A model of another shape passes here, because the code that adds the adapter refuses it with
        // a better message, which names the layer.
        if !self.has_shapes_of(checkpoint) {
            return Ok(self.base.frozen.as_ref().map(|frozen| Loading::of(frozen, checkpoint)));
        }
        let Some(frozen) = self.frozen_weights(checkpoint)? else { return Ok(None) };
        let mut loading = Loading::of(&frozen, checkpoint);
        let Identity::Weights(recorded) = &frozen.identity else { return Ok(Some(loading)) };
        let digest = Digest::new(checkpoint, loading.quantization, self)?;
        if !self.has_recorded_weights(checkpoint, &digest, loading, recorded)? {
            let cause = "has other weights than the adapter was trained on, which were";
            return Err(self.other_base_error(checkpoint, &frozen, cause));
        }

        // Training rounds a float merge in its base's blocks, which its record of the format does not say.
        let is_as_trained = recorded.first().is_some_and(|trained| trained.matches(&digest));
        if let Some((stored, named)) = checkpoint.quantization().zip(loading.trained_over)
            && is_as_trained
            && !stored.has_same_codes(named)
        {
            loading.trained_over = Some(stored);
        }
        Ok(Some(loading))
    }

    /// Whether the `digest` of `checkpoint` is among those `recorded`, or is that of a plain
    /// quantization of such weights.
    fn has_recorded_weights(
        &self,
        checkpoint: &Checkpoint,
        digest: &Digest,
        loading: Loading,
        recorded: &[Digest],
    ) -> Result<bool> {
        let is_recorded = |digest: &Digest| recorded.iter().any(|known| known.matches(digest));
        if is_recorded(digest) {
            return Ok(true);
        }

        // Only the usual formats have a recorded digest. For any other, look for the float model that
        // training used, and see whether quantizing it gives this checkpoint's weights.
        let Some(format) = checkpoint.quantization() else { return Ok(false) };
        let float_models =
            self.candidate_bases(checkpoint).filter(|model| model.quantization().is_none());
        for float_model in float_models {
            let as_trained = Digest::new(&float_model, loading.trained_over, self)?;
            if !is_recorded(&as_trained) {
                continue;
            }
            let as_stored = Digest::new(&float_model, Some(format), self)?;
            if as_stored.matches(digest) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The models in the base's folders whose shapes fit the adapter, apart from `checkpoint`.
    fn candidate_bases(&self, checkpoint: &Checkpoint) -> impl Iterator<Item = Checkpoint> {
        let folders = self.base.folders.iter().filter(|folder| *folder != checkpoint.dir());
        let others = folders.filter_map(|folder| Checkpoint::open(folder).ok());
        others.filter(|other| self.has_shapes_of(other))
    }

    /// Opens the first of its base's [folders](Base::folders) that holds the right weights, and
    /// gives its [`loading`](Self::loading).
    ///
    /// It is none if there is no such folder, and an error if all hold other models.
    pub fn open_base(&self) -> Result<Option<(Checkpoint, Option<Loading>)>> {
        let open = |folder: &PathBuf| {
            let checkpoint = Checkpoint::open(folder)?;
            let loading = self.loading(&checkpoint)?;
            Ok((checkpoint, loading))
        };
        let mut first_error: Option<Error> = None;
        for folder in &self.base.folders {
            match open(folder) {
                Ok(base) => return Ok(Some(base)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(None), Err)
    }

    /// The weights that training saw. If the adapter has no digests of them, they are computed from
    /// the base model's own files, where those can be found.
    fn frozen_weights(&self, checkpoint: &Checkpoint) -> Result<Option<Frozen>> {
        let Some(frozen) = &self.base.frozen else { return self.frozen_from_name(checkpoint) };
        match &frozen.identity {
            Identity::Files(digest) => self.frozen_from_files(checkpoint, frozen, digest).map(Some),
            Identity::Weights(_) | Identity::Any => Ok(Some(frozen.clone())),
        }
    }

    /// For an adapter from peft, which stores only the base's name. If that names a float model,
    /// the format that training saw is unknown.
    fn frozen_from_name(&self, checkpoint: &Checkpoint) -> Result<Option<Frozen>> {
        match self.candidate_bases(checkpoint).next() {
            Some(base) if base.quantization().is_some() => Frozen::new(&base, None, self).map(Some),
            _ => Ok(None),
        }
    }

    /// For an adapter that knows only the `digest` of its base's files. Those are the files of
    /// `checkpoint`, or else they must be in one of the base's folders.
    fn frozen_from_files(
        &self,
        checkpoint: &Checkpoint,
        frozen: &Frozen,
        digest: &str,
    ) -> Result<Frozen> {
        let describe = |base: &Checkpoint| {
            let weights = Frozen::new(base, frozen.format_for(base), self)?;
            Ok(Frozen { quantization: frozen.quantization, ..weights })
        };
        if checkpoint.digest()? == digest {
            return describe(checkpoint);
        }
        let has_digest = |model: &Checkpoint| model.digest().is_ok_and(|own| own == digest);
        if let Some(base) = self.candidate_bases(checkpoint).find(has_digest) {
            return describe(&base);
        }
        let cause = "is not the very checkpoint that the adapter was trained on, which is \
                     not at hand to compare it with:";
        Err(self.other_base_error(checkpoint, frozen, cause))
    }

    /// Whether `checkpoint` has a weight of the right shape for each of the adapter's layers.
    fn has_shapes_of(&self, checkpoint: &Checkpoint) -> bool {
        self.weights_in(checkpoint).all(|(name, layer)| {
            let tensor = checkpoint.tensor(&name);
            tensor.is_ok_and(|tensor| tensor.shape == [layer.out_features(), layer.in_features()])
        })
    }

    /// A refusal of `checkpoint`, in which the base's name and format follow `cause`.
    fn other_base_error(&self, checkpoint: &Checkpoint, frozen: &Frozen, cause: &str) -> Error {
        let name = self.base_model.as_deref().unwrap_or("another model");
        let format = frozen.quantization.map_or("floats".into(), |format| format.to_string());
        Error::new(ErrorKind::OtherBase, checkpoint.dir(), format!("{cause} {name} in {format}"))
    }
}

impl Loading {
    /// Gives a checkpoint's float layers the format `quantization`. With `float_experts`, its experts
    /// stay in float.
    pub fn new(quantization: Option<Quantization>, float_experts: bool) -> Self {
        Self { quantization, float_experts, trained_over: quantization }
    }

    fn of(frozen: &Frozen, checkpoint: &Checkpoint) -> Self {
        Self {
            quantization: frozen.format_for(checkpoint),
            float_experts: frozen.float_experts,
            trained_over: frozen.quantization,
        }
    }
}
