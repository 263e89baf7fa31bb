//! An operator's direct orders. Each changes the plan once, and planning then carries that out as safely as ever.

use crate::{
    Desired, Fleet, Observed, Plan, Reason, Refusal, Role, Time, Verdict,
    pass::{Pass, Slot},
};

#[derive(Clone, Debug)]
pub enum Command {
    /// From an active copy to a standby, or to a new copy if there is none. The best, unless they are named.
    FailOver { from: Option<String>, to: Option<String> },
    /// To a member that comes before an active copy's in `prefer`.
    FailBack,
}

pub fn obey(
    command: &Command,
    desired: Desired<'_>,
    plan: &Plan,
    fleet: &Fleet,
    observed: &Observed,
    now: Time,
) -> Result<Plan, Refusal> {
    let mut pass = Pass::judge(desired, plan, fleet, observed, now);
    match command {
        _ if desired.deleting => return Err(Refusal::new("Deleting", "the service is being deleted")),
        Command::FailOver { from, to } => pass.fail_over(from.as_deref(), to.as_deref())?,
        Command::FailBack => pass.fail_back_now()?,
    }
    Ok(pass.into_plan())
}

impl Pass<'_> {
    fn standbys_in_good_order(&self, is_chosen: impl Fn(&Slot<'_>) -> bool) -> Vec<usize> {
        let is_ready = |slot: &Slot<'_>| matches!(slot.verdict, Verdict::Serving | Verdict::Idle) && is_chosen(slot);
        self.ranked(|slot| slot.readiness_to_take_over().filter(|_| is_ready(slot)))
    }

    fn swap(&mut self, active: usize, standby: usize, reason: Reason) {
        self.slots[standby].assign(Role::Active, reason);
        self.slots[standby].copy.rests_until = None;
        self.slots[active].assign(Role::Standby, reason);
    }

    fn fail_over(&mut self, from: Option<&str>, to: Option<&str>) -> Result<(), Refusal> {
        let actives =
            self.ranked(|slot| (slot.holds_active_role() && from.is_none_or(|it| it == slot.member)).then_some(()));
        let active = match actives[..] {
            [only] => only,
            [] => return Err(Refusal::new("NotActive", "there is no such active copy")),
            _ => return Err(Refusal::new("SeveralActive", "several copies are active: name the one to leave")),
        };
        match (self.standbys_in_good_order(|slot| to.is_none_or(|it| it == slot.member)).first(), to) {
            (Some(&standby), _) => self.swap(active, standby, Reason::ManualFailover),
            (None, Some(to)) => {
                return Err(Refusal::new("NoReadyStandby", format!("{to} has no standby that is ready")));
            }
            (None, None) => {
                self.replacement()?;
                self.slots[active].evict(Reason::ManualFailover);
            }
        }
        Ok(())
    }

    fn fail_back_now(&mut self) -> Result<(), Refusal> {
        let nothing_better = || {
            Refusal::new("NothingPreferred", "no member that is ready comes before the active one in placement.prefer")
        };
        let active = self.ranked(|slot| slot.holds_active_role().then_some(())).pop().ok_or_else(nothing_better)?;
        let preference = self.slots[active].preference;
        let better = self.standbys_in_good_order(|slot| slot.preference < preference);
        match better.into_iter().min_by_key(|index| self.slots[*index].preference) {
            Some(standby) => self.swap(active, standby, Reason::FailedBack),
            None => {
                self.replacement()
                    .ok()
                    .filter(|(member, _)| self.preference(member) < preference)
                    .ok_or_else(nothing_better)?;
                // A standby would take the role, and the preferred member only the standby's place.
                if self.desired.spec.placement.standby.count > 0 {
                    return Err(nothing_better());
                }
                self.slots[active].evict(Reason::FailedBack);
            }
        }
        Ok(())
    }
}
