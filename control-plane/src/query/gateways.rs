//! Gateway replicas as users see them.

use rayfleet_proto::ListGatewaysResponse;

use crate::core::FleetData;

pub fn gateways(data: &FleetData) -> ListGatewaysResponse {
    let mut gateways: Vec<_> = data.gateways.describe(data.traffic.newest_generation()).collect();
    for gateway in &mut gateways {
        let identity = data.credentials.identity(&gateway.id);
        gateway.tunnel_address = identity.and_then(|it| it.tunnel_address.clone()).unwrap_or_default();
    }
    gateways.sort_by(|a, b| (&a.name, &a.replica).cmp(&(&b.name, &b.replica)));
    ListGatewaysResponse { gateways }
}
