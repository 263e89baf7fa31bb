//! What goes wrong, and what users and operators do meanwhile.

use rand::Rng;
use rayfleet_control_plane::{core::Command, store::records::MemberUse};
use rayfleet_planner::command;

use crate::{
    runtime::Crash,
    service::{Quality, Service, key, pick},
    world::{MEMBERS, World},
};

const SECONDS_OF_FAULTS: u32 = 300;

#[derive(Clone, Copy, Debug)]
enum Event {
    Kill,
    CutManagement,
    CutData,
    CutEverything,
    CutMostMembers,
    BreakApplication,
    Jam,
    SlowDown,
    LoseSecret,
    Mend,
    MendAll,
    ToggleGatewayLink,
    ToggleControlPlane,
    RestartControlPlane,
    Revise(Quality),
    Resize,
    ChangeLoad,
    Delete,
    TogglePause,
    Retry,
    ToggleFreeze,
    Cordon,
    Drain,
    FailOver,
    FailBack,
    Drill,
    DrillMember,
    StopDrill,
}

/// With how often each happens.
const EVENTS: [(Event, usize); 31] = [
    (Event::Kill, 10),
    (Event::CutManagement, 5),
    (Event::CutData, 4),
    (Event::CutEverything, 5),
    (Event::CutMostMembers, 1),
    (Event::BreakApplication, 5),
    (Event::Jam, 2),
    (Event::SlowDown, 3),
    (Event::LoseSecret, 2),
    (Event::Mend, 20),
    (Event::MendAll, 12),
    (Event::ToggleGatewayLink, 2),
    (Event::ToggleControlPlane, 1),
    (Event::RestartControlPlane, 4),
    (Event::Revise(Quality::Good), 10),
    (Event::Revise(Quality::Rejected), 3),
    (Event::Revise(Quality::CrashLoops), 2),
    (Event::Revise(Quality::AnswersWithErrors), 2),
    (Event::Resize, 3),
    (Event::ChangeLoad, 12),
    (Event::Delete, 1),
    (Event::TogglePause, 1),
    (Event::Retry, 2),
    (Event::ToggleFreeze, 2),
    (Event::Cordon, 1),
    (Event::Drain, 3),
    (Event::FailOver, 2),
    (Event::FailBack, 2),
    (Event::Drill, 6),
    (Event::DrillMember, 4),
    (Event::StopDrill, 1),
];

/// Panics if a rule is broken.
pub fn run(seed: u64, is_telling: bool) {
    let mut world = World::new(seed, is_telling, |random| {
        (0..random.random_range(2..=3))
            .map(|_| Service::random(random))
            .collect()
    });
    for cluster in world.clusters.values_mut() {
        cluster.spare_gpus = pick(&mut world.random, &[0, 0, 0, 1]);
        cluster.is_plain = world.random.random_bool(0.1);
    }
    let fault_rate = pick(&mut world.random, &[0.02, 0.05, 0.15]);
    // Few seeds have restores, since a frozen fleet does little else.
    let has_restores = world.random.random_bool(0.25);
    for _ in 0..SECONDS_OF_FAULTS {
        if world.random.random_bool(fault_rate / 10.0) {
            world.crash = Some(pick(&mut world.random, &[Crash::BeforeCommit, Crash::BeforePublishing]));
        }
        if world.random.random_bool(fault_rate) {
            world.suffer_something();
        }
        if has_restores {
            world.back_up_or_restore();
        }
        world.tick();
    }
    world.end_all_faults();
    world.settle_under_load();
    world.come_to_rest();
}

impl World {
    fn suffer_something(&mut self) {
        let events: Vec<_> = EVENTS.iter().flat_map(|(event, times)| vec![*event; *times]).collect();
        // The same few members are hit most, so that they flap.
        let member = pick(&mut self.random, &["a", "a", "a", "b", "b", "c", "d", "e"]);
        let event = pick(&mut self.random, &events);
        let service = self.random.random_range(0..self.services.len());
        self.tell(|| format!("{event:?}, with member {member} and service {service}"));
        match event {
            Event::Kill => self.cluster(member).is_dead = true,
            Event::CutManagement => self.cluster(member).is_cut_from_control_plane = true,
            Event::CutData => self.cluster(member).is_cut_from_gateway = true,
            Event::CutEverything => {
                self.cluster(member).is_cut_from_control_plane = true;
                self.cluster(member).is_cut_from_gateway = true;
            }
            Event::CutMostMembers => {
                self.clusters
                    .values_mut()
                    .take(4)
                    .for_each(|cluster| cluster.is_cut_from_control_plane = true);
                self.gateway.is_cut_off = self.random.random();
            }
            Event::BreakApplication => self.break_application(member, service),
            Event::Jam => self.cluster(member).is_jammed = true,
            Event::SlowDown => self.cluster(member).is_slow = true,
            Event::LoseSecret => self.cluster(member).lacks_secret = true,
            Event::ChangeLoad => self.services[service].load = pick(&mut self.random, &[1, 3, 6, 6, 11, 30]),
            Event::Mend => self.mend(member),
            Event::MendAll => self.mend_all(),
            Event::ToggleGatewayLink => self.gateway.is_cut_off ^= true,
            Event::ToggleControlPlane if self.term.is_some() => self.stop_control_plane(),
            Event::ToggleControlPlane | Event::RestartControlPlane => self.restart_control_plane(),
            _ if self.term.is_none() => {}
            Event::Revise(quality) => {
                let restarts_replicas = self.random.random();
                self.revise(service, quality, restarts_replicas);
            }
            Event::Resize => {
                let (active, standbys) = pick(&mut self.random, &[(1, 0), (1, 1), (2, 0), (1, 2)]);
                self.resize(service, active, standbys);
            }
            Event::Delete => self.delete(service),
            Event::TogglePause => self.set_paused(service, !self.is_paused(service)),
            Event::Retry => self.retry(service),
            Event::ToggleFreeze if self.restore_mode.is_some() => self.try_to_finish_restore(),
            Event::ToggleFreeze => self.insist(Command::SetFrozen(!self.store.is_frozen)),
            Event::Cordon => self.set_use(member, MemberUse::Cordoned),
            Event::Drain => self.set_use(member, MemberUse::Draining),
            Event::FailOver => self.move_traffic(service, command::Command::FailOver { from: None, to: None }),
            Event::FailBack => self.move_traffic(service, command::Command::FailBack),
            Event::Drill => self.drill(service),
            Event::DrillMember => drop(self.command(Command::StartMemberDrill(member.into()))),
            Event::StopDrill => drop(self.command(Command::StopDrill(key(service)))),
        }
    }

    fn back_up_or_restore(&mut self) {
        if self.random.random_bool(0.015) {
            self.tell(|| "a backup is taken".to_owned());
            self.take_backup();
        } else if self.random.random_bool(0.01) {
            self.tell(|| "the backup is restored, if there is one".to_owned());
            self.restore();
        } else if self.random.random_bool(0.05) {
            self.try_to_finish_restore();
        }
    }

    pub fn break_application(&mut self, member: &str, service: usize) {
        self.cluster(member)
            .copies
            .entry(service)
            .and_modify(|copy| copy.is_broken = true);
    }

    pub fn mend(&mut self, member: &str) {
        self.clusters
            .get_mut(member)
            .expect("a known member")
            .mend(self.now, &mut self.random);
        self.set_use(member, MemberUse::Open);
    }

    fn mend_all(&mut self) {
        if self.term.is_none() {
            self.restart_control_plane();
        }
        MEMBERS.iter().for_each(|member| self.mend(member));
        self.gateway.is_cut_off = false;
    }

    /// Users repeat what a crash or a restore may have undone. A service that has nothing to go back to, or may not,
    /// gets a revision that works.
    pub fn end_all_faults(&mut self) {
        self.tell(|| "the faults end".to_owned());
        self.crash = None;
        self.mend_all();
        if self.restore_mode.is_some() {
            self.tick();
            self.try_to_finish_restore();
        }
        self.insist(Command::SetFrozen(false));
        for service in 0..self.services.len() {
            if self.services[service].is_deleted {
                self.delete(service);
                continue;
            }
            // Scheduled drills would never let it rest.
            self.services[service].settings["drill"].take();
            self.apply(service);
            self.set_paused(service, false);
            let stored = &self.store.services[service];
            let rolls_back = stored
                .record
                .as_ref()
                .is_some_and(|record| record.spec.rollout.auto_rollback);
            if stored.plan.revisions.good.is_none() || !rolls_back {
                self.revise(service, Quality::Good, false);
            }
        }
        self.delete_unknown_copies();
    }
}
