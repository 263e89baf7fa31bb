//! What goes wrong, and what users and operators do meanwhile.

use rand::Rng;
use rayfleet_planner::command::{Command, execute};

use crate::{
    cluster::Cluster,
    service::{Quality, pick},
    world::{MEMBERS, SERVICES, World},
};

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
    Delete,
    TogglePause,
    ToggleFreeze,
    Cordon,
    Drain,
    FailOver,
    FailBack,
}

/// With how often each happens.
const EVENTS: [(Event, usize); 26] = [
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
    (Event::Delete, 1),
    (Event::TogglePause, 1),
    (Event::ToggleFreeze, 2),
    (Event::Cordon, 1),
    (Event::Drain, 3),
    (Event::FailOver, 2),
    (Event::FailBack, 2),
];

impl World {
    fn cluster(&mut self, member: &str) -> &mut Cluster {
        self.clusters.get_mut(member).expect("a known member")
    }

    pub fn suffer_something(&mut self) {
        let events: Vec<_> = EVENTS.iter().flat_map(|(event, times)| vec![*event; *times]).collect();
        // The same few members are hit most, so that they flap.
        let member = pick(&mut self.random, &["a", "a", "a", "b", "b", "c", "d", "e"]);
        let (event, index) = (pick(&mut self.random, &events), self.random.random_range(0..SERVICES));
        self.tell(|| format!("{event:?}, with member {member} and service {index}"));
        match event {
            Event::Kill => self.cluster(member).is_dead = true,
            Event::CutManagement => self.cluster(member).is_cut_from_control_plane = true,
            Event::CutData => self.cluster(member).is_cut_from_gateway = true,
            Event::CutEverything => {
                let cluster = self.cluster(member);
                (cluster.is_cut_from_control_plane, cluster.is_cut_from_gateway) = (true, true);
            }
            Event::CutMostMembers => {
                self.clusters.values_mut().take(4).for_each(|cluster| cluster.is_cut_from_control_plane = true);
                self.is_gateway_cut_off = self.random.random();
            }
            Event::BreakApplication => {
                self.cluster(member).copies.entry(index).and_modify(|copy| copy.is_broken = true);
            }
            Event::Jam => self.cluster(member).is_jammed = true,
            Event::SlowDown => self.cluster(member).is_slow = true,
            Event::LoseSecret => self.cluster(member).lacks_secret = true,
            Event::Mend => self.mend(member),
            Event::MendAll => self.mend_all(),
            Event::ToggleGatewayLink => self.is_gateway_cut_off ^= true,
            Event::ToggleControlPlane if !self.control_plane.is_dead => self.control_plane.is_dead = true,
            Event::ToggleControlPlane | Event::RestartControlPlane => self.restart_control_plane(),
            _ if self.control_plane.is_dead => {}
            _ => self.call_api(event, member, index),
        }
    }

    fn call_api(&mut self, event: Event, member: &str, index: usize) {
        let (service, control_plane) = (&mut self.services[index], &mut self.control_plane);
        control_plane.services[index].is_stale = true;
        match event {
            Event::Revise(quality) => {
                service.deleting = false;
                service.revise(quality, self.random.random());
            }
            Event::Resize => {
                let placement = &mut service.spec.placement;
                (placement.active, placement.standby.count) = pick(&mut self.random, &[(1, 0), (1, 1), (2, 0), (1, 2)]);
                service.generation += 1;
            }
            Event::Delete => service.deleting |= !control_plane.fleet.is_frozen,
            Event::TogglePause => service.paused ^= true,
            Event::ToggleFreeze => {
                control_plane.fleet.is_frozen ^= true;
                control_plane.services.iter_mut().for_each(|kept| kept.is_stale = true);
            }
            Event::Cordon => control_plane.change_member(member, |member| member.is_cordoned = true),
            Event::Drain => control_plane.change_member(member, |it| (it.is_cordoned, it.is_draining) = (true, true)),
            Event::FailOver => self.order(index, &Command::FailOver { from: None, to: None }),
            _ => self.order(index, &Command::FailBack),
        }
    }

    fn order(&mut self, index: usize, command: &Command) {
        let (kept, fleet) = (&self.control_plane.services[index], &self.control_plane.fleet);
        if let Ok(plan) = execute(command, self.services[index].desired(), &kept.plan, fleet, &kept.observed, self.now)
        {
            self.store(index, plan);
        }
    }

    fn restart_control_plane(&mut self) {
        self.control_plane.restart(self.now);
        self.clusters.values_mut().for_each(Cluster::end_session);
        // It plans once before anyone has connected.
        MEMBERS.iter().for_each(|member| self.control_plane.check_member(member, self.now));
        (0..SERVICES).for_each(|index| self.plan(index));
    }

    fn mend(&mut self, member: &str) {
        let cluster = self.clusters.get_mut(member).expect("a known member");
        (cluster.is_cut_from_control_plane, cluster.is_cut_from_gateway) = (false, false);
        (cluster.is_jammed, cluster.is_slow, cluster.lacks_secret) = (false, false, false);
        cluster.copies.values_mut().for_each(|copy| copy.is_broken = false);
        if cluster.is_dead {
            cluster.reboot(self.now, &mut self.random);
        }
        self.control_plane.change_member(member, |member| (member.is_cordoned, member.is_draining) = (false, false));
    }

    fn mend_all(&mut self) {
        MEMBERS.iter().for_each(|member| self.mend(member));
        self.is_gateway_cut_off = false;
        if self.control_plane.is_dead {
            self.restart_control_plane();
        }
    }

    /// A service that has nothing to go back to, or may not, gets a revision that works.
    pub fn end_all_faults(&mut self) {
        self.tell(|| "the faults end".to_owned());
        self.mend_all();
        self.control_plane.fleet.is_frozen = false;
        for (service, kept) in self.services.iter_mut().zip(&mut self.control_plane.services) {
            (service.paused, kept.is_stale) = (false, true);
            if kept.plan.revisions.good.is_none() || !service.spec.rollout.auto_rollback {
                service.revise(Quality::Good, false);
            }
        }
    }
}
