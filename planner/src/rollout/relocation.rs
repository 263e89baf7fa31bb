//! Rolls out by starting the new revision in another member, so that none needs capacity for two RayClusters.

use crate::{
    CopyReason, Eviction, Lifecycle, PlannedCopy, Refusal, Relocation, Update, Verdict,
    decision::{CopyChange, Decision, Decisions},
    placement::candidates::{self, Destination, WithoutRoom},
    view::{CopyView, View},
};

/// Places the copy that will take the place of `source`.
pub(super) fn start<'a>(view: &View<'a>, source: &CopyView<'a>) -> Decision<'a> {
    match candidates::destination(view, view.target_revision(), WithoutRoom::Wait) {
        Ok(Destination { member, revision, room }) => {
            let lifecycle = Lifecycle::Relocating(Relocation {
                from: source.member.clone(),
                step: 0,
            });
            let update = Update::Deploying { is_vacating: false };
            let copy = PlannedCopy::new(lifecycle, update, CopyReason::Relocating, revision, 100);
            Decision::Place(member, PlannedCopy { room, ..copy }.into())
        }
        Err(refusal) => Decision::ReportStalled(Refusal::CannotRelocate { cause: refusal.into() }),
    }
}

/// The copy that is relocating, and its relocation. A service has at most one at a time.
pub fn current<'v, 'a>(view: &'v View<'a>) -> Option<(&'v CopyView<'a>, &'v Relocation)> {
    view.copies.iter().find_map(|copy| Some((copy, copy.relocation()?)))
}

/// Ends a relocation that has passed its last step, or has lost its point.
pub fn finish<'a>(view: &View<'a>) -> Decisions<'a> {
    let mut decisions = Decisions::none();
    let Some((copy, relocation)) = current(view) else {
        return decisions;
    };
    if copy.revision != view.target_revision() || copy.health.given_up || !copy.is_eligible {
        decisions.change(copy, CopyChange::Evict(Eviction::RelocationAbandoned));
        return decisions;
    }
    let source = view.copy_in(&relocation.from);
    let Some(source) = source.filter(|source| view.is_in_rollout(source) && source.verdict != Verdict::Lost) else {
        // With its source gone, the copy is an ordinary one that the service needs.
        decisions.change(copy, CopyChange::EndRelocation);
        return decisions;
    };
    if copy.is_proven() && copy.verdict == Verdict::Serving {
        let take_role = if source.is_active() {
            CopyChange::Promote
        } else {
            CopyChange::MakeStandby
        };
        decisions.change(source, CopyChange::Evict(Eviction::Relocated));
        decisions.change(copy, take_role(CopyReason::Relocated));
    }
    decisions
}
