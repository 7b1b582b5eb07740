/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives firewall.c. functions/firewall/README.md has the reasons. */
#pragma once

#include <twinpath/trie_layout.h>

#include "conntrack/session_layout.h"

/*
 * A verdict sorts as its rule does: the lowest wins. Above these two flags is a rank, the number
 * of earlier rules that are not exact. For such a rule, that is also the place of its counter.
 */
#define FW_DROPS 1
#define FW_RANKED 2
#define FW_RANK_SHIFT 2
#define FW_NO_MATCH 0xffffffff

#define FW_SLOT_MIXER 0x5851f42d4c957f2d

struct fw_exact_table {
	u32 pilots;
	u32 slots; /* 0 without rules */
};

struct fw_tally {
	u64 hits; /* or with `exact_hits_per_cpu`, its place in a CPU slot's row of them */
	u32 verdict;
	u32 rule; /* its index, for the control code */
};

struct fw_exact4 {
	u32 src_be;
	u32 dst_be;
	u64 word; /* tp_flow.word, or 0 in an empty slot */
	struct fw_tally tally;
};

struct fw_exact6 {
	struct tp_flow flow;
	u64 unused;
	struct fw_tally tally;
};

/* In a list's trie, a value with this flag and without FW_RANKED has a line's number for a rank. */
#define FW_LINE 1
#define FW_LINE_PREFIXES 4
/* In the place of a verdict: the trie has this line's prefixes. */
#define FW_CROWDED 1

/* Above the verdict in fw_listed.rule. An entry with the flag is for all that the line leaves. */
#define FW_AROUND (1 << 25)
#define FW_HOST_BITS_SHIFT 26 /* of an IPv4 prefix */

struct fw_listed {
	union {
		u32 address; /* IPv4, in host order */
		/* IPv6, for each half of the address. */
		struct {
			u8 host_bits[2];
			u8 is_compared[2];
		};
	};
	u32 rule;
	u64 hits;
};

/* The longest prefix comes first. For IPv6, the next line has the addresses, in host order. */
struct fw_line {
	union {
		struct fw_listed entry[FW_LINE_PREFIXES];
		struct tp_addr prefix[FW_LINE_PREFIXES];
		u64 filter[8];
	};
};

/* The lines that the top bits of an IPv4 address name. */
struct fw_direct {
	u32 first;
	u32 bits; /* 0 for none */
};

/* The pairs of lines that a hash of the top bits of an IPv6 address names. */
struct fw_hashed {
	u32 first; /* the line of a filter of the /32s that they have prefixes in; they follow that */
	u32 pairs; /* 0 for none */
	u64 mask; /* of those bits */
};

#define FW_FILTER_LINES 512

/* The user engine notices a drop rule every so many hits, and names it by its structure and place. */
#define FW_NOTICE_EVERY 32
#define FW_NOTICED_SLOTS 8192
#define FW_SPOT_SHIFT 2

enum fw_structure {
	FW_IN_EXACT4 = 1,
	FW_IN_EXACT6,
	FW_IN_RANKED,
};

#define FW_MAX_TREES 48
#define FW_TREE_DEPTH 8
#define FW_LEAF_RULES 16

/*
 * Trees see a packet as five words in host order: two for each address, and one of lanes. These
 * are the lanes' lowest bits. A spare bit above each takes the borrow of a failed comparison.
 */
#define FW_LANE_SPORT 0 /* or the ICMP type */
#define FW_LANE_DPORT 17
#define FW_LANE_PROTOCOL 34
#define FW_LANE_HEADER 43
#define FW_LANES_END 46

/* What was read of the transport header; 0 if nothing. */
#define FW_HEADER_PORTS 1
#define FW_HEADER_ICMP 2

/*
 * A branch leads to the cell `first + (key[word] >> shift & mask)`. A leaf has no mask, and its
 * rules are the `shift` boxes from `first` on.
 */
struct fw_cell {
	u32 first;
	u16 mask;
	u8 word;
	u8 shift;
};

/* The lanes leave 16 bits of each word for half of the verdict, which makes a box 32 bytes. */
#define FW_VERDICT_SHIFT 48

struct fw_ranges {
	u64 low; /* and the high half */
	u64 high;
};

struct fw_box4 {
	u64 value; /* source, then destination */
	u64 mask;
	struct fw_ranges ranges;
};

struct fw_box6 {
	struct fw_ranges ranges;
	u64 value[4];
	u64 mask[4];
};

struct fw_tree {
	struct fw_cell root;
	u32 best;
	u32 unused;
};

struct fw_cached {
	u64 addresses;
	u64 rest;
};

struct fw_cache_set {
	struct fw_cached way[2]; /* the newer first */
};

/*
 * A cache only slows a flood of new flows. So a hit makes up for a few misses, and when too many
 * are left, packets pass it by and count on to the end of the cycle.
 */
#define FW_CACHE_HIT_WORTH 4
#define FW_CACHE_PATIENCE (1 << 14)
#define FW_CACHE_CYCLE (1 << 19)

struct fw_cache_load {
	u64 misses;
	u64 unused[7];
};

enum fw_tracking {
	FW_STATELESS,
	FW_FOLLOWS, /* looks connections up for its own `allow established` */
	FW_OPENS, /* and begins one with each flow that it allows */
};

/* Each `best` is the lowest verdict that a structure can give, or FW_NO_MATCH if it is empty. */
struct fw_settings {
	struct tp_seed seed;
	struct fw_exact_table exact4;
	struct fw_exact_table exact6;
	u32 best_ranked; /* of the three below */
	u32 best_source;
	u32 best_destination;
	u32 best_tree;
	u32 hits_per_cpu; /* 0 if the CPU slots share their counters */
	u32 default_drops;
	u32 drops_unreadable; /* by its default, or by a rule that matches every packet */
	u32 drops_any; /* by its default, or by some rule */
	u32 tracking; /* enum fw_tracking */
	u32 established; /* the verdict of `allow established`, or FW_NO_MATCH */
	u32 exact_hits_per_cpu; /* 0 if exact rules count in their entries */
	u32 is_prefilter; /* it has the hot rules of another firewall, which follows it */
	u32 cache_sets; /* for each CPU slot, or 0 */
	u16 has_long_lists; /* longer than a core's cache holds */
	u16 has_lines;
	struct fw_direct direct[2]; /* sources, and destinations */
	struct fw_hashed hashed[2];
	struct session_timeouts timeouts;
	/* In the order of `best`. */
	struct fw_tree trees4[FW_MAX_TREES];
	struct fw_tree trees6[FW_MAX_TREES];
};
