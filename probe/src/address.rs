//! The addresses that members report.

use std::{fmt, str::FromStr};

use http::{Uri, uri::Authority};

const MAX_ADDRESS_BYTES: usize = 300;
const HTTPS_PORT: u16 = 443;

/// A copy's address: `http://HOST:PORT`, or `https://HOST[:PORT]` for one behind its member's own ingress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    authority: Authority,
    is_tls: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("a copy's address must look like http://HOST:PORT or https://HOST[:PORT]")]
pub struct AddressError;

impl Address {
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    pub fn is_tls(&self) -> bool {
        self.is_tls
    }

    pub fn scheme(&self) -> &'static str {
        if self.is_tls { "https" } else { "http" }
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
        let uri: Uri = text.parse().map_err(|_| AddressError)?;
        let authority = uri.authority().ok_or(AddressError)?;
        let address = Self {
            authority: authority.clone(),
            is_tls: text.starts_with("https://"),
        };
        let has_port = authority.port_u16().is_some() || (address.is_tls && authority.host() == authority.as_str());
        let is_plain = text.len() <= MAX_ADDRESS_BYTES && address.to_string() == text && !text.contains('@');
        (has_port && is_plain).then_some(address).ok_or(AddressError)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme(), self.authority)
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
        ] {
            assert_eq!(good.parse::<Address>().unwrap().to_string(), good);
        }
        for bad in [
            "",
            "host:80",
            "http://host",
            "https://host:99999",
            "http://host:80/path",
            "http://user@host:80",
        ] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
