//! One layer's keys and values, in pages laid out for the attention kernel.

use std::collections::TryReserveError;
use std::ops::Range;

use super::config::Heads;
use crate::kernels::matmul::Strided;
use crate::kernels::{Buffer, Host, LINE};

/// Positions per page.
pub const PAGE: usize = 64;

/// The positions that the token at `position` attends to, in a layer with this sliding window.
pub fn visible(window: Option<usize>, position: usize) -> Range<usize> {
    window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}

/// A page holds one head's keys, a column per position, then its values, a row per position.
/// Both of attention's products then run along rows. With a sliding window, pages form a ring.
pub struct Cache {
    pages: Vec<Buffer>,
    layout: Layout,
    window: Option<usize>,
}

#[derive(Clone, Copy)]
struct Layout {
    heads: Heads,
    ring: usize,
}

impl Layout {
    fn value_stride(self) -> usize {
        self.heads.dim.next_multiple_of(LINE)
    }

    fn keys_len(self) -> usize {
        self.heads.dim * PAGE
    }

    fn page_len(self) -> usize {
        self.keys_len() + PAGE * self.value_stride()
    }

    fn page_start(self, page: usize) -> usize {
        page % self.ring * self.page_len()
    }
}

impl Cache {
    /// Room for `capacity` positions, of which up to `batch` are stored at a time.
    pub fn new(
        heads: Heads,
        window: Option<usize>,
        capacity: usize,
        batch: usize,
    ) -> Result<Self, TryReserveError> {
        let live = window.map_or(capacity, |window| capacity.min(window + batch + PAGE));
        let layout = Layout { heads, ring: live.div_ceil(PAGE) };
        let len = layout.ring.saturating_mul(layout.page_len());
        let pages = (0..heads.shared).map(|_| Buffer::with_capacity(len));
        Ok(Self { pages: pages.collect::<Result<_, _>>()?, layout, window })
    }

    pub fn clear(&mut self) {
        self.pages.iter_mut().for_each(Buffer::clear);
    }

    pub fn heads(&self) -> Heads {
        self.layout.heads
    }

    /// The positions that the token at `position` attends to.
    pub fn visible(&self, position: usize) -> Range<usize> {
        visible(self.window, position)
    }

    /// Stores the keys and values of `rows`, whose first token stands at `start`.
    pub fn store(&mut self, host: &Host, rows: &[f32], start: usize) {
        let layout = self.layout;
        let heads = layout.heads;
        let store_head = |(head, pages): (usize, &mut Buffer)| {
            for (row, position) in rows.chunks_exact(heads.row_width()).zip(start..) {
                let key = &row[heads.query_width() + head * heads.dim..];
                let value = &key[heads.key_width()..][..heads.dim];
                let (page, slot) = (layout.page_start(position / PAGE), position % PAGE);
                let page = &mut pages.first(page + layout.page_len())[page..];
                let (keys, values) = page.split_at_mut(layout.keys_len());
                for (row, &element) in keys.chunks_exact_mut(PAGE).zip(key) {
                    row[slot] = element;
                }
                values[slot * layout.value_stride()..][..heads.dim].copy_from_slice(value);
            }
        };
        let pages = self.pages.iter_mut().enumerate();
        if rows.len() == heads.row_width() {
            pages.for_each(store_head);
        } else {
            host.for_each(pages, store_head);
        }
    }

    /// The transposed keys and the values of one page.
    pub fn page(&self, head: usize, page: usize) -> (Strided<'_>, Strided<'_>) {
        let page = &self.pages[head][self.layout.page_start(page)..][..self.layout.page_len()];
        let (keys, values) = page.split_at(self.layout.keys_len());
        (
            Strided { values: keys, stride: PAGE },
            Strided { values, stride: self.layout.value_stride() },
        )
    }
}
