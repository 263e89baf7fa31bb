//! Copies whose pods wait for nodes. A node autoscaler adds a node only for a pod that is waiting.

use std::time::Duration;

use super::candidates::{self, WithoutRoom};
use crate::{
    CopyReason, Obstacle, Refusal, Room, Time,
    decision::{CopyChange, Decision, Decisions},
    view::{CopyView, TakeoverReadiness, View},
};

/// As long as the Kubernetes cluster autoscaler gives a node to appear.
pub const NODE_WAIT: Duration = Duration::from_secs(15 * 60);
/// A service that has left this many members for want of nodes moves only to one that has room.
const MAX_TRIED: usize = 3;

/// Where a copy that has been unschedulable `since` may go now. `None` if it is to stay.
pub fn may_move(
    view: &View<'_>,
    copy: &CopyView<'_>,
    since: Time,
    decisions: &mut Decisions<'_>,
) -> Option<WithoutRoom> {
    let app_after = view.desired.spec.failover.app_after.duration();
    if decisions.wait_until(since + app_after.max(NODE_WAIT), view.now) {
        let may_try_another = view.tried.len() < MAX_TRIED;
        return Some(if may_try_another {
            WithoutRoom::Wait
        } else {
            WithoutRoom::Refuse
        });
    }
    let may_go_to_room = match copy.room {
        Room::Seen => decisions.wait_until(since + app_after, view.now),
        Room::Declared => false,
        Room::Awaited => copy.preempts.is_empty() && shortage(view, copy).is_some(),
    };
    may_go_to_room.then_some(WithoutRoom::Refuse)
}

/// Why a copy that was placed without room has none yet. `None` if it has room, or was placed with some.
fn shortage(view: &View<'_>, copy: &CopyView<'_>) -> Option<Obstacle> {
    if !copy.awaits_room() {
        return None;
    }
    let obstacle = candidates::room(view, copy.member, copy.revision).err();
    obstacle.filter(|obstacle| matches!(obstacle, Obstacle::NoRoom { .. }))
}

/// `None` if the copy does not wait for room.
pub fn refusal(view: &View<'_>, copy: &CopyView<'_>) -> Option<Refusal> {
    Some(Refusal::AwaitsRoom {
        cause: Refusal::by(copy.member, shortage(view, copy)?).into(),
        is_preempting: !copy.preempts.is_empty(),
    })
}

/// An active copy that waits for nodes gives its role to a standby that has room.
pub fn swap_with_standbys<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let waiting = view.preferred_first(|copy| copy.holds_active_role() && shortage(view, copy).is_some());
    let standbys = view.ranked(|copy| {
        let readiness = copy.takeover_readiness();
        readiness.filter(|readiness| *readiness != TakeoverReadiness::AwaitingRoom && !copy.awaits_room())
    });
    for (waiting, standby) in waiting.into_iter().zip(standbys) {
        decisions.change(waiting, CopyChange::MakeStandby(CopyReason::Superseded));
        decisions.change(standby, CopyChange::Promote(CopyReason::Promoted));
    }
    decisions
}

/// Says which copies wait for room. Once none does and none is missing, any member may be tried again.
pub fn report<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    for copy in view.copies.iter().filter(|copy| copy.is_live()) {
        let Some(refusal) = refusal(view, copy) else { continue };
        let is_awaiting_agent = view.unplaced.as_ref().is_some_and(|it| it.awaited_member().is_some());
        if copy.is_relocating() {
            decisions.push(Decision::ReportStalled(refusal));
        } else if copy.in_service() && !is_awaiting_agent {
            decisions.push(Decision::ReportUnplaced(refusal));
        }
    }
    let is_unfinished =
        |copy: &CopyView<'_>| copy.room != Room::Seen || copy.placed_at.is_some() || copy.is_unschedulable();
    if !view.tried.is_empty() && !view.lacks_copies() && !view.waits_for_members() && !view.any(is_unfinished) {
        decisions.push(Decision::ForgetTried);
    }
    decisions
}
