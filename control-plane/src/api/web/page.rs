//! The status page. Its files hold no data: it asks the REST API, with its user's token or certificate.

use std::sync::Arc;

use axum::{Router, response::IntoResponse, routing::get};
use http::header;

use super::typed;
use crate::api::Api;

/// Nothing from elsewhere, nothing inline, and no way to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! script {
    ($name:literal) => {
        (
            concat!("/", $name),
            "text/javascript; charset=utf-8",
            include_str!(concat!("../../../page/", $name)),
        )
    };
}

const FILES: [(&str, &str, &str); 7] = [
    (
        "/",
        "text/html; charset=utf-8",
        include_str!("../../../page/index.html"),
    ),
    (
        "/style.css",
        "text/css; charset=utf-8",
        include_str!("../../../page/style.css"),
    ),
    script!("main.js"),
    script!("api.js"),
    script!("parts.js"),
    script!("overview.js"),
    script!("service.js"),
];

pub fn router() -> Router<Arc<Api>> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(
            path,
            get(async move || ([(header::CONTENT_SECURITY_POLICY, POLICY)], typed(kind, text)).into_response()),
        )
    })
}
