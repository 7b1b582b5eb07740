/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What happens to a frame before the first function: it is parsed, or dropped as malformed. */
#pragma once

#include <twinpath/parse.h>
#include <twinpath/table_insert.h>

#include "metadata.h"
#include "parse_fast.h"

#define TP_MAX_VLANS 2
/* As long as Linux waits for the rest of an IPv4 packet. */
#define TP_FRAGMENT_SECONDS 30

/* From a fragmented packet's addresses and id to the last word of its flow. */
TP_TABLE(tp_fragments, 1, tp_plain_key);

/* The last word of such a key. IPv6 fragments need not name the same protocol: RFC 8200 4.5. */
tp_inline u64 tp_fragment_word(const struct tp_headers *headers, u8 changed)
{
	const struct tp_flow *flow = &headers->flow;

	return tp_flow_word(headers->fragment_id, flow->family == 4 ? flow->protocol : 0,
			    flow->family, changed, false);
}

/*
 * Remembers the ports of a first fragment, and lends them to later ones, so that to a function
 * all fragments of a packet are of one flow. What a function has `changed` is remembered apart, so
 * that those before it go on seeing the ports that arrived.
 */
tp_inline int tp_follow_fragment_body(struct tp_ctx *ctx, u64 changed)
{
	struct tp_insert *work = (struct tp_insert *)ctx->packet->scratch;
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow *flow = &headers->flow, *key = &work->key[0];
	struct tp_hit *hit = &work->other;
	bool seen;

	*key = *flow;
	key->word = tp_fragment_word(headers, changed);
	work->now = tp_now_seconds(ctx);
	tp_table_place(ctx, &tp_fragments, key, &work->place[0]);
	seen = tp_table_get(ctx, &tp_fragments, key, &work->place[0], work->now, hit);
	if (headers->flags & TP_LATER_FRAGMENT) {
		if (seen)
			flow->word = hit->record.word[TP_PLAIN_VALUE];
		return 0;
	}
	if (seen) {
		if (hit->record.word[TP_PLAIN_VALUE] == flow->word)
			return tp_table_touch(ctx, &tp_fragments, hit, 0,
					      work->now + TP_FRAGMENT_SECONDS);
		tp_table_remove(ctx, &tp_fragments, hit);
	}
	tp_plain_set_key(&work->draft, key);
	work->draft.word[TP_PLAIN_VALUE] = flow->word;
	work->draft.control = tp_control(0, 0, work->now + TP_FRAGMENT_SECONDS);
	tp_barrier();
	return tp_table_insert(ctx, &tp_fragments, work);
}
TP_COLD(tp_follow_fragment, tp_follow_fragment_body);

/*
 * A sender with checksum offload puts only the sum of the pseudo-header into the checksum. A veth
 * delivers it so, as GRO does what it has merged, with a note beside the packet that XDP cannot see.
 * Tell it by the value.
 */
tp_inline bool tp_checksum_looks_partial(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u16 pseudo = tp_fold(tp_sum_pseudo_header(&headers->flow, headers->end - headers->l4));
	const struct tp_u16 *checksum =
		tp_data(ctx, tp_checksum_offset(headers), sizeof(*checksum));

	return checksum && checksum->value == pseudo;
}

/* One complete checksum in 65536 has that value too. */
tp_inline int tp_confirm_partial_checksum_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_headers *headers = tp_headers(ctx);
	u16 length = headers->end - headers->l4;
	int sum;

	if (headers->flow.protocol != TP_TCP && headers->flow.protocol != TP_UDP)
		return 0;
	if (headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT))
		return 0;
	sum = tp_sum_bytes(ctx, headers->l4, length);
	if (sum < 0 || tp_fold(tp_sum_pseudo_header(&headers->flow, length) + (u16)sum) != 0xffff)
		headers->flags |= TP_PARTIAL_CHECKSUM;
	return 0;
}
TP_COLD(tp_confirm_partial_checksum, tp_confirm_partial_checksum_body);

tp_inline void tp_spot_partial_checksum(struct tp_ctx *ctx)
{
	tp_barrier();
	if (tp_unlikely(tp_checksum_looks_partial(ctx)))
		tp_confirm_partial_checksum(ctx, 0);
}

tp_inline bool tp_is_vlan(u16 type_be)
{
	return type_be == tp_be16(TP_ETH_VLAN) || type_be == tp_be16(TP_ETH_QINQ);
}

/* These go above the length that tp_parse_frame() is given. */
#define TP_PARSE_FAMILY_SHIFT 32 /* unless zero, a packet of this family is at `l3` */
#define TP_PARSE_NO_FRAGMENTS (1ull << 40) /* leave the table of fragments alone */

/* Sets `l3`, and gives the type of what is there. That is a tag if there are too many. */
tp_inline u16 tp_parse_link(struct tp_ctx *ctx)
{
	const struct tp_eth *eth = tp_data(ctx, 0, sizeof(*eth));
	u16 type_be = eth ? eth->type_be : 0;
	u32 l3 = sizeof(*eth);

#pragma unroll
	for (u32 i = 0; i < TP_MAX_VLANS && tp_is_vlan(type_be); i++) {
		const struct tp_vlan *vlan = tp_data(ctx, l3, sizeof(*vlan));

		type_be = vlan ? vlan->type_be : 0;
		l3 += sizeof(*vlan);
	}
	tp_headers(ctx)->l3 = l3;
	return type_be;
}

/* Any frame at all. If it is not IP, `end` is its length. */
tp_inline int tp_parse_frame_body(struct tp_ctx *ctx, u64 request)
{
	struct tp_headers *headers = tp_headers(ctx);
	u8 family = request >> TP_PARSE_FAMILY_SHIFT;
	enum tp_fault fault;

	if (!family) {
		u16 type_be = tp_parse_link(ctx);

		/* Linux would look through a third tag of VLAN 0, past a firewall that did not. */
		if (tp_is_vlan(type_be))
			return TP_BAD_VLANS;
		if (type_be == tp_be16(TP_ETH_IPV4))
			family = 4;
		else if (type_be == tp_be16(TP_ETH_IPV6))
			family = 6;
	}
	headers->flow.family = family;
	headers->end = request;
	tp_barrier();
	fault = tp_parse_ip(ctx, headers, headers->flow.family, headers->l3, headers->end);
	tp_barrier();
	if (!fault && headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT) &&
	    !(request & TP_PARSE_NO_FRAGMENTS))
		tp_follow_fragment(ctx, false);
	headers->flags |= TP_NOT_FAST;
	return fault;
}
TP_COLD(tp_parse_frame, tp_parse_frame_body);

/* What follows the short cut, after which the frame `is_parsed` or not. */
tp_inline enum tp_fault tp_ingress_after(struct tp_ctx *ctx, u32 length, bool is_parsed)
{
	if (!is_parsed) {
		enum tp_fault fault = tp_parse_frame(ctx, length);

		if (fault)
			return fault;
	}
	if (tp_stage(ctx)->flags & (TP_STAGE_VETH | TP_STAGE_GENERIC))
		tp_spot_partial_checksum(ctx);
	return TP_SOUND;
}

/* `length` is what the frame had on the wire. */
tp_inline enum tp_fault tp_ingress(struct tp_ctx *ctx, u32 length)
{
	return tp_ingress_after(ctx, length, tp_parse_fast(ctx, length));
}
