/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * How the egress stage asks TC for what XDP cannot do, and Linux's forwarding must not: see
 * tc_redirect.h. The request takes the place of the frame's MAC addresses. A frame that no program
 * takes is then addressed to nobody, and Linux drops it.
 */
#pragma once

#include "deferred.h"

/* As an MTU: the packet is not to be sent, but to arrive at the device. */
#define TC_REDIRECT_ARRIVE 0

struct tc_redirect_request {
	struct tp_mac secret;
	u16 mtu;
	u16 ifindex[2]; /* low half first; zero to have Linux's routes asked */
	u16 type_be;
} TP_WIRE;

/* A unicast address that no sender can know. It lasts as long as the table, through restarts. */
tp_inline bool tc_redirect_secret(struct tp_ctx *ctx, struct tp_mac *secret)
{
	const struct tp_table_head *head = deferred_head_at(ctx, 0);
	u64 key;

	if (!head)
		return false;
	key = head->seed.key[0] ^ head->seed.key[1];
	*secret = (struct tp_mac){ { (key & 0xfffc) | 2, key >> 16, key >> 32 } };
	return true;
}

/* The frame must have an Ethernet header without tags. */
tp_inline bool tc_redirect_ask(struct tp_ctx *ctx, u32 ifindex, u16 mtu)
{
	struct tc_redirect_request *request = tp_data(ctx, 0, sizeof(*request));

	if (!request || !tc_redirect_secret(ctx, &request->secret))
		return false;
	request->mtu = mtu;
	request->ifindex[0] = ifindex;
	request->ifindex[1] = ifindex >> 16;
	return true;
}
