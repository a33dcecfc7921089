//! The results as a table or as JSON.

use serde_json::{Value, json};

use crate::measure::{Contender, Race};

const CASE_WIDTH: usize = 28;
const PEER_WIDTH: usize = 12;

fn ms(contender: &Contender) -> Option<f64> {
    contender.best.map(|time| time.as_secs_f64() * 1e3)
}

fn gigabytes_per_second(contender: &Contender) -> Option<f64> {
    Some(contender.bytes? as f64 / ms(contender)? / 1e6)
}

fn pairs(race: &Race) -> impl Iterator<Item = (&Contender, &Contender)> {
    race.ours.iter().flat_map(|ours| race.peers.iter().map(move |peer| (ours, peer)))
}

/// One entry for each case and peer.
pub fn entries(race: &Race) -> Vec<Value> {
    pairs(race)
        .map(|(ours, peer)| {
            json!({
                "name": ours.name,
                "ms": ms(ours),
                "peer": peer.name,
                "peer_ms": ms(peer),
                "error": ours.error,
                "peer_error": peer.error,
                "gb_per_second": gigabytes_per_second(ours),
                "peer_gb_per_second": gigabytes_per_second(peer),
                "peer_skipped": peer.work.as_ref().err(),
            })
        })
        .collect()
}

fn line(name: &str, width: usize, [ms, error, rate]: &[String; 3]) -> String {
    format!("{name:<width$} {ms:>9} {error:>8} {rate:>6}")
}

fn columns(contender: &Contender, width: usize) -> String {
    let figures = [
        ms(contender).map(|ms| format!("{ms:.3}")),
        contender.error.map(|error| format!("{error:.1e}")),
        gigabytes_per_second(contender).map(|rate| format!("{rate:.1}")),
    ];
    line(&contender.name, width, &figures.map(Option::unwrap_or_default))
}

pub fn print_heading() {
    let titles = ["ms", "error", "GB/s"].map(String::from);
    println!(
        "{}   {}   our speed",
        line("case", CASE_WIDTH, &titles),
        line("peer", PEER_WIDTH, &titles)
    );
}

pub fn print_rows(race: &Race) {
    for (ours, peer) in pairs(race) {
        let verdict = match (&peer.work, ms(ours).zip(ms(peer))) {
            (Err(reason), _) => format!("skipped: {reason}"),
            (Ok(_), times) => times.map(|(a, b)| format!("{:.2}x", b / a)).unwrap_or_default(),
        };
        println!("{}   {}   {verdict}", columns(ours, CASE_WIDTH), columns(peer, PEER_WIDTH));
    }
}
