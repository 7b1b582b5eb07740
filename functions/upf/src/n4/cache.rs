//! Recent responses, kept so that a repeated request is not carried out twice (6.4).

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::Clock;
use super::stored::Changed;
use super::stored::codec::{Stored, get};

/// Both SMFs give up after less than 10 s.
pub(super) const LIFETIME: Duration = Duration::from_secs(15);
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

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Entry {
    request: u64,
    sender: u32,
    pub expires: Instant,
}

impl Entry {
    /// For [`Cache::replay`].
    pub fn put(&self, response: &[u8], clock: &Clock, out: &mut Vec<u8>) {
        let ms = (self.expires - clock.start).as_millis() as u64;
        ((self.request, self.sender), (ms, response.len())).put(out);
        out.extend_from_slice(response);
    }
}

#[derive(PartialEq)]
pub(super) enum Change {
    Insert(Entry),
    /// All of one sender's.
    Forget(u32),
}

pub(super) struct Cache {
    pub secret: [u64; 2],
    responses: HashMap<u64, Box<[u8]>>,
    oldest_first: VecDeque<Entry>,
    bytes: usize,
    pub changed: Changed<Change>,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            secret: [0, 1].map(|half: u8| RandomState::new().hash_one(half)),
            responses: HashMap::new(),
            oldest_first: VecDeque::new(),
            bytes: 0,
            changed: Changed::default(),
        }
    }
}

impl Cache {
    pub fn key(&self, from: SocketAddr, request: &[u8]) -> Key {
        Key {
            request: self.hash(from, request),
            sender: self.sender(from),
        }
    }

    fn sender(&self, from: SocketAddr) -> u32 {
        self.hash(from, &[]) as u32
    }

    fn hash(&self, from: SocketAddr, request: &[u8]) -> u64 {
        #[allow(deprecated, reason = "its successor may differ between releases")]
        let mut hasher = std::hash::SipHasher::new_with_keys(self.secret[0], self.secret[1]);
        hasher.write(&match from.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        hasher.write(&from.port().to_be_bytes());
        hasher.write(request);
        hasher.finish()
    }

    pub fn get(&mut self, key: Key, now: Instant) -> Option<&[u8]> {
        self.trim(now);
        self.responses.get(&key.request).map(|bytes| &**bytes)
    }

    /// For a key that `get` did not find.
    pub fn insert(&mut self, Key { request, sender }: Key, response: &[u8], now: Instant) {
        let entry = Entry {
            request,
            sender,
            expires: now + LIFETIME,
        };
        self.add(entry, response);
        self.changed.note(Change::Insert(entry));
    }

    fn add(&mut self, entry: Entry, response: &[u8]) {
        self.bytes += response.len() + OVERHEAD;
        self.responses.insert(entry.request, response.into());
        self.oldest_first.push_back(entry);
    }

    pub fn response(&self, entry: &Entry) -> Option<&[u8]> {
        self.responses.get(&entry.request).map(|bytes| &**bytes)
    }

    /// The first `count` that expire between two times, and any that expire with the last of them.
    pub fn expiring(
        &self,
        after: Instant,
        until: Instant,
        count: usize,
    ) -> impl Iterator<Item = &Entry> {
        let all = &self.oldest_first;
        let beyond = |time| all.partition_point(|entry| entry.expires <= time);
        let first = beyond(after);
        let until = (all.get(first + count - 1)).map_or(until, |last| last.expires.min(until));
        all.range(first..beyond(until).max(first))
    }

    /// Takes a response of an earlier process. [`Self::sort`] must follow the last.
    pub fn replay(&mut self, input: &mut &[u8], clock: &Clock) -> Option<()> {
        let ((request, sender), (ms, len)) = get(input)?;
        let (response, rest) = input.split_at_checked(len)?;
        *input = rest;
        let expires = clock.start.checked_add(Duration::from_millis(ms))?;
        if expires > clock.now && !self.responses.contains_key(&request) {
            let entry = Entry {
                request,
                sender,
                expires: expires.min(clock.now + LIFETIME),
            };
            self.add(entry, response);
        }
        Some(())
    }

    pub fn sort(&mut self) {
        (self.oldest_first.make_contiguous()).sort_by_key(|entry| entry.expires);
    }

    /// A peer that starts afresh may well send the very same bytes, and mean them.
    pub fn forget(&mut self, from: SocketAddr) {
        self.forget_sender(self.sender(from));
    }

    pub fn forget_sender(&mut self, sender: u32) {
        self.changed.note(Change::Forget(sender));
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
