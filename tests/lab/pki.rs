//! Certificates for the servers that are not rayfleet's.

use std::{fs, path::Path};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

/// Writes a new CA as `ca.crt` and `ca.key`, and a certificate from it as `tls.crt` and `tls.key`.
pub fn write_certificates(folder: &Path, names: &[&str]) -> Result<()> {
    let (authority_key, key) = (KeyPair::generate()?, KeyPair::generate()?);
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "lab CA");
    fs::create_dir_all(folder)?;
    fs::write(folder.join("ca.crt"), authority.self_signed(&authority_key)?.pem())?;
    fs::write(folder.join("ca.key"), authority_key.serialize_pem())?;
    let params = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    fs::write(
        folder.join("tls.crt"),
        params.signed_by(&key, &Issuer::new(authority, authority_key))?.pem(),
    )?;
    Ok(fs::write(folder.join("tls.key"), key.serialize_pem())?)
}
