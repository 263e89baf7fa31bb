//! What a stream asks the ingress for.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Http,
    Grpc,
}

/// It travels as the authority of the `CONNECT` request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Copy {
        namespace: String,
        name: String,
        port: Port,
    },
    /// The agent's `WakeApi`.
    Agent,
}

const AGENT: &str = "agent:8443";

impl Port {
    /// The number only names the port. The ingress knows where each pod really listens.
    fn number(self) -> &'static str {
        match self {
            Self::Http => "8000",
            Self::Grpc => "9000",
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copy { namespace, name, port } => write!(f, "{name}.{namespace}:{}", port.number()),
            Self::Agent => f.write_str(AGENT),
        }
    }
}

impl FromStr for Target {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        if text == AGENT {
            return Ok(Self::Agent);
        }
        let (host, number) = text.split_once(':').ok_or(())?;
        let (name, namespace) = host.split_once('.').ok_or(())?;
        let port = [Port::Http, Port::Grpc]
            .into_iter()
            .find(|port| port.number() == number);
        Ok(Self::Copy {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            port: port.ok_or(())?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_copys_two_ports_and_the_agent_can_be_named() {
        for good in ["chat.ml:8000", "chat.ml:9000", "agent:8443"] {
            assert_eq!(good.parse::<Target>().unwrap().to_string(), good);
        }
        for bad in ["", "chat.ml", "chat.ml:8265", "chat:8000", "agent:8081"] {
            assert!(bad.parse::<Target>().is_err(), "{bad}");
        }
    }
}
