//! Orders instructions so that diverged lanes meet again as early as they do on a device.
//!
//! The order in the text will not do, since clang puts blocks after the join that they lead to.
//! Here everything comes after what leads to it, and a loop's exits come after its whole body.

use crate::program::{Instruction, Operation};

pub(crate) fn assign_ranks(instructions: &mut [Instruction]) {
    let mut predecessors = vec![Vec::new(); instructions.len()];
    let order = reverse_postorder(instructions);
    for &at in &order {
        for next in successors(instructions, at) {
            predecessors[next].push(at);
        }
    }
    let mut position = vec![0; instructions.len()];
    for (index, &at) in order.iter().enumerate() {
        position[at] = index;
    }
    let mut unclaimed = vec![false; instructions.len()];
    let mut pending = components(&order, &predecessors, &mut unclaimed);
    let mut rank = 0;
    while let Some(mut component) = pending.pop() {
        // Without its header, a loop falls apart into its inner loops and single instructions.
        component.sort_unstable_by_key(|&at| position[at]);
        instructions[component[0]].rank = rank;
        rank += 1;
        pending.extend(components(&component[1..], &predecessors, &mut unclaimed));
    }
}

fn successors(instructions: &[Instruction], at: usize) -> impl Iterator<Item = usize> {
    let (targets, continues) = match &instructions[at].operation {
        Operation::Branch(target) => (std::slice::from_ref(target), false),
        Operation::BranchTable(_, targets) => (&**targets, false),
        Operation::Exit | Operation::Trap => (&[][..], false),
        _ => (&[][..], true),
    };
    let next = (continues || instructions[at].guard.is_some()).then_some(at + 1);
    targets.iter().copied().chain(next)
}

fn reverse_postorder(instructions: &[Instruction]) -> Vec<usize> {
    let mut seen = vec![false; instructions.len()];
    seen[0] = true;
    let (mut order, mut path) = (Vec::new(), vec![0]);
    while let Some(&at) = path.last() {
        match successors(instructions, at).find(|&next| !seen[next]) {
            Some(next) => {
                seen[next] = true;
                path.push(next);
            }
            None => order.extend(path.pop()),
        }
    }
    order.reverse();
    order
}

/// The strongly connected components among `nodes`, which are in reverse postorder, last first.
fn components(
    nodes: &[usize],
    predecessors: &[Vec<usize>],
    unclaimed: &mut [bool],
) -> Vec<Vec<usize>> {
    for &at in nodes {
        unclaimed[at] = true;
    }
    let mut found = Vec::new();
    for &root in nodes {
        let (mut component, mut frontier) = (Vec::new(), vec![root]);
        while let Some(at) = frontier.pop() {
            if std::mem::take(&mut unclaimed[at]) {
                component.push(at);
                frontier.extend(&predecessors[at]);
            }
        }
        if !component.is_empty() {
            found.push(component);
        }
    }
    found.reverse();
    found
}
