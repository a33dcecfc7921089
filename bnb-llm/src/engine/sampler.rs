//! Chooses the next token from the logits.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use bnb_core::Random;

use super::cuts::{self, Candidate};
use super::device_logits::Likeliest;
use super::predictions::Screened;
use super::rescorer::Need;
use super::{Prediction, Sampling};
use crate::{Error, Result};

/// Picks tokens, either greedily or at random from a seed.
///
/// ```
/// let mut sampler = bnb_llm::Sampler::greedy();
/// assert_eq!(sampler.sample(&[0.1, 2.0, -1.0])?, 1);
/// # Ok::<(), bnb_llm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    random: Random,
    /// The tokens so far, and how often the answer has each. Only penalties need it.
    seen: BTreeMap<u32, u32>,
    /// The logits after biases and penalties. Like the next two, it is kept only to be reused.
    adjusted: Vec<f32>,
    weights: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Always picks the likeliest token, and the first among equals.
    pub fn greedy() -> Self {
        Self {
            settings: Sampling::default(),
            random: Random::new(0),
            seen: BTreeMap::new(),
            adjusted: Vec::new(),
            weights: Vec::new(),
            candidates: Vec::new(),
        }
    }

    /// The same seed repeats the same draws.
    pub fn new(settings: Sampling, seed: u64) -> Result<Self> {
        settings.check()?;
        Ok(Self { settings, random: Random::new(seed), ..Self::greedy() })
    }

    /// Draws from `softmax(logits / temperature)`, cut down to the fewest likeliest tokens whose
    /// probabilities reach `top_p`. A temperature of 0 is greedy.
    pub fn random(temperature: f32, top_p: f32, seed: u64) -> Result<Self> {
        Self::new(Sampling { temperature, top_p, ..Sampling::default() }, seed)
    }

    /// A seed that differs in each call and each run.
    pub fn fresh_seed() -> u64 {
        RandomState::new().hash_one(())
    }

    /// A sampler for the answer numbered `index`, where one seed serves several answers.
    ///
    /// Its draws are independent of those for any other index or seed. Answer 0 has the seed's own.
    pub fn for_answer(&self, index: u64) -> Self {
        let mut sampler = self.clone();
        if index > 0 {
            // The seed is mixed before it meets the index, or seed 1 of answer 2 could be seed 2 of 1.
            let mixed_seed = sampler.random.bits();
            let own_seed = Random::new(mixed_seed ^ index).bits();
            sampler.random = Random::new(own_seed);
        }
        sampler
    }

    /// Tells the penalties that a new answer follows `prompt`.
    pub fn start(&mut self, prompt: &[u32]) {
        self.seen.clear();
        if self.settings.has_penalty() {
            self.seen = prompt.iter().map(|&token| (token, 0)).collect();
        }
    }

    /// The next token. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        self.choose(logits.into())
    }

    /// The same for a row of [`Engine::predict`](super::Engine::predict).
    pub fn choose(&mut self, mut prediction: Prediction<'_>) -> Result<u32> {
        if self.can_use_shortlist()
            && let Some(likeliest) = prediction.likeliest(self.settings.temperature)?
            && let Some(token) = self.draw_among(likeliest)
        {
            self.remember(token);
            return Ok(token);
        }
        let row = prediction.on_host()?;
        let is_adjusted = self.settings.has_penalty() || !self.settings.logit_bias.is_empty();
        if !is_adjusted && row.screened.is_none() {
            return self.draw(row.logits);
        }
        self.choose_adjusted(row.into(), |_| {}, |_| Ok(()))
    }

    /// Whether the settings cut the tokens down to the likeliest, and make none likelier than it was.
    fn can_use_shortlist(&self) -> bool {
        let settings = &self.settings;
        let keeps_a_count = settings.temperature == 0.0 || settings.top_k > 0;
        let keeps_a_share = settings.top_p < 1.0 || settings.min_p > 0.0;
        let only_lowers = settings.repetition_penalty >= 1.0
            && settings.presence_penalty >= 0.0
            && settings.frequency_penalty >= 0.0
            && settings.logit_bias.is_empty();
        // A share is one of the total, which penalties would change.
        let is_cut = keeps_a_count || (keeps_a_share && !settings.has_penalty());
        is_cut && only_lowers && settings.top_h.is_none()
    }

    /// Draws as from the whole row, if no token that the cuts would keep can be missing.
    fn draw_among(&mut self, likeliest: &mut Likeliest) -> Option<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let Likeliest { best, tokens, bound, total } = likeliest;
        if self.settings.has_penalty() {
            for (token, logit) in tokens.iter_mut() {
                *logit =
                    self.seen.get(token).map_or(*logit, |&count| self.penalized(*logit, count));
            }
            tokens.retain(|(_, logit)| logit > bound);
            *best = tokens
                .iter()
                .copied()
                .reduce(|one, next| if next.1 > one.1 { next } else { one })?;
        }
        let (likeliest_token, max) = *best;
        if temperature == 0.0 {
            return Some(likeliest_token);
        }

        let weight_of = |logit: f32| exp((logit - max) / temperature);
        let candidate =
            |&(token, logit): &(u32, f32)| Candidate { weight: weight_of(logit), token };
        self.candidates.clear();
        self.candidates.extend(tokens.iter().map(candidate));
        let reaches_top_p =
            top_p < 1.0 && cuts::total_weight(&self.candidates) > f64::from(top_p * *total);
        let has_all = match top_k {
            0 => reaches_top_p || weight_of(*bound) < min_p,
            _ => self.candidates.len() > top_k,
        };
        has_all.then(|| self.cut_and_draw(*total).unwrap_or(likeliest_token))
    }

    /// Tells the penalties that the answer has `token`.
    pub(crate) fn remember(&mut self, token: u32) {
        if self.settings.has_penalty() {
            *self.seen.entry(token).or_default() += 1;
        }
    }

    /// The `logit` of a token that has been seen, and that the answer has `count` times.
    fn penalized(&self, logit: f32, count: u32) -> f32 {
        let settings = &self.settings;
        let for_presence = settings.presence_penalty * count.min(1) as f32;
        let for_frequency = settings.frequency_penalty * count as f32;
        penalized(logit, settings.repetition_penalty) - for_presence - for_frequency
    }

    /// The next token, from logits that are also changed `before` and `after` the penalties.
    ///
    /// With a screened head both run twice: on the estimates, and on the corrected logits.
    pub(crate) fn choose_adjusted(
        &mut self,
        prediction: Prediction<'_>,
        before: impl Fn(&mut [f32]),
        after: impl Fn(&mut [f32]) -> Result<()>,
    ) -> Result<u32> {
        let prediction = prediction.on_host()?;
        let mut adjusted = std::mem::take(&mut self.adjusted);
        let adjust = |logits: &mut [f32]| {
            before(logits);
            self.penalize(logits)?;
            after(logits)
        };
        prediction.logits.clone_into(&mut adjusted);
        adjust(&mut adjusted)?;
        if let Some(Screened { rescorer, normed }) = prediction.screened {
            // The adjusted estimates tell which tokens matter. Their true logits need adjusting too.
            let is_greedy = self.settings.temperature == 0.0;
            let need = if is_greedy { Need::TopToken } else { Need::Probabilities };
            let rescored = rescorer.rescore(normed, &adjusted, need)?;
            adjusted.copy_from_slice(prediction.logits);
            rescored.correct(&mut adjusted);
            adjust(&mut adjusted)?;
        }
        let token = self.draw(&adjusted)?;
        self.adjusted = adjusted;
        self.remember(token);
        Ok(token)
    }

    fn penalize(&self, logits: &mut [f32]) -> Result<()> {
        let settings = &self.settings;
        let vocabulary = logits.len();
        let unknown = |token| Error::UnknownToken { token, vocabulary };
        for &(token, bias) in &settings.logit_bias {
            let logit = logits.get_mut(token as usize).ok_or_else(|| unknown(token))?;
            *logit += bias;
        }
        for (&token, &count) in &self.seen {
            let logit = logits.get_mut(token as usize).ok_or_else(|| unknown(token))?;
            *logit = self.penalized(*logit, count);
        }
        Ok(())
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let (likeliest, max) = likeliest(logits).ok_or(Error::NotFinite)?;
        let temperature = self.settings.temperature;
        if temperature == 0.0 {
            return Ok(likeliest);
        }
        self.weights.clear();
        self.weights.extend(logits.iter().map(|logit| exp((logit - max) / temperature)));
        let total = fold_lanes(&self.weights, 0.0, |sum, weight| sum + weight);
        if total.is_nan() {
            return Err(Error::NotFinite);
        }
        self.list_candidates(total);
        Ok(self.cut_and_draw(total).unwrap_or(likeliest))
    }

    /// It is `None` only if rounding leaves the draw past the last candidate.
    fn cut_and_draw(&mut self, total: f32) -> Option<u32> {
        self.cut_candidates(total);
        let mut left = self.random.uniform() * cuts::total_weight(&self.candidates);
        let drawn = self.candidates.iter().find(|candidate| {
            left -= f64::from(candidate.weight);
            left < 0.0
        });
        drawn.map(|candidate| candidate.token)
    }

    /// Makes a candidate of each token that could be drawn. The weights add up to `total`.
    fn list_candidates(&mut self, total: f32) {
        let Sampling { top_h, top_k, top_p, .. } = self.settings;
        let vocabulary = self.weights.len();
        // Tokens this light cannot together make up the share that `top_p` cuts, so they need no
        // sorting. That holds only if no other cut comes first.
        let is_top_p_first = top_k == 0 && top_h.is_none();
        let floor = if is_top_p_first { (1.0 - top_p) * total / vocabulary as f32 } else { 0.0 };

        let all = self.weights.iter().zip(0..).map(|(&weight, token)| Candidate { weight, token });
        let candidates = &mut self.candidates;
        candidates.clear();
        candidates.reserve(vocabulary);
        candidates.extend(all.filter(|candidate| candidate.weight > floor));
    }

    /// Applies the cuts in transformers' order. The weights of all tokens add up to `total`.
    fn cut_candidates(&mut self, mut total: f32) {
        let Sampling { top_h, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, .. } =
            self.settings;
        let candidates = &mut self.candidates;
        if let Some(share) = top_h {
            cuts::top_h(candidates, share);
            total = candidates.iter().map(|candidate| candidate.weight).sum();
        }
        if (1..candidates.len()).contains(&top_k) {
            cuts::keep_likeliest(candidates, top_k);
            total = candidates.iter().map(|candidate| candidate.weight).sum();
        }
        // The likeliest token weighs 1.
        candidates.retain(|candidate| candidate.weight >= min_p);
        if top_p < 1.0 {
            cuts::top_p(candidates, top_p * total);
        }
        if typical_p < 1.0 {
            cuts::typical(candidates, typical_p);
        }
        if epsilon_cutoff > 0.0 {
            cuts::epsilon(candidates, epsilon_cutoff.into());
        }
        if eta_cutoff > 0.0 {
            cuts::eta(candidates, eta_cutoff.into());
        }
    }
}

/// A `penalty` above 1 lowers the logit, whatever its sign.
pub(crate) fn penalized(logit: f32, penalty: f32) -> f32 {
    if logit > 0.0 { logit / penalty } else { logit * penalty }
}

/// The first token with the greatest logit, and that logit, if it is finite.
pub(super) fn likeliest(logits: &[f32]) -> Option<(u32, f32)> {
    // Vectors find the best stretch, so that only that one is searched logit by logit.
    const STRETCH: usize = 1024;
    let greater = |a: f32, b: f32| if b > a { b } else { a };
    let mut max = f32::NEG_INFINITY;
    let mut best_stretch = 0;
    for (index, stretch) in logits.chunks(STRETCH).enumerate() {
        let stretch_max = fold_lanes(stretch, f32::NEG_INFINITY, greater);
        if stretch_max > max {
            max = stretch_max;
            best_stretch = index;
        }
    }
    let token = (best_stretch * STRETCH..logits.len()).find(|&token| logits[token] == max)?;
    max.is_finite().then_some((token as u32, max))
}

/// Folds in 16 independent lanes, so that the loop vectorizes.
pub(super) fn fold_lanes(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<16>();
    let mut lanes = [start; 16];
    for vector in vectors {
        lanes = std::array::from_fn(|lane| combine(lanes[lane], vector[lane]));
    }
    lanes.iter().chain(rest).fold(start, |result, &value| combine(result, value))
}

/// `e^x` for `x` up to 0. Unlike the standard library's, it vectorizes and is the same everywhere.
#[inline]
pub(crate) fn exp(x: f32) -> f32 {
    // With x = n ln 2 + r for an integer n, e^x is 2^n e^r, and r is small.
    // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent bias, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 comes in two parts, and n times the first is exact.
    const ROUGH_LN_2: f32 = 355.0 / 512.0;
    const ROUGH_LN_2_EXCESS: f32 = 2.121_944_4e-4;
    // Below this the result is under 1e-30, and counts as 0.
    const LEAST_X: f32 = -69.0;

    let biased_n = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = biased_n - ROUNDER;
    let r = x - n * ROUGH_LN_2 + n * ROUGH_LN_2_EXCESS;

    // The Taylor series of e^r up to r^6 / 6!, by Horner's rule.
    let mut series: f32 = 1.0 / 720.0;
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * r + 1.0 / factorial;
    }
    let two_to_the_n = f32::from_bits(biased_n.to_bits() << 23);
    if x < LEAST_X { 0.0 } else { series * two_to_the_n }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_frequencies(temperature: f32, top_p: f32, weights: [f32; 5]) {
        assert_draws(Sampling { temperature, top_p, ..Sampling::default() }, weights);
    }

    #[track_caller]
    fn assert_draws(settings: Sampling, weights: [f32; 5]) {
        let logits = [0.1, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let mut sampler = Sampler::new(settings, 7).unwrap();
        let mut counts = [0.0f32; 5];
        for _ in 0..20_000 {
            counts[sampler.sample(&logits).unwrap() as usize] += 1.0;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = 20_000.0 * weight / weights.iter().sum::<f32>();
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_temperature_and_the_cut() {
        assert_frequencies(1.0, 1.0, [1.0, 4.0, 0.0, 2.0, 3.0]);
        assert_frequencies(0.5, 1.0, [1.0, 16.0, 0.0, 4.0, 9.0]);
        assert_frequencies(1.0, 0.6, [0.0, 4.0, 0.0, 0.0, 3.0]);
        assert_frequencies(1.0, 1e-9, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_frequencies(1e-40, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn the_cuts_come_in_transformers_order() {
        let warm = || Sampling { temperature: 1.0, ..Sampling::default() };
        assert_draws(Sampling { top_k: 3, ..warm() }, [0.0, 4.0, 0.0, 2.0, 3.0]);
        assert_draws(Sampling { top_k: 2, top_p: 0.55, ..warm() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_draws(Sampling { min_p: 0.6, ..warm() }, [0.0, 4.0, 0.0, 0.0, 3.0]);
        assert_draws(Sampling { min_p: 1.0, ..warm() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        let logit_bias = vec![(0, 5f32.ln())];
        assert_draws(Sampling { logit_bias, ..warm() }, [5.0, 4.0, 0.0, 2.0, 3.0]);
    }

    /// The entropy is 1.28, and the surprises are 2.30, 0.92, 1.61 and 1.20.
    #[test]
    fn the_cuts_by_entropy_and_by_probability_keep_what_transformers_keeps() {
        let warm = || Sampling { temperature: 1.0, ..Sampling::default() };
        assert_draws(Sampling { typical_p: 0.45, ..warm() }, [0.0, 0.0, 0.0, 2.0, 3.0]);
        assert_draws(Sampling { top_h: Some(0.6), ..warm() }, [0.0, 4.0, 0.0, 0.0, 3.0]);
        assert_draws(Sampling { epsilon_cutoff: 0.25, ..warm() }, [0.0, 4.0, 0.0, 0.0, 3.0]);
        assert_draws(Sampling { epsilon_cutoff: 0.9, ..warm() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_draws(Sampling { eta_cutoff: 0.25, ..warm() }, [0.0, 4.0, 0.0, 2.0, 3.0]);
    }

    #[test]
    fn no_two_seeds_or_answers_share_their_draws() {
        let mut draws = std::collections::BTreeSet::new();
        for seed in 0..40 {
            for index in 0..40 {
                let mut sampler = Sampler::random(1.0, 1.0, seed).unwrap().for_answer(index);
                for _ in 0..8 {
                    assert!(draws.insert(sampler.random.bits()), "seed {seed}, answer {index}");
                }
            }
        }
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let greedy = Sampling::default;
        for (settings, expected) in [
            (Sampling { repetition_penalty: 2.0, ..greedy() }, [1, 2, 0, 0]),
            (Sampling { presence_penalty: 0.7, ..greedy() }, [0, 1, 0, 0]),
            (Sampling { frequency_penalty: 0.7, ..greedy() }, [0, 1, 0, 2]),
        ] {
            let mut sampler = Sampler::new(settings, 0).unwrap();
            sampler.start(&[0]);
            assert_eq!([(); 4].map(|()| sampler.sample(&[3.0, 2.5, 2.0]).unwrap()), expected);
        }
    }

    #[test]
    fn greedy_takes_the_first_of_equal_logits() {
        let mut logits = vec![0.0; 5000];
        for token in [2500, 2501, 4999] {
            logits[token] = 1.0;
        }
        assert_eq!(Sampler::greedy().sample(&logits).unwrap(), 2500);
    }

    #[test]
    fn bad_settings_and_logits_are_errors() {
        for (temperature, top_p) in [(-1.0, 1.0), (f32::NAN, 1.0), (1.0, 0.0), (1.0, 1.5)] {
            assert!(Sampler::random(temperature, top_p, 0).is_err());
        }
        assert!(Sampler::greedy().sample(&[]).is_err());
        assert!(Sampler::greedy().sample(&[f32::NAN]).is_err());
    }
}
