//! `llm_int8_skip_modules`, which tells transformers or diffusers what a checkpoint has in float.

use super::FloatReason;
use super::role::{Role, module};
use super::select::{Action, Choice};
use super::split::Split;
use crate::checkpoint::{Checkpoint, Error, ErrorKind, Result};
use crate::family::{Family, diffusers_skips, is_diffusers, side_module_of, spellings};

/// What most architectures call their output head.
const USUAL_HEAD: &str = "lm_head";
/// The first of the layers that vLLM fuses, and the name that it looks for in the list.
const FUSED_BY_VLLM: [(&str, &str); 2] =
    [(".q_proj", ".qkv_proj"), (".gate_proj", ".gate_up_proj")];

/// The list for these `choices`, or `None` if the library's defaults choose the same.
///
/// A list replaces those defaults, so it has to name every linear layer left in float.
pub(super) fn skip_list(input: &Checkpoint, choices: &[Choice]) -> Result<Option<Vec<String>>> {
    let knows_defaults =
        input.architecture().is_some_and(|known| known.knows_defaults(names_of(choices)));
    let in_float = choices.iter().filter(|choice| choice.action != Action::Quantize);
    let split_in_float = in_float.filter_map(|choice| Split::of(input, choice));
    let mut spared: Vec<_> = split_in_float.map(|split| split.module.to_owned()).collect();
    if knows_defaults && spared.is_empty() && choices.iter().all(is_default) {
        return Ok(None);
    }
    let mut quantized = Vec::new();
    for choice in choices {
        let module = module(&choice.name).unwrap_or(&choice.name);
        match (choice.action, choice.role) {
            (Action::Quantize, _) => quantized.extend(library_names(input, module)),
            (_, Role::Float(_) | Role::Expert) => {}
            (_, Role::Unknown) => spared.extend(names_of_unknown(input, module)),
            (Action::Keep(FloatReason::Sensitive), _) => {
                let names = library_names(input, module);
                spared.extend(names.iter().filter_map(|name| fused_name(name)));
                spared.extend(names);
            }
            _ => spared.extend(library_names(input, module)),
        }
    }
    if is_diffusers(input.config()) {
        return check_for_diffusers(input, &spared, &quantized).map(|()| Some(spared));
    }
    if is_multimodal(input) {
        spared = with_whole_towers(spared, &quantized);
    }
    for layer in shareable_layers(input, choices) {
        let names = library_names(input, &layer);
        if !names.iter().any(|name| quantized.contains(name)) {
            spared.extend(names);
        }
    }
    spared.sort_unstable();
    spared.dedup();
    Ok(Some(spared.iter().map(|name| entry(name, &quantized)).collect()))
}

/// The layer of vLLM that starts with `module`, if it fuses that with others.
fn fused_name(module: &str) -> Option<String> {
    let renamed = |(first, fused)| Some(format!("{}{fused}", module.strip_suffix(first)?));
    FUSED_BY_VLLM.into_iter().find_map(renamed)
}

/// The linear layers that the file may lack, such as a tied output head.
pub(super) fn shareable_layers(input: &Checkpoint, choices: &[Choice]) -> Vec<String> {
    match input.architecture() {
        Some(architecture) => architecture.shareable_layers(names_of(choices)),
        None => vec![USUAL_HEAD.to_owned()],
    }
}

fn names_of<'a>(choices: &'a [Choice]) -> impl Iterator<Item = &'a str> {
    choices.iter().map(|choice| choice.name.as_str())
}

fn is_default(choice: &Choice) -> bool {
    let is_quantized = choice.action == Action::Quantize;
    match choice.role {
        Role::Linear => is_quantized,
        Role::Optional(_) | Role::Float(_) | Role::Expert => !is_quantized,
        Role::Listed(_) | Role::Aside | Role::Unknown => false,
    }
}

fn is_multimodal(input: &Checkpoint) -> bool {
    Family::of(input.config()).is_some_and(|family| family.is_multimodal)
}

/// Releases and classes of transformers differ in which name of a module they look for.
fn library_names(input: &Checkpoint, module: &str) -> Vec<String> {
    match input.architecture() {
        _ if is_multimodal(input) => spellings(module),
        Some(architecture) => architecture.names(module),
        None => vec![module.to_owned()],
    }
}

/// An unknown layer may be renamed by a rule that the table lacks, so its last part is named too.
fn names_of_unknown(input: &Checkpoint, module: &str) -> Vec<String> {
    let mut names = library_names(input, module);
    if input.architecture().is_some_and(|known| known.has_renames()) {
        names.extend(module.rsplit('.').next().map(str::to_owned));
    }
    names
}

/// transformers takes an entry as a regular expression for a name's start, and as a plain suffix.
fn entry(name: &str, quantized: &[String]) -> String {
    let is_parent = |other: &str| other.strip_prefix(name).is_some_and(|r| r.starts_with('.'));
    let is_too_wide = quantized.iter().any(|other| other.ends_with(name) || is_parent(other));
    let expression = name.replace('*', r"\d+");
    if is_too_wide { format!("^{expression}$") } else { expression }
}

/// diffusers has no way to narrow an entry that matches a quantized layer too.
fn check_for_diffusers(input: &Checkpoint, spared: &[String], quantized: &[String]) -> Result<()> {
    for entry in spared {
        if let Some(other) = quantized.iter().find(|other| diffusers_skips(entry, other)) {
            let cause = format!(
                "diffusers cannot load `{entry}` in float beside `{other}` quantized, since it \
                 skips both by that name; skip both or neither"
            );
            return Err(Error::new(ErrorKind::InvalidOptions, input.dir(), cause));
        }
    }
    Ok(())
}

/// Names each tower with no `quantized` layer as a whole. transformers renames some layers in them.
fn with_whole_towers(spared: Vec<String>, quantized: &[String]) -> Vec<String> {
    let touched: Vec<_> = quantized.iter().filter_map(|name| side_module_of(name)).collect();
    let shorten = |name: String| match side_module_of(&name) {
        Some(tower) if !touched.contains(&tower) => tower.to_owned(),
        _ => name,
    };
    spared.into_iter().map(shorten).collect()
}
