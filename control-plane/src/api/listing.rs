//! Lists and counts of services. They read the board, and not the coordinator's state.

use prost::Message;
use rayfleet_proto::*;
use rayfleet_resources::{fleet::Selector, names::ObjectKey};
use rayfleet_startup::join::Role;
use tonic::Status;

use super::{Api, invalid};
use crate::{access::Principal, fleet::Shown};

const USUAL_PAGE: u32 = 500;
const LARGEST_PAGE: u32 = 1000;
/// With the service that ends a page, this is below the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 2 << 20;
const MAX_SELECTOR_BYTES: usize = 4096;

/// Whether a list shows a namespace. An empty filter shows all of the caller's.
pub fn shows(caller: Principal, filter: String) -> Result<impl Fn(&str) -> bool + Send + Sync + 'static, Status> {
    if !filter.is_empty() {
        caller.require(Role::Viewer, &filter)?;
    }
    Ok(move |namespace: &str| matches(&filter, namespace) && caller.is_in(Role::Viewer, namespace))
}

/// An empty filter matches everything.
pub fn matches(filter: &str, value: &str) -> bool {
    filter.is_empty() || filter == value
}

pub fn chooser(
    selector: &str,
    member: String,
    phase: String,
) -> Result<impl Fn(&FleetService) -> bool + use<>, Status> {
    let selector = (selector.len() <= MAX_SELECTOR_BYTES).then_some(selector).ok_or_else(|| "is too long".to_owned());
    let selector =
        selector.and_then(str::parse::<Selector>).map_err(|cause| invalid(format!("label_selector: {cause}")))?;
    if !phase.is_empty() && !PHASES.contains(&&*phase) {
        return Err(invalid(format!("phase: must be one of {}", PHASES.join(", "))));
    }
    Ok(move |service: &FleetService| {
        service.metadata.as_ref().zip(service.status.as_ref()).is_some_and(|(metadata, status)| {
            selector.matches(&metadata.labels)
                && matches(&phase, &status.phase)
                && (member.is_empty() || status.copy(&member).is_some())
        })
    })
}

pub fn shown(service: &Shown, is_brief: bool) -> FleetService {
    if !is_brief {
        return service.whole();
    }
    let mut brief = service.without_spec();
    brief.metadata.iter_mut().for_each(|metadata| metadata.annotations.clear());
    brief
}

/// `BOOKMARK/NAMESPACE/NAME`: the first page's bookmark, and the last service that was sent.
fn read_page_token(token: &str) -> Result<(&str, ObjectKey), Status> {
    match token.split('/').collect::<Vec<_>>()[..] {
        [bookmark, namespace, name] => Ok((bookmark, ObjectKey::new(namespace, name))),
        _ => Err(invalid("page_token: must be the next_page_token of the page before")),
    }
}

impl Api {
    pub(super) fn list(
        &self,
        caller: Principal,
        request: ListServicesRequest,
        is_wanted: impl Fn(&FleetService) -> bool,
    ) -> Result<ListServicesResponse, Status> {
        let ListServicesRequest { namespace, label_selector, member, phase, brief, page_size, page_token } = request;
        let (shows, is_chosen) = (shows(caller, namespace)?, chooser(&label_selector, member, phase)?);
        let (first_bookmark, after) =
            (!page_token.is_empty()).then(|| read_page_token(&page_token)).transpose()?.unzip();
        let size = if page_size == 0 { USUAL_PAGE } else { page_size.min(LARGEST_PAGE) } as usize;
        let mut found = Vec::new();
        let bookmark = self.fleet.statuses.scan(after.as_ref(), |key, service| {
            found.extend((shows(&key.namespace) && is_chosen(service) && is_wanted(service)).then(|| service.clone()));
            found.len() <= size
        });
        let mut bytes = 0;
        let services = found.iter().take(size).map(|service| shown(service, brief)).take_while(|service| {
            let has_room = bytes < PAGE_BYTES;
            bytes += service.encoded_len();
            has_room
        });
        let services: Vec<_> = services.collect();
        let resume_token = first_bookmark.map_or_else(|| bookmark.to_string(), str::to_owned);
        let last = services.last().filter(|_| services.len() < found.len());
        let next_page_token = last.map(|last| format!("{resume_token}/{}", last.reference())).unwrap_or_default();
        Ok(ListServicesResponse { services, next_page_token, resume_token })
    }

    pub(super) async fn summary(&self, caller: Principal) -> Result<GetFleetSummaryResponse, Status> {
        let (members, gateway_replicas) =
            self.fleet.with(|fleet| Ok((fleet.all_members(), fleet.live_gateways()))).await?;
        let mut summary = GetFleetSummaryResponse { gateway_replicas, frozen: members.frozen, ..Default::default() };
        for member in members.members {
            summary.free_gpus =
                summary.free_gpus.saturating_add(if member.state == "Ready" { member.free_gpus } else { 0 });
            *summary.members.entry(member.state).or_default() += 1;
        }
        for service in self.fleet.statuses.values() {
            let Some((metadata, status)) = service.metadata.as_ref().zip(service.status.as_ref()) else { continue };
            if caller.is_in(Role::Viewer, &metadata.namespace) {
                *summary.services.entry(status.phase.clone()).or_default() += 1;
                summary.unprotected_services +=
                    u32::from(!status.holds("Protected") && metadata.deletion_timestamp.is_none());
            }
        }
        Ok(summary)
    }
}
