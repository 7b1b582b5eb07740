/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Turns a packet that cannot be forwarded into the ICMP error that says so. */
#pragma once

#include <twinpath/rewrite.h>

#include "egress_layout.h"

/* As Linux does by default: a thousand a second, and fifty at once. */
#define ICMP_INTERVAL_NS 1000000ull
#define ICMP_BURST 50
#define ICMP_TTL 64
/* The longest error: RFC 1812 4.3.2.3, RFC 4443 2.4. */
#define ICMP_MAX_IPV4 576
#define ICMP_MAX_IPV6 1280

TP_ARRAY(icmp_limit, struct egress_limit);

tp_inline bool icmp_within_rate(struct tp_ctx *ctx)
{
	struct egress_limit *limit = icmp_limit_at(ctx, 0);
	u64 now = tp_now_ns(ctx), due;

	if (!limit)
		return false;
	due = tp_load(&limit->due_ns);
	if (due >= now + ICMP_BURST * ICMP_INTERVAL_NS)
		return false;
	return tp_cas(&limit->due_ns, due, (due > now ? due : now) + ICMP_INTERVAL_NS) == due;
}

/* RFC 1812 4.3.2.7, RFC 4443 2.4. Of fragments only the first, which has what the sender needs. */
tp_inline bool icmp_may_answer(const struct tp_headers *headers)
{
	return !(headers->flags & TP_LATER_FRAGMENT) && !tp_is_icmp_error(&headers->flow) &&
	       tp_is_routable(&headers->flow.src, headers->flow.family);
}

/* Opens `room` bytes between the link header and the packet, and turns the link header round. */
tp_inline bool icmp_make_room(struct tp_ctx *ctx, u32 room, u32 length)
{
	struct link {
		struct tp_eth eth;
		u16 tags[4];
	} TP_WIRE *old, *new;

	if (!tp_move_head(ctx, -room) || !tp_trim(ctx, tp_headers(ctx)->l3 + length))
		return false;
	new = tp_data(ctx, 0, sizeof(*new));
	old = tp_data(ctx, room, sizeof(*old));
	if (!new || !old)
		return false;
	/* With fewer than two tags this copies too much, and the IP header will cover it. */
	*new = *old;
	new->eth.dst = old->eth.src;
	new->eth.src = old->eth.dst;
	return true;
}

tp_inline bool icmp_write_ip(struct tp_ctx *ctx, const struct tp_flow *flow, u32 length)
{
	if (flow->family == 4) {
		struct tp_ipv4 *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));

		if (!ip)
			return false;
		*ip = (struct tp_ipv4){
			.version_length = 0x45,
			.tos = 0xc0,
			.length_be = tp_be16(length),
			.fragment_be = tp_be16(TP_IPV4_DONT_FRAGMENT),
			.ttl = ICMP_TTL,
			.protocol = TP_ICMPV4,
			.src_be = flow->src.word[0],
			.dst_be = flow->dst.word[0],
		};
		ip->checksum = ~tp_fold(tp_sum_words(ip, sizeof(*ip) / 4));
	} else {
		struct tp_ipv6 *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));

		if (!ip)
			return false;
		*ip = (struct tp_ipv6){
			.version_label_be = tp_be32(6u << 28),
			.payload_be = tp_be16(length - sizeof(*ip)),
			.next = TP_ICMPV6,
			.hop_limit = ICMP_TTL,
			.src_be = { flow->src.word[0], flow->src.word[1] },
			.dst_be = { flow->dst.word[0], flow->dst.word[1] },
		};
	}
	return true;
}

/* "Too big" for an `mtu`, and "time exceeded" for zero. False if the packet gets no answer. */
tp_inline bool icmp_replace(struct tp_ctx *ctx, const struct egress_port *port, u32 mtu)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow *flow = &headers->flow;
	bool ipv4 = flow->family == 4;
	const struct tp_addr *own = ipv4 ? &port->address[0] : &port->address[1];
	u32 ip_size = ipv4 ? sizeof(struct tp_ipv4) : sizeof(struct tp_ipv6);
	u32 most = ipv4 ? ICMP_MAX_IPV4 : ICMP_MAX_IPV6, length;
	struct tp_icmp *icmp;
	struct tp_addr src;
	int sum;

	if (!icmp_may_answer(headers) || !icmp_within_rate(ctx))
		return false;
	/* The sender knows the packet only as it sent it. */
	if (headers->flags & TP_REWRITTEN)
		tp_rewrite_any(ctx, &ctx->packet->arrived);
	tp_barrier();
	src = own->word[0] ? *own : flow->dst;
	flow->dst = flow->src;
	flow->src = src;
	flow->protocol = tp_icmp_protocol(flow->family);
	length = ip_size + sizeof(*icmp) + headers->end - headers->l3;
	length = length < most ? length : most;
	if (!icmp_make_room(ctx, ip_size + sizeof(*icmp), length) ||
	    !icmp_write_ip(ctx, flow, length))
		return false;
	headers->l4 = headers->l3 + ip_size;
	headers->flags = TP_REPLACED;

	icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	if (!icmp)
		return false;
	*icmp = (struct tp_icmp){
		.type = mtu ? (ipv4 ? 3 : 2) : (ipv4 ? 11 : 3),
		.code = mtu && ipv4 ? 4 : 0,
		.value_be = tp_be32(mtu),
	};
	sum = tp_sum_bytes(ctx, headers->l4, length - ip_size);
	icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	if (sum < 0 || !icmp)
		return false;
	icmp->checksum =
		~tp_fold((u16)sum + (ipv4 ? 0 : tp_sum_pseudo_header(flow, length - ip_size)));
	return true;
}
