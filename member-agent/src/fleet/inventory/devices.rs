//! The devices that pods get through resource claims. Each driver's devices count as one resource, `claims/DRIVER`.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::ClusterResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, ObjectMeta},
    runtime::watcher::Config,
};
use rayfleet_proto as proto;
use rayfleet_resources::{names::ObjectKey, scheduling::Amounts};
use serde::Deserialize;
use serde_json::Value;

use crate::kubernetes::{Cache, key_of};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// Each inventory update has them all.
const MAX_TEMPLATES: usize = 1000;

/// Declares a kind of `resource.k8s.io/v1`, which is newer than the Kubernetes that the agent is built for. Only the
/// part of it that is named is kept.
macro_rules! kind {
    ($kind:ident, $plural:literal, $field:ident: $part:ty) => {
        #[derive(Clone, Debug, Deserialize)]
        struct $kind {
            metadata: ObjectMeta,
            #[serde(default)]
            $field: $part,
        }

        impl Resource for $kind {
            type DynamicType = ();
            // They are only ever listed across all namespaces.
            type Scope = ClusterResourceScope;

            fn kind((): &()) -> Cow<'_, str> {
                stringify!($kind).into()
            }
            fn group((): &()) -> Cow<'_, str> {
                "resource.k8s.io".into()
            }
            fn version((): &()) -> Cow<'_, str> {
                "v1".into()
            }
            fn plural((): &()) -> Cow<'_, str> {
                $plural.into()
            }
            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }
            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kind!(DeviceClass, "deviceclasses", spec: Value);
kind!(ResourceSlice, "resourceslices", spec: SliceSpec);
kind!(ResourceClaim, "resourceclaims", status: ClaimStatus);
kind!(ResourceClaimTemplate, "resourceclaimtemplates", spec: Value);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceSpec {
    driver: String,
    node_name: String,
    pool: Named,
    devices: Vec<Named>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Named {
    name: String,
}

/// The allocated devices, each as its driver, pool and name.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Value")]
struct ClaimStatus(Vec<[String; 3]>);

impl From<Value> for ClaimStatus {
    fn from(status: Value) -> Self {
        let exclusive = items(&status["allocation"]["devices"]["results"]).filter(|it| it["adminAccess"] != true);
        let id = |result: &Value| ["driver", "pool", "device"].map(|it| result[it].as_str().unwrap_or_default().into());
        Self(exclusive.map(id).collect())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn resource_name(driver: &str) -> String {
    format!("claims/{driver}")
}

/// The driver in a selector such as `device.driver == "gpu.nvidia.com"`, which is how drivers write their classes.
fn driver_of(class: &DeviceClass) -> Option<&str> {
    items(&class.spec["selectors"]).find_map(|selector| {
        let (_, rest) = selector["cel"]["expression"].as_str()?.split_once("device.driver")?;
        rest.trim_start().strip_prefix("==")?.split(['"', '\'']).nth(1)
    })
}

pub struct Devices {
    classes: Arc<Cache<DeviceClass>>,
    slices: Arc<Cache<ResourceSlice>>,
    claims: Arc<Cache<ResourceClaim>>,
    templates: Arc<Cache<ResourceClaimTemplate>>,
}

impl Devices {
    /// `None` before Kubernetes 1.34, and if the agent may not read these kinds.
    pub async fn start(client: &Client) -> Option<Self> {
        let classes = Api::<DeviceClass>::all(client.clone());
        loop {
            match classes.list(&ListParams::default().limit(1)).await {
                Ok(_) => break,
                Err(kube::Error::Api(status)) if status.is_not_found() || status.is_forbidden() => return None,
                // A watch of a kind that does not exist would never start.
                Err(_) => tokio::time::sleep(RETRY_PERIOD).await,
            }
        }
        let (classes, slices, claims, templates) = tokio::join!(
            Cache::start(client, Config::default(), Some),
            Cache::start(client, Config::default(), Some),
            Cache::start(client, Config::default(), Some),
            Cache::start(client, Config::default(), Some),
        );
        Some(Self {
            classes,
            slices,
            claims,
            templates,
        })
    }

    pub fn on_any_change(&self, listener: impl Fn() + Clone + Send + Sync + 'static) {
        self.classes.on_any_change(listener.clone());
        self.slices.on_any_change(listener.clone());
        self.claims.on_any_change(listener.clone());
        self.templates.on_any_change(listener);
    }

    /// Adds to each node the devices that no claim has.
    pub fn add_free(&self, nodes: &mut BTreeMap<String, proto::Node>) {
        let claims = self.claims.all();
        let allocated = claims.iter().flat_map(|claim| &claim.status.0);
        let allocated: BTreeSet<_> = allocated.map(|id| id.each_ref()).collect();
        for slice in self.slices.all() {
            let SliceSpec {
                driver,
                node_name,
                pool,
                devices,
            } = &slice.spec;
            if let Some(node) = nodes.get_mut(node_name) {
                let free = devices
                    .iter()
                    .filter(|it| !allocated.contains(&[driver, &pool.name, &it.name]));
                *node.free.entry(resource_name(driver)).or_default() += free.count() as u64 * 1000;
            }
        }
    }

    /// What each template asks for. A request with alternatives counts as its first one.
    pub fn templates(&self) -> BTreeMap<ObjectKey, Amounts> {
        let classes = self.classes.all();
        let drivers: BTreeMap<_, _> = classes
            .iter()
            .filter_map(|class| Some((class.name_any(), driver_of(class)?)))
            .collect();
        let devices = |template: &ResourceClaimTemplate| {
            let mut devices = Amounts::new();
            for request in items(&template.spec["spec"]["devices"]["requests"]) {
                let request = request.get("exactly").unwrap_or(&request["firstAvailable"][0]);
                if let Some(driver) = request["deviceClassName"].as_str().and_then(|class| drivers.get(class)) {
                    let millis = request["count"].as_u64().unwrap_or(1).saturating_mul(1000);
                    let total = devices.entry(resource_name(driver)).or_default();
                    *total = total.saturating_add(millis);
                }
            }
            devices
        };
        let templates = self.templates.all();
        let counted = templates.iter().map(|it| (key_of(&**it), devices(it)));
        counted
            .filter(|(_, devices)| !devices.is_empty())
            .take(MAX_TEMPLATES)
            .collect()
    }
}
