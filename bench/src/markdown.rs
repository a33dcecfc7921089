//! The headline results as one Markdown table.

use crate::summary::{Figures, Line};

const TITLES: [&str; 8] = [
    "Case",
    "Ours, ms",
    "Fastest peer, ms",
    "Our speed",
    "The original, ms",
    "Our speed",
    "Weights, MB: ours / peer / original",
    "Error: ours / peer / original",
];

fn three_digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

/// One figure of each side, with a dash for one that is missing.
fn sides(line: &Line, figure: fn(&Figures) -> Option<String>) -> String {
    let figures = [Some(&line.ours), line.peer.as_ref(), line.original.as_ref()];
    let figures = figures.map(|side| side.and_then(figure));
    let shown = figures.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    figures.map(|figure| figure.unwrap_or_else(|| "-".into()))[..shown].join(" / ")
}

fn cells(line: &Line) -> [String; TITLES.len()] {
    let speed = |other: &Option<Figures>| {
        other.as_ref().map(|other| three_digits(line.speed(other)) + "x").unwrap_or_default()
    };
    let peer = line.peer.as_ref().map(|peer| format!("{} {}", peer.name, three_digits(peer.ms)));
    [
        format!("{}, {}", line.headline.group, line.headline.label),
        three_digits(line.ours.ms),
        peer.unwrap_or_default(),
        speed(&line.peer),
        line.original.as_ref().map(|original| three_digits(original.ms)).unwrap_or_default(),
        speed(&line.original),
        sides(line, |side| side.weight_bytes.map(|bytes| three_digits(bytes as f64 / 1e6))),
        sides(line, |side| side.error.map(|error| format!("{error:.0e}"))),
    ]
}

pub fn print(lines: &[Line]) {
    println!("| {} |\n|{}", TITLES.join(" | "), "---|".repeat(TITLES.len()));
    for line in lines {
        println!("| {} |", cells(line).join(" | "));
    }
}
