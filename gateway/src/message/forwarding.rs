//! The headers that tell a copy where a request has come from.

use std::{net::IpAddr, sync::Arc};

use http::{
    HeaderName, HeaderValue, Version,
    header::{FORWARDED, HOST, VIA},
    request::Parts,
    uri::Authority,
};
use parking_lot::Mutex;

use super::headers::joined;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
static FORWARDING: [HeaderName; 5] = [FORWARDED, FORWARDED_FOR, FORWARDED_HOST, FORWARDED_PROTO, REAL_IP];

/// The hop from one client's connection to the gateway.
pub struct Hop {
    pub client: IpAddr,
    is_tls: bool,
    /// Whether to keep the forwarding headers that arrive. Anyone could have written them.
    is_trusted: bool,
    /// The requests of a connection nearly always get the same headers.
    latest: Mutex<Option<Arc<Forwarding>>>,
}

pub struct Forwarding {
    authority: Authority,
    version: Version,
    fields: Vec<(HeaderName, HeaderValue)>,
}

impl Forwarding {
    pub fn fields(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.fields.iter().map(|(name, value)| (name, value))
    }
}

impl Hop {
    pub fn new(client: IpAddr, is_tls: bool, is_trusted: bool) -> Self {
        Self {
            client,
            is_tls,
            is_trusted,
            latest: Mutex::default(),
        }
    }

    /// Returns the headers that the request gains, and removes those whose place they take.
    pub fn forward(&self, head: &mut Parts, authority: &Authority) -> Arc<Forwarding> {
        if head.uri.authority().is_some()
            && let Ok(host) = HeaderValue::from_str(authority.as_str())
        {
            head.headers.insert(HOST, host);
        }
        if head.headers.keys().any(|name| FORWARDING.contains(name)) {
            if self.is_trusted {
                return self.describe(head, authority).into();
            }
            for name in &FORWARDING {
                head.headers.remove(name);
            }
        }
        let mut latest = self.latest.lock();
        match &*latest {
            Some(same) if same.authority.as_str() == authority.as_str() && same.version == head.version => same.clone(),
            _ => latest.insert(self.describe(head, authority).into()).clone(),
        }
    }

    /// Carries on what the forwarding headers in `head` say.
    fn describe(&self, head: &mut Parts, authority: &Authority) -> Forwarding {
        let scheme = if self.is_tls { "https" } else { "http" };
        let client = self.client.to_canonical();
        let node = match client {
            IpAddr::V4(_) => client.to_string(),
            IpAddr::V6(_) => format!("\"[{client}]\""),
        };
        let forwarded = format!("for={node};proto={scheme};host=\"{authority}\"");
        let mut fields = Vec::new();
        for (name, own) in [(FORWARDED, forwarded), (FORWARDED_FOR, client.to_string())] {
            let value = joined(&head.headers, &name, ", ", Some(&own));
            head.headers.remove(&name);
            fields.extend(value.map(|value| (name, value)));
        }
        let via = match head.version {
            Version::HTTP_2 => "2 rayfleet",
            Version::HTTP_10 => "1.0 rayfleet",
            _ => "1.1 rayfleet",
        };
        fields.push((VIA, HeaderValue::from_static(via)));
        for (name, own) in [(FORWARDED_HOST, authority.as_str()), (FORWARDED_PROTO, scheme)] {
            if !head.headers.contains_key(&name) {
                fields.extend(HeaderValue::from_str(own).ok().map(|value| (name, value)));
            }
        }
        Forwarding {
            authority: authority.clone(),
            version: head.version,
            fields,
        }
    }
}
