//! The innermost loop of the integer products with many rows.

use super::{Pairs, Simd};

/// [`Simd::multiply_pairs`] with one broadcast for each pair of weights.
#[inline(always)]
pub fn multiply<S: Simd, const R: usize, const V: usize, const WIDTH: usize>(
    s: S,
    panel: &[[i32; WIDTH]],
    strips: [&[Pairs]; V],
    len: usize,
) -> [[S::I32; V]; R] {
    let (panel, len) = (&panel[..R], len.min(WIDTH));
    let strips = strips.map(|strip| &strip[..len]);
    let mut tile = [[s.splat_int(0); V]; R];
    for pair in 0..len {
        let mut lines = [s.splat_int(0); V];
        for (line, strip) in lines.iter_mut().zip(strips) {
            *line = s.load_int(&strip[pair]);
        }
        for (tile, weights) in tile.iter_mut().zip(panel) {
            let weight = s.splat_int(weights[pair]);
            for (sum, line) in tile.iter_mut().zip(lines) {
                *sum = s.dot_pairs(*sum, line, weight);
            }
        }
    }
    tile
}
