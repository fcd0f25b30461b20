//! The latest responses and their items, in memory. Each belongs to the caller that made it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use axum::body::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::keys::Caller;

const MAX_BYTES: usize = 128 << 20;
/// The most that the items of one conversation may take.
pub const MAX_HISTORY_BYTES: usize = MAX_BYTES / 2;
/// A response counts as at least this much, which bounds their number.
const MIN_RESPONSE_BYTES: usize = MAX_BYTES / 4096;
/// About what the tables take for each item.
const ITEM_OVERHEAD_BYTES: usize = 256;

/// The digest of a request's `cache_salt`. What was stored under one salt cannot be continued under another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Salt([u8; 32]);

impl Salt {
    pub fn new(salt: &str) -> Self {
        Self(Sha256::digest(salt).into())
    }
}

/// An item of a conversation. It is kept once, however many responses have it.
#[derive(PartialEq, Eq, Hash)]
pub struct Item {
    salt: Salt,
    id: Option<String>,
    json: String,
}

impl Item {
    pub fn new(value: &Value, salt: Salt) -> Arc<Self> {
        Arc::new(Self { salt, id: value["id"].as_str().map(String::from), json: value.to_string() })
    }

    pub fn value(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    /// The memory that the response takes in the store, without its items.
    pub fn bytes(&self) -> usize {
        ITEM_OVERHEAD_BYTES + self.json.len() + 2 * self.id.as_ref().map_or(0, String::len)
    }
}

pub struct Response {
    pub id: String,
    pub salt: Salt,
    /// The response as it was sent.
    pub json: Bytes,
    /// The whole conversation, up to its own last item.
    pub items: Vec<Arc<Item>>,
}

impl Response {
    /// The memory that the item takes in the store.
    fn bytes(&self) -> usize {
        MIN_RESPONSE_BYTES.max(self.json.len() + size_of_val(self.items.as_slice()))
    }
}

/// What one caller has stored.
#[derive(Default)]
struct CallerStore {
    /// The responses, oldest first.
    responses: VecDeque<Response>,
    /// How often the responses hold each item.
    uses: HashMap<Arc<Item>, usize>,
    by_id: HashMap<(Salt, String), Arc<Item>>,
    bytes: usize,
}

impl CallerStore {
    fn push(&mut self, mut response: Response) {
        for item in &mut response.items {
            let entry = self.uses.entry(item.clone());
            *item = entry.key().clone();
            let uses = entry.or_default();
            *uses += 1;
            self.bytes += if *uses == 1 { item.bytes() } else { 0 };
            self.by_id.extend(item.id.clone().map(|id| ((item.salt, id), item.clone())));
        }
        self.bytes += response.bytes();
        self.responses.push_back(response);
    }

    fn remove(&mut self, index: usize) {
        let Some(response) = self.responses.remove(index) else { return };
        self.bytes -= response.bytes();
        for item in response.items {
            let Entry::Occupied(mut uses) = self.uses.entry(item.clone()) else { continue };
            *uses.get_mut() -= 1;
            if *uses.get() == 0 {
                uses.remove();
                self.bytes -= item.bytes();
                let key = item.id.clone().map(|id| (item.salt, id));
                if let Some(key) = key.filter(|key| self.by_id.get(key) == Some(&item)) {
                    self.by_id.remove(&key);
                }
            }
        }
    }

    fn position(&self, id: &str) -> Option<usize> {
        self.responses.iter().rposition(|response| response.id == id)
    }
}

/// The stored responses of all callers.
#[derive(Default)]
pub struct Store(Mutex<HashMap<Caller, CallerStore>>);

impl Store {
    /// Stores a response. To make room, the caller that holds the most loses its oldest, so no caller can push out
    /// another's fair share.
    pub fn insert(&self, caller: Caller, response: Response) {
        let mut stores = self.0.lock();
        stores.entry(caller).or_default().push(response);
        while stores.values().map(|store| store.bytes).sum::<usize>() > MAX_BYTES {
            stores.values_mut().max_by_key(|store| store.bytes).expect("one was just filled").remove(0);
        }
    }

    /// A stored response as it was sent.
    pub fn json(&self, caller: Caller, id: &str) -> Option<Bytes> {
        self.find(caller, id, |response| Some(response.json.clone()))
    }

    /// The conversation that a response ends.
    pub fn history(&self, caller: Caller, salt: Salt, id: &str) -> Option<Vec<Arc<Item>>> {
        self.find(caller, id, |response| (response.salt == salt).then(|| response.items.clone()))
    }

    pub fn item(&self, caller: Caller, salt: Salt, id: &str) -> Option<Arc<Item>> {
        self.0.lock().get(&caller)?.by_id.get(&(salt, id.to_owned())).cloned()
    }

    /// Deletes a response, and returns whether there was one. Its items stay for as long as a later response has them.
    pub fn delete(&self, caller: Caller, id: &str) -> bool {
        let mut stores = self.0.lock();
        stores.get_mut(&caller).and_then(|store| store.position(id).map(|index| store.remove(index))).is_some()
    }

    fn find<T>(&self, caller: Caller, id: &str, read: impl FnOnce(&Response) -> Option<T>) -> Option<T> {
        let stores = self.0.lock();
        let store = stores.get(&caller)?;
        read(&store.responses[store.position(id)?])
    }
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderMap;
    use serde_json::json;

    use super::*;
    use crate::Keys;

    fn caller(key: &'static str) -> Caller {
        let mut keys = Keys::default();
        keys.add(key).unwrap();
        keys.identify(&HeaderMap::from_iter([("x-api-key".parse().unwrap(), key.parse().unwrap())])).unwrap()
    }

    fn response(id: &str, bytes: usize, items: Vec<Arc<Item>>) -> Response {
        Response { id: id.into(), salt: Salt::new(""), json: vec![0; bytes].into(), items }
    }

    #[test]
    fn a_caller_that_fills_the_store_loses_only_its_own_oldest_responses() {
        let store = Store::default();
        store.insert(caller("modest"), response("kept", 1, Vec::new()));
        for number in 0..6 {
            store.insert(caller("greedy"), response(&number.to_string(), MAX_BYTES / 4, Vec::new()));
        }
        let kept = Vec::from_iter((0..6).filter(|number| store.json(caller("greedy"), &number.to_string()).is_some()));
        assert_eq!(kept, [3, 4, 5]);
        assert!(store.json(caller("modest"), "kept").is_some());
    }

    #[test]
    fn an_item_is_kept_once_and_goes_with_the_last_response_that_has_it() {
        let store = Store::default();
        let owner = caller("key");
        let item = || Item::new(&json!({"id": "msg", "content": "text"}), Salt::new(""));
        let bytes = || store.0.lock()[&owner].bytes;
        store.insert(owner, response("first", 1, vec![item()]));
        store.insert(owner, response("second", 1, vec![item(), item()]));
        assert_eq!(bytes(), 2 * MIN_RESPONSE_BYTES + item().bytes());
        assert!(store.delete(owner, "first") && store.item(owner, Salt::new(""), "msg").is_some());
        assert!(store.delete(owner, "second") && store.item(owner, Salt::new(""), "msg").is_none());
        assert_eq!(bytes(), 0);
    }
}
