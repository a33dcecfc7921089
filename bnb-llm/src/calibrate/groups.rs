//! Which tensors must share a format, so that every reader can load them.
//!
//! vLLM fuses the layers that read one input, and keeps all of a block's experts in one tensor. It
//! needs the experts quantized alike, and a fused layer either all in float or all quantized. The
//! engine too multiplies such layers at once only if they have one format.

use std::ops::Range;

use bnb::convert::Conversion;
use bnb::family::ExpertGroup;

use crate::Model;
use crate::model::{Experts, Projection};

/// Quantized tensors that get one format.
pub struct Group {
    pub members: Vec<Member>,
    pub may_stay_in_float: bool,
}

pub struct Member {
    pub tensor: String,
    /// The name under which the survey has recorded it.
    pub recorded: String,
    pub outputs: Outputs,
}

/// How a tensor's rows relate to the recorded gradient.
pub enum Outputs {
    /// They wrote these of its columns.
    Columns(Range<usize>),
    /// This many experts share all of it.
    Experts(usize),
}

/// The groups of all tensors in the blocks that `conversion` quantizes.
pub fn groups(model: &Model, conversion: &Conversion<'_>) -> Vec<Group> {
    let mut groups = Vec::new();
    for sublayer in model.layers().iter().flat_map(|layer| layer.sublayers()) {
        if let Some(ends) = sublayer.body.projections() {
            groups.extend([ends.input, ends.output].map(Group::of_projection));
        }
        let Some(mixture) = sublayer.body.mixture() else { continue };
        groups.push(Group::of_experts(&mixture.experts));
        if let Some(shared) = &mixture.shared {
            let projections = [&shared.mlp.gate_up, &shared.mlp.down].into_iter();
            groups.extend(projections.chain(&shared.gate).map(Group::of_projection));
        }
    }
    let free = conversion.may_stay_in_float();
    for Group { members, may_stay_in_float } in &mut groups {
        *may_stay_in_float &= members.iter().all(|member| free.contains(member.tensor.as_str()));
        members.retain(|member| conversion.quantizes(&member.tensor));
    }
    groups.retain(|group| !group.members.is_empty());
    groups
}

impl Group {
    fn of_projection(projection: &Projection) -> Self {
        let members = projection.parts.iter().map(|part| Member {
            tensor: part.module.weight(),
            recorded: projection.name(),
            outputs: Outputs::Columns(part.columns.clone()),
        });
        // vLLM leaves a fused layer in float only if the skip list has its own name for it, and
        // the conversion knows those of queries and of gates.
        let first = projection.parts[0].module.short_name();
        let has_known_name = projection.parts.len() == 1 || matches!(first, "q_proj" | "gate_proj");
        Self { members: members.collect(), may_stay_in_float: has_known_name }
    }

    fn of_experts(experts: &Experts) -> Self {
        let member = |tensor: &str, recorded| Member {
            tensor: tensor.into(),
            recorded,
            outputs: Outputs::Experts(experts.config.experts),
        };
        let mut members = Vec::new();
        for ExpertGroup { gate_up, down, .. } in &experts.groups {
            members.extend(gate_up.iter().map(|own| member(&own.name, experts.gate_up_name())));
            members.push(member(&down.name, experts.down_name()));
        }
        Self { members, may_stay_in_float: false }
    }
}
