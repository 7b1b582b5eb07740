/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The UPF's tables. functions/upf/README.md has their protocols. Rust is generated from this. */
#pragma once

#include <twinpath/engine.h>

#define UPF_GTPU_PORT 2152
#define UPF_MAX_ADDRESSES 8
#define UPF_MAX_RULES 64
#define UPF_MAX_FILTERS 256
#define UPF_MAX_QERS 4
#define UPF_MAX_URRS 8

/* The most keys in one bucket. */
#define UPF_MAX_CHAIN 16
/* Keys that differ only in these low bits have neighbouring buckets, and so share cache lines. */
#define UPF_RUN_BITS 6
/* The first buckets are for guarded addresses alone. */
#define UPF_GUARD_BITS 10
/*
 * A Bloom filter of the /24s and /64s that hold anything which subscribers may not reach. Each IP
 * version has 2^UPF_SUSPECT_BITS bits, so that the usual packet's one load stays in the nearest cache.
 */
#define UPF_SUSPECT_BITS 15

/* The values of the trie of limits. */
enum upf_limit {
	UPF_CLOSED = 1 << 0, /* a network of base stations or SMFs */
	UPF_REACHABLE = 1 << 1, /* the operator's exception */
};

/* What a key is. The last two have the network's number, times two, added. */
enum upf_space {
	UPF_NO_KEY,
	UPF_TEID,
	UPF_GUARD, /* an address that subscribers may not reach, or may although it is ours */
	UPF_PEER, /* the far end of some tunnel */
	UPF_IPV4,
	UPF_IPV6, /* the first 64 bits */
};

#define UPF_ANY_NETWORK 0xffff

enum upf_port_flag {
	UPF_PORT_N3 = 1 << 0,
	UPF_PORT_N4 = 1 << 1,
	UPF_PORT_STRICTEST =
		1 << 2, /* its functions after `upf` are for tunnels from this host too */
};

struct upf_port {
	u16 flags; /* enum upf_port_flag */
	u16 network;
};

struct upf_addresses {
	struct tp_addr address[UPF_MAX_ADDRESSES];
	u8 family[UPF_MAX_ADDRESSES];
	u64 count;
};

struct upf_settings {
	u64 seed[2]; /* odd */
	u64 burst; /* in ticks */
	u32 runs; /* the buckets at which a run may begin */
	u32 n3_mtu;
	u16 n4_port_be;
	u16 clamp_mtu; /* zero for none */
	u8 has_slow_path;
	u8 is_slow_path; /* this instance is the slow path's own, and obeys upf_slow_request */
	u8 has_networks; /* more than one */
	u8 has_gateways;
	u16 gateway_mtu; /* the least of the links to gateways; zero for none */
	u16 has_hints;
	u16 unused[2];
	struct upf_addresses n3;
	struct upf_addresses n4;
	u64 has_tx_queues;
	struct upf_port ports[TP_MAX_PORTS];
	u16 tx_queues[64]; /* by QFI: the queue plus one, or zero */
};

/* Rules, filters and the rest are named by their place in their array. Place 0 means none. */
struct upf_heads {
	u32 rule[2];
};

/* Of a bucket of the index: the meters that its last packet had. They may be anybody's by now. */
struct upf_hint {
	u32 bucket;
	u32 usage;
};

enum upf_action {
	UPF_UNWRAP, /* into a data network */
	UPF_WRAP, /* into a tunnel */
	UPF_BUFFER,
	UPF_DROP,
	UPF_GATE_CLOSED,
	UPF_ALLOW, /* of a guarded address */
};

enum upf_rule_flag {
	UPF_DOWNLINK = 1 << 0, /* also the index of a direction */
	/* With either, one end of the packet must be the subscriber's address of such a family. */
	UPF_OWNS_IPV4 = 1 << 1,
	UPF_OWNS_IPV6 = 1 << 2,
	UPF_FILTERED = 1 << 3,
	UPF_QUEUED = 1 << 4, /* the session has had a rule that buffers in this direction */
	UPF_NOTIFY = 1 << 5,
	UPF_PEER_IPV6 = 1 << 6,
	UPF_MARKS = 1 << 7, /* `qfi` is for a PDU session container */
	UPF_TO_CORE = 1 << 8, /* which is of the uplink kind */
	UPF_HAS_PPI = 1 << 9,
	UPF_REMOVES_CONTAINER = 1 << 10,
	UPF_SETS_DSCP = 1 << 11,
	UPF_SOCKET_PATH = 1 << 12, /* leaves by the slow path if there is one */
	UPF_ONE_PROTOCOL = 1 << 13, /* every filter asks for `protocol` */
	UPF_FAST = 1 << 14, /* upf_fast_path.h can do all that it asks */
	UPF_FROM_SMF = 1 << 15, /* its tunnel begins at the SMF */
};

/*
 * A PDR with its FAR and what it needs of its QERs and URRs, as one key sees it. Only `chain`
 * changes once it is linked. What the usual packet does not read is in a second array, so that
 * these lie close together, and fill every set of a cache.
 */
struct upf_rule {
	u64 key;
	u32 chain; /* of a key's first rule: the first rule of the bucket's next key */
	u32 next; /* the key's next rule */
	u16 space; /* enum upf_space */
	u16 flags; /* enum upf_rule_flag */
	u8 action; /* enum upf_action */
	u8 qers;
	u8 urrs;
	u8 urrs_before_qos; /* a bit for each */
	u8 urrs_inactive; /* likewise */
	u8 protocol;
	u8 tos;
	u8 qfi; /* the container's second octet */
	u8 ppi; /* and its third */
	u8 source; /* which of the N3 addresses */
	u16 network;
	u32 session;
	u32 ipv4_be; /* the subscriber's address if the key is a TEID, else the peer's */
	u32 teid_be;
	u32 first_bucket;
	u32 first_usages[2];
	u64 qfis; /* a bit for each that matches; zero for no condition */
};

struct upf_rule_rest {
	struct tp_addr peer; /* zero for no tunnel */
	u32 buckets[UPF_MAX_QERS];
	u32 usages[UPF_MAX_URRS];
	u32 filter;
	u32 pdr;
};

enum upf_filter_flag {
	UPF_FILTER_PROTOCOL = 1 << 0,
	UPF_FILTER_PORTS = 1 << 1,
	UPF_FILTER_SPI = 1 << 2,
	UPF_FILTER_LABEL = 1 << 3,
};

/* Of each pair, the source comes first. */
struct upf_filter {
	struct tp_addr address[2];
	u16 first_port[2];
	u16 last_port[2];
	u8 prefix_length[2];
	u8 family; /* zero for either */
	u8 protocol;
	u8 tos;
	u8 tos_mask;
	u16 flags; /* enum upf_filter_flag */
	u32 spi_be;
	u32 label;
	u32 next;
	u32 unused;
};

/*
 * A queue word holds, from the lowest bit up:
 *   32  packets that are on their way through the slow path; later ones must follow them
 *   31  how many have followed since that was last zero
 *    1  the session's buffer is full
 */
#define UPF_QUEUE_FOLLOWER_SHIFT 32
#define UPF_QUEUE_FULL_SHIFT 63
/* One direction of one session gets this much of the ring. */
#define UPF_MAX_IN_TRANSIT 2048
/* After this many followers, packets are dropped until the slow path has caught up. */
#define UPF_MAX_FOLLOWERS 8192

/* What outlasts a session's rules. */
struct upf_session {
	u64 queue[2];
	u64 seid;
	struct tp_addr ipv6;
};

/* A tick is 1/64 ns, which keeps the cost of a small packet exact to 1% at 400 Gbit/s. */
#define UPF_TICK_BITS 6
#define UPF_COST_BITS 14

/* One direction of a QER. */
struct upf_bucket {
	u64 due; /* the tick at which all that has passed is paid for */
	u64 cost; /* of a byte, in ticks shifted by UPF_COST_BITS */
};

/*
 * A usage word holds, from the lowest bit up:
 *    1  sealed: the session has ended
 *   40  bytes, which carry into
 *   23  packets
 * so one atomic addition counts a packet. The whole counts are those nearest to the bases.
 */
#define UPF_USAGE_SEALED 1
#define UPF_USAGE_BYTE_BITS 40
#define UPF_USAGE_PACKET_BITS 23

/* Byte counts for the uplink, the downlink and their sum. */
struct upf_marks {
	u64 direction[2];
	u64 total;
};

struct upf_usage {
	u64 word[2];
	u64 base_bytes[2];
	u64 watch; /* zero for none; else a serial number, which is odd until its event is raised */
	struct upf_marks nearest; /* the lower of `report` and `stop` */
};

struct upf_usage_rest {
	struct upf_marks report;
	struct upf_marks stop;
	u64 base_packets[2];
};

/* What QERs have dropped, by direction, for a URR that also measures before them. */
struct upf_drops {
	u64 bytes[2];
	u64 packets[2];
};

struct upf_network {
	struct tp_addr gateway[2]; /* IPv4 and IPv6; zero for none */
	u64 has_port; /* no other port reaches its subscribers */
};

/* A word in a cache line of its own. */
struct upf_word {
	u64 value;
	u64 unused[7];
};

enum upf_note_kind {
	UPF_NOTE_NONE,
	UPF_NOTE_QUEUED, /* a packet that is counted in its queue word */
	UPF_NOTE_SOCKET_PATH, /* a packet that is not */
	UPF_NOTE_USAGE,
	UPF_NOTE_UNKNOWN_TEID, /* with the outer IP header */
	UPF_NOTE_UNKNOWN_EXTENSION, /* likewise */
	/* Only in a slow-path request. */
	UPF_NOTE_WRAPPED,
	UPF_NOTE_UNWRAPPED,
	UPF_NOTE_ALLOWED, /* unwrapped, and for an address of this host that is on offer */
};

/* What goes with a punt. */
struct upf_note {
	u64 subject; /* the SEID, or the unknown TEID */
	u8 kind; /* enum upf_note_kind */
	u8 direction;
	u8 notify;
	u8 qfi; /* zero for none */
	u16 pdr;
	u16 network;
};

/* The slow path runs one packet at a time. It writes this before, and reads `note` after. */
struct upf_slow_request {
	u32 network;
	u32 policed; /* the packet has paid its bit rates */
	struct upf_note note;
};

_Static_assert(sizeof(struct upf_rule) == 64 && sizeof(struct upf_usage) == 64, "a line each");
_Static_assert(sizeof(struct upf_note) == 16, "a punt has two words");
