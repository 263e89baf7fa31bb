//! Rendezvous hashing with a bound on load. Every gateway replica ranks the copies alike, and a copy that comes or goes
//! moves only its own share of the requests.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Candidate, weight};

/// A copy may have this multiple of its share of the requests in flight, and [`SLACK`] more.
const LOAD_FACTOR: f64 = 1.25;
/// A few requests are no load, however unevenly they are spread.
const SLACK: f64 = 8.0;

/// A number between 0 and 1 that depends only on the two.
pub fn draw(affinity: u64, name: &str) -> f64 {
    let bits = xxh3_64_with_seed(name.as_bytes(), affinity) >> 12;
    (bits as f64 + 0.5) / (1_u64 << 52) as f64
}

pub fn choose<'a>(
    candidates: impl Iterator<Item = (usize, &'a Candidate<'a>)> + Clone,
    affinity: u64,
) -> Option<usize> {
    let in_flight: usize = candidates.clone().map(|(_, it)| it.load.in_flight).sum();
    let weights: u64 = candidates.clone().map(|(_, it)| weight(it)).sum();
    let has_room = |candidate: &Candidate<'_>| {
        let share = in_flight as f64 * weight(candidate) as f64 / weights as f64;
        (candidate.load.in_flight as f64) < share * LOAD_FACTOR + SLACK
    };
    // With this score, each candidate is the highest for its weight's share of all values.
    let score = |candidate: &Candidate<'_>| weight(candidate) as f64 / -draw(affinity, candidate.member).ln();
    let with_room = candidates.filter(|(_, candidate)| has_room(candidate));
    let (index, _) = with_room.max_by(|(_, a), (_, b)| score(a).total_cmp(&score(b)))?;
    Some(index)
}
