/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Chooses a packet's PDR (TS 29.244 5.2.1A), and judges where a subscriber may send. */
#pragma once

#include "upf_gtpu.h"

#define UPF_ESP 50
#define UPF_GTPC_PORT 2123
#define UPF_LINK_LOCAL 0x80fe /* fe80::/64, as a word */

tp_inline bool upf_in_prefix(const struct tp_addr *address, const struct tp_addr *prefix,
			     u32 length)
{
	u64 high = __builtin_bswap64(address->word[0] ^ prefix->word[0]);
	u64 low = __builtin_bswap64(address->word[1] ^ prefix->word[1]);

	if (length > 64)
		return !high && !(low >> ((128 - length) & 63));
	return !length || !(high >> ((64 - length) & 63));
}

tp_inline bool upf_ports_match(const struct upf_filter *filter, const struct tp_flow *flow)
{
	u16 src = tp_be16(flow->sport_be), dst = tp_be16(flow->dport_be);

	return flow->known && flow->protocol != tp_icmp_protocol(flow->family) &&
	       src >= filter->first_port[0] && src <= filter->last_port[0] &&
	       dst >= filter->first_port[1] && dst <= filter->last_port[1];
}

tp_inline bool upf_spi_matches(struct tp_ctx *ctx, const struct upf_filter *filter)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u8 protocol = headers->flow.protocol;
	u32 at = headers->l4 + (protocol == TP_AH ? 4 : 0);
	const struct tp_u32 *spi = tp_data(ctx, at, sizeof(*spi));

	return (protocol == UPF_ESP || protocol == TP_AH) &&
	       !(headers->flags & TP_LATER_FRAGMENT) && spi && at + sizeof(*spi) <= headers->end &&
	       spi->value == filter->spi_be;
}

/* Gives 1 if the packet matches the filter at `cursor`, and moves that on. */
tp_inline int upf_try_filter_body(struct tp_ctx *ctx, u64 unused)
{
	struct upf_scratch *s = tp_scratch(ctx);
	const struct upf_filter *filter = upf_filters_at(ctx, s->cursor);
	const struct tp_u32 *start = tp_data(ctx, tp_headers(ctx)->l3, sizeof(*start));
	const struct tp_flow *flow = tp_flow(ctx);
	u32 first;

	s->cursor = filter ? filter->next : 0;
	if (!filter || !start || (filter->family && filter->family != flow->family))
		return false;
	if (filter->flags & UPF_FILTER_PROTOCOL && filter->protocol != flow->protocol)
		return false;
	if (filter->flags & UPF_FILTER_PORTS && !upf_ports_match(filter, flow))
		return false;
	first = tp_be32(start->value);
	if ((first >> (flow->family == 4 ? 16 : 20) & filter->tos_mask) != filter->tos)
		return false;
	if (filter->flags & UPF_FILTER_LABEL &&
	    (flow->family != 6 || (first & 0xfffff) != filter->label))
		return false;
	if (filter->flags & UPF_FILTER_SPI && !upf_spi_matches(ctx, filter))
		return false;
	return upf_in_prefix(&flow->src, &filter->address[0], filter->prefix_length[0]) &&
	       upf_in_prefix(&flow->dst, &filter->address[1], filter->prefix_length[1]);
}
TP_COLD(upf_try_filter, upf_try_filter_body);

tp_inline int upf_try_filters_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule_rest *rest = upf_rest(ctx);
	struct upf_scratch *s = tp_scratch(ctx);

	s->cursor = rest ? rest->filter : 0;
	tp_barrier();
#pragma nounroll
	for (u64 i = 0; i < UPF_MAX_FILTERS && s->cursor; i++)
		if (upf_try_filter(ctx, 0) == true)
			return true;
	return false;
}
TP_COLD(upf_try_filters, upf_try_filters_body);

/* Whether an address is the session's, if the rule asks. */
tp_inline bool upf_owns(struct tp_ctx *ctx, const struct upf_rule *rule, u8 family,
			const struct tp_addr *address)
{
	const struct upf_session *session;

	if (!(rule->flags & (UPF_OWNS_IPV4 | UPF_OWNS_IPV6)))
		return true;
	if (family == 4)
		return rule->flags & UPF_OWNS_IPV4 && address->word[0] == rule->ipv4_be;
	session = upf_sessions_at(ctx, rule->session);
	if (!session || family != 6 || !(rule->flags & UPF_OWNS_IPV6))
		return false;
	/* A router solicitation comes from the link-local address. */
	return address->word[0] == session->ipv6.word[0] ||
	       (address->word[0] == UPF_LINK_LOCAL && address->word[1] == session->ipv6.word[1]);
}

tp_inline bool upf_owns_packet(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	const struct tp_flow *flow = tp_flow(ctx);

	return upf_owns(ctx, rule, flow->family,
			rule->flags & UPF_DOWNLINK ? &flow->dst : &flow->src);
}

enum upf_match {
	UPF_MATCH,
	UPF_MISS,
	UPF_NOT_OWNED,
	UPF_ASK_FILTERS,
};

/* All but the address and the filters. */
tp_inline enum upf_match upf_try_rule(const struct upf_rule *rule, const struct tp_flow *flow,
				      u32 qfi)
{
	if (rule->qfis && (qfi == UPF_NO_QFI || !(rule->qfis >> (qfi & 63) & 1)))
		return UPF_MISS;
	if (tp_likely(!(rule->flags & UPF_FILTERED)))
		return UPF_MATCH;
	if (!flow->family || (rule->flags & UPF_ONE_PROTOCOL && rule->protocol != flow->protocol))
		return UPF_MISS;
	return UPF_ASK_FILTERS;
}

/* Tries the rule at `rule`, and moves that on unless it matches. */
tp_inline int upf_try_next_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	enum upf_match match;

	if (!rule)
		return UPF_MISS;
	match = upf_owns_packet(ctx, rule) ? upf_try_rule(rule, tp_flow(ctx), tp_scratch(ctx)->qfi)
					   : UPF_NOT_OWNED;
	if (match == UPF_MATCH || (match == UPF_ASK_FILTERS && upf_try_filters(ctx, 0) == true))
		return UPF_MATCH;
	tp_scratch(ctx)->rule = rule->next;
	return match;
}
TP_COLD(upf_try_next, upf_try_next_body);

#define UPF_MATCHED (-1)

/* Moves `rule` on to the first that matches. Gives UPF_MATCHED, or the reason for a drop. */
tp_inline int upf_match_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_scratch *s = tp_scratch(ctx);
	const struct upf_rule *first = upf_rule(ctx);
	bool forged = first && !(first->flags & UPF_DOWNLINK);

#pragma nounroll
	for (u64 i = 0; i < UPF_MAX_RULES && s->rule; i++) {
		int match = upf_try_next(ctx, 0);

		if (match == UPF_MATCH)
			return UPF_MATCHED;
		forged &= match == UPF_NOT_OWNED;
	}
	if (!tp_flow(ctx)->family)
		return BAD_PAYLOAD;
	return forged ? FORGED_SOURCE : NO_RULE;
}
TP_COLD(upf_match, upf_match_body);

/* Only Linux can fragment or answer such an uplink packet, and egress cannot give it one for a gateway. */
tp_inline bool upf_may_outgrow_gateway(struct tp_ctx *ctx, u32 length)
{
	return tp_settings(ctx)->gateway_mtu && length > tp_settings(ctx)->gateway_mtu;
}

enum upf_destination {
	UPF_ELSEWHERE,
	UPF_ON_OFFER,
	UPF_OFF_LIMITS,
};

tp_inline const struct upf_rule *upf_look_up(struct tp_ctx *ctx, u32 space, u64 key)
{
	u32 bucket =
		space == UPF_GUARD ? upf_guard_bucket_of(ctx, key) : upf_bucket_of(ctx, space, key);
	u32 index = upf_follow(ctx, upf_head(ctx, bucket), space, key);

	return index ? upf_rules_at(ctx, index) : NULL;
}

tp_inline bool upf_is_routable(const struct tp_flow *flow)
{
	return tp_is_routable(&flow->dst, flow->family) && tp_is_routable(&flow->src, flow->family);
}

/* False only if no guard, peer or closed network has the destination. suspects.rs has its twin. */
tp_inline bool upf_is_suspect(struct tp_ctx *ctx, const struct tp_flow *flow)
{
	u64 network = flow->family == 4 ? flow->dst.word[0] & 0xffffff : flow->dst.word[0];
	/* Of 4 and 6, only 6 has this bit. */
	u32 bit = (network * tp_settings(ctx)->seed[0] >> (64 - UPF_SUSPECT_BITS)) |
		  (flow->family & 2) << (UPF_SUSPECT_BITS - 1);
	const u64 *word = upf_suspects_at(ctx, bit / 64);

	return !word || tp_load(word) >> bit % 64 & 1;
}

tp_inline int upf_limit_body(struct tp_ctx *ctx, u64 unused)
{
	return tp_trie_lookup(ctx, upf_limits_at, &tp_flow(ctx)->dst, tp_flow(ctx)->family);
}
TP_COLD(upf_limit, upf_limit_body);

/* Of a packet that is to be unwrapped. The egress stage knows the rest of the host's addresses. */
tp_inline int upf_judge_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_flow *flow = tp_flow(ctx);
	u64 key = upf_address_key(ctx, &flow->dst, flow->family);
	const struct upf_rule *guard;
	u16 port_be;
	bool signals;
	u32 limit;

	if (!upf_is_routable(flow))
		return UPF_OFF_LIMITS;
	if (!upf_is_suspect(ctx, flow))
		return UPF_ELSEWHERE;
	limit = upf_limit(ctx, 0);
	guard = upf_look_up(ctx, UPF_GUARD, key);
	if (!guard && !(limit & UPF_CLOSED) && !upf_look_up(ctx, UPF_PEER, key))
		return UPF_ELSEWHERE;
	port_be = flow->protocol == TP_UDP ? flow->dport_be : 0;
	signals = port_be == tp_be16(UPF_GTPU_PORT) || port_be == tp_be16(UPF_GTPC_PORT) ||
		  port_be == tp_settings(ctx)->n4_port_be;
	if (signals)
		return UPF_OFF_LIMITS;
	if (guard && guard->action == UPF_ALLOW)
		return UPF_ON_OFFER;
	return limit & UPF_REACHABLE ? UPF_ELSEWHERE : UPF_OFF_LIMITS;
}
TP_COLD(upf_judge, upf_judge_body);

/* True only if upf_judge() would give UPF_ELSEWHERE. */
tp_inline bool upf_is_harmless(struct tp_ctx *ctx, const struct tp_flow *flow)
{
	return upf_is_routable(flow) && !upf_is_suspect(ctx, flow);
}

/*
 * Gives 1 for the GTP-U that an SMF may send by a port that is not for N3: echoes, and its own
 * tunnel to a subscriber, which has the router advertisements.
 */
tp_inline int upf_is_from_smf_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct gtpu_datagram *datagram = tp_data(ctx, headers->l4, sizeof(*datagram));
	u64 key = upf_address_key(ctx, &headers->flow.src, headers->flow.family);
	const struct upf_rule *rule;

	if (!datagram || headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT))
		return false;
	if (datagram->gtpu.type != GTPU_ECHO_REQUEST && datagram->gtpu.type != GTPU_ECHO_RESPONSE) {
		if (datagram->gtpu.type != GTPU_G_PDU)
			return false;
		rule = upf_look_up(ctx, UPF_TEID, tp_be32(datagram->gtpu.teid_be));
		if (!rule || !(rule->flags & UPF_FROM_SMF))
			return false;
	}
	tp_barrier();
	/* It may have another address for GTP-U than for PFCP. */
	return upf_look_up(ctx, UPF_GUARD, key) || upf_look_up(ctx, UPF_PEER, key);
}
TP_COLD(upf_is_from_smf, upf_is_from_smf_body);
