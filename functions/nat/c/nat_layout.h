/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives nat.c. */
#pragma once

#include "conntrack/session_layout.h"

#define NAT_STRIDES 8

/* The values of the trie of addresses. Any other is outside. */
enum nat_realm {
	NAT_INSIDE = 1,
	NAT_EXCEPTED,
	NAT_POOL,
};

struct nat_settings {
	struct tp_seed seed;
	struct session_timeouts timeouts;
	u64 outside_ports[4]; /* a bit for each interface at which no inside host can be */
	u32 strides[NAT_STRIDES]; /* primes above 65536, which visit every port of any range */
	u32 addresses;
	u32 first_port;
	u32 ports;
	u32 cap; /* on the mappings of one inside address, or zero */
	u32 lease_mask; /* a mapping's expiry has these low bits set, so that it seldom changes */
	u16 filters; /* only those whom a mapping has sent to may answer it */
	u16 has_forwards;
};

struct nat_address {
	u64 address_be;
};
