//! The digests of the exact cases. They are compiled in, so that every backend on every machine is
//! held to the one snapshot.

use std::collections::HashSet;
use std::sync::LazyLock;

use crate::Case;
use crate::kit::{Checked, Trial, require};

static LINES: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("snapshots/golden.snap").lines().collect());

fn line(case: &Case, trial: &Trial) -> Option<String> {
    trial.is_exact().then(|| format!("{:016x} {case}", trial.digest()))
}

pub fn check(case: &Case, trial: &Trial) -> Checked {
    let known = line(case, trial).is_none_or(|line| LINES.contains(line.as_str()));
    require(known, || "the result equals the reference's, but not the golden snapshot".into())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bnb_core::{Backend, Reference};

    #[test]
    fn the_reference_gives_the_snapshot() {
        let backend: Arc<dyn Backend> = Arc::new(Reference);
        let mut lines = Vec::new();
        for case in crate::cases() {
            let (trial, checked) = case.attempt(&backend);
            assert_eq!(checked, Ok(()), "{case}");
            lines.extend(super::line(&case, &trial));
        }
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!("golden", lines.join("\n"));
        });
    }
}
