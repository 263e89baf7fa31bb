//! Creates namespaces.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};

pub async fn create_if_absent(client: &Client, name: &str) -> Result<()> {
    let api = Api::<Namespace>::all(client.clone());
    // An admission policy may refuse the creation before Kubernetes can say that it exists.
    if api.get_metadata_opt(name).await.is_ok_and(|found| found.is_some()) {
        return Ok(());
    }
    let metadata = ObjectMeta {
        name: Some(name.to_owned()),
        ..ObjectMeta::default()
    };
    let namespace = Namespace {
        metadata,
        ..Namespace::default()
    };
    match api.create(&PostParams::default(), &namespace).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        result => result
            .map(drop)
            .with_context(|| format!("creating the namespace {name}")),
    }
}
