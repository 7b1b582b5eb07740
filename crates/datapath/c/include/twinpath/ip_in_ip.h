/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Puts an IP header in front of a packet, and takes it away again: RFC 2003, RFC 2473. */
#pragma once

#include "checksum.h"

#define TP_TUNNEL_TTL 64

/* What differs between the IP headers that are written here. */
struct tp_outer {
	u32 payload; /* its length */
	u32 label; /* an IPv6 flow label; for IPv4, the identification */
	u8 family;
	u8 protocol;
	u8 traffic_class;
	u8 ttl;
	bool may_fragment;
};

tp_inline u32 tp_ip_size(u8 family)
{
	return family == 4 ? sizeof(struct tp_ipv4) : sizeof(struct tp_ipv6);
}

/* The protocol number of a packet of `family` inside another. */
tp_inline u8 tp_ip_protocol(u8 family)
{
	return family == 4 ? 4 : 41;
}

/* Moves the link header by `delta`, tags and all, and has it announce `family`. */
tp_inline bool tp_move_link(struct tp_ctx *ctx, int delta, u8 family)
{
	const struct tp_u32 *old = tp_data(ctx, 0, 5 * sizeof(*old));
	u32 words[5], l3;
	struct tp_u32 *new;
	struct tp_u16 *type;

	if (!old)
		return false;
	__builtin_memcpy(words, old, sizeof(words));
	if (!tp_move_head(ctx, delta))
		return false;
	l3 = tp_headers(ctx)->l3;
	new = tp_data(ctx, 0, sizeof(words));
	type = tp_data(ctx, l3 - sizeof(*type), sizeof(*type));
	if (!new || !type)
		return false;
	__builtin_memcpy(new, words, 2 * sizeof(struct tp_mac));
	if (tp_unlikely(l3 > sizeof(struct tp_eth))) {
		new[3].value = words[3];
		if (l3 > sizeof(struct tp_eth) + sizeof(struct tp_vlan))
			new[4].value = words[4];
	}
	type->value = tp_be16(family == 4 ? TP_ETH_IPV4 : TP_ETH_IPV6);
	return true;
}

/* Writes a header at `l3`, with the flow's addresses, and makes the rest of the headers its own. */
tp_inline bool tp_write_outer(struct tp_ctx *ctx, const struct tp_outer *outer)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow *flow = &headers->flow;

	if (outer->family == 4) {
		struct tp_u32 *ip = tp_data(ctx, headers->l3, sizeof(struct tp_ipv4));
		u32 first = 0x45 | outer->traffic_class << 8 |
			    (u32)tp_be16(sizeof(struct tp_ipv4) + outer->payload) << 16;
		u32 second =
			tp_be32(outer->may_fragment ? outer->label << 16 : TP_IPV4_DONT_FRAGMENT);
		u32 third = outer->ttl | outer->protocol << 8;
		u32 src = flow->src.word[0], dst = flow->dst.word[0];

		if (!ip)
			return false;
		/* The sum is of values, as reading back would stall. */
		third |= (u32)(u16)~tp_fold((u64)first + second + third + src + dst) << 16;
		ip[0].value = first;
		ip[1].value = second;
		ip[2].value = third;
		ip[3].value = src;
		ip[4].value = dst;
	} else {
		struct tp_ipv6 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

		if (!ip)
			return false;
		*ip = (struct tp_ipv6){
			.version_label_be = tp_be32(6u << 28 | outer->traffic_class << 20 |
						    (outer->label & 0xfffff)),
			.payload_be = tp_be16(outer->payload),
			.next = outer->protocol,
			.hop_limit = outer->ttl,
			.src_be = { flow->src.word[0], flow->src.word[1] },
			.dst_be = { flow->dst.word[0], flow->dst.word[1] },
		};
	}
	flow->word = tp_flow_word(0, outer->protocol, outer->family, 0, false);
	headers->end = headers->l3 + tp_ip_size(outer->family) + outer->payload;
	return true;
}

#define TP_HOP_LIMIT offsetof(struct tp_ipv6, hop_limit)

/* The part of either IP header that forwarding reads and writes. */
union tp_forwarded {
	struct tp_ipv4 v4;
	u8 v6[TP_HOP_LIMIT + 1];
};

/* `hops` is 1 or -1. */
tp_inline void tp_add_hops_at(union tp_forwarded *ip, u8 family, int hops)
{
	if (family == 4) {
		ip->v4.ttl += hops;
		ip->v4.checksum = tp_checksum_adjust(
			ip->v4.checksum, hops > 0 ? tp_be16(0x100) : (u16)~tp_be16(0x100));
	} else {
		ip->v6[TP_HOP_LIMIT] += hops;
	}
}

/* Changes the packet's TTL. False if it has none to lose. */
tp_inline bool tp_add_hops(struct tp_ctx *ctx, int hops)
{
	union tp_forwarded *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));
	u8 family = tp_flow(ctx)->family;

	if (!ip || (hops < 0 && (family == 4 ? ip->v4.ttl : ip->v6[TP_HOP_LIMIT]) <= 1))
		return false;
	tp_add_hops_at(ip, family, hops);
	return true;
}

/* Gives `outer` the packet's DSCP, ECN (RFC 6040 4.1) and DF. */
tp_inline bool tp_inherit_fields(struct tp_ctx *ctx, struct tp_outer *outer)
{
	const struct tp_ipv4 *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));

	if (!ip)
		return false;
	if (tp_flow(ctx)->family == 4) {
		outer->traffic_class = ip->tos;
		outer->may_fragment = !(ip->fragment_be & tp_be16(TP_IPV4_DONT_FRAGMENT));
	} else {
		outer->traffic_class = tp_be32(((const struct tp_u32 *)ip)->value) >> 20;
		outer->may_fragment = false;
	}
	return true;
}

/*
 * That, and takes a hop off the packet's TTL. A packet that has no hop left gets a header without
 * one, for the egress stage to refuse.
 */
tp_inline bool tp_enter_tunnel(struct tp_ctx *ctx, struct tp_outer *outer)
{
	/* No NIC will find it inside a tunnel. */
	if (tp_unlikely(tp_headers(ctx)->flags & TP_PARTIAL_CHECKSUM))
		tp_complete_checksum(ctx, 0);
	outer->ttl = tp_add_hops(ctx, -1) ? TP_TUNNEL_TTL : 1;
	return tp_inherit_fields(ctx, outer);
}

/* For rp_filter, before a packet is wrapped or unwrapped. Gives the flag that it must leave with. */
tp_inline u32 tp_keep_sender(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);

	if (tp_unlikely(headers->flags & TP_TUNNELLED))
		return headers->flags & TP_HAS_SENDER;
	ctx->packet->sender_be = headers->flags & TP_REWRITTEN ? ctx->packet->arrived.src.word[0]
							       : headers->flow.src.word[0];
	return headers->flow.family == 4 ? TP_HAS_SENDER : 0;
}

/* After tp_enter_tunnel(), and with the family and the label in `outer`. False without room. */
tp_inline bool tp_wrap(struct tp_ctx *ctx, struct tp_outer *outer, const struct tp_addr *src,
		       const struct tp_addr *dst)
{
	struct tp_headers *headers = tp_headers(ctx);
	u32 size = tp_ip_size(outer->family), flags = headers->flags, sender;

	outer->payload = headers->end - headers->l3;
	outer->protocol = tp_ip_protocol(headers->flow.family);
	if (outer->payload + size > 0xffff || !tp_move_link(ctx, -size, outer->family))
		return false;
	sender = tp_keep_sender(ctx);
	ctx->packet->arrived = headers->flow;
	headers->flags = (flags & TP_GUARDED) | sender |
			 (flags & TP_LATER_FRAGMENT ? TP_INNER_FRAGMENT : 0) |
			 (flags & TP_REWRITTEN ? TP_INNER_REWRITTEN : 0) | TP_REWRITTEN |
			 TP_TUNNELLED | TP_WRAPPED | TP_IP_IN_IP;
	headers->l4 += size;
	headers->flow.src = *src;
	headers->flow.dst = *dst;
	return tp_write_outer(ctx, outer);
}

/* Undoes tp_wrap(), but for the hop. Gives the bytes that went, or zero. */
tp_inline u32 tp_unwrap(struct tp_ctx *ctx)
{
	struct tp_headers *headers = tp_headers(ctx);
	u32 size = tp_ip_size(headers->flow.family);

	if (!tp_move_link(ctx, size, ctx->packet->arrived.family))
		return 0;
	headers->flow = ctx->packet->arrived;
	headers->flags = headers->flags & TP_INNER_FRAGMENT ? TP_LATER_FRAGMENT : 0;
	headers->l4 -= size;
	headers->end -= size;
	return size;
}
