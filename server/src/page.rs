//! The chat page at `/`: one document with its style and its script inside.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

static PAGE: LazyLock<Page> = LazyLock::new(Page::assemble);

struct Page {
    html: String,
    /// The Content-Security-Policy. It admits the page's own style and script by their hashes, and requests to this
    /// server. Trusted Types keep the script from ever parsing a text as HTML.
    policy: String,
}

impl Page {
    fn assemble() -> Self {
        // A browser hashes what it has parsed, which has no carriage returns.
        let style = include_str!("page/page.css").replace('\r', "");
        let script = concat!(include_str!("page/markdown.js"), include_str!("page/chat.js")).replace('\r', "");
        let hash = |text: &str| format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(text)));
        let policy = format!(
            "default-src 'none'; script-src {}; style-src {}; img-src data:; connect-src 'self'; base-uri 'none'; \
             form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
            hash(&script),
            hash(&style),
        );
        let html =
            include_str!("page/page.html").replacen("/* STYLE */", &style, 1).replacen("/* SCRIPT */", &script, 1);
        Self { html, policy }
    }
}

/// Answers with the page. It holds nothing of the server's, so it needs no key.
pub async fn page() -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, PAGE.policy.as_str()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, Html(PAGE.html.as_str())).into_response()
}
