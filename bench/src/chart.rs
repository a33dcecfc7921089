//! Our speed relative to llama.cpp, as an SVG bar chart.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::summary::Line;

const WIDTH: f64 = 760.0;
const MARGIN: f64 = 20.0;
/// Where the bars start, and how long they can be.
const LEFT: f64 = 350.0;
const SPAN: f64 = 340.0;
const TOP: f64 = 86.0;
const ROW: f64 = 16.0;
const GAP: f64 = 8.0;
/// A longer bar is cut off, so that those near 1 can be told apart.
const LONGEST: f64 = 2.5;

// The chart has a background of its own, so that it reads the same on a light page and a dark one.
const PAPER: &str = "#ffffff";
const INK: &str = "#1f2328";
const FAINT: &str = "#59636e";
const FASTER: &str = "#2a78d6";
const SLOWER: &str = "#d9772b";

fn text(x: f64, y: f64, attributes: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.1}\" y=\"{y}\" {attributes}>{text}</text>\n")
}

fn draw(bars: &[(&Line, f64)], setting: &str) -> Result<String> {
    let scale = SPAN / LONGEST;
    let (faint, bold) = (format!("fill=\"{FAINT}\""), "font-weight=\"600\"");
    let title = "Speed of bnb-rs, relative to llama.cpp";
    let mut body = text(MARGIN, 30.0, &format!("{bold} font-size=\"16\""), title);
    body += &text(MARGIN, 50.0, &faint, setting);
    let (mut y, mut labels) = (TOP, String::new());
    for group in bars.chunk_by(|a, b| a.0.headline.group == b.0.headline.group) {
        body += &text(MARGIN, y + 10.0, bold, &group[0].0.headline.group);
        for &(line, speed) in group {
            let (length, colour) =
                (speed.min(LONGEST) * scale, if speed < 1.0 { SLOWER } else { FASTER });
            body += &text(LEFT - 8.0, y + 10.0, "text-anchor=\"end\"", &line.headline.label);
            writeln!(
                body,
                r#"<rect x="{LEFT}" y="{y}" width="{length:.1}" height="12" fill="{colour}"/>"#
            )?;
            if speed > LONGEST {
                let x = LEFT + length - 14.0;
                writeln!(body, r#"<path d="M{x} {y}h4l-4 12h-4z" fill="{PAPER}"/>"#)?;
            }
            labels += &text(LEFT + length.max(scale) + 6.0, y + 10.0, "", &format!("{speed:.2}x"));
            y += ROW;
        }
        y += GAP;
    }
    let (x, height) = (LEFT + scale, y + GAP);
    writeln!(body, r#"<path d="M{x} {}V{}" stroke="{INK}"/>"#, TOP - 6.0, y - GAP)?;
    body += &text(x, TOP - 11.0, &format!("{faint} text-anchor=\"middle\""), "llama.cpp = 1");
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}">
<title>{title}</title>
<rect width="100%" height="100%" rx="6" fill="{PAPER}"/>
{body}{labels}</svg>
"##
    ))
}

/// `setting` says where the run took place.
pub fn write(path: &Path, lines: &[Line], setting: &str) -> Result<()> {
    let bar = |line: &Line| Some(line.speed(line.peer.as_ref().filter(|peer| peer.is_ggml())?));
    let bars: Vec<_> = lines.iter().filter_map(|line| Some((line, bar(line)?))).collect();
    ensure!(!bars.is_empty(), "the chart needs a case of nf4_fast, int8 or a model");
    let draft = path.with_extension("tmp");
    let written = fs::write(&draft, draw(&bars, setting)?).and_then(|()| fs::rename(&draft, path));
    written.with_context(|| format!("cannot write {}", path.display()))
}
