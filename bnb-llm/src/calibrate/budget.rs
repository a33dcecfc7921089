//! Spends a number of bytes where they lower the divergence most.

/// One way to store something.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub bytes: u64,
    /// The divergence that it is expected to cause, in any unit.
    pub cost: f64,
}

/// An offer for each item, by its index, within the `budget` if even the smallest ones fit.
///
/// Each item starts with its first offer, which is its smallest. Then it takes the change that gains
/// the most for each byte, for as long as any fits.
pub fn spend(items: &[Vec<Offer>], budget: u64) -> Vec<usize> {
    let mut taken = vec![0; items.len()];
    let mut left = budget.saturating_sub(items.iter().map(|offers| offers[0].bytes).sum());
    loop {
        let mut best = None;
        let mut best_rate = 0.0;
        for (item, offers) in items.iter().enumerate() {
            let current = offers[taken[item]];
            for (index, offer) in offers.iter().enumerate() {
                let more_bytes = offer.bytes.saturating_sub(current.bytes);
                let rate = (current.cost - offer.cost) / more_bytes.max(1) as f64;
                if more_bytes <= left && rate > best_rate {
                    best = Some((item, index, more_bytes));
                    best_rate = rate;
                }
            }
        }
        let Some((item, index, more_bytes)) = best else { return taken };
        taken[item] = index;
        left -= more_bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Large blocks, small blocks and floats.
    fn offers(cost: f64) -> Vec<Offer> {
        [(100, 1.0), (103, 0.8), (400, 0.0)]
            .map(|(bytes, share)| Offer { bytes, cost: share * cost })
            .into()
    }

    #[test]
    fn bytes_go_where_they_gain_most() {
        let items = [offers(1.0), offers(50.0), offers(0.01)];
        assert_eq!(spend(&items, 300), [0, 0, 0]);
        assert_eq!(spend(&items, 304), [0, 1, 0]);
        assert_eq!(spend(&items, 599), [1, 1, 1]);
        assert_eq!(spend(&items, 600), [0, 2, 0]);
        assert_eq!(spend(&items, 605), [1, 2, 0]);
    }

    #[test]
    fn nothing_is_spent_for_no_gain() {
        assert_eq!(spend(&[offers(0.0), offers(f64::NAN)], 10_000), [0, 0]);
    }
}
