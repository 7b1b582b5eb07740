/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The egress stage's tables, and what its parts share. */
#pragma once

#include "egress_counters.h"

#include <twinpath/ip_in_ip.h>
#include <twinpath/rewrite.h>
#include <twinpath/table.h>
#include <twinpath/trie.h>

#include "fib.h"

/* The host's checks and the slow path have the scratch before and after. */
struct scratch {
	struct tp_flow key;
	struct tp_place place;
	struct tp_hit neighbour;
	struct fib_query query;
	struct egress_hop asked;
	struct egress_device device; /* that the frame is addressed to */
	struct tp_addr towards;
	u64 objection;
	u64 way; /* for hand_over() */
};

TP_SCRATCH(struct scratch);
TP_SETTINGS(struct egress_settings);
TP_ARRAY(routes, struct tp_trie_slot);
TP_ARRAY(hops, struct egress_hop);
TP_ARRAY(ports, struct egress_port);
TP_ARRAY(uppers, struct egress_device);

/* Leaves an Ethernet header without tags. */
tp_inline struct tp_eth *strip_vlans(struct tp_ctx *ctx)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_eth *eth = tp_data(ctx, 0, sizeof(*eth)), old;
	u32 tags = headers->l3 - sizeof(*eth);

	if (!eth || tp_likely(!tags))
		return eth;
	old = *eth;
	old.type_be = tp_be16(headers->flow.family == 4 ? TP_ETH_IPV4 : TP_ETH_IPV6);
	if (!tp_move_head(ctx, tags))
		return NULL;
	headers->l3 -= tags;
	headers->l4 -= tags;
	headers->end -= tags;
	eth = tp_data(ctx, 0, sizeof(*eth));
	if (eth)
		*eth = old;
	return eth;
}
