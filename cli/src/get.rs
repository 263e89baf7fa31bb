//! `get`: lists or watches services, members and pinned clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Error, Result, ensure};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use rayfleet_proto::{watch_services_response::Event, *};
use rayfleet_reasons::{Reason, status::CopyRole};
use rayfleet_resources::fleet::Selector;
use tokio::time::sleep;

use crate::{
    Client,
    columns::{age, amounts, key_values},
    commands::{Format, GetOptions, Kind},
    connection::GlobalOptions,
    describe, drill,
    output::{self, Table},
    pods,
    watch::{Poller, Watch},
};

const SERVICE_COLUMNS: [&str; 11] = [
    "NAMESPACE",
    "NAME",
    "PHASE",
    "PROTECTED",
    "ACTIVE",
    "STANDBY",
    "AGE",
    "REVISION",
    "SOURCE",
    "PROTECTION",
    "LABELS",
];
const MEMBER_COLUMNS: [&str; 7] = ["NAME", "STATE", "COPIES", "FREE", "AGE", "VERSION", "LABELS"];
/// The API cannot watch members or pinned clusters, so `--watch` polls them.
const POLL_PERIOD: Duration = Duration::from_secs(1);

pub async fn get(globals: &GlobalOptions, mut options: GetOptions) -> Result<()> {
    let mut namespace = if options.all_namespaces {
        ""
    } else {
        globals.namespace()
    }
    .to_owned();
    if let Some(named) = options.name.as_deref().map(|name| globals.service(name)) {
        namespace = named.namespace;
        options.name = Some(named.name);
    }
    let has_filter =
        (options.member.is_some() && !matches!(options.kind, Kind::Drills | Kind::Pods)) || options.phase.is_some();
    ensure!(
        options.kind == Kind::Services || !has_filter,
        "--member and --phase are for services"
    );
    ensure!(
        options.kind != Kind::Services || options.name.is_none() || !has_filter || options.watch,
        "a service's name goes with --member or --phase only in a --watch"
    );
    ensure!(
        matches!(options.kind, Kind::Services | Kind::Members) || options.selector.is_none(),
        "--selector is for services and members"
    );
    match options.kind {
        Kind::Services if options.watch => watch_services(globals, namespace, options).await,
        Kind::Services => services(globals.client().await?, namespace, options).await,
        Kind::Drills => drill::list(globals.client().await?, namespace, options).await,
        Kind::Pods => pods::get(globals.client().await?, namespace, options).await,
        Kind::Members | Kind::Clusters | Kind::Gateways => poll(globals, namespace, options).await,
    }
}

pub async fn service(client: &mut Client, name: &ServiceRef) -> Result<FleetService> {
    let ServiceRef { namespace, name } = name.clone();
    let response = client.get_service(GetServiceRequest { namespace, name }).await?;
    Ok(response.into_inner().service.unwrap_or_default())
}

/// Asks for each page only when the one before has been used.
fn each_service(client: &Client, request: ListServicesRequest) -> impl Stream<Item = Result<FleetService>> {
    let pages = stream::try_unfold(Some(request), move |request| async move {
        let Some(mut request) = request else { return Ok(None) };
        let page = client.clone().list_services(request.clone()).await?.into_inner();
        request.page_token = page.next_page_token;
        let next = (!request.page_token.is_empty()).then_some(request);
        anyhow::Ok(Some((stream::iter(page.services).map(Ok), next)))
    });
    pages.try_flatten()
}

pub async fn all_services(client: &Client, request: ListServicesRequest) -> Result<Vec<FleetService>> {
    each_service(client, request).try_collect().await
}

fn service_table(format: Format) -> Table {
    Table::new(
        &SERVICE_COLUMNS[..if format == Format::Wide {
            SERVICE_COLUMNS.len()
        } else {
            7
        }],
    )
}

async fn services(mut client: Client, namespace: String, options: GetOptions) -> Result<()> {
    let GetOptions {
        name,
        selector,
        member,
        phase,
        output: format,
        all_namespaces,
        ..
    } = options;
    if let Some(name) = name {
        let service = service(&mut client, &ServiceRef { namespace, name }).await?;
        if format.is_structured() {
            return format.print(service);
        }
        service_table(format).print([service_row(&service)])?;
        return describe::copies_and_conditions(&service.status.unwrap_or_default());
    }
    let [label_selector, member, phase] = [selector, member, phase].map(Option::unwrap_or_default);
    let request = ListServicesRequest {
        namespace: namespace.clone(),
        label_selector,
        member,
        phase,
        brief: !format.is_structured(),
        ..Default::default()
    };
    if format.is_structured() {
        return format.print_list(each_service(&client, request)).await;
    }
    match all_services(&client, request).await? {
        services if services.is_empty() && !all_namespaces => {
            output::note(&format!(
                "No service matches in the namespace {namespace:?}; -A looks in every namespace."
            ));
            Ok(())
        }
        services => service_table(format).print(services.iter().map(service_row)),
    }
}

async fn watch_services(globals: &GlobalOptions, namespace: String, options: GetOptions) -> Result<()> {
    let GetOptions {
        name,
        selector,
        member,
        phase,
        output: format,
        ..
    } = options;
    let [name, label_selector, member, phase] = [name, selector, member, phase].map(Option::unwrap_or_default);
    let request = WatchServicesRequest {
        namespace,
        name,
        label_selector,
        member,
        phase,
        brief: !format.is_structured(),
        resume_token: String::new(),
    };
    let mut watch = Watch::new(globals, request);
    let mut table = service_table(format);
    let mut printed = BTreeMap::new();
    while !output::is_stdout_closed() {
        let mut rows = Vec::new();
        for change in watch.changes().await? {
            match change {
                Event::Changed(service) if format.is_structured() => format.print_document(service)?,
                Event::Changed(service) => {
                    let row = service_row(&service);
                    if row_has_changed(&mut printed, service.reference(), &row, 6) {
                        rows.push(row);
                    }
                }
                Event::Removed(name) if format.is_structured() => {
                    output::warning(&format!("{name} is gone, or no longer matches"))
                }
                Event::Removed(name) => {
                    let was_printed = printed.remove(&name).is_some();
                    if was_printed {
                        rows.push(vec![name.namespace, name.name, "Gone".to_owned()]);
                    }
                }
                _ => {}
            }
        }
        if !format.is_structured() {
            table.print(rows)?;
        }
    }
    Ok(())
}

/// Records a row, and returns whether it differs from the last one printed for `key`. The age column is ignored, since
/// it changes by itself.
fn row_has_changed<K: Ord>(printed: &mut BTreeMap<K, Vec<String>>, key: K, row: &[String], age_column: usize) -> bool {
    let without_age = [&row[..age_column], &row[age_column + 1..]].concat();
    printed.insert(key, without_age.clone()) != Some(without_age)
}

fn full_name(item: &serde_json::Value) -> String {
    let parts = ["namespace", "name", "id"].map(|field| item[field].as_str());
    Vec::from_iter(parts.into_iter().flatten()).join("/")
}

async fn poll(globals: &GlobalOptions, namespace: String, options: GetOptions) -> Result<()> {
    let format = options.output;
    let mut printed = BTreeMap::new();
    let mut is_first = true;
    let mut table = match options.kind {
        Kind::Members => Table::new(&MEMBER_COLUMNS),
        Kind::Gateways => Table::new(&[
            "NAME",
            "REPLICA",
            "ID",
            "STATE",
            "HEARTBEAT",
            "VERSION",
            "HOSTED-IN",
            "TUNNEL",
        ]),
        _ => Table::new(&["NAMESPACE", "NAME", "MEMBER", "STATE", "AGE", "MESSAGE"]),
    };
    let mut poller = Poller::new(globals);
    loop {
        let list = async |mut client| match options.kind {
            Kind::Members => members(&mut client, &options, is_first).await,
            Kind::Gateways => gateways(&mut client, &options).await,
            _ => clusters(&mut client, &namespace, &options).await,
        };
        let mut items = poller.call(list).await?;
        let present: BTreeSet<_> = items.iter().map(|(item, _)| full_name(item)).collect();
        for (name, _) in printed.extract_if(.., |name, _| !present.contains(name)) {
            output::warning(&format!("{name} is gone, or no longer matches"));
        }
        items.retain(|(item, row)| row_has_changed(&mut printed, full_name(item), row, 4));
        let (items, rows): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        if !format.is_structured() {
            table.print(rows)?;
        } else if options.watch {
            items.into_iter().try_for_each(|item| format.print_document(item))?;
        } else if options.name.is_some() && options.kind != Kind::Gateways {
            format.print(items.first())?;
        } else {
            format.print(output::list(items))?;
        }
        is_first = false;
        if !options.watch || output::is_stdout_closed() {
            return Ok(());
        }
        sleep(POLL_PERIOD).await;
    }
}

/// Each object as JSON, and as a row of its table.
type Items = Vec<(serde_json::Value, Vec<String>)>;

async fn members(client: &mut Client, options: &GetOptions, should_warn: bool) -> Result<Items> {
    let selector: Selector = options
        .selector
        .as_deref()
        .unwrap_or_default()
        .parse()
        .map_err(Error::msg)?;
    let members = match options.name.clone() {
        Some(name) => client
            .get_member(GetMemberRequest { name })
            .await?
            .into_inner()
            .member
            .into_iter()
            .collect(),
        None => {
            let response = client.list_members(ListMembersRequest {}).await?.into_inner();
            if should_warn {
                if response.frozen {
                    output::warning("the fleet is frozen");
                }
                for member in &response.members {
                    (member.warnings.iter()).for_each(|it| output::warning(&format!("{}: {it}", member.name)));
                }
                for peer in &response.refused {
                    output::warning(&format!(
                        "a caller at {} is being refused: {}",
                        peer.address, peer.cause
                    ));
                }
            }
            response.members
        }
    };
    let members = members
        .into_iter()
        .filter(|member: &Member| selector.matches(&member.labels));
    Ok(members
        .map(|member| (serde_json::json!(member), member_row(member)))
        .collect())
}

/// A name selects all the replicas of one gateway.
async fn gateways(client: &mut Client, options: &GetOptions) -> Result<Items> {
    let mut replicas = client
        .list_gateways(ListGatewaysRequest {})
        .await?
        .into_inner()
        .gateways;
    if let Some(name) = &options.name {
        replicas.retain(|replica| replica.name == *name);
        ensure!(
            !replicas.is_empty(),
            tonic::Status::not_found(format!("the gateway {name} has no replica"))
        );
    }
    let row = |it: GatewayReplica| {
        vec![
            it.name,
            it.replica,
            format!("{:.12}", it.id),
            it.state,
            age(it.last_heartbeat_time),
            it.version,
            it.hosted_in,
            it.tunnel_address,
        ]
    };
    Ok(replicas
        .into_iter()
        .map(|it| (serde_json::json!(it), row(it)))
        .collect())
}

async fn clusters(client: &mut Client, namespace: &str, options: &GetOptions) -> Result<Items> {
    let mut clusters = client
        .list_clusters(ListClustersRequest {
            namespace: namespace.to_owned(),
        })
        .await?
        .into_inner()
        .clusters;
    if let Some(name) = &options.name {
        clusters.retain(|cluster| cluster.name == *name);
        ensure!(
            !clusters.is_empty(),
            tonic::Status::not_found(format!("there is no cluster {namespace}/{name}"))
        );
    }
    let row = |it: PinnedCluster| {
        vec![
            it.namespace,
            it.name,
            it.member,
            it.state,
            age(it.create_time),
            it.message,
        ]
    };
    Ok(clusters
        .into_iter()
        .map(|cluster| (serde_json::json!(cluster), row(cluster)))
        .collect())
}

fn service_row(service: &FleetService) -> Vec<String> {
    let metadata = service.metadata.clone().unwrap_or_default();
    let status = service.status.clone().unwrap_or_default();
    let members = |role: &str| {
        let copies = status.copies.iter().filter(|copy| copy.role == role);
        let names = copies.map(|copy| {
            if copy.ready {
                copy.member.clone()
            } else {
                format!("{}({})", copy.member, copy.health)
            }
        });
        names.collect::<Vec<_>>().join(",")
    };
    let phase = if metadata.deletion_timestamp.is_some() {
        "Deleting"
    } else {
        &status.phase
    };
    let protected = status.condition("Protected").cloned().unwrap_or_default();
    vec![
        metadata.namespace,
        metadata.name,
        phase.to_owned(),
        protected.status,
        members(CopyRole::Active.name()),
        members(CopyRole::Standby.name()),
        age(metadata.creation_timestamp),
        revision(&status),
        metadata.source,
        protected.reason,
        key_values(&metadata.labels),
    ]
}

/// The last good revision, and the wanted one if that is another.
fn revision(status: &ServiceStatus) -> String {
    let (good, wanted) = (status.last_good_revision, status.revision);
    let state = if status.failure().is_some() { "failed" } else { "wanted" };
    match good {
        _ if good == wanted => good.to_string(),
        0 => format!("({wanted} {state})"),
        _ => format!("{good} ({wanted} {state})"),
    }
}

pub fn member_state(member: &Member) -> String {
    match member.r#use() {
        MemberUse::Cordoned => format!("{},Cordoned", member.state),
        MemberUse::Draining => format!("{},Draining", member.state),
        _ => member.state.clone(),
    }
}

fn member_row(member: Member) -> Vec<String> {
    let state = member_state(&member);
    vec![
        member.name,
        state,
        member.copies.to_string(),
        amounts(&member.free),
        age(member.join_time),
        member.agent_version,
        key_values(&member.labels),
    ]
}
