//! One pass over a RayService that is not suspended: check both RayClusters, decide, and carry it out.

use anyhow::Result;
use jiff::Timestamp;
use kube::ResourceExt;
use rayfleet_reasons::member::{NormalEvent, UnhealthyReason, WarningEvent};
use rayfleet_resources::ray::{RayCluster, RayService, healing::Healing};
use rayfleet_startup::{step, traces};
use serde_json::json;
use tracing::{Instrument, Span};

use super::{
    Memory, Reconciler,
    cast::{Cast, Goal, Member},
    children,
    decide::{self, Remedy, Switch},
    heads::{Charge, HeadLink},
    health::{Ailment, Health},
    is_serve_service,
    record::Record,
    status::Seen,
    submission::Submission,
};
use crate::{
    kubernetes::{ensure, key_of, write},
    ray_cluster::blueprint::Blueprint,
};

pub struct Pass<'a> {
    pub reconciler: &'a Reconciler,
    pub service: &'a RayService,
    pub healing: Healing,
    /// Nothing if the spec is invalid.
    pub goal: Option<&'a Goal>,
    pub cast: Cast,
    /// Of all its RayClusters, those being deleted too, as they were when `cast` was made.
    pub taken_names: Vec<String>,
}

/// One of the two RayClusters that are looked after.
pub struct Tended {
    index: usize,
    submission: Option<Submission>,
    health: Health,
}

/// The active RayCluster, and the wanted one if that is another.
pub struct Checked {
    active: Option<Tended>,
    pending: Option<Tended>,
}

impl Pass<'_> {
    /// Nothing while it is too early to tell how the active RayCluster is.
    pub async fn check(&mut self, memory: &mut Memory) -> Option<Checked> {
        let Cast { active, wanted, .. } = self.cast;
        let pending = wanted.filter(|wanted| Some(*wanted) != active);
        let mut take = |index: usize| (index, std::mem::take(&mut memory.of(&self.cast.members[index].cluster).head));
        let mut links = [active.map(&mut take), pending.map(&mut take)];
        let [of_active, of_pending] = &mut links;
        let (active, pending) =
            tokio::join!(self.tend(of_active.as_mut(), false), self.tend(of_pending.as_mut(), true));
        for (index, link) in links.into_iter().flatten() {
            let member = &mut self.cast.members[index];
            link.receipt.iter().for_each(|receipt| member.record.receipt.clone_from(receipt));
            let memory = memory.of(&member.cluster);
            // Time in which no agent was there to give it its config is not held against it.
            if !std::mem::replace(&mut memory.is_watched, true) && member.record.receipt.is_empty() {
                member.record.unwell_since = None;
            }
            memory.head = link;
        }
        (active.is_some() == self.cast.active.is_some()).then_some(Checked { active, pending })
    }

    async fn tend(&self, link: Option<&mut (usize, HeadLink)>, is_pending: bool) -> Option<Tended> {
        let (index, link) = link?;
        let Member { cluster, record, .. } = &self.cast.members[*index];
        let submission = self.cast.submission_for(*index, self.goal).filter(|_| record.given_up.is_none());
        let (service, healing, receipt) = (self.service, &self.healing, &record.receipt);
        let charge = Charge { service, healing, cluster, submission: submission.as_ref(), receipt, is_pending };
        let health = match self.reconciler.tend(&charge, link).await {
            // A RayCluster that has never answered has nothing to be given the benefit of the doubt for.
            None if is_pending || !record.has_served => {
                let ailment = Ailment::starting(UnhealthyReason::HeadNotReady, "the dashboard does not answer yet");
                Health { cluster: cluster.name_any(), ailment: Some(ailment), ..Health::default() }
            }
            health => health?,
        };
        Some(Tended { index: *index, submission, health })
    }

    /// Whatever fails, `seen` says how things stand.
    pub async fn act(&mut self, Checked { active, pending }: Checked, seen: &mut Seen) -> Result<()> {
        let now = Timestamp::now();
        // With the active one deleted, the other has room at last, and its time starts now.
        if let (None, Some(pending)) = (&active, &pending) {
            self.cast.members[pending.index].record.unwell_since = None;
        }
        for (tended, is_active) in active.iter().map(|it| (it, true)).chain(pending.iter().map(|it| (it, false))) {
            let record = &mut self.cast.members[tended.index].record;
            if record.given_up.is_none() {
                decide::take_note(record, tended.submission.as_ref(), &tended.health, is_active, now);
            }
        }
        // As in KubeRay, a first RayCluster is pending until it works, although its Services are already there.
        let has_served = |tended: &&Tended| self.cast.members[tended.index].record.has_served;
        seen.active = active.as_ref().filter(has_served).map(|active| active.health.clone());
        let unproven = active.as_ref().filter(|active| !has_served(active));
        seen.pending = pending.as_ref().or(unproven).map(|pending| pending.health.clone());
        let Some(goal) = self.goal else {
            return self.save(active.as_ref()).await;
        };

        let wanted = pending.as_ref().or(active.as_ref()).filter(|tended| Some(tended.index) == self.cast.wanted);
        let remedy = wanted.map_or(Remedy::Wait, |wanted| self.choose_remedy(wanted, goal, seen, now));
        let switch = match (&active, &pending) {
            (_, None) => Switch::NotYet,
            (None, Some(_)) => Switch::NothingToLose,
            (Some(_), Some(_)) if remedy != Remedy::Wait => Switch::NotYet,
            (Some(old), Some(new)) => {
                let switch = decide::switch(
                    (&self.cast.members[old.index].record, &old.health),
                    &new.health,
                    &self.healing,
                    now,
                );
                // It has no request that is worth waiting for.
                self.cast.members[old.index].record.has_served &= switch != Switch::NothingToLose;
                let record = &mut self.cast.members[new.index].record;
                record.has_served |= switch == Switch::Ready;
                record.unwell_since.take_if(|_| switch == Switch::NothingToLose);
                switch
            }
        };

        // Records first: each says what may be done to its RayCluster once the Services have moved.
        self.save(pending.as_ref()).await?;
        self.announce(&remedy, wanted.filter(|_| pending.is_some()), seen);
        self.save(active.as_ref()).await?;
        self.announce(&remedy, wanted.filter(|_| pending.is_none()), seen);
        let selected = pending.as_ref().filter(|_| switch != Switch::NotYet).or(active.as_ref());
        if self.cast.wanted.is_none() {
            self.create(goal, seen).await?;
        }
        if let Some(selected) = selected {
            self.select(selected.index).await?;
        }
        if switch == Switch::Ready {
            seen.active = seen.pending.take();
        }
        Ok(())
    }

    fn choose_remedy(&mut self, wanted: &Tended, goal: &Goal, seen: &mut Seen, now: Timestamp) -> Remedy {
        let Member { record, fits, .. } = &mut self.cast.members[wanted.index];
        let given_up = |record: &Record| {
            record.given_up.as_ref().map(|it| Ailment::starting(UnhealthyReason::StartupDeadlineExceeded, &it.because))
        };
        let remedy = match (given_up(record), &wanted.health.ailment) {
            (Some(ailment), _) => Remedy::Report(ailment),
            (None, Some(_)) => decide::remedy(record, &wanted.health, goal, &self.healing, seen.active.is_none(), now),
            (None, None) if *fits => Remedy::Wait,
            (None, None) => Remedy::Report(Ailment::starting(
                UnhealthyReason::UpgradeDisabled,
                "the change needs a new RayCluster, and upgradeStrategy.type is None. Delete the RayCluster to apply it",
            )),
        };
        seen.obstacle = match &remedy {
            Remedy::Report(ailment) => Some(ailment.clone()),
            _ => given_up(record),
        };
        remedy
    }

    fn announce(&self, remedy: &Remedy, wanted: Option<&Tended>, seen: &Seen) {
        let Some((wanted, ailment)) = wanted.zip(seen.ailment()) else { return };
        let (events, cluster) = (&self.reconciler.caches.events, &wanted.health.cluster);
        let reason = match remedy {
            Remedy::Rotated => WarningEvent::RotatingRayCluster,
            Remedy::GaveUp if seen.active.is_none() => WarningEvent::RayServiceInitializingTimeout,
            Remedy::GaveUp => WarningEvent::StartupDeadlineExceeded,
            Remedy::Wait | Remedy::Report(_) => return,
        };
        events.warning(self.service, reason, &format!("RayCluster {cluster}: {}", ailment.message));
    }

    /// Writes a RayCluster's record, and with it the edits that it can take in place.
    async fn save(&mut self, tended: Option<&Tended>) -> Result<()> {
        let Some(Tended { index, submission, .. }) = tended else { return Ok(()) };
        let goal = self.goal.filter(|_| self.cast.wanted == Some(*index));
        let Member { cluster, record, .. } = &mut self.cast.members[*index];
        let mut spec = cluster.spec.clone();
        if let Some((goal, build)) = goal.zip(record.build.as_mut()) {
            build.update(&goal.build, &self.service.spec.ray_cluster_config, &mut spec);
        }
        spec.suspend |= record.given_up.is_some();
        let before = Record::of(cluster);
        if before.as_ref() == Some(record) && spec == cluster.spec {
            return Ok(());
        }

        let is_new_config = before.is_none_or(|before| before.config != record.config);
        let config = submission.as_ref().filter(|_| is_new_config).map(|submission| &submission.config);
        let mut patch = json!({"metadata": {"annotations": record.annotations(config)}});
        let is_update = spec != cluster.spec;
        if is_update {
            patch["spec"] = json!({"workerGroupSpecs": spec.worker_group_specs, "suspend": spec.suspend});
        }
        let caches = &self.reconciler.caches;
        write::merge_if_unchanged(&caches.client, &**cluster, patch).await?;
        if is_update {
            caches.events.updated::<RayCluster>(self.service, &cluster.name_any());
        }
        Ok(())
    }

    /// The one place that points the Services at a RayCluster.
    async fn select(&mut self, index: usize) -> Result<()> {
        let (caches, cluster) = (&self.reconciler.caches, &self.cast.members[index].cluster);
        let blueprint = match Blueprint::of(cluster) {
            Err(_) if self.cast.active == Some(index) && self.cast.wanted != Some(index) => return Ok(()),
            blueprint => blueprint?,
        };
        let [head, serve] = children::stable_services(self.service, &blueprint);
        let serve_key = ensure::key(&serve);
        ensure::service(caches, self.service, head).await?;
        let has_changed = ensure::service(caches, self.service, serve).await?;
        if let Some(old) = self.cast.active.replace(index).filter(|old| has_changed && *old != index) {
            let (old, new) = (self.cast.members[old].cluster.name_any(), cluster.name_any());
            caches.events.normal(
                self.service,
                NormalEvent::SwitchedRayCluster,
                &format!("Switched from RayCluster {old} to {new}"),
            );
        }
        // One whose name in the spec has changed.
        ensure::prune_services(caches, self.service, |it| is_serve_service(it) && key_of(it) != serve_key).await
    }

    async fn create(&self, goal: &Goal, seen: &mut Seen) -> Result<()> {
        let (caches, record) = (&self.reconciler.caches, self.cast.heir(goal));
        let name = children::cluster_name(self.service, &record, &self.taken_names);
        let ailment = Some(Ailment::starting(UnhealthyReason::Initializing, "creating the RayCluster"));
        seen.pending = Some(Health { cluster: name.clone(), ailment, ..Health::default() });
        let cluster = children::cluster(self.service, &name, &record, &goal.submission.config);
        let span = step!(&traces::traceparent(&Span::current()), "create RayCluster", ray_cluster = name);
        if write::create_if_absent::<RayCluster>(&caches.client, &cluster).instrument(span).await? {
            caches.events.created::<RayCluster>(self.service, &name);
        }
        Ok(())
    }
}
