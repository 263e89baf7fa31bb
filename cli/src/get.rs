//! `get`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Error, Result, ensure};
use rayfleet_proto::{watch_services_response::Event, *};
use rayfleet_resources::fleet::Selector;
use tokio::time::sleep;

use crate::{
    Client,
    cells::{age, amounts, pairs},
    commands::{Format, GetOptions, Kind},
    connection::Login,
    describe,
    output::{self, Table},
    watch::Watch,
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
/// Members and pinned clusters have no watch.
const POLL_PERIOD: Duration = Duration::from_secs(1);

pub async fn get(login: &Login, mut options: GetOptions) -> Result<()> {
    let mut namespace = if options.all_namespaces { "" } else { login.namespace() }.to_owned();
    if let Some(named) = options.name.as_deref().map(|name| login.service(name)) {
        (namespace, options.name) = (named.namespace, Some(named.name));
    }
    let has_filter = options.member.is_some() || options.phase.is_some();
    ensure!(options.kind == Kind::Services || !has_filter, "--member and --phase are for services");
    ensure!(options.kind != Kind::Clusters || options.selector.is_none(), "--selector is for services and members");
    match options.kind {
        Kind::Services if options.watch => watch_services(login, namespace, options).await,
        Kind::Services => services(login.client().await?, namespace, options).await,
        Kind::Members | Kind::Clusters => poll(login.client().await?, namespace, options).await,
    }
}

pub async fn all_services(client: &mut Client, mut request: ListServicesRequest) -> Result<Vec<FleetService>> {
    let mut services = Vec::new();
    loop {
        let page = client.list_services(request.clone()).await?.into_inner();
        services.extend(page.services);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            return Ok(services);
        }
    }
}

fn service_table(format: Format) -> Table {
    Table::new(&SERVICE_COLUMNS[..if format == Format::Wide { SERVICE_COLUMNS.len() } else { 7 }])
}

async fn services(mut client: Client, namespace: String, options: GetOptions) -> Result<()> {
    let GetOptions { name, selector, member, phase, output: format, all_namespaces, .. } = options;
    if let Some(name) = name {
        let service =
            client.get_service(GetServiceRequest { namespace, name }).await?.into_inner().service.unwrap_or_default();
        if format.is_data() {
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
        brief: !format.is_data(),
        ..Default::default()
    };
    match all_services(&mut client, request).await? {
        services if format.is_data() => format.print(output::list(services)),
        services if services.is_empty() && !all_namespaces => {
            eprintln!("No service matches in the namespace {namespace:?}; -A looks in every namespace.");
            Ok(())
        }
        services => service_table(format).print(services.iter().map(service_row)),
    }
}

async fn watch_services(login: &Login, namespace: String, options: GetOptions) -> Result<()> {
    let GetOptions { name, selector, member, phase, output: format, .. } = options;
    let [name, label_selector, member, phase] = [name, selector, member, phase].map(Option::unwrap_or_default);
    let request = WatchServicesRequest {
        namespace,
        name,
        label_selector,
        member,
        phase,
        brief: !format.is_data(),
        resume_token: String::new(),
    };
    let (mut watch, mut table, mut shown) = (Watch::new(login, request), service_table(format), BTreeMap::new());
    while !output::has_no_reader() {
        let mut rows = Vec::new();
        for change in watch.changes().await? {
            match change {
                Event::Changed(service) if format.is_data() => document(format, service)?,
                Event::Changed(service) => {
                    let row = service_row(&service);
                    rows.extend(is_news(&mut shown, service.reference(), &row, 6).then_some(row));
                }
                Event::Removed(name) if format.is_data() => {
                    output::warning(&format!("{name} is gone, or no longer matches"))
                }
                Event::Removed(name) => {
                    rows.extend(shown.remove(&name).map(|_| vec![name.namespace, name.name, "Gone".to_owned()]))
                }
                _ => {}
            }
        }
        if !format.is_data() {
            table.print(rows)?;
        }
    }
    Ok(())
}

fn document(format: Format, value: impl serde::Serialize) -> Result<()> {
    output::write(if format == Format::Yaml { b"---\n" } else { b"" })?;
    format.print(value)
}

/// The cell at `age` changes by itself, and so does not count.
fn is_news<K: Ord>(shown: &mut BTreeMap<K, Vec<String>>, key: K, row: &[String], age: usize) -> bool {
    let lasting = [&row[..age], &row[age + 1..]].concat();
    shown.insert(key, lasting.clone()) != Some(lasting)
}

async fn poll(mut client: Client, namespace: String, options: GetOptions) -> Result<()> {
    let (format, mut shown, mut is_first) = (options.output, BTreeMap::new(), true);
    let mut table = match options.kind {
        Kind::Members => Table::new(&MEMBER_COLUMNS),
        _ => Table::new(&["NAMESPACE", "NAME", "MEMBER", "STATE", "AGE", "MESSAGE"]),
    };
    loop {
        let mut items = match options.kind {
            Kind::Members => members(&mut client, &options, std::mem::take(&mut is_first)).await?,
            _ => clusters(&mut client, &namespace, &options).await?,
        };
        items.retain(|(item, row)| is_news(&mut shown, format!("{}{}", item["namespace"], item["name"]), row, 4));
        let (items, rows): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        match (format.is_data(), options.watch, &options.name) {
            (false, ..) => table.print(rows)?,
            (true, true, _) => items.into_iter().try_for_each(|item| document(format, item))?,
            (true, false, Some(_)) => format.print(items.first())?,
            (true, false, None) => format.print(output::list(items))?,
        }
        if !options.watch || output::has_no_reader() {
            return Ok(());
        }
        sleep(POLL_PERIOD).await;
    }
}

/// Each as data, and as a row.
type Items = Vec<(serde_json::Value, Vec<String>)>;

async fn members(client: &mut Client, options: &GetOptions, should_warn: bool) -> Result<Items> {
    let selector: Selector = options.selector.as_deref().unwrap_or_default().parse().map_err(Error::msg)?;
    let members = match options.name.clone() {
        Some(name) => client.get_member(GetMemberRequest { name }).await?.into_inner().member.into_iter().collect(),
        None => {
            let answer = client.list_members(ListMembersRequest {}).await?.into_inner();
            let refused = answer
                .refused
                .iter()
                .map(|peer| format!("a caller at {} is being refused: {}", peer.address, peer.cause));
            let warnings = answer.frozen.then(|| "the fleet is frozen".to_owned()).into_iter().chain(refused);
            warnings.filter(|_| should_warn).for_each(|warning| output::warning(&warning));
            answer.members
        }
    };
    let members = members.into_iter().filter(|member: &Member| selector.matches(&member.labels));
    Ok(members.map(|member| (serde_json::json!(member), member_row(member))).collect())
}

async fn clusters(client: &mut Client, namespace: &str, options: &GetOptions) -> Result<Items> {
    let mut clusters =
        client.list_clusters(ListClustersRequest { namespace: namespace.to_owned() }).await?.into_inner().clusters;
    if let Some(name) = &options.name {
        clusters.retain(|cluster| cluster.name == *name);
        ensure!(!clusters.is_empty(), tonic::Status::not_found(format!("there is no cluster {namespace}/{name}")));
    }
    let row = |it: PinnedCluster| vec![it.namespace, it.name, it.member, it.state, age(it.create_time), it.message];
    Ok(clusters.into_iter().map(|cluster| (serde_json::json!(cluster), row(cluster))).collect())
}

fn service_row(service: &FleetService) -> Vec<String> {
    let (metadata, status) = (service.metadata.clone().unwrap_or_default(), service.status.clone().unwrap_or_default());
    let members = |role: &str| {
        let copies = status.copies.iter().filter(|copy| copy.role == role);
        let names = copies
            .map(|copy| if copy.ready { copy.member.clone() } else { format!("{}({})", copy.member, copy.health) });
        names.collect::<Vec<_>>().join(",")
    };
    let phase = if metadata.deletion_timestamp.is_some() { "Deleting" } else { &status.phase };
    let protected = status.condition("Protected").cloned().unwrap_or_default();
    vec![
        metadata.namespace,
        metadata.name,
        phase.to_owned(),
        protected.status,
        members("active"),
        members("standby"),
        age(metadata.creation_timestamp),
        status.revision.to_string(),
        metadata.source,
        protected.reason,
        pairs(&metadata.labels),
    ]
}

pub fn member_state(member: &Member) -> String {
    match member.r#use() {
        MemberUse::Cordoned => format!("{},Cordoned", member.state),
        MemberUse::Draining => format!("{},Draining", member.state),
        _ => member.state.clone(),
    }
}

fn member_row(it: Member) -> Vec<String> {
    let state = member_state(&it);
    vec![
        it.name,
        state,
        it.copies.to_string(),
        amounts(&it.free),
        age(it.join_time),
        it.agent_version,
        pairs(&it.labels),
    ]
}
