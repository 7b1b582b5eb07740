/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What Linux would hold against forwarding a packet: its filters, rp_filter and IPsec. */
#pragma once

#include <twinpath/address_filter.h>

#include "egress_state.h"
#include "ipsec.h"

/* In the place of a counter. */
#define NO_OBJECTION 0

/* Whether a device has one of the flags that differ by family. */
tp_inline bool device_has(const struct egress_device *device, u32 flag, u8 family)
{
	return device->flags >> (family >> 1 & 1) & flag;
}

#define BY_GATEWAY (1u << 31)

/* `which` has an interface above a route's first hop, and maybe BY_GATEWAY. */
tp_inline int has_hop_body(struct tp_ctx *ctx, u64 which)
{
#pragma nounroll
	for (u32 i = 0; i < EGRESS_MAX_ROW; i++) {
		const struct egress_hop *hop = hops_at(ctx, (which & (BY_GATEWAY - 1)) + i);

		if (!hop)
			break;
		if (hop->ifindex == which >> 32)
			if (!(which & BY_GATEWAY) || hop->gateway_family)
				return true;
		if (i + 1 >= tp_load(&hop->row))
			break;
	}
	return false;
}
TP_COLD(has_hop, has_hop_body);

/* Whether one of a route's hops is on an interface, and with `by_gateway` is a router. */
tp_inline bool route_leaves_by(struct tp_ctx *ctx, u32 found, u32 ifindex, bool by_gateway)
{
	return has_hop(ctx, (u64)ifindex << 32 | (by_gateway ? BY_GATEWAY : 0) |
				    (found - EGRESS_FIRST_HOP)) == true;
}

/* The IPv4 source that the frame had on the wire, if it had one. */
tp_inline bool sender_of(struct tp_ctx *ctx, u32 *sender_be)
{
	const struct tp_packet *packet = ctx->packet;
	const struct tp_headers *headers = &packet->headers;

	if (headers->flags & TP_TUNNELLED) {
		*sender_be = packet->sender_be;
		return headers->flags & TP_HAS_SENDER;
	}
	*sender_be = headers->flags & TP_REWRITTEN ? packet->arrived.src.word[0]
						   : headers->flow.src.word[0];
	return headers->flow.family == 4;
}

/* As fib_validate_source() does. `device` has an interface above its flags. Gives 1 if it passes. */
tp_inline int source_passes_body(struct tp_ctx *ctx, u64 device)
{
	struct tp_addr source = {};
	u32 sender_be, found;

	sender_of(ctx, &sender_be);
	source.word[0] = sender_be;
	found = tp_trie_lookup(ctx, routes_at, &source, 4);
	if (found == EGRESS_LOCAL || !tp_is_routable(&source, 4))
		return false;
	if (!(device & (EGRESS_RP_LOOSE | EGRESS_RP_STRICT)))
		return true;
	if (found < EGRESS_FIRST_HOP)
		return found == EGRESS_UNKNOWN;
	return !(device & EGRESS_RP_STRICT) || route_leaves_by(ctx, found, device >> 32, false);
}
TP_COLD(source_passes, source_passes_body);

/* Whatever rp_filter says, Linux takes no packet from one of its own addresses, or from a group. */
tp_inline bool source_is_forged(struct tp_ctx *ctx, const struct egress_device *device)
{
	const struct egress_settings *settings = tp_settings(ctx);
	const u32 rp_filter = EGRESS_RP_LOOSE | EGRESS_RP_STRICT;
	u32 sender_be;

	if (tp_headers(ctx)->flags & TP_TRACKED || !sender_of(ctx, &sender_be))
		return false;
	if (tp_likely(!(device->flags & rp_filter) &&
		      !tp_filter_may_hold(&settings->own, sender_be) &&
		      tp_is_routable(&(struct tp_addr){ { sender_be } }, 4)))
		return false;
	return source_passes(ctx, (u64)device->ifindex << 32 | device->flags) != true;
}

/* The IP version of the packet that the host's rules would see. */
tp_inline u8 judged_family(struct tp_ctx *ctx)
{
	return tp_headers(ctx)->flags & TP_IP_IN_IP ? ctx->packet->arrived.family
						    : tp_flow(ctx)->family;
}

/* A tunnel is this host's own, so it needs no leave to forward. */
tp_inline bool is_filtered(struct tp_ctx *ctx, const struct egress_device *device)
{
	u32 closed = tp_headers(ctx)->flags & TP_TUNNELLED ? 0 : EGRESS_CLOSED;

	return device_has(device, EGRESS_FILTERED | closed, judged_family(ctx)) ||
	       (device->flags & EGRESS_FILTERS_TUNNELS && tp_headers(ctx)->flags & TP_WRAPPED);
}

/* Whether the host has filters or IPsec for the packet to meet. Mostly one test tells. */
tp_inline bool may_object(struct tp_ctx *ctx, const struct egress_device *port)
{
	return port->flags & (EGRESS_EITHER(EGRESS_FILTERED | EGRESS_CLOSED) | EGRESS_IPSEC |
			      EGRESS_FILTERS_TUNNELS) &&
	       (port->flags & EGRESS_IPSEC || is_filtered(ctx, port));
}

/* Whether Linux's forwarding would stop a packet that the fast path may send. */
tp_inline bool is_ignored(struct tp_ctx *ctx, const struct egress_device *device)
{
	return device_has(device, EGRESS_IGNORED, judged_family(ctx)) ||
	       (device_has(device, EGRESS_CLOSED, judged_family(ctx)) && !is_filtered(ctx, device));
}

/*
 * Gives SLOW_IPSEC if a policy protects the packet as Linux would get it, and IPSEC_REQUIRED if one
 * protects only what it was or will be. Linux could not know that, and would let it by in the clear.
 */
tp_inline int judge_by_ipsec_body(struct tp_ctx *ctx, u64 port_flags)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow, *arrived = &ctx->packet->arrived;
	bool is_wrapped = headers->flags & TP_WRAPPED;
	bool was_other = is_wrapped ? headers->flags & TP_IP_IN_IP
				    : (headers->flags & (TP_REWRITTEN | TP_VIA)) == TP_REWRITTEN;
	struct tp_flow *asked = ipsec_flow(ctx);

	if (port_flags & EGRESS_NO_TUNNELS && headers->flags & TP_TUNNELLED && !is_wrapped)
		return IPSEC_REQUIRED;
	if (was_other) {
		*asked = *arrived;
		if ((is_wrapped || !tp_addr_equal(&arrived->dst, &flow->dst) ||
		     arrived->dport_be != flow->dport_be) &&
		    (ipsec_protects(ctx, IPSEC_IN) || ipsec_protects(ctx, IPSEC_FORWARD)))
			return IPSEC_REQUIRED;
		if (is_wrapped && ipsec_protects(ctx, IPSEC_OUT))
			return IPSEC_REQUIRED;
	}
	*asked = *flow;
	if (is_wrapped) {
		if (!ipsec_protects(ctx, IPSEC_OUT))
			return NO_OBJECTION;
		return flow->family == 4 &&
				       tp_trie_lookup(ctx, routes_at, &flow->src, 4) == EGRESS_LOCAL
			       ? IPSEC_REQUIRED
			       : SLOW_IPSEC;
	}
	if (was_other && !tp_addr_equal(&arrived->src, &flow->src)) {
		asked->src = arrived->src;
		asked->sport_be = arrived->sport_be;
	}
	if (ipsec_protects(ctx, IPSEC_FORWARD) || ipsec_protects(ctx, IPSEC_OUT))
		return SLOW_IPSEC;
	*asked = *flow;
	return was_other && ipsec_protects(ctx, IPSEC_OUT) ? IPSEC_REQUIRED : NO_OBJECTION;
}
TP_COLD(judge_by_ipsec, judge_by_ipsec_body);
