//! The rules for what the core returns from each event.

use rayfleet_control_plane::core::{Effects, FleetState};
use rayfleet_proto::{Route, instruction::Action};

use crate::{
    runtime::load,
    service::{build_number, index_of, key},
    world::World,
};

/// Loading is slow, so only one generation in so many is loaded again.
const RELOAD_EVERY: u64 = 50;

pub fn check_observation(world: &World, effects: &Effects) {
    let is_empty = effects.transaction.is_empty()
        && effects.routes.is_empty()
        && effects.instructions.is_empty()
        && effects.cluster_instructions.is_empty()
        && effects.removed_members.is_empty()
        && effects.services.is_empty()
        && effects.identities.is_empty()
        && effects.probes.is_empty()
        && effects.events.is_empty()
        && !effects.ends_term;
    world.require(is_empty, "an observation has no effects");
    world.require(
        effects.reply.is_ok(),
        "the messages of a peer's newest session are accepted",
    );
}

/// For effects whose transaction has been committed, and that are about to be published.
pub fn check_step(world: &World, effects: &Effects) {
    world.require(
        effects.generation == world.store.contents.revision,
        "what is published has the store's generation",
    );
    world.require(!effects.ends_term, "no peer is ahead of the store");
    if let Some(term) = &world.term {
        world.require(
            matches_store(world, &term.state),
            "the core holds no plan or spec that the store does not",
        );
    }
    for (member, updates) in &effects.instructions {
        for (key, instruction) in updates {
            world.require(
                world.restore_mode.is_none() || instruction.is_none(),
                "in restore mode no agent is instructed",
            );
            if world.restore_mode.is_none() {
                let action = instruction
                    .as_ref()
                    .and_then(|traced| traced.value.to_message(key, "").action);
                check_action(world, index_of(&key.name), member, action);
            }
        }
    }
    for (key, route) in &effects.routes {
        if let Some(route) = route {
            check_route(world, index_of(&key.name), &route.value);
        }
    }
    if effects.generation.is_multiple_of(RELOAD_EVERY) && !effects.events.is_empty() {
        check_reload(world);
    }
}

pub fn check_reload(world: &World) {
    let state = load(&world.store, world.now);
    world.require(
        matches_store(world, &state),
        "a state that is loaded afresh has the same plans and specs",
    );
}

fn matches_store(world: &World, state: &FleetState) -> bool {
    let data = state.data();
    let services_match = world.store.services.iter().enumerate().all(|(index, stored)| {
        let held = data
            .services
            .get(&key(index))
            .map(|service| (&*service.record, &service.plan));
        held == stored.record.as_ref().map(|record| (record, &stored.plan))
    });
    services_match && data.fleet.is_frozen == world.store.is_frozen
}

fn check_action(world: &World, service: usize, member: &str, action: Option<Action>) {
    let stored = &world.store.services[service];
    let is_stored = match (action, stored.plan.copies.get(member)) {
        (None, None) => true,
        (Some(Action::Remove(_)), Some(copy)) => copy.is_removing(),
        (Some(Action::Run(run)), Some(copy)) => {
            !copy.is_removing()
                && (run.revision, run.capacity_percent, run.rebuild)
                    == (copy.revision.0, copy.capacity_percent, copy.rebuild)
                && build_number(&run.ray_service) == stored.builds[&copy.revision]
        }
        _ => false,
    };
    world.require(
        is_stored,
        format_args!("service {service}: {member} is told what the stored plan says"),
    );
}

fn check_route(world: &World, service: usize, route: &Route) {
    if world
        .store
        .contents
        .entries
        .contains_key(&format!("inherited/{}", key(service)))
    {
        return;
    }
    let plan = &world.store.services[service].plan;
    let planned = plan
        .copies
        .iter()
        .filter(|(_, copy)| copy.route().is_some())
        .map(|(name, copy)| (name.as_str(), plan.traffic_percent(copy)));
    let published = route
        .backends
        .iter()
        .map(|backend| (backend.member.as_str(), backend.weight));
    world.require(
        planned.eq(published),
        format_args!("service {service}: gateways are told what the stored plan says"),
    );
}
