//! A fleet's CA, and a member ingress before a mock copy.

use std::{io, net::SocketAddr, sync::Arc};

use rayfleet_link::{IngressLink, Session, Target, Trust, accept_peers};
use rayfleet_startup::{join::Role, tls::Credentials};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, date_time_ymd};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
}

impl Authority {
    pub fn new() -> Self {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "fleet");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let pem = params.self_signed(&key).unwrap().pem();
        Self {
            issuer: Issuer::new(params, key),
            pem,
        }
    }

    /// The holder's id is its name.
    pub fn issue(&self, role: Role, name: &str) -> Credentials {
        self.issue_for_years(role, name, 2020, 3000)
    }

    pub fn issue_for_years(&self, role: Role, name: &str, from: i32, until: i32) -> Credentials {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, role.as_str());
        params.distinguished_name.push(DnType::OrganizationalUnitName, name);
        params.not_before = date_time_ymd(from, 1, 1);
        params.not_after = date_time_ymd(until, 1, 1);
        Credentials {
            addresses: Vec::new(),
            authority: self.pem.clone(),
            certificate: params.signed_by(&key, &self.issuer).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }
}

pub fn trust_in(peer_role: Role, credentials: &Credentials) -> Arc<Trust> {
    let trust = Trust::new(peer_role);
    trust.set_credentials(credentials).unwrap();
    trust
}

/// One replica of an ingress, which has one copy: `ml/chat`.
#[derive(Clone)]
pub struct MockIngress {
    pub trust: Arc<Trust>,
    pub drain: CancellationToken,
    /// Ends every link at once, as the death of the process would.
    pub death: CancellationToken,
    pub links: TaskTracker,
    copy: SocketAddr,
}

impl MockIngress {
    pub fn new(credentials: &Credentials, copy: SocketAddr) -> Self {
        Self {
            trust: trust_in(Role::Gateway, credentials),
            drain: CancellationToken::new(),
            death: CancellationToken::new(),
            links: TaskTracker::new(),
            copy,
        }
    }

    /// Returns its address, in the form that a member reports.
    pub async fn listen(&self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("ingress://{}", listener.local_addr().unwrap());
        let ingress = self.clone();
        let accepting = accept_peers(listener, self.trust.clone(), move |session| {
            ingress.clone().serve(session)
        });
        tokio::spawn(self.drain.clone().run_until_cancelled_owned(accepting));
        address
    }

    pub async fn dial(&self, gateway: SocketAddr) {
        let stream = TcpStream::connect(gateway).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let session = self.trust.connect(stream, "gateway").await.unwrap();
        tokio::spawn(self.clone().serve(session));
    }

    async fn serve(self, session: Session<TcpStream>) {
        let _open = self.links.token();
        let copy = self.copy;
        let link = IngressLink {
            drain: self.drain,
            connect: move |target: Target| async move {
                match &*target.to_string() {
                    "chat.ml:8000" => TcpStream::connect(copy).await,
                    _ => Err(io::ErrorKind::NotFound.into()),
                }
            },
        };
        self.death.run_until_cancelled(link.serve(session, |_| {})).await;
    }
}
