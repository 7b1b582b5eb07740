/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What parsing a socket buffer takes, beyond ingress.h. */
#pragma once

#include "ingress.h"

/* Enough for the headers of any likely packet, and of the one that an ICMP error quotes. */
#define TP_PULLED 512

tp_inline void tp_pull_headers(struct tp_ctx *ctx)
{
	u32 length = ctx->md->len, wanted = length < TP_PULLED ? length : TP_PULLED;

	if (tp_length(ctx) < wanted)
		bpf_skb_pull_data(ctx->md, wanted);
}

/* On a device such as WireGuard, TUN or PPP, whose packets begin with the IP header. */
tp_inline int tp_parse_packet_body(struct tp_ctx *ctx, u64 length)
{
	struct tp_headers *headers = tp_headers(ctx);
	u32 type_be = ctx->md->protocol;
	u8 family = type_be == tp_be16(TP_ETH_IPV4) ? 4 : type_be == tp_be16(TP_ETH_IPV6) ? 6 : 0;
	enum tp_fault fault = tp_parse_ip(ctx, headers, family, 0, length);

	tp_barrier();
	if (!fault && headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT))
		tp_follow_fragment(ctx, 0);
	return fault;
}
TP_COLD(tp_parse_packet, tp_parse_packet_body);
