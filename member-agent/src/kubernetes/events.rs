//! Kubernetes events. kube's recorder folds those of one reason into the first, and here each is its own change.

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time};
use kube::{Client, ResourceExt};
use rayfleet_reasons::{
    Reason,
    member::{NormalEvent, WarningEvent},
};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    child_kinds::{Creatable, Deletable, Updatable},
    conditions::shorten,
    key_of,
    write::{FIELD_MANAGER, Object, explain, post},
};

/// Events are sent in the background, and beyond this many they are dropped: none is worth delaying a repair.
const MAX_WAITING: usize = 1024;

#[derive(Clone)]
pub struct Events(mpsc::Sender<Value>);

impl Events {
    pub fn start(client: Client) -> Self {
        let (sender, mut waiting) = mpsc::channel(MAX_WAITING);
        tokio::spawn(async move {
            while let Some(event) = waiting.recv().await {
                if let Err(error) = post::<Event>(&client, &event).await {
                    tracing::warn!(cause = ?explain(&error.into()), "an event was not recorded");
                }
            }
        });
        Self(sender)
    }

    /// The message is logged too.
    pub fn normal<K: Object>(&self, subject: &K, reason: NormalEvent, message: &str) {
        let reason = reason.name();
        tracing::info!(kind = %K::kind(&()), object = %key_of(subject), reason, "{}", message.escape_debug());
        self.record(subject, "Normal", reason, message);
    }

    /// The message is not logged, since it may quote Ray, and so a Serve config.
    pub fn warning<K: Object>(&self, subject: &K, reason: WarningEvent, message: &str) {
        let reason = reason.name();
        tracing::warn!(kind = %K::kind(&()), object = %key_of(subject), reason, "see its events");
        self.record(subject, "Warning", reason, message);
    }

    pub fn created<K: Creatable>(&self, owner: &impl Object, name: &str) {
        self.normal(owner, K::CREATED, &format!("Created {} {name}", K::kind(&())));
    }

    pub fn updated<K: Updatable>(&self, owner: &impl Object, name: &str) {
        self.normal(owner, K::UPDATED, &format!("Updated {} {name}", K::kind(&())));
    }

    pub fn deleted<K: Deletable>(&self, owner: &impl Object, name: &str) {
        self.normal(owner, K::DELETED, &format!("Deleted {} {name}", K::kind(&())));
    }

    fn record<K: Object>(&self, subject: &K, kind: &str, reason: &str, message: &str) {
        let now = Time(Timestamp::now());
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": subject.namespace(), "generateName": format!("{}.", subject.name_any())},
            "involvedObject": subject.object_ref(&()),
            "type": kind,
            "reason": reason,
            "message": shorten(message),
            "source": {"component": FIELD_MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        if self.0.try_send(event).is_err() {
            tracing::warn!(reason, "an event was dropped");
        }
    }
}
