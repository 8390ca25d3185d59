//! Sets up the HTTP client: TLS, proxy, redirects and timeouts.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Proxy};

use super::Settings;

pub fn build(settings: &Settings) -> Result<Agent> {
    let endpoint = match settings.endpoint.parse::<Uri>() {
        Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => uri,
        _ => bail!("HF_ENDPOINT is not an address that starts with https:// or http://"),
    };
    let is_local = matches!(endpoint.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    let proxy = Proxy::try_from_env().filter(|_| !is_local);
    let timeout = Some(settings.timeout);
    let config = Agent::config_builder()
        .tls_config(tls_config(settings, &endpoint)?)
        .proxy(proxy)
        .user_agent(concat!("lim-imatrix/", env!("CARGO_PKG_VERSION")))
        // A range counts the bytes as they are stored, so they must not be compressed on the way.
        .accept_encoding("identity")
        .http_status_as_error(false)
        // Renamed repositories redirect within the hub. The hosts of large files must not see the token.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_per_read(timeout)
        .timeout_per_write(timeout);
    Ok(config.build().into())
}

fn tls_config(settings: &Settings, endpoint: &Uri) -> Result<TlsConfig> {
    // rustls deprecates `ring` because it has no post-quantum key exchange. Of the providers that
    // do, aws-lc takes minutes to build, and graviola panics on x86 CPUs without ADX, such as Haswell.
    #[expect(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    if let Some(path) = &settings.certificates
        && endpoint.scheme_str() == Some("https")
    {
        let roots = read_certificates(path)
            .with_context(|| format!("cannot use the certificates in {}", path.display()))?;
        tls = tls.root_certs(roots);
    }
    Ok(tls.build())
}

fn read_certificates(path: &Path) -> Result<RootCerts> {
    let mut certificates = vec![];
    for item in parse_pem(&fs::read(path)?) {
        if let PemItem::Certificate(certificate) = item? {
            certificates.push(certificate);
        }
    }
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    Ok(RootCerts::new_with_certs(&certificates))
}
