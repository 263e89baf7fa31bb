//! The span from a change of a RayService until Ray runs it.

use kube::ResourceExt;
use rayfleet_resources::ray::{RayService, SETTLED, annotations::TRACEPARENT};
use rayfleet_startup::step;
use tracing::Span;

use crate::kubernetes::{conditions, key_of};

#[derive(Default)]
pub struct ChangeTrace {
    parent: Option<String>,
    span: Option<Span>,
}

impl ChangeTrace {
    /// The span is disabled once the change has settled, so that healing days later is no part of its trace.
    pub fn span(&mut self, service: &RayService) -> Span {
        let parent = service.annotations().get(TRACEPARENT);
        let is_settled = service.status.as_ref().is_some_and(|status| {
            service.metadata.generation == Some(status.observed_generation)
                && conditions::holds(&status.conditions, SETTLED)
        });
        if self.parent.as_ref() != parent {
            self.parent = parent.cloned();
            self.span = match parent {
                Some(parent) if !is_settled => Some(step!(parent, "settle", service = %key_of(service))),
                _ => None,
            };
        }
        if is_settled {
            self.span = None;
        }
        self.span.clone().unwrap_or_else(Span::none)
    }
}
