//! The PROXY protocol, by which a TCP load balancer names the client.

use std::{
    io::{self, ErrorKind},
    net::IpAddr,
};

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

const V1_MAX_BYTES: usize = 107;
const V2_FIXED_BYTES: usize = 16;
const V2_MAX_BYTES: usize = 4096;

fn invalid<E>(_: E) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "expected a PROXY protocol header")
}

/// Reads the header, and no byte beyond it. `None` for a connection of the load balancer's own, such as a health check.
pub async fn read_client(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<IpAddr>> {
    let mut header = vec![0; v2::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    if header == v2::PROTOCOL_PREFIX {
        header.extend(stream.read_u32().await?.to_be_bytes());
        let length = V2_FIXED_BYTES + usize::from(u16::from_be_bytes([header[14], header[15]]));
        if length > V2_MAX_BYTES {
            return Err(invalid(()));
        }
        header.resize(length, 0);
        stream.read_exact(&mut header[V2_FIXED_BYTES..]).await?;
        let header = v2::Header::try_from(&header[..]).map_err(invalid)?;
        return Ok(match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(it)) => Some(it.source_address.into()),
            (v2::Command::Proxy, v2::Addresses::IPv6(it)) => Some(it.source_address.into()),
            _ => None,
        });
    }
    while header.starts_with(b"PROXY ") && !header.ends_with(b"\r\n") && header.len() < V1_MAX_BYTES {
        header.push(stream.read_u8().await?);
    }
    Ok(match v1::Header::try_from(&header[..]).map_err(invalid)?.addresses {
        v1::Addresses::Tcp4(it) => Some(it.source_address.into()),
        v1::Addresses::Tcp6(it) => Some(it.source_address.into()),
        v1::Addresses::Unknown => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn both_versions_are_read_and_what_follows_is_left() {
        let binary = [
            v2::PROTOCOL_PREFIX,
            &[0x21, 0x11, 0, 12, 192, 0, 2, 7, 10, 0, 0, 1, 0, 1, 0, 80],
        ]
        .concat();
        for (header, client) in [
            (&b"PROXY TCP4 192.0.2.7 10.0.0.1 1 80\r\n"[..], "192.0.2.7".parse().ok()),
            (b"PROXY UNKNOWN\r\n", None),
            (&binary, "192.0.2.7".parse().ok()),
        ] {
            let bytes = [header, b"GET"].concat();
            let mut stream = &bytes[..];
            assert_eq!(read_client(&mut stream).await.unwrap(), client);
            assert_eq!(stream, b"GET");
        }
        assert!(read_client(&mut &b"GET / HTTP/1.1\r\n\r\n"[..]).await.is_err());
    }
}
