//! Chooses a copy for a request. The choice is a pure function of the candidates, the request and a random source.

mod affinity;
mod candidate;
#[cfg(test)]
pub mod tests;

use rand::Rng;
use rayfleet_proto::Tier;

pub use self::candidate::{Candidate, CopyState, Load, RAMP_UP_TIME, Signals};
use crate::routing::RequestAttributes;

pub struct Balancer<'a> {
    pub candidates: &'a [Candidate<'a>],
    /// `None` if the gateway has no region, or the route's weights must be followed exactly.
    pub locality: Option<Locality<'a>>,
}

/// Keeps requests in one region while its copies have room.
#[derive(Clone, Copy)]
pub struct Locality<'a> {
    pub region: &'a str,
    /// A copy with this many requests in flight has no room.
    pub spill_above: usize,
}

/// What a request's earlier attempts say of a candidate.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Eligibility {
    Preferred,
    /// Chosen only if no preferred candidate is in as good a state.
    Avoided,
    Excluded,
}

/// Only the candidates of the lowest rank are chosen from. The fields are in order of importance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    confidence: Confidence,
    eligibility: Eligibility,
    room: Room,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    Some,
    Full,
    /// The plan wants no request there, so the copy takes no overflow.
    LastResort,
}

impl Room {
    fn of(candidate: &Candidate<'_>) -> Self {
        if candidate.is_last_resort() {
            Self::LastResort
        } else if candidate.load.is_full() {
            Self::Full
        } else {
            Self::Some
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Confidence {
    Good,
    Suspect,
    Unknown,
    /// When every copy looks bad, one that still takes connections is better than none.
    TakesConnections,
    /// Its replicas may be dead, and its proxy would then never answer.
    Doubted,
    /// An error is all but certain.
    Failing,
}

fn weight(candidate: &Candidate<'_>) -> u64 {
    candidate.weight.max(1).into()
}

fn tier_order(candidate: &Candidate<'_>) -> (Tier, u32) {
    (candidate.tier, candidate.overflow_rank)
}

impl Balancer<'_> {
    /// Whether there are candidates, and none of them has a port for the request.
    pub fn lacks_port_for(&self, request: &RequestAttributes) -> bool {
        !self.candidates.is_empty() && !self.candidates.iter().any(|candidate| candidate.has_port(request))
    }

    /// The index of the chosen candidate, or `None` if none is usable. The state decides first, then the eligibility,
    /// the room, the tier, the affinity or else the region, and the weights.
    pub fn choose(
        &self,
        request: &RequestAttributes,
        eligibility: impl Fn(&Candidate<'_>) -> Eligibility,
        rng: &mut impl Rng,
    ) -> Option<usize> {
        // A suspect keeps every second request, by chance, so that it and another copy see the same traffic.
        let has = |state| {
            self.candidates
                .iter()
                .any(|it| it.state == state && !it.is_last_resort())
        };
        let avoids_suspects = has(CopyState::Suspect) && has(CopyState::Healthy) && rng.random();
        let rank = |candidate: &Candidate<'_>| {
            let eligibility = eligibility(candidate);
            if eligibility == Eligibility::Excluded || !candidate.suits(request) {
                return None;
            }
            Some(Rank {
                confidence: self.confidence(candidate.state, avoids_suspects)?,
                eligibility,
                room: Room::of(candidate),
            })
        };
        let best = self.candidates.iter().filter_map(rank).min()?;
        let is_best = |candidate: &Candidate<'_>| rank(candidate) == Some(best);

        if best.room == Room::Full {
            return self.shortest_queue(is_best);
        }
        let chosen = self.choose_by_tier(request, is_best, rng)?;
        let load = self.candidates[chosen].load;
        // Requests that belong together return together.
        let mut is_within_ramp = || match request.affinity {
            Some(affinity) => affinity::draw(affinity, "") < load.ramp(),
            None => rng.random_bool(load.ramp()),
        };
        if !load.is_ramping_up() || is_within_ramp() {
            return Some(chosen);
        }
        let can_stand_in = |candidate: &Candidate<'_>| {
            is_best(candidate)
                && matches!(candidate.tier, Tier::Primary | Tier::Standby)
                && !candidate.load.is_ramping_up()
        };
        self.choose_by_tier(request, can_stand_in, rng).or(Some(chosen))
    }

    /// `None` if a copy in this state must get no request.
    fn confidence(&self, state: CopyState, avoids_suspects: bool) -> Option<Confidence> {
        let has_warm_standby = || self.candidates.iter().any(|candidate| candidate.tier == Tier::Asleep);
        match state {
            CopyState::Suspect if avoids_suspects => Some(Confidence::Suspect),
            CopyState::Healthy | CopyState::Suspect => Some(Confidence::Good),
            CopyState::Unprobed => Some(Confidence::Unknown),
            // A certain error is worse than waiting for a standby to wake.
            CopyState::Erroring if has_warm_standby() => None,
            CopyState::Ejected | CopyState::Slow => Some(Confidence::TakesConnections),
            CopyState::Doubted => Some(Confidence::Doubted),
            CopyState::Erroring | CopyState::Outlier => Some(Confidence::Failing),
            CopyState::Down | CopyState::Asleep => None,
        }
    }

    /// Among copies that are all full, the one with the fewest requests for its size.
    fn shortest_queue(&self, is_allowed: impl Fn(&Candidate<'_>) -> bool) -> Option<usize> {
        let fullness = |load: Load| (load.in_flight + 1) * 100 / load.limit.unwrap_or(0).max(1);
        let allowed = self
            .candidates
            .iter()
            .enumerate()
            .filter(|(_, candidate)| is_allowed(candidate));
        let (index, _) = allowed.min_by_key(|(_, candidate)| (fullness(candidate.load), tier_order(candidate)))?;
        Some(index)
    }

    fn choose_by_tier(
        &self,
        request: &RequestAttributes,
        is_allowed: impl Fn(&Candidate<'_>) -> bool,
        rng: &mut impl Rng,
    ) -> Option<usize> {
        let allowed = self
            .candidates
            .iter()
            .enumerate()
            .filter(|(_, candidate)| is_allowed(candidate));
        let best_tier = allowed.clone().map(|(_, candidate)| tier_order(candidate)).min()?;
        let in_tier = allowed.filter(|(_, candidate)| tier_order(candidate) == best_tier);
        match (request.affinity, self.locality) {
            (Some(affinity), _) => affinity::choose(in_tier, affinity),
            (None, Some(locality)) => choose_by_region(in_tier, locality, rng),
            (None, None) => choose_by_weight(in_tier, rng),
        }
    }
}

fn choose_by_region<'a>(
    candidates: impl Iterator<Item = (usize, &'a Candidate<'a>)> + Clone,
    locality: Locality<'_>,
    rng: &mut impl Rng,
) -> Option<usize> {
    let local = candidates
        .clone()
        .filter(|(_, candidate)| candidate.region == locality.region);
    if local.clone().next().is_none() {
        return choose_by_weight(candidates, rng);
    }
    let with_room = local.filter(|(_, Candidate { load, .. })| load.in_flight < locality.spill_above);
    choose_by_weight(with_room, rng).or_else(|| least_loaded(candidates))
}

fn least_loaded<'a>(candidates: impl Iterator<Item = (usize, &'a Candidate<'a>)>) -> Option<usize> {
    let relative_load = |candidate: &Candidate<'_>| candidate.load.in_flight as u64 * 100 / weight(candidate);
    let (index, _) = candidates.min_by_key(|(_, candidate)| relative_load(candidate))?;
    Some(index)
}

/// rand's own weighted choice would allocate for each request.
fn choose_by_weight<'a>(
    candidates: impl Iterator<Item = (usize, &'a Candidate<'a>)>,
    rng: &mut impl Rng,
) -> Option<usize> {
    let mut chosen = None;
    let mut total = 0;
    for (index, candidate) in candidates {
        total += weight(candidate);
        // Each candidate replaces the choice so far with a probability of its share of the weights so far.
        if chosen.is_none() || rng.random_range(0..total) < weight(candidate) {
            chosen = Some(index);
        }
    }
    chosen
}
