/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * At TC ingress of the UPF's TUN device, under `host_filters = "ignore"`. What the UPF's slow path
 * has unwrapped goes past netfilter's hooks, as it would have on the fast path. Linux's routes and
 * rules choose its way, and whatever the fast path would have left to Linux is left to it here.
 */
#define TP_AT_TC
#include "../core/egress_counters.h"

#include <twinpath/ip_in_ip.h>

#include "../core/tc_redirect.h"
#include "../core/egress_layout.h"
#include "../core/ingress_tc.h"
#include "../core/ipsec.h"
#include "tc.h"

TP_HELPER(skb_change_head, long, struct __sk_buff *skb, u32 length, u64 flags);

TP_ARRAY(ports, struct egress_port);

tp_inline int is_port_body(struct tp_ctx *ctx, u64 ifindex)
{
#pragma nounroll
	for (u32 i = 0; i < TP_MAX_PORTS; i++) {
		const struct egress_port *port = ports_at(ctx, i);

		if (port && port->ifindex == ifindex)
			return true;
	}
	return false;
}
TP_COLD(is_port, is_port_body);

tp_inline bool needs_linux(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);

	*ipsec_flow(ctx) = *flow;
	return tp_headers(ctx)->flags & TP_OPTIONS || !tp_is_routable(&flow->src, flow->family) ||
	       !tp_is_routable(&flow->dst, flow->family) || ipsec_protects(ctx, IPSEC_FORWARD) ||
	       ipsec_protects(ctx, IPSEC_OUT);
}

tp_inline int split_body(struct tp_ctx *ctx, u64 mtu)
{
	return tc_redirect_split(ctx, 0, mtu, BPF_F_INGRESS);
}
TP_COLD(split, split_body);

/* The fragments come here again, in their order. Linux answers a packet that must stay whole. */
tp_inline int fragment(struct tp_ctx *ctx, u32 mtu)
{
#pragma nounroll
	for (u32 i = 0; i < TC_REDIRECT_MAX_PIECES && tp_flow(ctx)->family == 4; i++) {
		int rest = split(ctx, mtu);

		if (rest < 0)
			break;
		if ((u32)rest <= mtu)
			return bpf_redirect(ctx->md->ifindex, BPF_F_INGRESS);
	}
	return TC_ACT_UNSPEC;
}

tp_inline int bypass_body(struct tp_ctx *ctx, u64 unused)
{
	struct bpf_redir_neigh hop = {};
	u32 ifindex = tc_redirect_route(ctx, 0, tp_flow(ctx)->family == 4, &hop);
	u32 length = tp_headers(ctx)->end, mtu = 0;

	if (!ifindex || is_port(ctx, ifindex) != true ||
	    bpf_check_mtu(ctx->md, ifindex, &mtu, 0, 0) < 0)
		return TC_ACT_UNSPEC;
	if (length > mtu)
		return fragment(ctx, mtu);
	if (!tp_add_hops(ctx, -1))
		return TC_ACT_UNSPEC;
	/* The neighbour layer wants an Ethernet header to replace. */
	if ((ctx->md->len > length && bpf_skb_change_tail(ctx->md, length, 0)) ||
	    bpf_skb_change_head(ctx->md, sizeof(struct tp_eth), 0))
		return tc_redirect_drop(ctx, NO_SLOW_PATH);
	return bpf_redirect_neigh(ifindex, &hop, sizeof(hop), 0);
}
TP_COLD(bypass, bypass_body);

TP_SECTION("tc") int tp_uplink(struct __sk_buff *skb)
{
	struct tp_ctx ctx;

	if (!tp_enter(&ctx, skb))
		return TC_ACT_UNSPEC;
	ctx.packet->port = tp_stage(&ctx)->port;
	tp_pull_headers(&ctx);
	if (tp_parse_packet(&ctx, skb->len) || needs_linux(&ctx))
		return TC_ACT_UNSPEC;
	return bypass(&ctx, 0);
}
