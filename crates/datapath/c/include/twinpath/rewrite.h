/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Changes a packet's addresses and ports, and mends its checksums. */
#pragma once

#include "checksum.h"

/* Tells `twinpath build` that the plugin may translate sources, which the guard must know. */
#define TP_REWRITES

/* Gives what the sum of the addresses gained. */
tp_inline u64 tp_rewrite_addresses(struct tp_ctx *ctx, const struct tp_headers *headers,
				   const struct tp_flow *to)
{
	const struct tp_flow *from = &headers->flow;
	u64 change;

	if (from->family == 4) {
		struct tp_ipv4 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

		if (!ip)
			return 0;
		change = tp_sum_change(ip->src_be, to->src.word[0]) +
			 tp_sum_change(ip->dst_be, to->dst.word[0]);
		ip->src_be = to->src.word[0];
		ip->dst_be = to->dst.word[0];
		ip->checksum = tp_checksum_adjust(ip->checksum, change);
	} else {
		struct tp_ipv6 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

		if (!ip)
			return 0;
		change = 0;
#pragma unroll
		for (u32 i = 0; i < 2; i++) {
			change += tp_sum_u64(~ip->src_be[i]) + tp_sum_u64(to->src.word[i]);
			ip->src_be[i] = to->src.word[i];
			change += tp_sum_u64(~ip->dst_be[i]) + tp_sum_u64(to->dst.word[i]);
			ip->dst_be[i] = to->dst.word[i];
		}
	}
	return change;
}

/* Gives what the sum of a TCP or UDP header gained. Bytes at `limit` and beyond are not its own. */
tp_inline u64 tp_rewrite_ports(struct tp_ctx *ctx, const struct tp_headers *headers, u32 ports_be,
			       u64 address_change, u32 limit)
{
	struct tp_u32 *ports = tp_data(ctx, headers->l4, sizeof(*ports));
	u32 at = tp_checksum_offset(headers);
	struct tp_u16 *checksum;
	u64 change;
	u16 old, new;

	if (!ports)
		return 0;
	change = tp_sum_change(ports->value, ports_be);
	ports->value = ports_be;
	/* An ICMP error may quote too little of TCP to reach it. */
	checksum = tp_data(ctx, at, sizeof(*checksum));
	if (!checksum || at + sizeof(*checksum) > limit)
		return change;
	old = checksum->value;
	if (tp_unlikely(headers->flags & TP_PARTIAL_CHECKSUM)) {
		/* It holds the sum of the pseudo-header, and nothing else yet. */
		new = tp_fold(old + address_change);
	} else {
		new = tp_checksum_adjust(old, address_change + change);
		/* RFC 768: zero means that there is no checksum, and a real zero is sent as ones. */
		if (headers->flow.protocol == TP_UDP && tp_unlikely(!old || !new))
			new = old ? 0xffff : 0;
	}
	checksum->value = new;
	return change + tp_sum_change(old, new);
}

/*
 * Likewise for an ICMP query, whose identifier is whichever port of `ports_be` is not zero. Only
 * ICMPv6 has the addresses in its checksum.
 */
tp_inline u64 tp_rewrite_identifier(struct tp_ctx *ctx, const struct tp_headers *headers,
				    u32 ports_be, u64 address_change)
{
	struct tp_icmp *icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	u64 change;
	u32 value;
	u16 old;

	if (!icmp)
		return 0;
	value = (icmp->value_be & 0xffff0000) | (u16)(ports_be | ports_be >> 16);
	change = tp_sum_change(icmp->value_be, value);
	old = icmp->checksum;
	icmp->value_be = value;
	icmp->checksum =
		tp_checksum_adjust(old, change + (headers->flow.family == 6 ? address_change : 0));
	return change + tp_sum_change(old, icmp->checksum);
}

/* Makes the packet one of the flow `to`, which differs in its addresses only. */
tp_inline u64 tp_readdress(struct tp_ctx *ctx, const struct tp_flow *to)
{
	struct tp_headers *headers = tp_headers(ctx);
	u64 change = tp_rewrite_addresses(ctx, headers, to);

	if (tp_likely(!(headers->flags & TP_REWRITTEN)))
		ctx->packet->arrived = headers->flow;
	headers->flags |= TP_REWRITTEN;
	headers->flow = *to;
	return change;
}

/* Makes a TCP or UDP packet, or any fragment of one, a packet of the flow `to`. */
tp_inline void tp_rewrite(struct tp_ctx *ctx, const struct tp_flow *to)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u64 change = tp_readdress(ctx, to);

	if (tp_likely(!(headers->flags & TP_LATER_FRAGMENT)))
		tp_rewrite_ports(ctx, headers, headers->flow.word, change, headers->end);
}

/* Gives an ICMP query, or any fragment of one, the addresses and the identifier of `to`. */
tp_inline void tp_rewrite_query(struct tp_ctx *ctx, const struct tp_flow *to)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u64 id = to->sport_be | to->dport_be;
	struct tp_flow flow = { to->src, to->dst, { headers->flow.word >> 32 << 32 | id << 16 } };
	u64 change = tp_readdress(ctx, &flow);

	if (!(headers->flags & TP_LATER_FRAGMENT))
		tp_rewrite_identifier(ctx, headers, flow.word, change);
}

/* Whichever of these three suits the packet. */
tp_inline void tp_rewrite_any(struct tp_ctx *ctx, const struct tp_flow *to)
{
	const struct tp_flow *flow = tp_flow(ctx);

	if (flow->protocol == TP_TCP || flow->protocol == TP_UDP)
		tp_rewrite(ctx, to);
	else if (flow->protocol == tp_icmp_protocol(flow->family) &&
		 tp_is_icmp_query(flow->family, flow->icmp_type))
		tp_rewrite_query(ctx, to);
	else
		tp_readdress(ctx, to);
}

/*
 * Makes an ICMP error one about the flow `to`, sent to that flow's source: RFC 5508 4.2. A sender
 * on the side that the translation hides is hidden too. Only TCP and UDP get other ports.
 */
tp_inline void tp_rewrite_icmp_error(struct tp_ctx *ctx, const struct tp_headers *quoted,
				     const struct tp_flow *to)
{
	struct tp_headers *headers = tp_headers(ctx);
	const struct tp_addr *sender =
		tp_addr_equal(&quoted->flow.dst, &to->dst) ? &headers->flow.src : &to->dst;
	struct tp_flow outer = { .src = *sender, .dst = to->src, .word = headers->flow.word };
	u64 outer_change = tp_readdress(ctx, &outer);
	u64 quoted_change = tp_rewrite_addresses(ctx, quoted, to);
	u8 protocol = quoted->flow.protocol;
	struct tp_icmp *icmp;
	u64 change = 0;

	if (protocol == headers->flow.protocol)
		change = tp_rewrite_identifier(ctx, quoted, to->word, quoted_change);
	else if (protocol == TP_TCP || protocol == TP_UDP)
		change = tp_rewrite_ports(ctx, quoted, to->word, quoted_change, headers->end);
	icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	/* A quoted IPv4 header still sums to zero, and ICMPv4 has no pseudo-header. */
	if (headers->flow.family == 6)
		change += quoted_change + outer_change;
	if (icmp)
		icmp->checksum = tp_checksum_adjust(icmp->checksum, change);
	if (!(headers->flags & (TP_QUOTE_REWRITTEN | TP_VIA)))
		ctx->packet->arrived = tp_flow_reverse(&quoted->flow);
	headers->flags |= TP_QUOTE_REWRITTEN;
}
