//! Watches of services. They follow the board, and so never wait for the coordinator.

use std::{collections::HashSet, sync::Arc};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rayfleet_proto::{
    watch_services_response::{CaughtUp, Event, Reset},
    *,
};
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use super::{
    Api, Stream, batches, invalid,
    listing::{chooser, matches, shown, shows},
};
use crate::{access::Principal, board::Batch, fleet::Shown};

impl Api {
    pub(super) fn watch(
        &self,
        caller: Principal,
        request: WatchServicesRequest,
    ) -> Result<Stream<WatchServicesResponse>, Status> {
        let WatchServicesRequest { namespace, name, label_selector, member, phase, brief, resume_token } = request;
        let since = (!resume_token.is_empty()).then(|| resume_token.parse()).transpose();
        let since = since.map_err(|()| invalid("resume_token: must be one from a list or a watch"))?;
        let (counted, distrusted) = (self.watches.begin(&caller)?, self.fleet.registry.distrusted(&caller));
        let (shows, is_chosen) = (shows(caller, namespace)?, chooser(&label_selector, member, phase)?);
        let is_visible = move |key: &ObjectKey| shows(&key.namespace) && matches(&name, &key.name);
        // What the client holds. One that resumes may also hold any that has changed since it left.
        let (mut held, mut is_first) = (HashSet::new(), true);
        self.fleet.statuses.scan(None, |key, service| {
            held.extend((since.is_some() && is_visible(key) && is_chosen(service)).then(|| key.clone()));
            since.is_some()
        });
        let events = batches(self.fleet.statuses.resume(since)).map_ok(move |batch: Batch<Shown>| {
            let is_first = std::mem::take(&mut is_first);
            held.retain(|_| !batch.complete);
            let news = batch.changes.into_iter().filter(|(key, _)| is_visible(key)).filter_map(|(key, service)| {
                let service = service.filter(|service| is_chosen(service));
                let was_held = held.remove(&key) || (is_first && !batch.complete);
                held.extend(service.as_ref().map(|_| key.clone()));
                (service.is_some() || was_held).then_some((key, service))
            });
            let news: Vec<(_, Option<Arc<_>>)> = news.collect();
            let end = (is_first || !news.is_empty())
                .then(|| Event::CaughtUp(CaughtUp { resume_token: batch.bookmark.to_string() }));
            let news = news.into_iter().map(move |(key, service)| match service {
                Some(service) => Event::Changed(Box::new(shown(&service, brief))),
                None => Event::Removed(ServiceRef::new(key.namespace, key.name)),
            });
            let events = batch.complete.then_some(Event::Reset(Reset {})).into_iter().chain(news).chain(end);
            stream::iter(events).map(|event| Ok::<_, Status>(WatchServicesResponse { event: Some(event) }))
        });
        let ended = distrusted.map(|status| Err(status).inspect_err(|_| drop(counted)));
        Ok(stream::select(ended.into_stream(), events.try_flatten()).boxed())
    }
}
