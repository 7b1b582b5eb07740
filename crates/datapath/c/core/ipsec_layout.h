/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The host's IPsec policies, as the control code gives them to ipsec.h. */
#pragma once

#include <twinpath/types.h>

/* The most policies that are tried for one peer. What none of them selects counts as protected. */
#define IPSEC_MAX_CANDIDATES 256
/* Of the policies that come while a stage runs. Once it has so many, everything is protected. */
#define IPSEC_MAX_RECENT 32

enum ipsec_direction {
	IPSEC_IN = 1 << 0,
	IPSEC_FORWARD = 1 << 1,
	IPSEC_OUT = 1 << 2,
};

/* The peer's end of its selector is in the trie that leads to it. */
struct ipsec_policy {
	struct tp_addr near; /* the other end: the destination inbound, the source outbound */
	struct tp_addr near_mask;
	u32 ports_be;
	u32 ports_mask;
	u16 protocol; /* zero for any */
	u16 direction;
	u32 protects; /* else it is a bypass */
};

/* A peer's candidates stand in a row, in Linux's order. A trie has the first one's place, plus 1. */
struct ipsec_candidate {
	u32 policy;
	u32 is_last;
};

/* A policy that is newer than the tries. The control code appends these under traffic. */
struct ipsec_recent {
	struct ipsec_policy policy;
	struct tp_addr far;
	struct tp_addr far_mask;
	u64 family; /* written last, and zero beyond the last policy */
};
