//! Recent responses, kept so that a repeated request is not carried out twice (6.4).

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// Both SMFs give up after less than 10 s.
const LIFETIME: Duration = Duration::from_secs(15);
/// Enough for the whole lifetime at 10,000 requests a second. Beyond that the oldest go early.
const MAX_BYTES: usize = 32 << 20;
/// What the map, the queue and the allocator add to a response.
const OVERHEAD: usize = 96;

/// A keyed hash of a request and its sender. Unlike the sequence number alone, it tells a
/// repetition from a new request whose number has come round again.
#[derive(Clone, Copy)]
pub(super) struct Key {
    request: u64,
    sender: u32,
}

struct Entry {
    request: u64,
    sender: u32,
    expires: Instant,
}

#[derive(Default)]
pub(super) struct Cache {
    responses: HashMap<u64, Box<[u8]>>,
    oldest_first: VecDeque<Entry>,
    bytes: usize,
}

impl Cache {
    pub fn key(&self, from: SocketAddr, request: &[u8]) -> Key {
        Key {
            request: self.responses.hasher().hash_one((from, request)),
            sender: self.sender(from),
        }
    }

    fn sender(&self, from: SocketAddr) -> u32 {
        self.responses.hasher().hash_one(from) as u32
    }

    pub fn get(&mut self, key: Key, now: Instant) -> Option<&[u8]> {
        self.trim(now);
        self.responses.get(&key.request).map(|bytes| &**bytes)
    }

    /// For a key that `get` did not find.
    pub fn insert(&mut self, Key { request, sender }: Key, response: &[u8], now: Instant) {
        self.bytes += response.len() + OVERHEAD;
        self.responses.insert(request, response.into());
        let expires = now + LIFETIME;
        self.oldest_first.push_back(Entry {
            request,
            sender,
            expires,
        });
    }

    /// A peer that starts afresh may well send the very same bytes, and mean them.
    pub fn forget(&mut self, from: SocketAddr) {
        let sender = self.sender(from);
        self.oldest_first.retain(|entry| {
            if entry.sender == sender {
                self.bytes -= remove(&mut self.responses, entry);
            }
            entry.sender != sender
        });
    }

    pub fn trim(&mut self, now: Instant) {
        while let Some(oldest) = self.oldest_first.front() {
            if oldest.expires > now && self.bytes <= MAX_BYTES {
                return;
            }
            self.bytes -= remove(&mut self.responses, oldest);
            self.oldest_first.pop_front();
        }
        self.responses.shrink_to(64);
        self.oldest_first.shrink_to(64);
    }
}

fn remove(responses: &mut HashMap<u64, Box<[u8]>>, entry: &Entry) -> usize {
    let response = responses.remove(&entry.request);
    response.map_or(0, |response| response.len() + OVERHEAD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_make_room() {
        let (mut cache, now) = (Cache::default(), Instant::now());
        let from = "192.0.2.1:8805".parse().unwrap();
        let keys: Vec<_> = (0..1000u32)
            .map(|n| cache.key(from, &n.to_be_bytes()))
            .collect();
        for &key in &keys {
            assert!(cache.get(key, now).is_none());
            cache.insert(key, &[0; (64 << 10) - OVERHEAD], now);
        }
        assert!(cache.get(keys[1000 - 513], now).is_none());
        assert!(cache.get(keys[1000 - 512], now).is_some());
        cache.forget(from);
        assert_eq!((cache.bytes, cache.responses.len()), (0, 0));
    }
}
