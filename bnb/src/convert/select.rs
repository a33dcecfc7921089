//! Decides what becomes of each tensor.

use super::role::{Role, is_named_like_expert, module};
use super::skip_list::{shareable_layers, skip_list};
use super::split::Split;
use super::{FloatReason, Layout, OmitReason, QuantizeOptions};
use crate::checkpoint::{CONFIG_FILE, Checkpoint, Error, ErrorKind, Result, TensorInfo};
use crate::family::{Family, Kind, is_in_side_module, type_name};
use crate::{Config4bit, QuantType, Quantization};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Quantize,
    Keep(FloatReason),
    Omit(OmitReason),
}

pub(super) struct Choice<'a> {
    pub tensor: &'a TensorInfo,
    /// The tensor's name in the output.
    pub name: String,
    pub action: Action,
    pub role: Role,
}

pub(super) struct Selection<'a> {
    pub choices: Vec<Choice<'a>>,
    /// `llm_int8_skip_modules`, unless the library's defaults select the same.
    pub skip_modules: Option<Vec<String>>,
}

impl Selection<'_> {
    /// Leaves in float what `layout` spares.
    pub fn spare(
        &mut self,
        input: &Checkpoint,
        options: &QuantizeOptions,
        layout: &Layout,
    ) -> Result<()> {
        let mut has_changed = false;
        for choice in &mut self.choices {
            if layout.in_float.contains(&choice.tensor.name) && choice.can_be_spared(options) {
                choice.action = Action::Keep(FloatReason::Sensitive);
                has_changed = true;
            }
        }
        if has_changed {
            self.skip_modules = skip_list(input, &self.choices)?;
        }
        Ok(())
    }
}

impl Choice<'_> {
    /// Whether a layout may leave it in float. Readers need one format for all of a layer's experts.
    pub fn can_be_spared(&self, options: &QuantizeOptions) -> bool {
        let mut named = options.only.iter().chain(&options.include);
        matches!(options.quantization, Quantization::FourBit(_))
            && self.action == Action::Quantize
            && self.role == Role::Linear
            && !self.tensor.is_expert()
            && !named.any(|pattern| matches(pattern, &self.name))
    }
}

/// The linear layers, other than experts, that go into 4 bits unless the options say otherwise. An
/// unknown architecture has none.
pub(super) fn default_linear_layers(input: &Checkpoint) -> Vec<String> {
    let options = QuantizeOptions::new(Quantization::FourBit(Config4bit::new(QuantType::Nf4)));
    let Ok(selection) = select(input, &options) else { return Vec::new() };
    let layers = selection.choices.iter().filter(|choice| choice.can_be_spared(&options));
    layers.map(|choice| choice.tensor.name.clone()).collect()
}

pub(super) fn select<'a>(
    input: &'a Checkpoint,
    options: &QuantizeOptions,
) -> Result<Selection<'a>> {
    check_architecture(input, options)?;
    let prefix = input.missing_prefix();
    let mut choices = Vec::new();
    for tensor in input.tensors() {
        let name = prefix.map_or_else(|| tensor.name.clone(), |p| format!("{p}.{}", tensor.name));
        let role = match Role::of(input, tensor, &name) {
            // Readers that keep experts apart build the router as a linear layer.
            Role::Float(FloatReason::Router) if options.experts => {
                Role::Listed(FloatReason::Router)
            }
            role => role,
        };
        let action = match omission(input, tensor) {
            Some(reason) => Action::Omit(reason),
            None => action(input, role, &name, options).ok_or_else(|| {
                let cause = "cannot tell whether this is a linear layer";
                input.error(ErrorKind::UnknownArchitecture, &tensor.name, cause)
            })?,
        };
        choices.push(Choice { tensor, name, action, role });
    }
    check_experts(input, options, &choices)?;
    check_names(input, options, &choices)?;
    let skip_modules = skip_list(input, &choices)?;
    Ok(Selection { choices, skip_modules })
}

/// Whether the table of architectures has the model's type, and tells what each of its layers is.
pub fn is_known(input: &Checkpoint) -> bool {
    let is_unknown = |tensor: &TensorInfo| {
        Role::of(input, tensor, &tensor.name) == Role::Unknown && !is_in_side_module(&tensor.name)
    };
    input.architecture().is_some() && !input.tensors().iter().any(is_unknown)
}

/// Refuses a model that could not be loaded quantized, and an unknown one whose layers are not named.
fn check_architecture(input: &Checkpoint, options: &QuantizeOptions) -> Result<()> {
    let refuse = |kind, cause| Err(Error::new(kind, &input.file(CONFIG_FILE), cause));
    let name = type_name(input.config());
    if let Some(architecture) = input.architecture() {
        let Some(reason) = architecture.unloadable() else { return Ok(()) };
        let name = name.unwrap_or_default();
        let cause = format!("transformers cannot load a quantized `{name}` model: {reason}");
        return refuse(ErrorKind::Unsupported, cause);
    }
    if !options.only.is_empty() || !options.include.is_empty() {
        return Ok(());
    }
    let cause = match name {
        Some(name) => format!("cannot tell which tensors of a `{name}` model are linear layers"),
        None => "has no `model_type` to tell which tensors are linear layers".to_owned(),
    };
    refuse(ErrorKind::UnknownArchitecture, cause)
}

/// Chooses what a quantized model has quantized.
pub(super) fn select_as_stored<'a>(input: &'a Checkpoint) -> Selection<'a> {
    let choice = |tensor: &'a TensorInfo| {
        let TensorInfo { name, quantization, .. } = tensor;
        let action = match quantization {
            Some(_) => Action::Quantize,
            None if Role::of(input, tensor, name) == Role::Linear => {
                Action::Keep(FloatReason::AsStored)
            }
            None => Action::Keep(FloatReason::NotSelected),
        };
        Choice { tensor, name: name.clone(), action, role: Role::Unknown }
    };
    let listed = input.config()["quantization_config"]["llm_int8_skip_modules"].clone();
    Selection {
        choices: input.tensors().iter().map(choice).collect(),
        skip_modules: serde_json::from_value(listed).ok(),
    }
}

fn omission(input: &Checkpoint, tensor: &TensorInfo) -> Option<OmitReason> {
    let architecture = input.architecture()?;
    if input.is_obsolete_buffer(tensor) && !architecture.saves_buffers() {
        return Some(OmitReason::ObsoleteBuffer);
    }
    // Where a head that should be tied differs from the embedding, transformers keeps both.
    let is_twin = |other: &TensorInfo| {
        let kind = module(&other.name).and_then(|module| architecture.kind(module));
        kind == Some(Kind::Embedding) && input.same_values(&tensor.name, &other.name)
    };
    let tied = architecture.is_output_head(module(&tensor.name)?)
        && architecture.ties_head
        && input.tensors().iter().any(is_twin);
    tied.then_some(OmitReason::TiedHead)
}

/// `None` if neither the table nor the options settle it.
fn action(input: &Checkpoint, role: Role, name: &str, options: &QuantizeOptions) -> Option<Action> {
    let named_in = |patterns: &[String]| patterns.iter().any(|pattern| matches(pattern, name));
    let by_default = input.architecture().filter(|_| options.only.is_empty());
    Some(match (role, by_default) {
        (Role::Float(reason) | Role::Listed(reason), _) => Action::Keep(reason),
        (Role::Expert, _) if !options.experts => Action::Keep(FloatReason::Expert),
        _ if named_in(&options.skip) => Action::Keep(FloatReason::Skipped),
        (Role::Expert, _) => Action::Quantize,
        _ if named_in(&options.only) || named_in(&options.include) => Action::Quantize,
        (Role::Optional(reason), _) => Action::Keep(reason),
        (Role::Linear, Some(_)) => Action::Quantize,
        (Role::Unknown, _) if is_named_like_expert(name) => Action::Keep(FloatReason::Expert),
        // In float it is safe only if the skip list can name it.
        (Role::Unknown, Some(architecture)) if !is_in_side_module(name) => {
            (!architecture.renames_layers()).then_some(Action::Keep(FloatReason::Unknown))?
        }
        _ => Action::Keep(FloatReason::NotSelected),
    })
}

/// Refuses to quantize experts where there are none, or where nothing could load them.
fn check_experts(input: &Checkpoint, options: &QuantizeOptions, choices: &[Choice]) -> Result<()> {
    if !options.experts || Family::of(input.config()).is_some_and(Family::has_experts) {
        return Ok(());
    }
    let invalid = |cause| Err(Error::new(ErrorKind::InvalidOptions, input.dir(), cause));
    let is_stack = |choice| Split::of(input, choice).is_none() && choice.role == Role::Expert;
    let has_stacks = choices.iter().any(is_stack);
    if has_stacks && matches!(options.quantization, Quantization::Int8(_)) {
        return invalid("only the engine loads experts in int8, and it does not run this model");
    }
    let is_expert = |choice: &Choice| {
        choice.role == Role::Float(FloatReason::Expert) || is_named_like_expert(&choice.name)
    };
    if has_stacks || choices.iter().any(is_expert) {
        return Ok(());
    }
    invalid("the model has no experts to quantize")
}

/// Whether `pattern` is a run of whole dotted parts of `name`. The part `*` stands for any one.
fn matches(pattern: &str, name: &str) -> bool {
    let pattern: Vec<_> = pattern.split('.').collect();
    let name: Vec<_> = name.split('.').collect();
    let same = |run: &[&str]| run.iter().zip(&pattern).all(|(part, &p)| p == "*" || p == *part);
    name.windows(pattern.len()).any(same)
}

/// Refuses a name that would have no effect: it is a slip, or cannot be honoured.
fn check_names(input: &Checkpoint, options: &QuantizeOptions, choices: &[Choice]) -> Result<()> {
    let invalid = |cause: String| Err(Error::new(ErrorKind::InvalidOptions, input.dir(), cause));
    let unmatched = |pattern: &str| {
        invalid(format!(
            "no tensor matches `{pattern}`; a name is whole dotted parts, such as `layers.0.mlp`"
        ))
    };
    for pattern in options.only.iter().chain(&options.include) {
        let matched: Vec<_> = choices.iter().filter(|c| matches(pattern, &c.name)).collect();
        let Some(first) = matched.first() else { return unmatched(pattern) };
        let obstacle = |choice: &Choice| match choice.role {
            Role::Float(reason) | Role::Listed(reason) => Some(reason),
            Role::Expert if !options.experts => Some(FloatReason::Expert),
            _ => None,
        };
        if let Some(reason) = obstacle(first)
            && matched.iter().all(|choice| obstacle(choice).is_some())
        {
            let cause = format!("transformers could not load this quantized: {reason}");
            return Err(input.error(ErrorKind::InvalidOptions, &first.tensor.name, cause));
        }
    }
    // A tied head is not in the file, yet people name it out of habit.
    let heads = shareable_layers(input, choices);
    for pattern in &options.skip {
        let names = choices.iter().map(|choice| choice.name.as_str());
        if !names.chain(heads.iter().map(String::as_str)).any(|name| matches(pattern, name)) {
            return unmatched(pattern);
        }
    }
    if choices.iter().all(|choice| choice.action != Action::Quantize) {
        return invalid("no tensor is left to quantize".to_owned());
    }
    Ok(())
}
