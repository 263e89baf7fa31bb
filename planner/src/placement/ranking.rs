//! The order in which members are tried for a new copy.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    iter,
};

use rayfleet_resources::names::MemberName;

use crate::{
    fleet::{Expense, Members},
    view::{NOT_PREFERRED, View},
};

/// Lower is better, and the first field that differs decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MemberRank<'a> {
    /// The member's place in `prefer`.
    preference: usize,
    /// How many of the service's copies are in members with the same value of the `spreadBy` label.
    copies_in_same_domain: usize,
    /// Other services are placed while this one waits for a member's agent, and it must not switch each time.
    is_not_awaited: bool,
    expense: Expense,
    name: &'a MemberName,
}

/// The members without a copy of the service, in the order of [`MemberRank`].
///
/// In a large fleet one of the first few will do, so this does not rank them all. It visits the members in an order
/// that is right but for the spread, and holds back only those that the spread puts later.
pub fn free_members<'a>(view: &View<'a>) -> impl Iterator<Item = &'a MemberName> {
    let members = &view.fleet.members;
    let placement = &view.desired.spec.placement;
    let awaited = view
        .fleet
        .pending
        .get(view.desired.key)
        .and_then(|pending| members.name(&pending.member));
    let domain = move |name: &str| members.get(name)?.labels.get(&placement.spread_by);
    let counted = view.copies.iter().filter(|copy| copy.is_counted());
    let mut copies_by_domain = BTreeMap::<_, usize>::new();
    for used in counted.filter_map(|copy| domain(copy.member)) {
        *copies_by_domain.entry(used).or_default() += 1;
    }
    let fewest_copies = fewest_copies_in_a_domain(members, &placement.spread_by, &copies_by_domain);
    let rank = move |(name, expense): (&'a MemberName, Expense)| MemberRank {
        preference: view.preference(name),
        copies_in_same_domain: domain(name)
            .and_then(|own| copies_by_domain.get(own))
            .copied()
            .unwrap_or(0),
        is_not_awaited: Some(name) != awaited,
        expense,
        name,
    };

    let with_expense = |name: &'a MemberName| (name, members.expense(name));
    let first_mentions = placement
        .prefer
        .iter()
        .enumerate()
        .filter(|(place, name)| view.preference(name) == *place);
    let preferred = first_mentions
        .filter_map(|(_, name)| members.name(name))
        .map(with_expense);
    let not_awaited = members.by_expense().filter(move |(name, _)| Some(*name) != awaited);
    let others = awaited.map(with_expense).into_iter().chain(not_awaited);
    let others = others.filter(|(name, _)| view.preference(name) == NOT_PREFERRED);
    let mut unvisited = preferred
        .chain(others)
        .filter(|(name, _)| view.copy_in(name).is_none())
        .map(rank)
        .fuse();

    let mut held_back = BinaryHeap::new();
    iter::from_fn(move || {
        for rank in unvisited.by_ref() {
            if rank.preference != NOT_PREFERRED || rank.copies_in_same_domain == fewest_copies {
                return Some(rank.name);
            }
            held_back.push(Reverse(rank));
        }
        held_back.pop().map(|Reverse(rank)| rank.name)
    })
}

/// No member can do better for the spread, so one that does as well need not wait for the others.
fn fewest_copies_in_a_domain(members: &Members, label: &str, copies_by_domain: &BTreeMap<&String, usize>) -> usize {
    let in_used_domains = copies_by_domain
        .keys()
        .map(|domain| members.count_with_label(label, domain));
    if in_used_domains.sum::<usize>() < members.count() {
        return 0;
    }
    copies_by_domain.values().copied().min().unwrap_or(0)
}
