//! The addresses that members report.

use std::{fmt, str::FromStr};

use http::uri::Authority;

const MAX_ADDRESS_BYTES: usize = 300;
const HTTPS_PORT: u16 = 443;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    /// `http://HOST:PORT`: a copy that is exposed plainly.
    Http,
    /// `https://HOST[:PORT]`: a copy behind its member's own ingress controller.
    Https,
    /// `ingress://HOST:PORT`: the member ingress, which gateways dial.
    Ingress,
    /// `tunnel://MEMBER`: the member ingress, which dials the gateways.
    Tunnel,
}

/// A copy's address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    scheme: Scheme,
    authority: Authority,
}

#[derive(Debug, thiserror::Error)]
#[error("a copy's address must be ingress://HOST:PORT, tunnel://MEMBER, http://HOST:PORT or https://HOST[:PORT]")]
pub struct AddressError;

impl Scheme {
    fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::Ingress => "ingress",
            Self::Tunnel => "tunnel",
        }
    }
}

impl Address {
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The scheme of the requests that the copy gets.
    pub fn request_scheme(&self) -> &'static str {
        if self.scheme == Scheme::Https { "https" } else { "http" }
    }

    pub fn host_and_port(&self) -> (&str, u16) {
        (
            self.authority.host().trim_matches(['[', ']']),
            self.authority.port_u16().unwrap_or(HTTPS_PORT),
        )
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (scheme, authority) = text.split_once("://").ok_or(AddressError)?;
        let schemes = [Scheme::Http, Scheme::Https, Scheme::Ingress, Scheme::Tunnel];
        let scheme = schemes
            .into_iter()
            .find(|it| it.as_str() == scheme)
            .ok_or(AddressError)?;
        let authority: Authority = authority.parse().map_err(|_| AddressError)?;
        let has_port = authority.port_u16().is_some();
        let is_only_host = authority.host() == authority.as_str();
        let is_complete = match scheme {
            Scheme::Http | Scheme::Ingress => has_port,
            Scheme::Https => has_port || is_only_host,
            Scheme::Tunnel => is_only_host,
        };
        if !is_complete || text.len() > MAX_ADDRESS_BYTES || text.contains('@') {
            return Err(AddressError);
        }
        Ok(Self { scheme, authority })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme.as_str(), self.authority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_host_and_port_is_an_address() {
        for good in [
            "http://10.0.0.1:8000",
            "http://[fd00::1]:80",
            "https://serve.example.com",
            "https://host:8443",
            "ingress://10.0.0.1:30443",
            "tunnel://east",
        ] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        for bad in [
            "",
            "host:80",
            "http://host",
            "ingress://host",
            "tunnel://east:80",
            "https://host:99999",
            "http://host:80/path",
            "http://user@host:80",
        ] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
