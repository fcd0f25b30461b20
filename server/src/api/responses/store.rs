//! The latest responses, in memory, for `previous_response_id`.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde_json::Value;

const MOST_RESPONSES: usize = 1024;
const MOST_BYTES: usize = 32 << 20;

/// Each id with all items up to its response's last, as JSON text, oldest first.
#[derive(Default)]
pub struct Store(Mutex<VecDeque<(String, String)>>);

impl Store {
    pub fn get(&self, id: &str) -> Option<Value> {
        let text = self.0.lock().iter().find(|(known, _)| known == id)?.1.clone();
        serde_json::from_str(&text).ok()
    }

    pub fn insert(&self, id: &str, items: &Value) {
        let (text, mut responses) = (items.to_string(), self.0.lock());
        responses.extend((text.len() <= MOST_BYTES).then(|| (id.to_owned(), text)));
        while responses.len() > MOST_RESPONSES
            || responses.iter().map(|(_, text)| text.len()).sum::<usize>() > MOST_BYTES
        {
            responses.pop_front();
        }
    }
}
