//! The condition `Resumable`: whether a service's engines continue a chat answer, by what gateways have found.

use rayfleet_proto::Continuation;

use super::Service;
use crate::reasons::Resumption;

/// `None` unless the service resumes streams. The worst of the revisions that run decides.
pub fn resumption(service: &Service) -> Option<Resumption> {
    if !service.open_ai.as_ref()?.resume_streams {
        return None;
    }
    let copies = service.plan.copies.values().filter(|copy| !copy.is_draining());
    let revisions = copies.map(|copy| copy.revision);
    let has_found = |revision, continuation| service.observations.has_found(revision, continuation);
    if let Some(revision) = revisions.clone().find(|it| has_found(*it, Continuation::StartsAfresh)) {
        return Some(Resumption::EngineStartsAfresh { revision });
    }
    let newest = revisions.clone().max().unwrap_or(service.record.revision);
    let unproven = revisions
        .chain([newest])
        .find(|it| !has_found(*it, Continuation::Continues));
    Some(match unproven {
        None => Resumption::EngineContinues,
        Some(revision) if has_found(revision, Continuation::Inconclusive) => Resumption::CheckInconclusive { revision },
        Some(revision) => Resumption::NotChecked { revision },
    })
}
