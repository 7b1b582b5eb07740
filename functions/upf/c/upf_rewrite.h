/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Wraps, unwraps and relays. What comes out has an Ethernet header without tags. */
#pragma once

#include <twinpath/ip_in_ip.h>

#include "upf_gtpu.h"

#define UPF_TTL 64
#define UPF_ETH ((u32)sizeof(struct tp_eth))
#define UPF_ECN 0x03
#define UPF_TCP_MSS 2
#define UPF_TCP_MAX_OPTIONS 40
/* tp_sum_bytes() takes this much at a time, and a frame is within four of them. */
#define UPF_SUM_BYTES 4096u
#define UPF_SUM_PARTS 4

/* Makes the frame an Ethernet header, `room` bytes, and what was between `from` and `end`. */
tp_inline bool upf_reframe(struct tp_ctx *ctx, u32 from, u32 end, u32 room, u16 type)
{
	struct head {
		u32 macs[3];
		u16 type_be;
	} TP_WIRE *head = tp_data(ctx, 0, UPF_ETH);
	u32 macs[3];

	if (!head)
		return false;
	__builtin_memcpy(macs, head, sizeof(macs));
	if (tp_unlikely(tp_length(ctx) > end) && !tp_trim(ctx, end))
		return false;
	if (!tp_move_head(ctx, from - room - UPF_ETH))
		return false;
	head = tp_data(ctx, 0, UPF_ETH);
	if (!head)
		return false;
	__builtin_memcpy(head, macs, sizeof(macs));
	head->type_be = tp_be16(type);
	return true;
}

/* Lowers the MSS option at `at`. */
tp_inline void upf_lower_mss(struct tp_ctx *ctx, u32 at)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u16 most = tp_settings(ctx)->clamp_mtu - sizeof(struct tp_tcp) -
		   (headers->flow.family == 4 ? sizeof(struct tp_ipv4) : sizeof(struct tp_ipv6));
	struct tp_tcp *tcp = tp_data(ctx, headers->l4, sizeof(*tcp));
	struct tp_u16 *mss = tp_data(ctx, at + 2, sizeof(*mss));
	u16 change;

	if (!tcp || !mss || tp_be16(mss->value) <= most)
		return;
	change = tp_fold(tp_sum_change(mss->value, tp_be16(most)));
	mss->value = tp_be16(most);
	/* At an odd offset, each of its bytes is in the other half of the sum. */
	tcp->checksum = tp_checksum_adjust(tcp->checksum,
					   (at - headers->l4) & 1 ? tp_be16(change) : change);
}

tp_inline int upf_clamp_body(struct tp_ctx *ctx, u64 end)
{
	struct upf_scratch *s = tp_scratch(ctx);

	s->cursor = tp_headers(ctx)->l4 + sizeof(struct tp_tcp);
#pragma nounroll
	for (u64 i = 0; i < UPF_TCP_MAX_OPTIONS; i++) {
		const u8 *option;

		tp_barrier();
		option = tp_data(ctx, s->cursor, 2);
		if (!option || s->cursor + 4 > end || !option[0])
			break;
		if (option[0] == UPF_TCP_MSS && option[1] == 4) {
			upf_lower_mss(ctx, s->cursor);
			break;
		}
		if (option[0] != 1 && option[1] < 2)
			break;
		s->cursor += option[0] == 1 ? 1 : option[1];
	}
	return 0;
}
TP_COLD(upf_clamp, upf_clamp_body);

tp_inline void upf_clamp_syn(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_tcp *tcp;

	if (tp_likely(!tp_settings(ctx)->clamp_mtu) || headers->flow.protocol != TP_TCP ||
	    headers->flags & TP_LATER_FRAGMENT)
		return;
	tcp = tp_data(ctx, headers->l4, sizeof(*tcp));
	if (tcp && tp_unlikely(tcp->flags & TP_TCP_SYN))
		upf_clamp(ctx, headers->l4 + (tcp->data_offset >> 4) * 4);
}

tp_inline int upf_set_dscp_body(struct tp_ctx *ctx, u64 tos)
{
	struct tp_ipv4 *ip = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*ip));
	struct tp_u32 *first = (struct tp_u32 *)ip;
	u32 old;

	if (!ip)
		return 0;
	old = first->value;
	if (tp_flow(ctx)->family == 4) {
		ip->tos = tos | (ip->tos & UPF_ECN);
		ip->checksum = tp_checksum_adjust(ip->checksum, tp_sum_change(old, first->value));
	} else {
		first->value = tp_be32((tp_be32(old) & ~(0xfcu << 20)) | tos << 20);
	}
	return 0;
}
TP_COLD(upf_set_dscp, upf_set_dscp_body);

/* Leaves the payload, and its headers. */
tp_inline bool upf_unwrap(struct tp_ctx *ctx)
{
	struct tp_headers *headers = tp_headers(ctx);
	u32 gone = headers->l3 - UPF_ETH;

	if (!upf_reframe(ctx, headers->l3, headers->end, 0,
			 headers->flow.family == 4 ? TP_ETH_IPV4 : TP_ETH_IPV6))
		return false;
	headers->l3 = UPF_ETH;
	headers->l4 -= gone;
	headers->end -= gone;
	return true;
}

/* Marks an unwrapped packet for the egress stage. To read `flow` back from its headers would stall. */
tp_inline void upf_direct(struct tp_ctx *ctx, const struct upf_rule *rule,
			  const struct tp_flow *flow, bool on_offer)
{
	struct tp_headers *headers = tp_headers(ctx);
	const struct upf_network *network;
	const struct tp_addr *gateway;

	headers->flags |= TP_REWRITTEN | TP_TUNNELLED | (on_offer ? 0 : TP_GUARDED);
	ctx->packet->arrived = *flow;
	if (tp_likely(!tp_settings(ctx)->has_gateways) || on_offer)
		return;
	network = upf_networks_at(ctx, rule->network);
	if (!network)
		return;
	gateway = headers->flow.family == 4 ? &network->gateway[0] : &network->gateway[1];
	if (gateway->word[0]) {
		ctx->packet->via = *gateway;
		headers->flags |= TP_VIA;
	}
}

/* Linux may have to fragment the tunnel. A capture is run in one sequence, on whatever CPU. */
tp_inline u16 upf_next_id(struct tp_ctx *ctx)
{
	struct upf_word *id =
		upf_ids_at(ctx, tp_stage(ctx)->flags & TP_STAGE_REPLAY ? 0 : tp_lane(ctx));

	return id ? ++id->value : 0;
}

tp_inline const struct tp_addr *upf_source(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	return &tp_settings(ctx)->n3.address[rule->source % UPF_MAX_ADDRESSES];
}

#define UPF_PORTS_BE (tp_be16(UPF_GTPU_PORT) * 0x10001u)

/* Makes the headers those of a tunnel, whose UDP datagram has `length` bytes. */
tp_inline void upf_describe(struct tp_ctx *ctx, u8 family, u32 l4, u32 length)
{
	struct tp_headers *headers = tp_headers(ctx);

	headers->flow.word = tp_flow_word(UPF_PORTS_BE, TP_UDP, family, 0, true);
	tp_fast_offsets(headers, l4, l4 + length);
	headers->flags = TP_REWRITTEN | TP_TUNNELLED | TP_WRAPPED;
}

struct upf_outer4 {
	struct tp_u32 ip[5];
	struct tp_udp udp;
} TP_WIRE;

/* Over IPv4 the UDP checksum may be left out. The sum is of values, as reading back would stall. */
tp_inline void upf_write_outer4(struct tp_ctx *ctx, const struct upf_rule *rule,
				struct upf_outer4 *outer, u32 dst, u32 length)
{
	u32 first = 0x45 | rule->tos << 8 | (u32)tp_be16(sizeof(outer->ip) + length) << 16;
	u32 id = tp_be16(upf_next_id(ctx)), third = UPF_TTL | TP_UDP << 8;
	u32 src = upf_source(ctx, rule)->word[0];
	struct tp_flow *flow = &tp_headers(ctx)->flow;

	outer->ip[0].value = first;
	outer->ip[1].value = id;
	outer->ip[2].value = third | (u32)(u16)~tp_fold((u64)first + id + third + src + dst) << 16;
	outer->ip[3].value = src;
	outer->ip[4].value = dst;
	outer->udp = (struct tp_udp){ .ports_be = UPF_PORTS_BE, .length_be = tp_be16(length) };
	flow->src = (struct tp_addr){ { src } };
	flow->dst = (struct tp_addr){ { dst } };
	upf_describe(ctx, 4, UPF_ETH + sizeof(outer->ip), length);
}

/* All but the UDP checksum. */
tp_inline bool upf_write_outer6(struct tp_ctx *ctx, const struct upf_rule *rule,
				const struct tp_addr *dst, u32 length)
{
	struct {
		struct tp_ipv6 ip;
		struct tp_udp udp;
	} TP_WIRE *outer = tp_data(ctx, UPF_ETH, sizeof(*outer));
	struct tp_flow *flow = &tp_headers(ctx)->flow;

	if (!outer)
		return false;
	flow->src = *upf_source(ctx, rule);
	flow->dst = *dst;
	outer->ip = (struct tp_ipv6){
		.version_label_be = tp_be32(6u << 28 | rule->tos << 20),
		.payload_be = tp_be16(length),
		.next = TP_UDP,
		.hop_limit = UPF_TTL,
		.src_be = { flow->src.word[0], flow->src.word[1] },
		.dst_be = { flow->dst.word[0], flow->dst.word[1] },
	};
	outer->udp = (struct tp_udp){ .ports_be = UPF_PORTS_BE, .length_be = tp_be16(length) };
	upf_describe(ctx, 6, UPF_ETH + sizeof(outer->ip), length);
	return true;
}

/* It stays zero if a capture lacks the end of the packet. */
tp_inline int upf_write_checksum_body(struct tp_ctx *ctx, u64 length)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u64 sum = tp_sum_pseudo_header(&headers->flow, length);
	struct tp_udp *udp;

#pragma nounroll
	for (u64 at = 0; at < UPF_SUM_PARTS * UPF_SUM_BYTES && at < length; at += UPF_SUM_BYTES) {
		int part = tp_sum_bytes(ctx, headers->l4 + at,
					length - at < UPF_SUM_BYTES ? length - at : UPF_SUM_BYTES);

		if (part < 0)
			return 0;
		sum += part;
	}
	udp = tp_data(ctx, headers->l4, sizeof(*udp));
	if (udp)
		udp->checksum = (u16)~tp_fold(sum) ?: 0xffff;
	return 0;
}
TP_COLD(upf_write_checksum, upf_write_checksum_body);

/* `length` counts the header. */
tp_inline struct gtpu upf_header(const struct upf_rule *rule, bool extended, u32 length)
{
	return (struct gtpu){
		.flags = GTPU_VERSION | (extended ? GTPU_HAS_EXTENSION : 0),
		.type = GTPU_G_PDU,
		.length_be = tp_be16(length - sizeof(struct gtpu)),
		.teid_be = rule->teid_be,
	};
}

/* A container's first unit: the whole of it, unless it has a paging policy indicator. */
tp_inline struct gtpu_unit upf_container(const struct upf_rule *rule)
{
	return (struct gtpu_unit){
		.units = rule->flags & UPF_HAS_PPI ? 2 : 1,
		.content = { rule->flags & UPF_TO_CORE ? GTPU_UPLINK : 0, rule->qfi },
		.next_type = rule->ppi,
	};
}

/* By the QFI that the rule marks the packet with, or else by the one that it came with. */
tp_inline void upf_pick_tx_queue(struct tp_ctx *ctx, const struct upf_rule *rule, u32 qfi)
{
	const struct upf_settings *settings = tp_settings(ctx);

	if (tp_likely(!settings->has_tx_queues))
		return;
	if (rule->flags & UPF_MARKS)
		qfi = rule->qfi & GTPU_QFI;
	if (qfi <= GTPU_QFI && settings->tx_queues[qfi])
		tp_set_tx_queue(ctx, settings->tx_queues[qfi] - 1);
}

/* A relayed packet keeps its header, and so its QFI and its numbers, unless the rule needs another. */
tp_inline bool upf_keeps_header(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	bool contained = tp_scratch(ctx)->qfi != UPF_NO_QFI;

	return upf_is_tunnelled(ctx) &&
	       !(rule->flags & (contained ? UPF_REMOVES_CONTAINER : UPF_MARKS));
}

tp_inline u32 upf_container_size(const struct upf_rule *rule)
{
	return !(rule->flags & UPF_MARKS) ? 0 : rule->flags & UPF_HAS_PPI ? 8 : 4;
}

/* Of the extension header with a PDCP number that a new header takes over. */
tp_inline u32 upf_pdcp_size(struct tp_ctx *ctx)
{
	u32 type = upf_is_tunnelled(ctx) ? tp_scratch(ctx)->pdcp_type : 0;

	return !type ? 0 : type == GTPU_PDCP ? 4 : 8;
}

/* Of the GTP-U header that the packet will leave with. */
tp_inline u32 upf_header_size(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	const struct upf_scratch *s = tp_scratch(ctx);
	u32 extensions;

	if (upf_keeps_header(ctx, rule))
		return s->payload - s->gtpu;
	extensions = upf_container_size(rule) + upf_pdcp_size(ctx);
	return sizeof(struct gtpu) + (extensions ? sizeof(struct gtpu_options) + extensions : 0);
}

/* Writes `size` bytes, four or eight, of an extension header at `cursor`, and links it in. */
tp_inline void upf_append(struct tp_ctx *ctx, u8 type, u64 bytes, u32 size)
{
	struct upf_scratch *s = tp_scratch(ctx);
	u8 *link = tp_data(ctx, s->cursor - 1, 1);
	struct tp_u32 *first = tp_data(ctx, s->cursor, sizeof(*first));
	struct tp_u32 *last = tp_data(ctx, s->cursor + size - sizeof(*last), sizeof(*last));

	if (!link || !first || !last)
		return;
	*link = type;
	first->value = bytes;
	last->value = (size == 8 ? bytes >> 32 : bytes) & 0xffffff;
	s->cursor += size;
}

/* Writes a new header at `cursor`. */
tp_inline int upf_write_header_body(struct tp_ctx *ctx, u64 pdcp)
{
	const struct upf_rule *rule = upf_rule(ctx);
	struct upf_scratch *s = tp_scratch(ctx);
	struct gtpu *gtpu = tp_data(ctx, s->cursor, sizeof(*gtpu));
	struct gtpu_options *options;
	bool extended;

	if (!rule || !gtpu)
		return 0;
	extended = rule->flags & UPF_MARKS || upf_pdcp_size(ctx);
	*gtpu = upf_header(rule, extended, tp_headers(ctx)->end - s->cursor);
	options = tp_data(ctx, s->cursor + sizeof(*gtpu), sizeof(*options));
	if (!extended || !options)
		return 0;
	*options = (struct gtpu_options){};
	s->cursor += sizeof(*gtpu) + sizeof(*options);
	tp_barrier();
	if (rule->flags & UPF_MARKS) {
		struct gtpu_unit unit = upf_container(rule);

		upf_append(ctx, GTPU_CONTAINER, ((struct tp_u32 *)&unit)->value,
			   upf_container_size(rule));
	}
	tp_barrier();
	if (upf_pdcp_size(ctx))
		upf_append(ctx, s->pdcp_type, pdcp, upf_pdcp_size(ctx));
	return 0;
}
TP_COLD(upf_write_header, upf_write_header_body);

/* The old header's PDCP number, as upf_append() takes it. */
tp_inline u64 upf_read_pdcp(struct tp_ctx *ctx)
{
	u32 at = tp_scratch(ctx)->pdcp_at, size = upf_pdcp_size(ctx);
	const struct tp_u32 *first, *last;

	if (!size)
		return 0;
	first = tp_data(ctx, at, sizeof(*first));
	last = tp_data(ctx, at + size - sizeof(*last), sizeof(*last));
	return first && last ? first->value | (u64)last->value << 32 : 0;
}

tp_inline u32 upf_ip_size(const struct upf_rule *rule)
{
	return rule->flags & UPF_PEER_IPV6 ? sizeof(struct tp_ipv6) : sizeof(struct tp_ipv4);
}

/* Any packet into any tunnel. Gives 1 if there was room. */
tp_inline int upf_wrap_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	struct upf_scratch *s = tp_scratch(ctx);
	const struct upf_rule_rest *rest = upf_rest(ctx);
	u64 pdcp = upf_read_pdcp(ctx);
	u32 header, length;
	bool ipv6;

	if (!rule || !rest)
		return false;
	ipv6 = rule->flags & UPF_PEER_IPV6;
	header = upf_header_size(ctx, rule);
	length = sizeof(struct tp_udp) + header + s->end - s->payload;
	s->cursor = UPF_ETH + upf_ip_size(rule) + sizeof(struct tp_udp);
	/* A header that is kept is in the room already. */
	if (length + sizeof(struct tp_ipv4) > TP_MAX_IP_LENGTH ||
	    !upf_reframe(ctx, s->payload, s->end, s->cursor - UPF_ETH + header,
			 ipv6 ? TP_ETH_IPV6 : TP_ETH_IPV4))
		return false;
	if (ipv6) {
		if (!upf_write_outer6(ctx, rule, &rest->peer, length))
			return false;
	} else {
		struct upf_outer4 *outer = tp_data(ctx, UPF_ETH, sizeof(*outer));

		if (!outer)
			return false;
		upf_write_outer4(ctx, rule, outer, rest->peer.word[0], length);
	}
	tp_barrier();
	if (upf_keeps_header(ctx, rule)) {
		struct gtpu *gtpu = tp_data(ctx, s->cursor, sizeof(*gtpu));

		if (gtpu)
			gtpu->teid_be = rule->teid_be;
	} else {
		upf_write_header(ctx, pdcp);
	}
	/* The slow path sends by a socket, which has its own. */
	if (ipv6 && !tp_settings(ctx)->is_slow_path)
		upf_write_checksum(ctx, length);
	return true;
}
TP_COLD(upf_wrap, upf_wrap_body);
