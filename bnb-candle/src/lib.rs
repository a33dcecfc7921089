//! bnb-candle.
