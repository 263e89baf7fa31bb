//! What gateways and members are told about each other.

use std::{cmp::Reverse, collections::BTreeMap};

use rayfleet_proto::{AccessList, ClientKey, GatewayDirectory, TunnelAddress};
use rayfleet_startup::join::Role;

use super::FleetData;
use crate::convert::service_ref;

const OTHER_ROLES: [Role; 5] = [Role::Admin, Role::Editor, Role::Viewer, Role::Client, Role::Gateway];
/// Every member without an address dials each of these.
const MAX_TUNNEL_ADDRESSES: usize = 256;

#[derive(Clone, Default, PartialEq)]
pub struct Peers {
    pub for_gateways: AccessList,
    pub for_members: GatewayDirectory,
}

impl Peers {
    pub(super) fn of(data: &FleetData) -> Self {
        let revoked = |role| data.credentials.revoked(role).map(|(id, _)| id.clone()).collect();
        Self {
            for_gateways: AccessList {
                revoked_members: revoked(Role::Member),
                revoked_others: OTHER_ROLES
                    .into_iter()
                    .flat_map(|role| -> Vec<_> { revoked(role) })
                    .collect(),
                client_keys: client_keys(data),
            },
            for_members: GatewayDirectory {
                revoked: revoked(Role::Gateway),
                tunnels: tunnels(data),
            },
        }
    }
}

fn client_keys(data: &FleetData) -> Vec<ClientKey> {
    let clients = data.credentials.with_role(Role::Client);
    let keys = clients.map(|(id, record)| ClientKey {
        id: id.clone(),
        name: record.name.clone(),
        services: record.grant.services.iter().filter_map(service_ref).collect(),
        expires: record.expires.unwrap_or_default().0 / 1000,
    });
    keys.collect()
}

/// If there are too many addresses, those without a running replica are left out first.
fn tunnels(data: &FleetData) -> Vec<TunnelAddress> {
    let mut replicas = BTreeMap::<_, Vec<_>>::new();
    for (id, record) in data.credentials.with_role(Role::Gateway) {
        if let Some(address) = &record.tunnel_address {
            let behind = replicas.entry(address.clone()).or_default();
            behind.extend(data.gateways.contains(id).then(|| id.clone()));
        }
    }
    let mut tunnels: Vec<_> = replicas
        .into_iter()
        .map(|(address, replicas)| TunnelAddress { address, replicas })
        .collect();
    tunnels.sort_by_key(|tunnel| Reverse(tunnel.replicas.len()));
    tunnels.truncate(MAX_TUNNEL_ADDRESSES);
    tunnels
}
