//! Lists and counts of services. Lists read the published views, and so never wait for the runtime's task.

use prost::Message;
use rayfleet_proto::{FleetService, GetFleetSummaryResponse, ListServicesRequest, ListServicesResponse, phases};
use rayfleet_reasons::Reason;
use rayfleet_resources::{fleet::Selector, names::ObjectKey};
use rayfleet_startup::join::Role;

use crate::{
    core::{FleetData, ServiceView},
    error::{Error, Result},
    identity::Principal,
    reasons::MemberState,
    runtime::watch_map::WatchMap,
};

const DEFAULT_PAGE_SIZE: u32 = 500;
const MAX_PAGE_SIZE: u32 = 1000;
/// With the service that ends a page, this is below the 4 MiB that gRPC clients take by default.
const PAGE_BYTES: usize = 2 << 20;
const MAX_SELECTOR_BYTES: usize = 4096;

/// An empty filter matches everything.
pub fn matches(filter: &str, value: &str) -> bool {
    filter.is_empty() || filter == value
}

/// The namespaces that a list shows: the one that was asked for, or with none all of the caller's.
pub struct NamespaceFilter {
    caller: Principal,
    namespace: String,
}

impl NamespaceFilter {
    pub fn new(caller: Principal, namespace: String) -> Result<Self> {
        if !namespace.is_empty() {
            caller.require(Role::Viewer, &namespace)?;
        }
        Ok(Self { caller, namespace })
    }

    pub fn shows(&self, namespace: &str) -> bool {
        matches(&self.namespace, namespace) && self.caller.is_in(Role::Viewer, namespace)
    }
}

/// Picks services by their labels, their phase, and a member that has a copy.
pub struct ServiceFilter {
    selector: Selector,
    member: String,
    phase: String,
}

impl ServiceFilter {
    pub fn new(selector: &str, member: String, phase: String) -> Result<Self> {
        if selector.len() > MAX_SELECTOR_BYTES {
            return Err(Error::invalid_field("label_selector: is too long"));
        }
        let selector = selector
            .parse()
            .map_err(|cause| Error::invalid_field(format!("label_selector: {cause}")))?;
        if !phase.is_empty() && !phases().contains(&phase.as_str()) {
            return Err(Error::invalid_field(format!(
                "phase: must be one of {}",
                phases().join(", ")
            )));
        }
        Ok(Self {
            selector,
            member,
            phase,
        })
    }

    pub fn matches(&self, service: &FleetService) -> bool {
        let (Some(metadata), Some(status)) = (&service.metadata, &service.status) else {
            return false;
        };
        self.selector.matches(&metadata.labels)
            && matches(&self.phase, &status.phase)
            && (self.member.is_empty() || status.copy(&self.member).is_some())
    }
}

/// A brief service has neither its spec nor its annotations.
pub fn render(service: &ServiceView, is_brief: bool) -> FleetService {
    if !is_brief {
        return service.whole();
    }
    let mut brief = service.without_spec();
    if let Some(metadata) = &mut brief.metadata {
        metadata.annotations.clear();
    }
    brief
}

/// `BOOKMARK/NAMESPACE/NAME`: the first page's bookmark, and the last service that was sent.
fn parse_page_token(token: &str) -> Result<Option<(&str, ObjectKey)>> {
    match token.split('/').collect::<Vec<_>>()[..] {
        [""] => Ok(None),
        [bookmark, namespace, name] => Ok(Some((bookmark, ObjectKey::new(namespace, name)))),
        _ => Err(Error::invalid_field(
            "page_token: must be the next_page_token of the page before",
        )),
    }
}

pub fn list(
    views: &WatchMap<ServiceView>,
    caller: Principal,
    request: ListServicesRequest,
    is_wanted: impl Fn(&FleetService) -> bool,
) -> Result<ListServicesResponse> {
    let ListServicesRequest {
        namespace,
        label_selector,
        member,
        phase,
        brief,
        page_size,
        page_token,
    } = request;
    let namespaces = NamespaceFilter::new(caller, namespace)?;
    let filter = ServiceFilter::new(&label_selector, member, phase)?;
    let (first_bookmark, after) = parse_page_token(&page_token)?.unzip();
    let size = if page_size == 0 {
        DEFAULT_PAGE_SIZE
    } else {
        page_size.min(MAX_PAGE_SIZE)
    } as usize;
    // One more than a page, to know whether another page follows.
    let mut found = Vec::new();
    let bookmark = views.scan(after.as_ref(), |key, service| {
        if namespaces.shows(&key.namespace) && filter.matches(service) && is_wanted(service) {
            found.push(service.clone());
        }
        found.len() <= size
    });
    let mut services = Vec::new();
    let mut bytes = 0;
    for service in found.iter().take(size) {
        let service = render(service, brief);
        bytes += service.encoded_len();
        services.push(service);
        if bytes >= PAGE_BYTES {
            break;
        }
    }
    let resume_token = first_bookmark.map_or_else(|| bookmark.to_string(), str::to_owned);
    let next_page_token = match services.last() {
        Some(last) if services.len() < found.len() => format!("{resume_token}/{}", last.reference()),
        _ => String::new(),
    };
    Ok(ListServicesResponse {
        services,
        next_page_token,
        resume_token,
    })
}

pub fn summary(data: &FleetData, views: &WatchMap<ServiceView>, caller: &Principal) -> GetFleetSummaryResponse {
    let mut summary = GetFleetSummaryResponse {
        gateway_replicas: data.gateways.live_count(),
        frozen: data.fleet.is_frozen,
        caller: caller.actor.clone(),
        ..Default::default()
    };
    for member in super::members(data).members {
        if member.state == MemberState::Ready.name() {
            summary.free_gpus = summary.free_gpus.saturating_add(member.free_gpus);
        }
        *summary.members.entry(member.state).or_default() += 1;
    }
    for service in views.values() {
        if let (Some(metadata), Some(status)) = (&service.metadata, &service.status)
            && caller.is_in(Role::Viewer, &metadata.namespace)
        {
            *summary.services.entry(status.phase.clone()).or_default() += 1;
            summary.standby_gpus = summary.standby_gpus.saturating_add(status.standby_gpus);
            if !status.holds("Protected") && metadata.deletion_timestamp.is_none() {
                summary.unprotected_services += 1;
            }
        }
    }
    summary
}
