//! `FleetApi`.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use rayfleet_planner::command::Command;
use rayfleet_proto::{
    create_token_request::Subject, fleet_api_server::FleetApi, watch_services_response::Event as Change, *,
};
use rayfleet_resources::{
    Problems, manifest,
    names::{self, ObjectKey},
};
use rayfleet_startup::{join::Role, token::JoinToken};
use tonic::{Request, Response, Status};

use super::{Answer, Api, Stream, batches};
use crate::{
    clock,
    store::records::{self, TokenRecord},
};

const DEFAULT_TOKEN_TTL: Duration = Duration::from_secs(24 * 3600);
const LONGEST_TOKEN_TTL: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_MEMBER_LABELS: usize = 64;
/// A status travels in a header, and clients commonly refuse more than 8 KiB of those.
const MAX_ERROR_BYTES: usize = 2500;

fn or_default(namespace: &str) -> &str {
    if namespace.is_empty() { "default" } else { namespace }
}

fn key_of(service: Option<ServiceRef>) -> Result<ObjectKey, Status> {
    service
        .map(|service| ObjectKey::new(or_default(&service.namespace), service.name))
        .ok_or_else(|| invalid("name a service"))
}

/// An empty filter matches everything.
fn matches(filter: &str, value: &str) -> bool {
    filter.is_empty() || filter == value
}

fn invalid(error: impl ToString) -> Status {
    let message = error.to_string();
    Status::invalid_argument(&message[..message.floor_char_boundary(MAX_ERROR_BYTES)])
}

fn token_record(request: CreateTokenRequest) -> Result<TokenRecord, Status> {
    let (role, name) = match request.subject {
        Some(Subject::Member(name)) => (Role::Member, name),
        Some(Subject::Gateway(name)) => (Role::Gateway, name),
        None => return Err(invalid("name a member or a gateway")),
    };
    let labels = request.labels;
    let ttl = request.ttl.map_or(DEFAULT_TOKEN_TTL, |ttl| {
        Duration::try_from_secs_f64(ttl.seconds as f64 + f64::from(ttl.nanos) / 1e9).unwrap_or_default()
    });
    let mut problems = Problems::default();
    problems.check(role.as_str(), names::dns_label(&name));
    names::check_labels(&mut problems, "labels", &labels);
    problems.require(role == Role::Member || labels.is_empty(), "labels", "only members have labels");
    problems.require(
        labels.len() <= MAX_MEMBER_LABELS,
        "labels",
        format_args!("at most {MAX_MEMBER_LABELS} are allowed"),
    );
    problems.require(!ttl.is_zero() && ttl <= LONGEST_TOKEN_TTL, "ttl", "must be above 0 and at most 365 days");
    problems.into_result().map_err(invalid)?;
    Ok(TokenRecord { role, name, labels, expires: clock::now() + ttl, used_by: None })
}

#[tonic::async_trait]
impl FleetApi for Api {
    async fn apply_services(&self, request: Request<ApplyServicesRequest>) -> Answer<ApplyServicesResponse> {
        let ApplyServicesRequest { manifests, namespace, adopt, dry_run } = request.into_inner();
        let read = tokio::task::spawn_blocking(move || {
            let sources: Vec<_> =
                manifests.iter().map(|Manifest { name, text }| manifest::Source { name, text }).collect();
            manifest::read(&sources, or_default(&namespace))
        });
        let input = read.await.map_err(|error| Status::internal(error.to_string()))?.map_err(invalid)?;
        self.fleet.call(move |fleet| Box::pin(fleet.apply(input, adopt, dry_run))).await.map(Response::new)
    }

    async fn get_service(&self, request: Request<GetServiceRequest>) -> Answer<GetServiceResponse> {
        let GetServiceRequest { namespace, name } = request.into_inner();
        let key = ObjectKey::new(or_default(&namespace), name);
        let service =
            self.fleet.statuses.get(&key).ok_or_else(|| Status::not_found(format!("there is no service {key}")))?;
        Ok(Response::new(GetServiceResponse { service: Some(Arc::unwrap_or_clone(service)) }))
    }

    async fn list_services(&self, request: Request<ListServicesRequest>) -> Answer<ListServicesResponse> {
        let namespace = request.into_inner().namespace;
        let services = (self.fleet.statuses.values().into_iter())
            .filter(|service| {
                service.metadata.as_ref().is_some_and(|metadata| matches(&namespace, &metadata.namespace))
            })
            .map(Arc::unwrap_or_clone);
        Ok(Response::new(ListServicesResponse { services: services.collect() }))
    }

    type WatchServicesStream = Stream<WatchServicesResponse>;

    async fn watch_services(&self, request: Request<WatchServicesRequest>) -> Answer<Self::WatchServicesStream> {
        let WatchServicesRequest { namespace, name } = request.into_inner();
        let events = batches(self.fleet.statuses.follow())
            .map_ok(|batch| stream::iter(batch.changes).map(Ok::<_, Status>))
            .try_flatten()
            .try_filter(move |(key, _)| {
                std::future::ready(matches(&namespace, &key.namespace) && matches(&name, &key.name))
            })
            .map_ok(|(key, service)| match service {
                Some(service) => Change::Changed(Box::new(Arc::unwrap_or_clone(service))),
                None => Change::Removed(ServiceRef::new(key.namespace, key.name)),
            })
            .map_ok(|event| WatchServicesResponse { event: Some(event) });
        Ok(Response::new(events.boxed()))
    }

    async fn delete_service(&self, request: Request<DeleteServiceRequest>) -> Answer<DeleteServiceResponse> {
        let DeleteServiceRequest { namespace, name, orphan } = request.into_inner();
        let key = ObjectKey::new(or_default(&namespace), name);
        self.fleet.call(move |fleet| Box::pin(fleet.delete(key, orphan))).await?;
        Ok(Response::new(DeleteServiceResponse {}))
    }

    async fn get_member(&self, request: Request<GetMemberRequest>) -> Answer<GetMemberResponse> {
        let name = request.into_inner().name;
        let member = self.fleet.with(move |fleet| fleet.member(&name)).await?;
        Ok(Response::new(GetMemberResponse { member: Some(member) }))
    }

    async fn list_members(&self, _: Request<ListMembersRequest>) -> Answer<ListMembersResponse> {
        self.fleet.with(|fleet| Ok(fleet.all_members())).await.map(Response::new)
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Answer<CreateTokenResponse> {
        let record = token_record(request.into_inner())?;
        let expire_time = Some(clock::timestamp(record.expires));
        let secret = self.fleet.call(|fleet| Box::pin(fleet.create_token(record))).await?;
        let token = JoinToken { addresses: self.addresses.clone(), authority_pin: self.authority.pin.clone(), secret };
        Ok(Response::new(CreateTokenResponse { token: token.reveal(), expire_time }))
    }

    async fn set_member_use(&self, request: Request<SetMemberUseRequest>) -> Answer<SetMemberUseResponse> {
        let request = request.into_inner();
        let usage = match request.r#use() {
            MemberUse::Open => records::MemberUse::Open,
            MemberUse::Cordoned => records::MemberUse::Cordoned,
            MemberUse::Draining => records::MemberUse::Draining,
            MemberUse::Unspecified => return Err(invalid("use: must be open, cordoned or draining")),
        };
        self.fleet.call(move |fleet| Box::pin(fleet.set_member_use(request.name, usage))).await?;
        Ok(Response::new(SetMemberUseResponse {}))
    }

    async fn remove_member(&self, request: Request<RemoveMemberRequest>) -> Answer<RemoveMemberResponse> {
        let name = request.into_inner().name;
        self.fleet.call(|fleet| Box::pin(fleet.remove_member(name))).await.map(Response::new)
    }

    async fn set_frozen(&self, request: Request<SetFrozenRequest>) -> Answer<SetFrozenResponse> {
        let frozen = request.into_inner().frozen;
        self.fleet.call(move |fleet| Box::pin(fleet.set_frozen(frozen))).await?;
        Ok(Response::new(SetFrozenResponse {}))
    }

    async fn fail_over(&self, request: Request<FailOverRequest>) -> Answer<FailOverResponse> {
        let FailOverRequest { service, from, to } = request.into_inner();
        let (key, [from, to]) = (key_of(service)?, [from, to].map(|name| Some(name).filter(|name| !name.is_empty())));
        self.fleet.call(|fleet| Box::pin(fleet.obey(key, Command::FailOver { from, to }))).await?;
        Ok(Response::new(FailOverResponse {}))
    }

    async fn fail_back(&self, request: Request<FailBackRequest>) -> Answer<FailBackResponse> {
        let key = key_of(request.into_inner().service)?;
        self.fleet.call(|fleet| Box::pin(fleet.obey(key, Command::FailBack))).await?;
        Ok(Response::new(FailBackResponse {}))
    }

    async fn set_rollout_paused(&self, request: Request<SetRolloutPausedRequest>) -> Answer<SetRolloutPausedResponse> {
        let SetRolloutPausedRequest { service, paused } = request.into_inner();
        let key = key_of(service)?;
        self.fleet.call(move |fleet| Box::pin(fleet.set_paused(key, paused))).await?;
        Ok(Response::new(SetRolloutPausedResponse {}))
    }

    async fn undo_rollout(&self, request: Request<UndoRolloutRequest>) -> Answer<UndoRolloutResponse> {
        let UndoRolloutRequest { service, to_revision } = request.into_inner();
        let key = key_of(service)?;
        self.fleet.call(move |fleet| Box::pin(fleet.undo(key, to_revision))).await.map(Response::new)
    }

    async fn list_revisions(&self, request: Request<ListRevisionsRequest>) -> Answer<ListRevisionsResponse> {
        let key = key_of(request.into_inner().service)?;
        self.fleet.with(move |fleet| fleet.revisions(&key)).await.map(Response::new)
    }

    async fn explain_service(&self, request: Request<ExplainServiceRequest>) -> Answer<ExplainServiceResponse> {
        let key = key_of(request.into_inner().service)?;
        self.fleet.with(move |fleet| fleet.explain(&key)).await.map(Response::new)
    }

    async fn list_events(&self, request: Request<ListEventsRequest>) -> Answer<ListEventsResponse> {
        let ListEventsRequest { service, member, limit } = request.into_inner();
        let key = key_of(service).ok();
        self.fleet.with(move |fleet| Ok(fleet.list_events(key.as_ref(), &member, limit))).await.map(Response::new)
    }

    async fn what_if(&self, request: Request<WhatIfRequest>) -> Answer<WhatIfResponse> {
        let lose = request.into_inner().lose;
        self.fleet.with(move |fleet| fleet.what_if(&lose)).await.map(Response::new)
    }
}
