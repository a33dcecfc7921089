//! What the runner reported, and whether that is a pass.

use serde_json::{Value, json};

#[derive(Clone, Copy, Default)]
struct Counts {
    passed: usize,
    failed: usize,
    skipped: usize,
}

/// One backend's results.
pub struct Column {
    name: String,
    ran_on: String,
    /// Whether it may be skipped: this machine cannot run it, and was not expected to.
    excused: bool,
    available: bool,
    operations: Vec<(String, Counts)>,
    /// What went wrong outside the cases.
    breakdown: Option<String>,
}

impl Column {
    /// Reads the runner's standard output. `exit` is its status, unless that was success.
    pub fn new(
        name: String,
        ran_on: &str,
        expected: bool,
        printed: &str,
        exit: Option<String>,
    ) -> Self {
        // A driver may print lines of its own.
        let mut lines = printed.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let report = lines.rfind(|line| line["cases"].is_array()).unwrap_or_default();
        let operations = tally(&report["cases"]);
        let available = report["available"] != false;
        let ran_on = match report["description"].as_str() {
            Some(description) if available => format!("{ran_on} ({description})"),
            Some(reason) => format!("nothing: {reason}"),
            None => ran_on.into(),
        };
        let explained = operations.iter().any(|(_, counts)| counts.failed + counts.skipped > 0);
        let breakdown = match exit {
            Some(exit) if !explained => Some(format!("the runner ended with {exit}")),
            None if operations.is_empty() => Some("the runner reported no case".into()),
            _ => None,
        };
        Self { name, ran_on, excused: !available && !expected, available, operations, breakdown }
    }

    /// A breakdown counts as one failure, so that the counts alone never look like a pass.
    fn total(&self) -> Counts {
        let start = Counts { failed: self.breakdown.iter().count(), ..Counts::default() };
        self.operations.iter().fold(start, |sum, (_, counts)| Counts {
            passed: sum.passed + counts.passed,
            failed: sum.failed + counts.failed,
            skipped: sum.skipped + counts.skipped,
        })
    }

    /// Why this backend does not pass.
    pub fn problems(&self) -> Vec<String> {
        let name = &self.name;
        if self.excused {
            return Vec::new();
        }
        if !self.available {
            return vec![format!("{name} was expected, but skipped")];
        }
        let mut problems: Vec<_> =
            self.breakdown.iter().map(|how| format!("{name}: {how}")).collect();
        for (operation, counts) in &self.operations {
            if counts.failed > 0 {
                problems.push(format!("{name} fails {} cases of {operation}", counts.failed));
            }
            if counts.skipped > 0 {
                problems.push(format!("{name} lacks {operation}"));
            }
        }
        problems
    }

    fn cell(&self, counts: Option<Counts>) -> String {
        match counts {
            None => "NOT RUN".into(),
            Some(Counts { passed, failed: 0, skipped: 0 }) => passed.to_string(),
            Some(Counts { failed: 0, .. }) if self.available => "MISSING".into(),
            Some(Counts { failed: 0, .. }) => "skipped".into(),
            Some(Counts { failed, .. }) => format!("{failed} FAILED"),
        }
    }

    fn counts(&self, operation: &str) -> Option<Counts> {
        self.operations.iter().find(|(name, _)| name == operation).map(|(_, counts)| *counts)
    }
}

fn tally(cases: &Value) -> Vec<(String, Counts)> {
    let mut operations: Vec<(String, Counts)> = Vec::new();
    for case in cases.as_array().into_iter().flatten() {
        let operation = case["operation"].as_str().unwrap_or_default();
        let index =
            operations.iter().position(|(name, _)| name == operation).unwrap_or_else(|| {
                operations.push((operation.into(), Counts::default()));
                operations.len() - 1
            });
        let counts = &mut operations[index].1;
        match case["outcome"].as_str() {
            Some("passed") => counts.passed += 1,
            Some("skipped") => counts.skipped += 1,
            _ => counts.failed += 1,
        }
    }
    operations
}

pub fn json(columns: &[Column]) -> Value {
    let backends = columns.iter().map(|column| {
        let Counts { passed, failed, skipped } = column.total();
        let (name, ran_on) = (&column.name, &column.ran_on);
        json!({
            "name": name, "ran_on": ran_on, "passed": passed, "failed": failed, "skipped": skipped
        })
    });
    json!({ "backends": backends.collect::<Vec<_>>() })
}

/// Operation by backend, then what each backend ran on.
pub fn table(columns: &[Column]) -> String {
    let row = |title: &str, cell: &dyn Fn(&Column) -> String| {
        std::iter::once(title.to_owned()).chain(columns.iter().map(cell)).collect::<Vec<_>>()
    };
    let mut rows = vec![row("Cases passed", &|column| column.name.clone())];
    let longest = columns.iter().map(|column| &column.operations).max_by_key(|list| list.len());
    for (operation, _) in longest.into_iter().flatten() {
        rows.push(row(operation, &|column| column.cell(column.counts(operation))));
    }
    rows.push(row("all", &|column| column.cell(Some(column.total()))));
    let legend = columns.iter().map(|column| format!("{} ran on {}\n", column.name, column.ran_on));
    crate::table::render(&rows) + "\n" + &legend.collect::<String>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column(available: bool, expected: bool, outcomes: &[&str], exit: Option<&str>) -> Column {
        let cases: Vec<_> = outcomes
            .iter()
            .map(|outcome| json!({"operation": "add", "outcome": outcome}))
            .collect();
        let report = json!({"description": "toy", "available": available, "cases": cases});
        let printed = format!("noise\n{report}\n7\n");
        Column::new("gpu".into(), "a model", expected, &printed, exit.map(String::from))
    }

    #[test]
    fn a_pass_is_counted_and_says_what_it_ran_on() {
        let columns = [column(true, true, &["passed", "passed"], None)];
        assert!(columns[0].problems().is_empty());
        let backend = json!({
            "name": "gpu", "ran_on": "a model (toy)", "passed": 2, "failed": 0, "skipped": 0
        });
        assert_eq!(json(&columns), json!({ "backends": [backend] }));
        assert_eq!(
            table(&columns),
            "Cases passed  gpu\nadd             2\nall             2\n\ngpu ran on a model (toy)\n"
        );
    }

    #[test]
    fn a_failed_case_and_a_missing_operation_are_problems() {
        let problems = |outcome| column(true, false, &["passed", outcome], Some("1")).problems();
        assert_eq!(problems("failed"), ["gpu fails 1 cases of add"]);
        assert_eq!(problems("skipped"), ["gpu lacks add"]);
    }

    #[test]
    fn only_a_backend_that_was_not_expected_may_be_skipped() {
        let skipped = |expected| column(false, expected, &["skipped"], None);
        assert_eq!(skipped(true).problems(), ["gpu was expected, but skipped"]);
        assert!(skipped(false).problems().is_empty());
        assert_eq!(json(&[skipped(false)])["backends"][0]["skipped"], 1);
    }

    #[test]
    fn a_runner_that_breaks_down_fails_whatever_it_printed() {
        let silent = |exit| Column::new("gpu".into(), "a model", false, "", exit);
        let after_passing = column(true, true, &["passed"], Some("signal 6"));
        for column in [silent(None), silent(Some("signal 6".into())), after_passing] {
            assert_eq!(column.problems().len(), 1);
            assert_eq!(json(&[column])["backends"][0]["failed"], 1);
        }
    }
}
