//! Runs seeded fuzz tests of our parsers, on valid samples that are damaged at random.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

const INPUTS_PER_SEED: usize = 250;

/// Pieces of text that parsers stumble over in any format.
const AWKWARD_PIECES: &[&str] = &[
    "0",
    "9",
    "-",
    ".",
    " ",
    "\n",
    "\r",
    "\0",
    "\\",
    "\"",
    "é",
    "İ",
    "😀",
    "\u{a0}",
    "\u{feff}",
    "1e999",
    "999999999",
    "4294967296",
    "9223372036854775808",
    "18446744073709551615",
];

/// The material from which inputs in one format are made.
pub(crate) struct Grammar {
    /// Valid inputs, each of which may be picked and damaged.
    pub samples: &'static [&'static str],
    /// Pieces of the format, which random bytes would seldom spell.
    pub words: &'static [&'static str],
}

impl Grammar {
    pub fn bytes(&self, rng: &mut Rng) -> Vec<u8> {
        let mut input = pick(rng, self.samples).to_vec();
        for _ in 0..[0, 1, 1, 2, 3, 6][rng.usize(..6)] {
            let start = rng.usize(..=input.len());
            let end = input.len().min(start + [0, 0, 1, 1, 3, 12][rng.usize(..6)]);
            let piece = match rng.u8(..12) {
                0 => vec![rng.u8(..)],
                1 | 2 => Vec::new(),
                3 => input[start..end].repeat(rng.usize(2..150)),
                4 | 5 => {
                    let other = pick(rng, self.samples);
                    other[rng.usize(..=other.len())..].to_vec()
                }
                6 | 7 => pick(rng, AWKWARD_PIECES).to_vec(),
                _ => pick(rng, self.words).to_vec(),
            };
            input.splice(start..end, piece);
        }
        input
    }

    pub fn text(&self, rng: &mut Rng) -> String {
        String::from_utf8_lossy(&self.bytes(rng)).into_owned()
    }
}

fn pick(rng: &mut Rng, texts: &[&'static str]) -> &'static [u8] {
    texts[rng.usize(..texts.len())].as_bytes()
}

/// Checks many inputs, and names the first that fails. `LEASEHOLD_TEST_SEEDS` makes the run longer.
///
/// `check` says whether the input was accepted: a run in which few are has tested little.
pub(crate) fn run<T: std::fmt::Debug>(make: impl Fn(&mut Rng) -> T, check: impl Fn(&T) -> bool) {
    let seeds = std::env::var("LEASEHOLD_TEST_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    let mut accepted = 0;
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed as u64);
        for input in std::iter::repeat_with(|| make(&mut rng)).take(INPUTS_PER_SEED) {
            let checked = catch_unwind(AssertUnwindSafe(|| check(&input)));
            accepted += usize::from(checked.unwrap_or_else(|_| panic!("seed {seed}: {input:?}")));
        }
    }
    assert!(accepted * 50 > seeds * INPUTS_PER_SEED, "only {accepted} inputs were accepted");
}
