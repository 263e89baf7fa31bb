//! `FleetApi`.

use rayfleet_planner::command::Command;
use rayfleet_proto::{create_token_request::Subject, fleet_api_server::FleetApi, *};
use rayfleet_resources::{
    Problems, manifest,
    names::{self, ObjectKey},
};
use rayfleet_startup::join::Role;
use tonic::{Request, Response, Status};

use super::{Answer, Api, Stream, internal, invalid, listing::shows, open, up_to_a_year, validation};
use crate::{
    access::Principal,
    clock,
    fleet::Claim,
    store::records::{self, TokenRecord},
};

const MAX_MEMBER_LABELS: usize = 64;
const MAX_ADDRESS_RANGES: usize = 64;

fn or_default(namespace: &str) -> &str {
    if namespace.is_empty() { "default" } else { namespace }
}

/// Of a service in whose namespace `caller` has `role`.
fn key_for(caller: &Principal, role: Role, service: Option<ServiceRef>) -> Result<ObjectKey, Status> {
    let ServiceRef { namespace, name } = service.ok_or_else(|| invalid("name a service"))?;
    caller.require(role, or_default(&namespace)).map(|()| ObjectKey::new(or_default(&namespace), name))
}

fn token_record(request: CreateTokenRequest) -> Result<TokenRecord, Status> {
    let (role, name) = match request.subject {
        Some(Subject::Member(name)) => (Role::Member, name),
        Some(Subject::Gateway(name)) => (Role::Gateway, name),
        None => return Err(invalid("name a member or a gateway")),
    };
    let labels = request.labels;
    let ttl = up_to_a_year("ttl", request.ttl)?;
    let mut problems = Problems::default();
    problems.check(role.as_str(), names::dns_label(&name));
    names::check_labels(&mut problems, "labels", &labels);
    problems.require(role == Role::Member || labels.is_empty(), "labels", "only members have labels");
    problems.require(
        labels.len() <= MAX_MEMBER_LABELS,
        "labels",
        format_args!("at most {MAX_MEMBER_LABELS} are allowed"),
    );
    let address_ranges: Vec<_> = request.address_ranges.iter().filter_map(|range| range.parse().ok()).collect();
    let are_fit = address_ranges.len() == request.address_ranges.len() && address_ranges.len() <= MAX_ADDRESS_RANGES;
    problems.require(
        are_fit,
        "address_ranges",
        format_args!("must be at most {MAX_ADDRESS_RANGES} CIDRs, such as 10.1.0.0/16"),
    );
    problems.into_result().map_err(validation::of_fields)?;
    Ok(TokenRecord { role, name, labels, address_ranges, expires: clock::now() + ttl, used_by: None })
}

#[tonic::async_trait]
impl FleetApi for Api {
    async fn apply_services(&self, request: Request<ApplyServicesRequest>) -> Answer<ApplyServicesResponse> {
        let (caller, ApplyServicesRequest { manifests, namespace, adopt, dry_run, expected_versions, take_over }) =
            open(request)?;
        let claim = Claim { takes_over: take_over, expected_versions, ..Claim::default() };
        let read = tokio::task::spawn_blocking(move || {
            let sources: Vec<_> =
                manifests.iter().map(|Manifest { name, text }| manifest::Source { name, text }).collect();
            manifest::read(&sources, or_default(&namespace))
        });
        let input = read.await.map_err(internal)?.map_err(validation::of_manifests)?;
        input.services.iter().try_for_each(|it| caller.require(Role::Editor, &it.service.key.namespace))?;
        self.fleet
            .order(&caller.actor, move |fleet| Box::pin(fleet.apply(input, claim, adopt, dry_run)))
            .await
            .map(Response::new)
    }

    async fn get_service(&self, request: Request<GetServiceRequest>) -> Answer<GetServiceResponse> {
        let (caller, GetServiceRequest { namespace, name }) = open(request)?;
        let key = key_for(&caller, Role::Viewer, Some(ServiceRef { namespace, name }))?;
        let service =
            self.fleet.statuses.get(&key).ok_or_else(|| Status::not_found(format!("there is no service {key}")))?;
        Ok(Response::new(GetServiceResponse { service: Some(service.whole()) }))
    }

    async fn list_services(&self, request: Request<ListServicesRequest>) -> Answer<ListServicesResponse> {
        let (caller, request) = open(request)?;
        self.list(caller, request, |_| true).map(Response::new)
    }

    type WatchServicesStream = Stream<WatchServicesResponse>;

    async fn watch_services(&self, request: Request<WatchServicesRequest>) -> Answer<Self::WatchServicesStream> {
        let (caller, request) = open(request)?;
        self.watch(caller, request).map(Response::new)
    }

    async fn get_fleet_summary(&self, request: Request<GetFleetSummaryRequest>) -> Answer<GetFleetSummaryResponse> {
        self.summary(open(request)?.0).await.map(Response::new)
    }

    async fn list_clusters(&self, request: Request<ListClustersRequest>) -> Answer<ListClustersResponse> {
        let (caller, ListClustersRequest { namespace }) = open(request)?;
        let shows = shows(caller, namespace)?;
        let clusters =
            self.fleet.with(move |fleet| Ok(fleet.clusters(|key| shows(&key.namespace)).map(|(_, it)| it).collect()));
        Ok(Response::new(ListClustersResponse { clusters: clusters.await? }))
    }

    async fn delete_service(&self, request: Request<DeleteServiceRequest>) -> Answer<DeleteServiceResponse> {
        let (caller, DeleteServiceRequest { namespace, name, orphan, resource_version, take_over }) = open(request)?;
        let key = key_for(&caller, Role::Editor, Some(ServiceRef { namespace, name }))?;
        let expected_versions =
            (!resource_version.is_empty()).then(|| (key.to_string(), resource_version)).into_iter().collect();
        let claim = Claim { takes_over: take_over, expected_versions, ..Claim::default() };
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.delete(key, claim, orphan))).await?;
        Ok(Response::new(DeleteServiceResponse {}))
    }

    async fn get_member(&self, request: Request<GetMemberRequest>) -> Answer<GetMemberResponse> {
        let name = request.into_inner().name;
        let member = self.fleet.with(move |fleet| fleet.member(&name)).await?;
        Ok(Response::new(GetMemberResponse { member: Some(member) }))
    }

    async fn list_members(&self, request: Request<ListMembersRequest>) -> Answer<ListMembersResponse> {
        let refused = if open(request)?.0.is(Role::Admin) { self.refusals.list() } else { Vec::new() };
        let members = self.fleet.with(|fleet| Ok(fleet.all_members())).await?;
        Ok(Response::new(ListMembersResponse { leader: self.settings.own_address.clone(), refused, ..members }))
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Answer<CreateTokenResponse> {
        let (caller, request) = open(request)?;
        let record = token_record(request)?;
        let expire_time = Some(clock::timestamp(record.expires));
        let secret = self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.create_token(record))).await?;
        Ok(Response::new(CreateTokenResponse { token: self.reveal(secret), expire_time }))
    }

    async fn set_member_use(&self, request: Request<SetMemberUseRequest>) -> Answer<SetMemberUseResponse> {
        let (caller, request) = open(request)?;
        let usage = match request.r#use() {
            MemberUse::Open => records::MemberUse::Open,
            MemberUse::Cordoned => records::MemberUse::Cordoned,
            MemberUse::Draining => records::MemberUse::Draining,
            MemberUse::Unspecified => return Err(invalid("use: must be open, cordoned or draining")),
        };
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.set_member_use(request.name, usage))).await?;
        Ok(Response::new(SetMemberUseResponse {}))
    }

    async fn remove_member(&self, request: Request<RemoveMemberRequest>) -> Answer<RemoveMemberResponse> {
        let (caller, RemoveMemberRequest { name }) = open(request)?;
        self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.remove_member(name))).await.map(Response::new)
    }

    async fn set_frozen(&self, request: Request<SetFrozenRequest>) -> Answer<SetFrozenResponse> {
        let (caller, SetFrozenRequest { frozen }) = open(request)?;
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.set_frozen(frozen))).await?;
        Ok(Response::new(SetFrozenResponse {}))
    }

    async fn fail_over(&self, request: Request<FailOverRequest>) -> Answer<FailOverResponse> {
        let (caller, FailOverRequest { service, from, to }) = open(request)?;
        let (key, [from, to]) = (
            key_for(&caller, Role::Editor, service)?,
            [from, to].map(|name| Some(name).filter(|name| !name.is_empty())),
        );
        self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.obey(key, Command::FailOver { from, to }))).await?;
        Ok(Response::new(FailOverResponse {}))
    }

    async fn fail_back(&self, request: Request<FailBackRequest>) -> Answer<FailBackResponse> {
        let (caller, request) = open(request)?;
        let key = key_for(&caller, Role::Editor, request.service)?;
        self.fleet.order(&caller.actor, |fleet| Box::pin(fleet.obey(key, Command::FailBack))).await?;
        Ok(Response::new(FailBackResponse {}))
    }

    async fn set_rollout_paused(&self, request: Request<SetRolloutPausedRequest>) -> Answer<SetRolloutPausedResponse> {
        let (caller, SetRolloutPausedRequest { service, paused }) = open(request)?;
        let key = key_for(&caller, Role::Editor, service)?;
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.set_paused(key, paused))).await?;
        Ok(Response::new(SetRolloutPausedResponse {}))
    }

    async fn undo_rollout(&self, request: Request<UndoRolloutRequest>) -> Answer<UndoRolloutResponse> {
        let (caller, UndoRolloutRequest { service, to_revision }) = open(request)?;
        let key = key_for(&caller, Role::Editor, service)?;
        self.fleet.order(&caller.actor, move |fleet| Box::pin(fleet.undo(key, to_revision))).await.map(Response::new)
    }

    async fn list_revisions(&self, request: Request<ListRevisionsRequest>) -> Answer<ListRevisionsResponse> {
        let (caller, request) = open(request)?;
        let key = key_for(&caller, Role::Viewer, request.service)?;
        self.fleet.with(move |fleet| fleet.revisions(&key)).await.map(Response::new)
    }

    async fn explain_service(&self, request: Request<ExplainServiceRequest>) -> Answer<ExplainServiceResponse> {
        let (caller, request) = open(request)?;
        let key = key_for(&caller, Role::Viewer, request.service)?;
        self.fleet.with(move |fleet| fleet.explain(&key)).await.map(Response::new)
    }

    async fn list_events(&self, request: Request<ListEventsRequest>) -> Answer<ListEventsResponse> {
        let (caller, ListEventsRequest { service, member, limit }) = open(request)?;
        let key = service.map(|service| key_for(&caller, Role::Viewer, Some(service))).transpose()?;
        self.fleet
            .with(move |fleet| Ok(fleet.list_events(&caller, key.as_ref(), &member, limit)))
            .await
            .map(Response::new)
    }

    async fn what_if(&self, request: Request<WhatIfRequest>) -> Answer<WhatIfResponse> {
        let (caller, WhatIfRequest { lose }) = open(request)?;
        let mut answer = self.fleet.with(move |fleet| fleet.what_if(&lose)).await?;
        answer
            .services
            .retain(|fate| fate.service.as_ref().is_some_and(|it| caller.is_in(Role::Viewer, &it.namespace)));
        Ok(Response::new(answer))
    }
}
