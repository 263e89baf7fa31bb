use rayfleet_proto::{AddressChange, CopyReport, ProbeResult};

use super::{Fleet, address, answered, key, serving};
use crate::core::Command;

const INGRESS: &str = "tunnel://east";

impl Fleet {
    fn report_addresses(&mut self, address: String) {
        let report = CopyReport {
            address,
            next_address: INGRESS.to_owned(),
            ..serving("chat", "east", 1)
        };
        self.report("east", report);
    }

    fn gateway_probes_next_address(&mut self, next_answering: bool) {
        self.gateway_sends(vec![ProbeResult {
            next_answering,
            ..answered("chat", "east")
        }]);
    }

    fn address_change(&self) -> AddressChange {
        self.assignment("east", "chat").unwrap().address_change()
    }
}

#[test]
fn a_plain_address_is_left_once_the_next_is_reached_and_closed_once_the_gateways_know() {
    let mut fleet = Fleet::serving();
    // The agent may no longer know the plain address.
    fleet.report_addresses(String::new());
    assert_eq!(fleet.routes[&key("chat")].backends[0].address, address("east"));
    fleet.gateway_probes_next_address(false);
    assert_eq!(fleet.address_change(), AddressChange::Unspecified);
    fleet.gateway_probes_next_address(true);
    assert_eq!(fleet.address_change(), AddressChange::Switch);

    fleet.report_addresses(INGRESS.to_owned());
    assert_eq!(fleet.routes[&key("chat")].backends[0].address, INGRESS);
    assert_eq!(fleet.address_change(), AddressChange::Switch);
    fleet.gateway_sends(Vec::new());
    assert_eq!(fleet.address_change(), AddressChange::Close);
}

#[test]
fn the_absence_of_gateways_is_no_proof_that_the_next_address_works() {
    let mut fleet = Fleet::serving();
    fleet.report_addresses(address("east"));
    fleet.gateway_probes_next_address(false);
    fleet.command(Command::ForgetGateway { id: "edge".into() }).unwrap();
    assert_eq!(fleet.address_change(), AddressChange::Unspecified);
}
