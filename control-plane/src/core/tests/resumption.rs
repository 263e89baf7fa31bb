use rayfleet_proto::{Continuation, ProbeResult};
use serde_json::json;

use super::{Fleet, answered, apply, key, manifest};

impl Fleet {
    fn gateway_finds(&mut self, revision: u32, continuation: Continuation) {
        self.gateway_sends(vec![ProbeResult {
            revision,
            continuation: continuation.into(),
            ..answered("chat", "east")
        }]);
    }

    fn resumable(&self) -> Option<String> {
        let view = self.state.data().services.get(&key("chat"))?.view.clone()?;
        let condition = view.status.as_ref()?.condition("Resumable")?;
        Some(format!("{} {}", condition.status, condition.reason))
    }
}

#[test]
fn only_what_a_gateway_has_found_of_the_running_revision_makes_a_service_resumable() {
    let mut fleet = Fleet::serving();
    assert_eq!(
        (fleet.resumable(), fleet.routes[&key("chat")].backends[0].revision),
        (None, 1)
    );
    let spec = json!({"traffic": {"openAI": {"resumeStreams": true}}});
    fleet.command(apply(manifest("chat", spec))).unwrap();
    assert_eq!(fleet.routes[&key("chat")].backends[0].revision, 1);
    for (revision, found, expected) in [
        (7, Continuation::Continues, "False NotChecked"),
        (1, Continuation::Inconclusive, "False CheckInconclusive"),
        (1, Continuation::StartsAfresh, "False EngineStartsAfresh"),
        (1, Continuation::Continues, "True EngineContinues"),
    ] {
        fleet.gateway_finds(revision, found);
        assert_eq!(fleet.resumable().unwrap(), expected);
    }
}
