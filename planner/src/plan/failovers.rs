//! A service's drills and real failovers: those under way, and the reports of the last ones.

use rayfleet_resources::names::{MemberName, RevisionNumber};
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::{
    RequestCounts, Time,
    reasons::{FailoverResult, FailoverStep},
};

/// Of drills, and of real failovers.
const MAX_REPORTS_OF_EACH_KIND: usize = 10;
const MAX_MESSAGE_BYTES: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failovers {
    pub drill: Option<Box<Failover>>,
    pub real: Option<Box<Failover>>,
    /// In the order in which they ended.
    pub reports: Vec<Failover>,
    /// When the last drill passed.
    pub proven_at: Option<Time>,
    /// The last drill that failed, unless one with its stand-ins has passed since.
    pub(crate) failed_drill: Option<Box<Failover>>,
    /// When the last scheduled drill began.
    pub(crate) scheduled_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// `None` for a real failover.
    pub order: Option<DrillOrder>,
    pub revision: RevisionNumber,
    /// The member whose copy has failed, or is treated as lost.
    pub lost: MemberName,
    /// The members whose copies take its traffic.
    pub stand_ins: Vec<MemberName>,
    pub began: Time,
    /// Each step that has ended, with the time of its end.
    pub steps: Vec<(FailoverStep, Time)>,
    /// The step that is under way, or else the last one.
    pub step: FailoverStep,
    /// A drill has its result before it puts everything back.
    pub result: FailoverResult,
    pub message: String,
    /// Filled in at the end.
    pub requests: RequestCounts,
    #[serde(default, skip_serializing_if = "is_default")]
    pub counts_are_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DrillOrder {
    /// Empty for a scheduled drill.
    pub actor: String,
    /// Every service that has traffic in the member is drilled at once.
    pub is_of_member: bool,
}

impl Failover {
    pub(crate) fn begin(order: Option<DrillOrder>, revision: RevisionNumber, lost: &MemberName, now: Time) -> Self {
        Self {
            order,
            revision,
            lost: lost.clone(),
            stand_ins: Vec::new(),
            began: now,
            steps: Vec::new(),
            step: FailoverStep::Start,
            result: FailoverResult::Running,
            message: String::new(),
            requests: RequestCounts::default(),
            counts_are_partial: false,
        }
    }

    /// When the present step began. In a report, that is when the last one ended.
    pub fn since(&self) -> Time {
        self.steps.last().map_or(self.began, |(_, ended)| *ended)
    }

    /// Each step that has ended, with how many milliseconds it took.
    pub fn durations(&self) -> impl Iterator<Item = (FailoverStep, u64)> {
        let starts = [self.began]
            .into_iter()
            .chain(self.steps.iter().map(|(_, ended)| *ended));
        let steps = self.steps.iter().zip(starts);
        steps.map(|((step, ended), start)| (*step, ended.0.saturating_sub(start.0)))
    }

    pub(crate) fn enter(&mut self, step: FailoverStep, now: Time) {
        self.steps.push((self.step, now));
        self.step = step;
    }

    pub(crate) fn conclude(&mut self, result: FailoverResult, mut message: String) {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        (self.result, self.message) = (result, message);
    }
}

impl Failovers {
    /// `None` once the drill has its result.
    pub fn running_drill(&self) -> Option<&Failover> {
        self.drill
            .as_deref()
            .filter(|drill| drill.result == FailoverResult::Running)
    }

    /// Ends the last step of a drill or a real failover, and keeps its report.
    pub(crate) fn file(&mut self, mut report: Failover, requests: RequestCounts, now: Time) {
        report.enter(report.step, now);
        report.requests = requests;
        let is_drill = report.order.is_some();
        if is_drill {
            self.drill = None;
        } else {
            self.real = None;
        }
        self.reports.push(report);
        let is_alike = |other: &Failover| other.order.is_some() == is_drill;
        if self.reports.iter().filter(|other| is_alike(other)).count() > MAX_REPORTS_OF_EACH_KIND
            && let Some(oldest) = self.reports.iter().position(is_alike)
        {
            self.reports.remove(oldest);
        }
    }
}
