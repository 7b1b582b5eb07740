/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The rules that commands add, as the control code writes them for firewall_added.h. */
#pragma once

#include "firewall_layout.h"

#define FW_ADDED_SHAPES 128
#define FW_ADDED_BUCKETS 131072
#define FW_ADDED_CHAIN 64

/*
 * A bucket, and a rule's `next`, is a link: a rule's number, and above it a Bloom filter of the keys
 * from that rule on. The low bits of a key's hash name its two bits there.
 */
#define FW_ADDED_FILTER_SHIFT 32
#define FW_ADDED_TAG_BITS 10

/* From so many rules on, the user engine fetches ahead. */
#define FW_ADDED_MANY 2048

/* Set in the `witness` of a trial's copy of the head. The number of a rule goes below it. */
#define FW_ADDED_TRIAL 0x80000000

/* The bits of a flow that some rules are filed under. */
struct fw_added_shape {
	struct tp_flow mask;
	u64 families; /* 1 << tp_flow.family for each that they match; 0 while it has no rules */
};

struct fw_added_head {
	u64 shape_count;
	u64 witness;
	u64 rule_count;
	struct tp_seed seed;
	struct fw_added_shape shapes[FW_ADDED_SHAPES];
};

/* Number 0 is no rule. It ends the chains, and its order is the highest. */
struct fw_added_rule {
	u64 value[4]; /* both addresses, as in a flow */
	u64 mask[4];
	struct fw_ranges ranges[2]; /* for IPv4 and for IPv6 */
	u64 order; /* the lowest wins; FW_DROPS is its lowest bit */
	u64 expiry_ns;
	u64 next;
	u64 hits;
};
