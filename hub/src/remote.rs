//! One commit of a repository on the hub: the files of one model in it, and their bytes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::cache::Repository;
use crate::choice::{Choice, choose};
use crate::client::Client;
use crate::headers;
use crate::id::{HubId, is_commit};
use crate::listing::{Listing, TreeItem};
use crate::outcome::Outcome;

/// The hub lists 1,000 files to a page, and allows 100,000 in a repository.
const MAX_PAGES: usize = 1000;
/// What is escaped in one segment of a URL's path.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One model of a repository. Its listing and all its files are those of one commit, even if the branch moves on.
pub(crate) struct Remote<'a> {
    client: Client,
    pub id: HubId<'a>,
    pub commit: String,
    pub listing: Listing,
    pub choice: Choice,
    /// Whether the hub has just said that the id's revision is at this commit.
    pub is_current: bool,
    /// The starts of files that have been looked into, so that no byte is downloaded twice.
    beginnings: RefCell<HashMap<String, Vec<u8>>>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

impl<'a> Remote<'a> {
    /// Finds the model at the commit that the id's revision has now.
    pub fn find(client: Client, id: &HubId<'a>) -> Outcome<Self> {
        let revision = utf8_percent_encode(id.reference(), SEGMENT);
        let (Revision { sha }, _) = client.json(&format!("api/models/{}/{}/revision/{revision}", id.owner, id.repo))?;
        if !is_commit(&sha) {
            return Err("the hub named no commit for it".into());
        }
        Ok(Self { is_current: true, ..Self::at(client, id, sha)? })
    }

    /// Finds the model at this commit, whatever the id's revision has now.
    pub fn at(client: Client, id: &HubId<'a>, commit: String) -> Outcome<Self> {
        let listing = list(&client, &format!("api/models/{}/{}/tree/{commit}", id.owner, id.repo))?;
        let mut remote = Self {
            client,
            id: *id,
            commit,
            listing,
            choice: Choice::default(),
            is_current: false,
            beginnings: RefCell::default(),
        };
        remote.choice = choose(&remote.listing.names(), id, |name| remote.beginning(name))?;
        Ok(remote)
    }

    /// Gives `take` the bytes in a range of a file, in order.
    pub fn read(&self, name: &str, mut range: Range<u64>, mut take: impl FnMut(&[u8]) -> Outcome<()>) -> Outcome<()> {
        if let Some(start) = self.beginnings.borrow().get(name)
            && let Some(held @ [_, ..]) = start.get(range.start as usize..start.len().min(range.end as usize))
        {
            take(held)?;
            range.start += held.len() as u64;
        }
        let path = Vec::from_iter(name.split('/').map(|part| utf8_percent_encode(part, SEGMENT).to_string())).join("/");
        let route = format!("{}/{}/resolve/{}/{path}", self.id.owner, self.id.repo, self.commit);
        self.client.read(&route, name, range, take)
    }

    /// All of a listed file of settings, and at least the header of weights. The cache's copy serves if there is one.
    pub fn beginning(&self, name: &str) -> Outcome<Vec<u8>> {
        let entry = &self.listing.files[name];
        if let Some(cached) = Repository::of(&self.id).copy_of(&self.commit, name, entry) {
            return headers::of_file(&cached, name);
        }
        let bytes = headers::beginning(name, entry.size, |range, bytes| {
            self.read(name, range, |piece| {
                bytes.extend(piece);
                Ok(())
            })
        })?;
        self.beginnings.borrow_mut().insert(name.to_owned(), bytes.clone());
        Ok(bytes)
    }
}

/// Reads every page of the list of files.
fn list(client: &Client, route: &str) -> Outcome<Listing> {
    let mut items = Vec::new();
    let mut query = "recursive=true".to_owned();
    for _ in 0..MAX_PAGES {
        let (page, next) = client.json::<Vec<TreeItem>>(&format!("{route}?{query}"))?;
        items.extend(page);
        let Some(next) = next else { return Ok(Listing::new(items)) };
        query = next;
    }
    Err(format!("the list of its files is longer than {MAX_PAGES} pages"))
}
