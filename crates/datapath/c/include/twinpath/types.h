/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the engines, the functions and the control code agree on. Rust is generated from it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "twinpath needs a little-endian CPU");

#define tp_inline static inline __attribute__((always_inline, unused))
#define tp_likely(x) __builtin_expect(!!(x), 1)
#define tp_unlikely(x) __builtin_expect(!!(x), 0)
/* Between host and network byte order, either way. */
#define tp_be16(x) ((u16)__builtin_bswap16(x))
#define tp_be32(x) ((u32)__builtin_bswap32(x))

#define TP_MAX_ARRAYS 32
#define TP_MAX_COUNTERS 256
#define TP_ROW_COUNTERS 16
#define TP_SCRATCH_WORDS 64

/* What a function does with a packet. */
enum tp_verdict {
	TP_NEXT, /* on to the next function; after the last, to the routes or to Linux */
	TP_DROP, /* return tp_drop(), so that it has a reason */
	TP_BOUNCE, /* back out of the port that it came in by, as it is */
	TP_REDIRECT, /* out of tp_packet.out_port; only the egress stage gives this */
	TP_PUNTED, /* tp_punt() has taken a copy, which lives on in its place */
};

/* In network byte order. An IPv4 address is the first four bytes, and the rest is zero. */
struct tp_addr {
	u64 word[2];
};

/* A 5-tuple, and the key of every table. */
struct tp_flow {
	struct tp_addr src;
	struct tp_addr dst;
	/* Write `word` whole: a wide load of narrow stores stalls the CPU. */
	union {
		u64 word;
		struct {
			u16 sport_be;
			u16 dport_be; /* or the identifier of an ICMP query, request or reply */
			u8 protocol;
			u8 family; /* 4, 6, or 0 for a frame that is not IP */
			u8 icmp_type;
			/* 1 if the ports (TCP, UDP, SCTP) or the type (ICMP of the packet's own
			 * family) were read, from this packet or from its first fragment. */
			u8 known;
		};
	};
};

enum tp_header_flag {
	TP_FIRST_FRAGMENT = 1 << 0,
	TP_LATER_FRAGMENT = 1 << 1, /* has no transport header at `l4` */
	TP_OPTIONS = 1 << 2, /* IPv4 options, or IPv6 hop-by-hop options */
	/* The sender left the transport checksum to a NIC, and a veth has none. */
	TP_PARTIAL_CHECKSUM = 1 << 3,
	TP_REWRITTEN = 1 << 4, /* leaves by the routes */
	TP_ROUTE = 1 << 5, /* leaves by the routes although untouched */
	TP_BOUNCED = 1 << 6, /* a function gave TP_BOUNCE */
	TP_REPLACED = 1 << 7, /* dropped; the frame now holds an ICMP error about it */
	TP_TUNNELLED = 1 << 8, /* wrapped or unwrapped: only Linux can send an error about it */
	TP_GUARDED = 1 << 9, /* dropped if it is for this host */
	TP_VIA = 1 << 10, /* leaves by the route to tp_packet.via, or not at all */
	/* tp_wrap() has wrapped the flow `arrived`, whose transport header is at `l4`. */
	TP_IP_IN_IP = 1 << 11,
	TP_WRAPPED = 1 << 12, /* its outer header was written here, and has this host's source */
	TP_HAS_SENDER = 1 << 13, /* tp_packet.sender_be is valid */
	TP_FOR_LINUX = 1 << 14, /* the host's rules must see it, so only Linux may forward it */
	TP_TRACKED =
		1 << 15, /* of a session that has been answered, whose source was checked then */
	/* An ICMP error. `arrived` is the reverse of the flow that it quoted. */
	TP_QUOTE_REWRITTEN = 1 << 16,
	TP_UNSERVED = 1 << 17, /* for a service's or a pool's address, and not taken */
	/* With TP_IP_IN_IP: the packet inside had TP_LATER_FRAGMENT, or TP_REWRITTEN. */
	TP_INNER_FRAGMENT = 1 << 18,
	TP_INNER_REWRITTEN = 1 << 19,
	TP_REPLY = 1 << 20, /* rewritten as a reply in its session */
	/* Untouched, and maybe of a flow that Linux could not tell from a translated one. */
	TP_LOOKALIKE = 1 << 21,
	/* At TC egress: it has been through a chain, whose translation has only now been made. */
	TP_DEFERRED = 1 << 29,
	/* At TC egress: it is not the host's own. If Linux has routed it, it has TP_ROUTE too. */
	TP_FORWARDED = 1 << 30,
};

/* A parsed IP packet. Offsets count from the start of the frame. */
struct tp_headers {
	struct tp_flow flow;
	u16 l3;
	u16 l4;
	u32 flags; /* enum tp_header_flag */
	u32 end; /* of the IP packet: padding may follow */
	u32 fragment_id;
};

/* What travels with a packet along the chain. */
struct tp_packet {
	struct tp_headers headers;
	u8 port; /* the interface that it arrived at, by its place in the configuration */
	u8 from_veth; /* the kernel engine's own */
	u16 out_port;
	u32 out_ifindex;
	/* A function's own, from its first step to its last. */
	u64 scratch[TP_SCRATCH_WORDS];
	union {
		/* Valid with TP_REWRITTEN, unless TP_TUNNELLED. Of a packet that the UPF has
		 * unwrapped without TP_VIA, it is the flow that came out of the tunnel. */
		struct tp_flow arrived;
		struct tp_addr via; /* of the packet's own family */
	};
	u64 now_ns; /* read it with tp_now_ns() */
	u32 sender_be; /* the IPv4 source that the frame had before it was wrapped or unwrapped */
	u32 unused;
};

/* A row of them. A function has as many rows for each CPU slot and port as it needs. */
struct tp_counters {
	u64 value[TP_ROW_COUNTERS];
};

/* Keys tp_hash_flow(). */
struct tp_seed {
	u64 key[10];
};

/* Why a packet is malformed. */
enum tp_fault {
	TP_SOUND,
	TP_BAD_VLANS,
	TP_BAD_TRUNCATED,
	TP_BAD_VERSION,
	TP_BAD_HEADER_LENGTH,
	TP_BAD_TOTAL_LENGTH,
	TP_BAD_CHECKSUM,
	TP_BAD_EXTENSIONS,
	TP_BAD_FRAGMENT,
	TP_BAD_TRANSPORT,
	TP_FAULTS,
};
