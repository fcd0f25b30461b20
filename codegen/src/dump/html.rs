//! Dumps as one page that needs no network.

use std::fmt;

use serde_json::{Value, json};

use super::Steps;

impl Steps {
    /// One self-contained HTML page. `timings` is null, or what `page.js` lays over the steps.
    ///
    /// Names come from downloaded files. They reach the page only as JSON, and leave that only as text nodes.
    pub fn to_html(&self, title: &str, timings: &Value) -> String {
        let heading = json!({"title": title, "summary": fmt::from_fn(|f| self.summary(f)).to_string()});
        // Nothing inside a script element can end it without a `<`.
        let steps = serde_json::to_string(self).expect("its keys are strings");
        let data = format!("[{heading},{steps},{timings}]").replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            script = include_str!("page.js"),
            data = data
        )
    }
}
